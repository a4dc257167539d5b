"""A regular package, so that no installed one that is also named `tests` hides it from a child process."""
