"""The schema of a config file, and how one is read, validated and saved."""
