"""Graders that run the model's code."""
