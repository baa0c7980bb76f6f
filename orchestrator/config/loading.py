"""Reads a config file into its schema, and collects the errors in its syntax and keys."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from orchestrator.config.document import ConfigDocument
from orchestrator.config.error_recovery import ConfigT, ErrorRecovery
from orchestrator.config.issues import Diagnostic, Issue
from orchestrator.config.keys import split_key
from orchestrator.config.kind import PluginLoader


@dataclass
class ConfigDraft(Generic[ConfigT]):
    """A config that may have errors. If it has, `config` is only good for finding more of them."""

    document: ConfigDocument
    salvage: ErrorRecovery[ConfigT]

    @property
    def config(self) -> ConfigT | None:
        # With a line left out, any default may be standing in for what it said.
        return None if self.document.is_damaged else self.salvage.config

    def diagnostics(self, more: Iterable[Issue] = ()) -> list[Diagnostic]:
        """Returns its own errors, and those of `more` that do not follow from them, by line."""
        document, salvage = self.document, self.salvage
        own = [f for f in salvage.findings if not (document.is_damaged and f in salvage.missing)]
        derived = [*self._preset_issues(), *more]
        findings = [*own, *filter(None, map(salvage.trusted, derived))]
        found = dict.fromkeys([*document.faults, *map(document.diagnose, findings)])
        return sorted(found, key=lambda d: (d.severity == "note", d.place.file, d.place.line or 0))

    def _preset_issues(self) -> Iterable[Issue]:
        if preset := self.document.relabelled_preset():
            yield Issue(
                "algorithm.name",
                f"every setting of {preset} is spelled out here, so this would change only the "
                "label; start from a config that leaves them out",
            )


def read_draft(
    schema: type[ConfigT],
    path: Path,
    overrides: Sequence[str] = (),
    load_plugin: PluginLoader | None = None,
) -> ConfigDraft[ConfigT]:
    """Raises `ConfigError` if the file cannot be read at all. A stage that is named by import
    path is imported with `load_plugin`, and without that its own keys are not checked."""
    document = ConfigDocument.read(path, overrides)
    salvage = ErrorRecovery[ConfigT]()
    for key in document.doubtful:
        salvage.doubt(split_key(key))
    salvage.validate(schema, document.data, load_plugin)
    return ConfigDraft(document, salvage)
