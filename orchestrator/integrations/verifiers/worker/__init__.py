"""Runs in the package's interpreter, so it imports only parts of rlrun that need no library."""
