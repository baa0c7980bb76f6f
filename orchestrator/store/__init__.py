"""Reads and writes run folders and sweep folders."""
