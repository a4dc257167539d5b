"""The script that writes results/benchmark."""
