from typing import Literal

from orchestrator.config.environments.base import RowsConfig


class ShellConfig(RowsConfig):
    """A task's files in a sandbox."""

    kind: Literal["shell"]
