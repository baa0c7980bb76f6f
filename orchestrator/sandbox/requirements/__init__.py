"""The Python environments that sandboxes get from requirements files."""
