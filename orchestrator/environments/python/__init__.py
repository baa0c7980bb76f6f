"""The `python` environment: a class or function that the user has written."""
