"""The script that writes results/regularizers."""
