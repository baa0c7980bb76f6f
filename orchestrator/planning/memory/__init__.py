"""Estimates peak memory on each device, and suggests settings with which a run would fit."""
