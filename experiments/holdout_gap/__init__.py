"""The script that writes results/holdout_gap."""
