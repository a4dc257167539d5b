"""The script that writes results/false_alarms."""
