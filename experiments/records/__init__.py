"""The script that writes results/records."""
