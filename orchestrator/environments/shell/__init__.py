"""Tasks that are done with a shell in one sandbox, and verified in another."""

from orchestrator.environments.shell.environment import ShellEnvironment

__all__ = ["ShellEnvironment"]
