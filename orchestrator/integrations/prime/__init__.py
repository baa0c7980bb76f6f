"""Sandboxes on Prime Intellect's service, through the `prime-sandboxes` package."""
