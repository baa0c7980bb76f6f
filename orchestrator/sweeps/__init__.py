"""Runs the trials of a hyperparameter sweep side by side."""
