"""A stage together with the settings that it runs under."""

from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from orchestrator.config.issues import Issue
from orchestrator.config.keys import Parts, existing_prefix, join_key, split_key
from orchestrator.config.stages import STAGE_SECTIONS, StageConfig

Settings = TypeVar("Settings", covariant=True)


@dataclass(frozen=True)
class ResolvedStage(Generic[Settings]):
    name: str
    stage: StageConfig
    config: Settings
    """The run's config with this stage's overrides, and with no other stage."""
    number: int | None = None
    """Its place in `stages`, if it is written there."""
    overrides: dict[str, Any] = field(default_factory=dict, compare=False)
    """As they are written."""

    @property
    def trains(self) -> bool:
        return self.stage.kind in ("sft", "rl")

    def owns(self, key: str) -> bool:
        """Whether no other stage can be relying on the key's value."""
        return self.number is None or self._is_overridden(split_key(key))

    def located(self, finding: Issue) -> Issue:
        """A finding about `config`, with its keys as the file has them."""
        if self.number is None:
            return finding
        keys = [split_key(key) for key in (finding.key, *finding.related)]
        key, *related = (self._own(k) if self._is_overridden(k) else join_key(k) for k in keys)
        # An override that was dropped for a fault of its own would have mattered too.
        return replace(finding, key=key, related=(*related, *map(self._own, keys)))

    def _is_overridden(self, parts: Parts) -> bool:
        if parts[0] not in self.overrides:
            return parts[0] == "stages"
        parts, own = self._as_written(parts), self.overrides[parts[0]]
        present = existing_prefix(self.overrides, parts)
        is_replaced = isinstance(own, list) or "kind" in own or any(map(str.isdecimal, present))
        return present == parts or is_replaced

    def _own(self, parts: Parts) -> str:
        if parts[:2] == ("stages", "0"):
            return join_key(("stages", str(self.number), *parts[2:]))
        outer = ("stages", str(self.number)) if parts[0] in STAGE_SECTIONS else ()
        return join_key((*outer, *self._as_written(parts)))

    def _as_written(self, parts: Parts) -> Parts:
        is_lone = not isinstance(self.overrides.get("environment"), list)
        return parts[:1] + parts[2:] if parts[:2] == ("environment", "0") and is_lone else parts
