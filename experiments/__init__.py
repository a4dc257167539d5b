"""A script for each folder of results/. Run one from the root: python -m experiments.NAME.run"""
