"""Decides which run a config's probe stands for, and which suggestions are valid for it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrator.config.document import ConfigDocument
from orchestrator.config.files import ConfigFile
from orchestrator.config.keys import Parts, is_within, leaves, split_key, with_environment_index
from orchestrator.config.loading import read_draft
from orchestrator.config.overrides import ParsedOverride, inline_toml
from orchestrator.config.run import Config, to_document
from orchestrator.planning.sweep_trials import Trial
from orchestrator.probe.stage import ProbeFinding
from orchestrator.validation.runner import ValidationResult, validate_config
from orchestrator.validation.sweeps import read_sweep

SAME_ROLLOUTS = ("seed", "name", "tags", "training", "compute", "topology", "tracking", "algorithm")
"""Trials that differ only in these tables start with the same chances of reward."""
SAME_UPDATES = ("seed", "name", "tags", "tracking")
UPDATE_FINDINGS = ("rate_too_high", "rate_too_low", "out_of_memory")


@dataclass(frozen=True)
class Target:
    """A config's run or, for a sweep, its first trial."""

    source: Path | ConfigFile
    overrides: Sequence[str]
    trial: str | None = None
    swept: set[Parts] = field(default_factory=set)
    """The keys in which the trials differ, also through a template's variables."""

    @classmethod
    def read(cls, source: Path | ConfigFile, overrides: Sequence[str]) -> "Target":
        document = ConfigDocument.read(source, overrides)
        if "sweep" not in document.data:
            return cls(source, overrides)
        sweep = read_sweep(document, overrides)
        places = {axis.key: document.location(axis.written_at) for axis in sweep.space.axes}

        def of(trial: Trial) -> "Target":
            own = (ParsedOverride(k, v, places[k]) for k, v in trial.overrides.items())
            return cls(source, [*overrides, "sweep=", *own], trial.name)

        first, *others = (each for each in sweep.first_trials() if not each.control_of)
        values, swept = of(first).values(), {split_key(key) for key in places}
        for key, value in first.overrides.items():
            if other := next((each for each in others if each.overrides[key] != value), None):
                swept |= _differences(values, of(other).values())
        return replace(of(first), swept={each for each in swept if each[0] != "var"})

    def draft(self, more: Iterable[str] = ()) -> Config | None:
        """The config, as far as it can be read without any check."""
        return read_draft(Config, self.source, [*self.overrides, *more]).config

    def values(self, more: Iterable[str] = ()) -> dict[Parts, Any]:
        config = self.draft(more)
        return dict(leaves(to_document(config))) if config else {}

    def validate(self, command: str, more: Iterable[str] = ()) -> ValidationResult:
        return validate_config(self.source, [*self.overrides, *more], command)

    def checked(self, finding: ProbeFinding) -> ProbeFinding:
        """Keeps only the suggestions that can be pasted. One trial's finding stops a sweep only if
        the other trials would have it too."""
        usable = {k: v for k, v in finding.suggested.items() if not self._is_swept(k)}
        tables = {
            parts[2] if parts[0] == "stages" and parts[2:] else parts[0] for parts in self.swept
        }
        if finding.kind == "gameable_reward":  # it does not depend on the model or its sampling
            tables &= {"environment"}
        harmless = SAME_UPDATES if finding.kind in UPDATE_FINDINGS else SAME_ROLLOUTS
        is_shared = usable == finding.suggested and tables <= set(harmless)
        usable = self._without_implied(usable)
        if usable and not self.validate("validate", as_overrides(usable)).config:
            usable = {}
        return replace(finding, stops=finding.stops and is_shared, suggested=usable)

    def _is_swept(self, key: str) -> bool:
        parts = with_environment_index(split_key(key))
        return any(is_within(parts, with_environment_index(each)) for each in self.swept)

    def _without_implied(self, suggested: dict[str, Any]) -> dict[str, Any]:
        """Leaves out a key whose default follows from another one that is suggested."""
        whole = self.values(as_overrides(suggested)) if len(suggested) > 1 else {}
        for key in list(suggested) if whole else ():
            rest = {k: v for k, v in suggested.items() if k != key}
            if self.values(as_overrides(rest)) == whole:
                suggested = rest
        return suggested


def as_overrides(suggested: Mapping[str, Any]) -> list[str]:
    return [f"{key}={inline_toml(value)}" for key, value in suggested.items()]


def _differences(first: dict[Parts, Any], second: dict[Parts, Any]) -> set[Parts]:
    return {key for key in first.keys() | second.keys() if first.get(key) != second.get(key)}
