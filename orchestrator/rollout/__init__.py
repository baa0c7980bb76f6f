"""Plays episodes and records their tokens."""
