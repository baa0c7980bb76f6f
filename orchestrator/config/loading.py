"""Reads a config file into its schema, and collects the errors in its syntax and keys."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from orchestrator.config.document import ConfigDocument
from orchestrator.config.error_recovery import ErrorRecovery
from orchestrator.config.issues import Diagnostic, Issue
from orchestrator.config.kind import PluginLoader
from orchestrator.config.run import Config


class ConfigDraft:
    """A config that may have errors. If it has, `config` is only good for finding more of them.

    A stage that is named by import path is imported with `load_plugin`. Without that, the stage's
    own keys are not checked.
    """

    def __init__(
        self,
        document: ConfigDocument,
        schema: type[Config] = Config,
        load_plugin: PluginLoader | None = None,
    ) -> None:
        self.document = document
        self._recovery = ErrorRecovery(document.reported_keys)
        config = self._recovery.validate(schema, document.data, load_plugin)
        # If a line could not be parsed, any default might be standing in for what it said.
        self.config = None if document.has_syntax_errors else config

    def diagnostics(self, more: Iterable[Issue] = ()) -> list[Diagnostic]:
        """Returns its own errors, and those of `more` that do not follow from them, by line."""
        document, recovery = self.document, self._recovery
        # A key that seems to be missing may be on a line that could not be parsed.
        own = [
            issue
            for issue in recovery.issues
            if not (document.has_syntax_errors and issue in recovery.missing_keys)
        ]
        others = filter(None, map(recovery.if_independent, [*self._preset_issues(), *more]))
        found = dict.fromkeys([*document.errors, *map(document.diagnose, [*own, *others])])
        return sorted(
            found, key=lambda d: (d.severity == "note", d.location.file, d.location.line or 0)
        )

    def _preset_issues(self) -> Iterator[Issue]:
        if preset := self.document.relabelled_preset():
            yield Issue(
                "algorithm.name",
                f"every setting of {preset} is spelled out here, so this would change only the "
                "label; start from a config that leaves them out",
            )


def read_draft(
    schema: type[Config],
    path: Path,
    overrides: Sequence[str] = (),
    load_plugin: PluginLoader | None = None,
) -> ConfigDraft:
    """Raises `ConfigError` if the file cannot be read at all."""
    return ConfigDraft(ConfigDocument.read(path, overrides), schema, load_plugin)
