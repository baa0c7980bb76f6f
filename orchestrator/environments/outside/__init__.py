"""Environments that other people's packages and servers provide."""
