"""Engines, which turn prompt ids into sampled ids."""
