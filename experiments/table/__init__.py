"""The script that writes results/table."""
