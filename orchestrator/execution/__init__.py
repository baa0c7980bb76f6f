"""Runs a plan's jobs."""
