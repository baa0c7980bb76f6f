"""The interface of an environment, and the built-in kinds."""
