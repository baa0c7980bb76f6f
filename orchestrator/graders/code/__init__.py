"""Graders that run the model's code in a sandbox."""
