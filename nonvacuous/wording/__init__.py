"""What a certificate says in words. Nothing here changes a figure."""
