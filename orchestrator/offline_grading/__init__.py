"""Grades replies without a model: those in a file, or those that a run has saved."""
