"""A user's features, labels, groups and model, checked and put into one form."""
