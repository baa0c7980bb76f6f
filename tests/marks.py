"""Marks for single cases of a parametrized test."""

import pytest


def soak(*values):
    """A variation that CI has no time for."""
    return pytest.param(*values, marks=pytest.mark.soak)
