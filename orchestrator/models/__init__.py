"""Loads, saves and inspects `transformers` models, for both the engine and the trainer."""
