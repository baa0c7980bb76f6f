"""Runs in the package's interpreter, so of rlrun it may import only what needs no library."""
