"""Runs episodes, and records their tokens."""
