"""Ordinary models, certified with no tuning."""
