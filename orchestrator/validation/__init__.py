"""Checks a config before it runs: `validate`, `doctor`, and a launch's preflight."""
