"""Runs the commands of a verifier, and learns the result of each test that they run."""
