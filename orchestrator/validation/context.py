"""A config that is being validated, and what has been read of its model, data and machine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from orchestrator.config.checks import Access, CheckContext, Purpose, requires
from orchestrator.config.environment import PromptedConfig
from orchestrator.config.issues import Issue
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config
from orchestrator.config.section import referenced_stage
from orchestrator.data.row_dataset import RowDataSettings
from orchestrator.models.shape import Architecture, ModelShape
from orchestrator.planning.images import ImageEstimate, Size
from orchestrator.planning.inputs import PlanInputs
from orchestrator.validation.data import RunData, read_run_data
from orchestrator.validation.model import ModelJson, is_adapter, read_model_json, read_other_json


@dataclass(frozen=True)
class RunContext:
    """What a check of the whole run is given. Each input is read once, when it is first used."""

    config: Config
    path: Path
    purpose: Purpose
    access: Access = Access.CONFIG
    is_on_node: bool = False
    """Whether this process is a SLURM job, and not the command that submits one."""

    @property
    def trains(self) -> bool:
        return self.purpose is Purpose.TRAIN

    @cached_property
    def stages(self) -> list[CheckContext]:
        """One for each stage, after one for the evaluation of the run's own sets."""
        contexts = [CheckContext(self.config, view, self.purpose) for view in self.config.views]
        if Access.FILES not in self.access:
            return contexts
        return [replace(each, model_json=self.models[each.stage.name].values) for each in contexts]

    @cached_property
    def models(self) -> dict[str, ModelJson]:
        may_download = Access.NETWORK in self.access
        return {
            view.name: read_model_json(view.settings, self.trains and view.trains, may_download)
            for view in self.config.views
        }

    def other_json(
        self, stage: ResolvedStage, location: str, revision: str | None
    ) -> dict[str, Any]:
        """The `config.json` of a model that a role or a grader names. Every stage's output has the
        sizes of the model that the run starts from."""
        if referenced_stage(location):
            return self.models[stage.name].values
        return read_other_json(location, revision, Access.NETWORK in self.access)

    def other_shapes(self, stage: ResolvedStage) -> dict[tuple[str, str | None], ModelShape | None]:
        named = [(role.source.base, role.source.revision) for role in stage.roles if role.source]
        named += [(each.location, each.revision) for each in stage.settings.local_models()]
        return {each: Architecture(self.other_json(stage, *each)).shape for each in named}

    @cached_property
    def data(self) -> RunData:
        return read_run_data(self.config, self.path, self.trains)

    @cached_property
    def plan_inputs(self) -> PlanInputs:
        stages = {view.name: self._plan_inputs(view) for view in self.config.views}
        return replace(next(iter(stages.values())), stages=stages)

    def _plan_inputs(self, stage: ResolvedStage) -> PlanInputs:
        architecture = Architecture(self.models[stage.name].values)
        data, compute = self.data.stages[stage.name], stage.settings.compute
        inputs = PlanInputs(
            architecture.shape,
            architecture.context,
            data.rows,
            data.longest_prompt_characters,
            data.longest_row_characters,
            other_shapes=self.other_shapes(stage),
        )
        # A login node says nothing about the hardware that SLURM will give the run.
        if Access.MACHINE in self.access and (self.is_on_node or compute.executor != "slurm"):
            from orchestrator.planning.machine import this_machine
            from orchestrator.runtime.hardware import memory_bytes

            machine = this_machine(compute)
            uses_its_gpus = machine.is_gpu and compute.executor != "ray"
            host_memory = memory_bytes() if uses_its_gpus else None
            inputs = replace(inputs, machine=machine, host_memory=host_memory)
        return self._with_images(inputs, stage)

    def may_have_images(self, stage: ResolvedStage) -> bool:
        """A tool, or an environment of the user's, may return an image in any turn."""
        data, environments = self.data.stages[stage.name], stage.settings.environment
        has_some = data.prompt_images or data.row_images or data.has_unread_rows
        is_plain = all(isinstance(e, PromptedConfig) and e.is_single_turn for e in environments)
        return bool(has_some) or not is_plain

    def _with_images(self, inputs: PlanInputs, stage: ResolvedStage) -> PlanInputs:
        settings, data = stage.settings, self.data.stages[stage.name]
        if not (processor := self.models[stage.name].processor) or not self.may_have_images(stage):
            return inputs
        drawn = [[(side, side)] for each in settings.environment if (side := each.picture_side)]
        later = any(
            e.picture_side and not isinstance(e, PromptedConfig) for e in settings.environment
        )
        is_meant = bool(settings.model.max_pixels or settings.model.train_vision)
        is_on_cpu = not inputs.device(settings).is_gpu

        def count_tokens(sizes: Sequence[Size]) -> int:
            return sum(cost.tokens for cost in map(processor.cost, sizes) if cost)

        def estimate(prompts: Sequence[Sequence[Size]], *tables: object) -> ImageEstimate | None:
            is_named = any(getattr(each, "images", None) for each in tables)
            may_be_unseen = not (data.prompt_images or data.row_images) or data.has_unread_rows
            is_expected = (is_meant or is_named) and may_be_unseen
            sizes = max(prompts, key=count_tokens, default=())
            return ImageEstimate.of(processor, sizes, int(later), is_expected, is_on_cpu)

        tasks = *settings.environment, *settings.evaluation.sets
        prompts = estimate([*data.prompt_images, *drawn], *tasks) if tasks else None
        spec, rows = stage.spec, None
        if isinstance(spec, RowDataSettings):
            games = (each * settings.max_turns for each in drawn if spec.demonstration_count)
            rows = estimate([*data.row_images, *games], spec)
        return replace(inputs, prompt_images=prompts, row_images=rows)


@requires(Access.FILES)
def check_model_and_data(run: RunContext) -> Iterator[Issue]:
    """Reports what was found while the model's `config.json` and the rows were read."""
    for view in run.config.views:
        issues = (*run.models[view.name].issues, *run.data.stages[view.name].issues)
        yield from map(view.located, (*issues, *_other_models_issues(run, view)))
    yield from run.data.issues


def _other_models_issues(run: RunContext, stage: ResolvedStage) -> Iterator[Issue]:
    for key, grader, model in stage.settings.grader_models():
        # An adapter's `config.json` is its base's, which says nothing of its head.
        is_own = not referenced_stage(model.location) and not is_adapter(model.location)
        if is_own and (values := run.other_json(stage, model.location, model.revision)):
            for name, message in grader.model_problems(values):
                yield Issue(f"{key}.{name}", message, related=(f"{key}.model",))
    inputs = run.plan_inputs.stages[stage.name]
    for (location, _), shape in inputs.other_shapes.items() if inputs.shape else ():
        if shape is None:
            message = f"the sizes of {location} are not known, so the memory estimate may be low"
            yield Issue("compute", message, "note")
