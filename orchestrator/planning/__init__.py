"""Turns a config into a plan of jobs."""
