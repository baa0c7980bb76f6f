"""The schemas of a config file, and how one is read and written."""
