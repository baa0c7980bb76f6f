"""Runs in the package's interpreter, so it may import only those parts of rlrun that need no library."""
