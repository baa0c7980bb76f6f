"""Engines, which sample from a model, and the pool of servers that they run in."""
