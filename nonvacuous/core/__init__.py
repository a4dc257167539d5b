"""Plumbing that every other part uses: errors, files, hashes, keys, devices and pytrees."""

__version__ = "0.3.0"
