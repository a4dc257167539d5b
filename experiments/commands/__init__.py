"""The script that writes results/commands."""
