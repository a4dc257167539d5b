"""The script that writes results/compare_bounds."""
