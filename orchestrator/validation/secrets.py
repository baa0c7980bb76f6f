"""A run folder keeps its config as it is, in order to resume, so a config must hold no secret."""

from collections.abc import Iterator
from pathlib import Path

from orchestrator.config.issues import Issue
from orchestrator.config.keys import join_key, leaves
from orchestrator.config.run import Config
from orchestrator.redaction import redact
from orchestrator.store.layout import RUN_FILE


def secret_faults(config: Config, path: Path) -> Iterator[Issue]:
    for key, value in leaves(config.model_dump(mode="json", exclude_unset=True)):
        if _holds_secret(value) and not _is_saved_with_secret(path):
            message = (
                f"holds a secret from the environment ({redact(value):.80}), which the run folder "
                "would keep; leave it out, and read the variable where it is needed"
            )
            yield Issue(join_key(key), message)


def _holds_secret(value: object) -> bool:
    """A folder may happen to be named like a variable's value."""
    return isinstance(value, str) and not value.startswith("/") and redact(value) != value


def _is_saved_with_secret(path: Path) -> bool:
    """Refusing to resume such a run would protect nothing."""
    return (path.parent / RUN_FILE).exists() and _holds_secret(path.read_text(errors="replace"))
