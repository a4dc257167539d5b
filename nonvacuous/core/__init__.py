"""What every other package uses: errors, files, hashes, keys, devices, pytrees and examples."""

__version__ = "0.3.0"
