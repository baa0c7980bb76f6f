"""Graders, which turn an attempt at a task into a reward. Each kind has its own module."""
