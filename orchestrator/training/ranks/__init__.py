"""The processes under torchrun that hold a model between them and serve the driver's calls."""
