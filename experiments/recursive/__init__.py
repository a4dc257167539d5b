"""The script that writes results/recursive."""
