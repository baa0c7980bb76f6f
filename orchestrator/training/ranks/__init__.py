"""Processes under torchrun that hold a model between them, and do what the driver says."""
