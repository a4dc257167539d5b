"""The script that writes results/peer."""
