"""The script that writes results/sample_sizes."""
