"""The argument behind a certificate."""
