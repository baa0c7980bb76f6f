"""Turns a config into a plan of jobs, with their placement, memory and disk."""
