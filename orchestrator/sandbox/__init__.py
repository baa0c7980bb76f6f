"""Sandboxes, where untrusted code runs. Each backend has its own module or package."""
