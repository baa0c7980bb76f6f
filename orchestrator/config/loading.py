"""Reads a config, with every fault that its text alone can show."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from orchestrator.config.document import ConfigDocument
from orchestrator.config.error_recovery import ConfigT, ErrorRecovery
from orchestrator.config.issues import ConfigError, Diagnostic, Issue
from orchestrator.config.keys import split_key
from orchestrator.config.kind import PluginLoader
from orchestrator.config.rules import broken_rules
from orchestrator.config.run import Config


@dataclass
class ConfigDraft(Generic[ConfigT]):
    """A config that may have faults. Its `config` is then good only for finding more."""

    document: ConfigDocument
    salvage: ErrorRecovery[ConfigT]

    @property
    def config(self) -> ConfigT | None:
        # With a line left out, any default may be standing in for what it said.
        return None if self.document.is_damaged else self.salvage.config

    def diagnostics(self, more: Iterable[Issue] = ()) -> list[Diagnostic]:
        """Its own, and those of `more` that are no echo of them; in the order of the lines."""
        document, salvage = self.document, self.salvage
        own = [f for f in salvage.findings if not (document.is_damaged and f in salvage.missing)]
        derived = [*self._rule_findings(), *more]
        findings = [*own, *filter(None, map(salvage.trusted, derived))]
        found = dict.fromkeys([*document.faults, *map(document.diagnose, findings)])
        return sorted(found, key=lambda d: (d.severity == "note", d.place.file, d.place.line or 0))

    def _rule_findings(self) -> Iterable[Issue]:
        if preset := self.document.relabelled_preset():
            yield Issue(
                "algorithm.name",
                f"every setting of {preset} is spelled out here, so this would change only the "
                "label; start from a config that leaves them out",
            )
        if self.config:
            yield from broken_rules(self.config)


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


def load_as(schema: type[ConfigT], path: Path, overrides: Sequence[str] = ()) -> ConfigT:
    draft = read_draft(schema, path, overrides)
    if errors := [each for each in draft.diagnostics() if each.severity == "error"]:
        raise ConfigError(errors)
    assert draft.config
    return draft.config


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    return load_as(Config, path, overrides)
