"""Runs a sweep's trials side by side."""
