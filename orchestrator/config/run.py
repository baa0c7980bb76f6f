"""The config of a whole run: its stages, each with its own settings, and its saved form."""

from functools import cache
from typing import Annotated, Any, Self

import tomli_w
from pydantic import Field, ModelWrapValidatorHandler, model_validator

from orchestrator.config.environment import OriginalRows, RowsConfig
from orchestrator.config.kind import Needs
from orchestrator.config.merging import overrides_of, stage_document
from orchestrator.config.registry import DEFAULT_STAGE, EVALUATION_STAGE, STAGES, load_kind
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.section import Deferred, referenced_stage
from orchestrator.config.settings import Settings, grader_weights
from orchestrator.config.stages import STAGE_SECTIONS, StageConfig, Stages
from orchestrator.config.sweep import SweepConfig

MAX_STAGES = 100


class Config(Settings):
    """One run of rlrun."""

    stages: Annotated[Stages, Field(max_length=MAX_STAGES)] = []
    """The stages to run, in order. Each starts from the latest weights of the policy. Default: one
    stage of RL."""
    sweep: Deferred[SweepConfig] | None = None
    tags: dict[str, str | bool | int | float] = {}
    """Your own labels, which are copied into the summary."""
    _resolved_stages: list[ResolvedStage] = []

    @property
    def resolved_stages(self) -> list[ResolvedStage]:
        return self._resolved_stages or [ResolvedStage(DEFAULT_STAGE, _spec(DEFAULT_STAGE), self)]

    @property
    def views(self) -> list[ResolvedStage]:
        """Every set of settings that some job runs under. The first measures the run's own
        evaluation sets: it is the only stage, or else an unnamed one without overrides."""
        if not self.stages:
            return self.resolved_stages
        return [ResolvedStage("", _spec(EVALUATION_STAGE), self), *self.resolved_stages]

    @property
    def needs(self) -> Needs:
        """What all the stages need, by the keys as the file has them."""
        return Needs.union(stage.needs for stage in self.views)

    @property
    def last_rl_stage(self) -> ResolvedStage:
        """The last stage that trains on rollouts, or else the run's own settings."""
        return [self.views[0], *(s for s in self.resolved_stages if s.spec.samples_rollouts)][-1]

    def stage_named(self, name: str) -> ResolvedStage:
        """A name that no stage has, such as the empty one, stands for the run's own settings."""
        views = self.views
        return next((each for each in views if each.name == name), views[0])

    @model_validator(mode="wrap")
    @classmethod
    def _resolve_stages(cls, given: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """A stage's tables are validated after merging, since alone they may lack required keys."""
        if not isinstance(given, dict) or not isinstance(given.get("stages"), list):
            return handler(given)
        written = [overrides_of(stage) for stage in given["stages"]]
        documents = [stage_document(given, overrides) for overrides in written]
        stages = [
            stage | {key: document[key] for key in overrides} if overrides else stage
            for stage, overrides, document in zip(given["stages"], written, documents, strict=True)
        ]
        run = handler(given | {"stages": stages})
        run._resolved_stages = [
            run._resolve(number, Settings.model_validate(document), written[number])
            for number, document in enumerate(documents)
        ]
        for each in (each for view in run.views for each in view.settings.environment):
            if isinstance(each, RowsConfig) and referenced_stage(each.train):
                each.follow(_original_rows(each, run.resolved_stages))
        return run

    def _resolve(self, number: int, settings: Settings, overrides: dict[str, Any]) -> ResolvedStage:
        spec = self.stages[number]
        # The whole run has one split, or a stage could train on what another holds out.
        for own, given in zip(
            settings.environment, spec.environment or self.environment, strict=False
        ):
            if isinstance(own, RowsConfig) and isinstance(given, RowsConfig) and not own.eval:
                own.held_out = given.held_out or self.evaluation.instances
        rate = spec.default_learning_rate(settings)
        if rate is not None and "learning_rate" not in settings.training.model_fields_set:
            settings.training.learning_rate = rate
        count = sum(each.label == spec.label for each in self.stages[: number + 1])
        name = spec.name or (f"{spec.label}-{count}" if count > 1 else spec.label)
        return ResolvedStage(name, spec, settings, number, overrides)


def _original_rows(environment: RowsConfig, stages: list[ResolvedStage]) -> OriginalRows:
    """Follows `train = "stage:NAME"` back through the stages that wrote those tasks."""
    for number, stage in enumerate(stages):
        if stage.name != referenced_stage(environment.train):
            continue
        own = stage.settings.environment
        source = next((e for e in own if e.label == environment.label or len(own) == 1), None)
        if not isinstance(source, RowsConfig):
            break
        if referenced_stage(source.train):
            return _original_rows(source, stages[:number])
        return OriginalRows(None if source.eval else source.train, source.map, source.train)
    return OriginalRows()


PLACEHOLDER_MODEL = "none"


class GradingConfig(Config):
    """A config that may leave out `[model]`, for the commands that never load one."""

    @model_validator(mode="wrap")
    @classmethod
    def _add_placeholder_model(cls, given: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """This wraps `_resolve_stages`, so that the stages inherit the placeholder."""
        placeholder = {"model": {"base": PLACEHOLDER_MODEL}}
        return handler(placeholder | given if isinstance(given, dict) else given)


@cache
def _spec(kind: str) -> StageConfig:
    spec: StageConfig = load_kind(STAGES[kind]).model_construct(kind=kind)
    return spec


def weights_in_results(config: Config, set_name: str) -> dict[str, float]:
    """The graders' weights for a set as the results name it: `SET@STAGE` if a stage changes it."""
    label, _, name = set_name.partition("@")
    for stage in config.views:
        if label in stage.settings.set_names and name in ("", stage.name):
            return grader_weights(stage.settings, label)
    return {}


def to_toml(config: Config) -> str:
    return tomli_w.dumps(to_document(config))


def to_document(config: Config) -> dict[str, Any]:
    """The config with every default and path resolved. It loads back to the same settings."""
    document = config.model_dump(exclude_none=True, exclude={"stages", "sweep"})
    stages = [_stage_table(each, document) for each in config.resolved_stages if config.stages]
    if len(document["environment"]) == 1:
        (document["environment"],) = document["environment"]
    return document | {"stages": stages}


def _stage_table(stage: ResolvedStage, run: dict[str, Any]) -> dict[str, Any]:
    """Inherited values are left out, so that a later change to the run's still reaches it."""
    own = stage.settings.model_dump(exclude_none=True, include=set(STAGE_SECTIONS))
    overrides = _differences(own, run, stage.overrides)
    if "lora" in run["model"] and not stage.settings.model.lora:
        overrides.setdefault("model", {})["lora"] = False
    keys = stage.spec.model_dump(exclude_none=True, exclude=set(STAGE_SECTIONS))
    return {"name": stage.name} | keys | overrides


def _differences(own: dict[str, Any], run: dict[str, Any], written: Any) -> dict[str, Any]:
    written = written if isinstance(written, dict) else {}
    return {
        key: _differences(value, run[key], written.get(key))
        if isinstance(value, dict) and isinstance(run.get(key), dict)
        else value
        for key, value in own.items()
        if key in written or value != run.get(key)
    }
