"""The script that writes results/real_risks."""
