"""Configs written as Jinja templates."""
