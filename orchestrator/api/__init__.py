"""rlrun's stable interface for Python, which docs/reference/python-api.md describes."""

from orchestrator.api.experiment import Experiment, load
from orchestrator.api.run import Run, read
from orchestrator.errors import InputError, RunError

__all__ = ["Experiment", "InputError", "Run", "RunError", "load", "read"]
