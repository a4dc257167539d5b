"""The script that writes results/coverage."""
