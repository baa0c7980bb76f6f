"""Copies a run folder's results to TensorBoard and Weights & Biases."""
