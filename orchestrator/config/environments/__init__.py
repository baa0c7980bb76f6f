"""The schema of each kind of environment."""
