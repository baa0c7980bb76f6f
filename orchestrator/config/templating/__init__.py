"""Renders configs that are written as Jinja templates (`*.toml.j2`)."""
