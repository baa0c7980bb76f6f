"""rlrun from Python, as docs/reference/python-api.md describes it. No other module is a stable interface."""

from orchestrator.api.experiment import Experiment, load
from orchestrator.api.run import Run, read
from orchestrator.errors import InputError, RunError

__all__ = ["Experiment", "InputError", "Run", "RunError", "load", "read"]
