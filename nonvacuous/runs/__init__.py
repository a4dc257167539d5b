"""The run folder: writing it, reading it, and verifying what it states."""
