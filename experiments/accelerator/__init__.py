"""The script that writes results/accelerator."""
