"""A stage together with the settings that it runs under."""

from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.config.issues import Issue
from orchestrator.config.keys import Parts, existing_prefix, join_key, split_key
from orchestrator.config.kind import Needs, OutputReference
from orchestrator.config.section import Product
from orchestrator.config.settings import Settings
from orchestrator.config.stages import STAGE_SECTIONS, ModelRole, StageConfig

OWN_TABLE = "stages.0"
"""How a key of the stage's own table starts, whatever the stage's number is."""


@dataclass(frozen=True)
class ResolvedStage:
    """Jobs and checks see a stage as if it were the only one, and need not know of overrides.
    `written_key` translates their keys back to those of the file."""

    name: str
    spec: StageConfig
    """The stage's own table. Its class is the kind of stage."""
    settings: Settings
    """The run's tables, with this stage's overrides applied."""
    number: int | None = None
    """Its index in `stages`, if it is written there."""
    overrides: dict[str, Any] = field(default_factory=dict, compare=False)
    """The tables that it overrides, as they are written."""

    @property
    def trains(self) -> bool:
        return self.spec.trains

    @property
    def trains_policy(self) -> bool:
        return self.spec.produces is Product.POLICY

    @property
    def runs_rl(self) -> bool:
        """Whether it trains on rollouts, and has the tasks and the weights to do so."""
        has_tasks = any(each.has_training_tasks for each in self.settings.environment)
        return self.spec.samples_rollouts and has_tasks and not self.settings.topology.is_remote

    @property
    def is_control(self) -> bool:
        """Whether it trains on shuffled rewards."""
        spec, settings = self.spec, self.settings
        has_rewards = spec.samples_rollouts and spec.trains_on_rewards(settings)
        return has_rewards and settings.algorithm.shuffle_rewards

    @property
    def grades(self) -> bool:
        """Whether its own job runs graders, apart from the evaluations before and after it."""
        return self.spec.samples_tasks or bool(
            self.trains_policy and self.settings.evaluation.every
        )

    @property
    def uses_other_model(self) -> bool:
        """Whether it works with a model that it names, or an endpoint, in place of the policy."""
        names_one = "base" in self.overrides.get("model", ()) or self.settings.topology.is_remote
        return names_one and self.spec.may_use_other_model

    @property
    def roles(self) -> tuple[ModelRole, ...]:
        return self.spec.roles(self.settings)

    @property
    def needs(self) -> Needs:
        parts = [self.settings.table_needs, self.spec.needs.under(OWN_TABLE)]
        if self.uses_other_model and not self.settings.topology.is_remote:
            parts.append(Needs(models={"model.base": self.settings.model.base}))
        return Needs.union(parts).with_keys(self.written_key)

    @property
    def consumes(self) -> dict[str, OutputReference]:
        """The outputs that its own work reads, apart from evaluations, by the keys that a check
        would use."""
        tables = ("environment.",) * self.spec.samples_tasks
        tables += ("algorithm.",) * self.spec.samples_rollouts
        outputs = self.settings.table_needs.outputs.items()
        of_tables = {
            key: each
            for key, each in outputs
            if key.startswith(tables) and not key.endswith(".eval")
        }
        return of_tables | self.spec.needs.under(OWN_TABLE).outputs

    def owns(self, key: str) -> bool:
        """Whether no other stage can depend on the key's value."""
        return self.number is None or self._is_overridden(split_key(key))

    def written_key(self, key: str) -> str:
        """Where the file sets a key: in this stage's table if it overrides the key."""
        parts = split_key(key)
        is_own = self.number is not None and self._is_overridden(parts)
        return self._key_in_stage(parts) if is_own else key

    def located(self, issue: Issue) -> Issue:
        """An issue about this stage, with its keys as the file has them."""
        if self.number is None:
            return issue
        keys = (issue.key, *issue.related)
        key, *related = map(self.written_key, keys)
        # The issue also depends on any override of these keys that was dropped as invalid.
        in_stage = (self._key_in_stage(split_key(each)) for each in keys)
        return replace(issue, key=key, related=(*related, *in_stage))

    def _is_overridden(self, parts: Parts) -> bool:
        if parts[0] not in self.overrides:
            return parts[0] == "stages"
        parts, own = self._without_implied_index(parts), self.overrides[parts[0]]
        present = existing_prefix(self.overrides, parts)
        is_replaced = isinstance(own, list) or "kind" in own or any(map(str.isdecimal, present))
        return present == parts or is_replaced

    def _key_in_stage(self, parts: Parts) -> str:
        if parts[:2] == split_key(OWN_TABLE):
            return join_key(("stages", str(self.number), *parts[2:]))
        outer = ("stages", str(self.number)) if parts[0] in STAGE_SECTIONS else ()
        return join_key((*outer, *self._without_implied_index(parts)))

    def _without_implied_index(self, parts: Parts) -> Parts:
        is_lone = not isinstance(self.overrides.get("environment"), list)
        return parts[:1] + parts[2:] if parts[:2] == ("environment", "0") and is_lone else parts
