"""The environments, tokenizer, sandboxes and servers that a run's jobs use.

Each is made on first use. Stages with equal settings share it, and it is closed when the run ends.
Only stages, preflight and the launcher see these classes; the rest takes explicit arguments.

What needs torch is imported on first use too, since an endpoint is evaluated without it.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack
from datetime import datetime
from functools import cached_property, partial
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, Self, TypeVar

from orchestrator.cluster.base import Cluster, DeviceAssignment
from orchestrator.config.environment import EnvironmentConfig, RowsConfig
from orchestrator.config.evaluation import Measurement
from orchestrator.config.figures import validation_name
from orchestrator.config.kind import Needs
from orchestrator.config.model import ModelConfig
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.rollout import EndpointConfig, RolloutConfig
from orchestrator.config.run import Config
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.data.computed import ComputedRows
from orchestrator.data.overlap import OverlapIndex
from orchestrator.data.row_dataset import RowDataset, RowDataSettings
from orchestrator.data.run_images import RunImages
from orchestrator.data.tasks import TaskList
from orchestrator.environments.base import Environment
from orchestrator.environments.demonstrations import solver_demonstrations
from orchestrator.environments.evaluation_sets import EvalSet, environment_of_set
from orchestrator.environments.grading import build_environment
from orchestrator.environments.history import SplitHistory
from orchestrator.errors import require_extra
from orchestrator.inference.engine import Engine, SamplingParams
from orchestrator.planning.episodes import longest_episode
from orchestrator.planning.inputs import named_gpu
from orchestrator.planning.placement import samples_in_driver, trains_in_driver
from orchestrator.planning.plan import Job, Plan
from orchestrator.progress import Progress
from orchestrator.records import Image
from orchestrator.rollout.chat_model import ChatModel
from orchestrator.rollout.chat_templates import Renderer, load_renderer
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.failure_review import FailureReviewer
from orchestrator.rollout.openai_model import OpenAIChatModel, remote_chat_model
from orchestrator.rollout.runner import RolloutRunner
from orchestrator.rollout.saved_episodes import saved_episodes
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.stages.devices import assign_devices, open_cluster
from orchestrator.stages.fixed_seats import FixedPlayers
from orchestrator.stages.outputs import is_job_finished, output_folder
from orchestrator.store.inputs import input_files
from orchestrator.store.outputs import resolve_outputs
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import counted

if TYPE_CHECKING:
    import torch

    from orchestrator.inference.pool import InferencePool
    from orchestrator.models.source import ModelSource
    from orchestrator.models.text_model import Model
    from orchestrator.serving.recording_proxy import RecordingProxy
    from orchestrator.training.weight_sync import PublishedWeights

log = logging.getLogger(__name__)


class _Closeable(Protocol):
    async def close(self) -> None: ...


_Opened = TypeVar("_Opened", bound=_Closeable)


class RunResources:
    """What belongs to the whole run. Leaving the `async with` block closes all that was opened."""

    def __init__(
        self,
        config: Config,
        plan: Plan,
        folder: RunFolder,
        progress: Progress,
        stages_here: tuple[str, ...] = (),
        images: RunImages | None = None,
    ) -> None:
        self.plan, self.folder, self.progress = plan, folder, progress
        self.written_config, self.images = config, images or RunImages()
        outputs = {job.name: output_folder(job, folder) for job in plan.jobs if job.produces}
        self.config = resolve_outputs(config, outputs)
        """The config with a path in place of each `stage:NAME`."""
        self._awaited = self._find_awaited()
        self.stages_here = stages_here
        """In a SLURM job, the stages that it has the hardware for, its own first. Empty: all."""
        self.failure_reviewer = FailureReviewer()
        self._exit_stack = AsyncExitStack()
        self._stages: dict[str, Resources] = {}
        # Sections of the config are not hashable, so these are keyed by their `repr`.
        self._sandbox_pools: dict[str, SandboxPool] = {}
        self._environments: dict[str, Environment] = {}
        self._renderers: dict[str, Renderer] = {}
        self._proxies: dict[str, RecordingProxy] = {}
        self._left_out_rows: dict[int, set[int]] = {}

    async def __aenter__(self) -> Self:
        self._exit_stack.enter_context(self.computed_rows.shared())
        self._exit_stack.enter_context(self.images.shared())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit_stack.aclose()

    def call_at_end(self, callback: Callable[[], None]) -> None:
        self._exit_stack.callback(callback)

    def close_at_end(self, resource: _Opened) -> _Opened:
        self._exit_stack.push_async_callback(resource.close)
        return resource

    def for_stage(self, name: str) -> Resources:
        """The empty name stands for the run's own settings, without any stage's overrides."""
        if name not in self._stages:
            self._stages[name] = Resources(self, name)
        return self._stages[name]

    def awaits(self, needs: Needs) -> bool:
        """Whether any of these needs is a stage's output that is not there yet."""
        return bool(needs.outputs) or _reads_any(needs, self._awaited)

    def has_output(self, job: Job) -> bool:
        return output_folder(job, self.folder) not in self._awaited

    def take_new_outputs(self) -> list[str]:
        """Notes the outputs that have been made since the last call, and returns the stages that
        name them."""
        before, self._awaited = self._awaited, self._find_awaited()
        if not (new := before - self._awaited):
            return []
        # A resume would start from the record as it is now, and must make the same splits.
        vars(self).pop("history", None)
        stages = [view for view in self.config.views if _reads_any(view.needs, new)]
        for view in stages:
            if _reads_any(view.settings.table_needs, new):
                self.for_stage(view.name).forget_environments()
        return [view.name for view in stages]

    def _find_awaited(self) -> set[Path]:
        """An output is not relied on while an earlier one is unfinished, which may change it."""
        named = {each.stage for each in self.written_config.needs.outputs.values()}
        jobs = [job for job in self.plan.in_order() if job.produces and named]
        unfinished = list(dropwhile(lambda job: is_job_finished(job, self.plan, self.folder), jobs))
        folders = ((job, output_folder(job, self.folder)) for job in jobs if job.name in named)
        return {folder for job, folder in folders if job in unfinished or not folder.is_dir()}

    @property
    def placed_stages(self) -> list[ResolvedStage]:
        """The stages for which this process was given its hardware."""
        here = self.stages_here
        return [self.config.stage_named(here[0])] if here else self.config.views

    @property
    def started_at(self) -> datetime:
        """The date that prompts show, which must not change even when the run is resumed."""
        return datetime.fromisoformat(self.folder.run()["started_at"])

    @cached_property
    def cluster(self) -> Cluster:
        return self.close_at_end(open_cluster(self.placed_stages))

    @cached_property
    def inference_pool(self) -> InferencePool:
        from orchestrator.inference.pool import InferencePool

        return self.close_at_end(InferencePool(self.folder, self.progress, self.plan.sampler_share))

    @cached_property
    def published(self) -> PublishedWeights:
        from orchestrator.training.weight_sync import PublishedWeights

        return self.close_at_end(PublishedWeights(self.folder.published))

    @cached_property
    def computed_rows(self) -> ComputedRows:
        advice = "make it repeatable, or pass --force to continue with the new rows"
        earlier = self.folder.run().get("computed_hashes", {})
        return ComputedRows(earlier, advice, self.folder.stages)

    @cached_property
    def history(self) -> SplitHistory:
        config_file = Path(self.folder.run()["config_file"])
        return SplitHistory.of(config_file, self.config.model.base, self.folder)

    def splits(self) -> Iterator[tuple[str, TaskList]]:
        """Yields the rows that rlrun holds out in any stage, with the environment's name."""
        for stage in (self.for_stage(view.name) for view in self.config.views):
            for config, own in zip(stage.settings.environment, stage.environments, strict=True):
                is_split = isinstance(config, RowsConfig) and not config.eval
                if is_split and isinstance(own.eval_tasks, TaskList):
                    yield own.name, own.eval_tasks

    def sandbox_pool(self, sandbox: SandboxConfig) -> SandboxPool:
        if (key := repr(sandbox)) not in self._sandbox_pools:
            hidden = [self.folder.path, *input_files(self.written_config)]
            self._sandbox_pools[key] = self.close_at_end(SandboxPool(sandbox, hidden, self.cluster))
        return self._sandbox_pools[key]

    def environment(self, config: EnvironmentConfig, sandbox: SandboxConfig) -> Environment:
        """While the environment names an output that is still to come, this is a stand-in for
        preflight and for its held-out tasks, without those graders or rows."""
        awaited = [each for each in config.graders if self.awaits(each.needs)]
        if self.awaits(config.needs):
            config = config.for_evaluation()
        if (key := repr((config, awaited, sandbox))) not in self._environments:
            environment = build_environment(
                config.for_training(), self.sandbox_pool(sandbox), awaited
            )
            if environment.graders:
                self.close_at_end(environment.graders)
            if (original := config.for_evaluation()) is config:
                self.history.restore(environment, config)
            else:
                environment.eval_tasks = self.environment(original, sandbox).eval_tasks
            self._environments[key] = self.close_at_end(environment)
        return self._environments[key]

    def eval_set(self, environment: Environment, measurement: Measurement) -> EvalSet:
        """Stages that share an environment leave the same unreadable rows out of it."""
        left_out = self._left_out_rows.setdefault(id(environment), set())
        return EvalSet(environment, measurement, left_out)

    def renderer(self, base: ModelSource, model: ModelConfig) -> Renderer:
        key = repr(
            (model.base, model.added_tokens, model.chat_template, model.chat_template_kwargs)
        )
        if key not in self._renderers:
            self._renderers[key] = load_renderer(base, model, self.started_at)
        return self._renderers[key]

    def recording_proxy(self, endpoint: EndpointConfig) -> RecordingProxy:
        require_extra("eval", "starlette", "uvicorn")
        from orchestrator.serving.recording_proxy import RecordingProxy  # slow to import

        if (key := repr((endpoint.host, endpoint.port))) not in self._proxies:
            self._proxies[key] = self.close_at_end(RecordingProxy(endpoint, self.config.model.base))
        return self._proxies[key]


def _reads_any(needs: Needs, folders: set[Path]) -> bool:
    paths = (Path(e) for e in (*needs.data.values(), *needs.models.values()) if isinstance(e, str))
    return any(path in folders or path.parent in folders for path in paths)


class Resources:
    """What the jobs of one stage use, under that stage's settings."""

    def __init__(self, run: RunResources, name: str) -> None:
        self.run, self.name = run, name
        self.plan, self.folder, self.progress = run.plan, run.folder, run.progress
        self.resolved = run.config.stage_named(name)
        self.stage, self.settings = self.resolved.spec, self.resolved.settings
        self.longest_first_turn = 0
        """The tokens of the longest prompt that preflight has seen, and of its longest reply."""
        self.has_tools = False
        """Whether a prompt that preflight has seen offers tools."""
        self.prompt_image: Image | None = None
        """One of the images in the prompts that preflight has seen."""
        self.has_unseen_prompts = False
        """Whether a harness writes its own prompts, which may offer tools."""
        self._row_dataset: RowDataset | None = None
        self._sampling_agrees = False
        """Whether sampling on Apple's GPU has agreed with the CPU."""

    # The model

    @property
    def base(self) -> ModelSource:
        from orchestrator.models.source import ModelSource

        return ModelSource.of(self.settings.model)

    @cached_property
    def renderer(self) -> Renderer:
        """The tokenizer and the chat template."""
        return self.run.renderer(self.base, self.settings.model)

    @cached_property
    def context_length(self) -> int:
        return sys.maxsize if self.settings.topology.is_remote else self.base.context_length()

    @cached_property
    def vocabulary_size(self) -> int:
        return self.base.vocabulary_size()

    def initial_weights(self, job: Job) -> ModelSource:
        """The output of the job that `job.weights` names, or else the base model."""
        if (earlier := self.plan.job_named(job.weights)) is None:
            return self.base
        return self.base.trained_into(output_folder(earlier, self.folder))

    def load_model(self, job: Job, device: torch.device | None = None) -> Model:
        """Loads the job's initial weights into this process."""
        from orchestrator.models.loading import load_model

        self.progress.begin_activity("loading weights")
        weights, quantization = self.initial_weights(job), self.settings.model.quantization
        return load_model(weights, device or self.device, self.dtype, quantization)

    # Hardware

    @property
    def is_here(self) -> bool:
        """Whether this process has the stage's hardware. Under SLURM, a later job may have it."""
        return self.name in self.run.stages_here or not self.run.stages_here

    @cached_property
    def device(self) -> torch.device:
        """The device of this process, which is the CPU if the model is in other processes."""
        from orchestrator.models.device import CPU, apple_gpu, choose_device
        from orchestrator.models.vision.features import forget_features

        self.run.call_at_end(forget_features)
        compute = self.settings.compute
        if samples_in_driver(self.settings) and (gpu := apple_gpu(compute)):
            return gpu
        return choose_device(compute) if trains_in_driver(self.settings) else CPU

    async def check_device(self, job: Job) -> None:
        """Moves the stage from Apple's GPU to the CPU, unless the job's work agrees on the two."""
        if job.kind == "export" or self.settings.topology.is_remote:
            return
        from orchestrator.inference.builtin.device_check import samples_as_on_cpu
        from orchestrator.models.device import CPU, apple_gpu, is_mps
        from orchestrator.training.device_check import trains_as_on_cpu
        from orchestrator.training.spec import TrainerSpec

        if not apple_gpu(self.settings.compute) or not is_mps(self.device):
            return
        if not self._sampling_agrees:
            load = partial(self.load_model, job)
            self._sampling_agrees = await samples_as_on_cpu(load, self.device, self.dtype)
        agrees, settings = self._sampling_agrees, self.settings
        if agrees and job.trains:
            spec = TrainerSpec(settings.model, settings.training, self.initial_weights(job))
            agrees = trains_as_on_cpu(spec, self.device)
        if not agrees:
            log.warning("running on the CPU instead; compute.gpu_count = 0 skips this comparison")
            self.device = CPU
            self.folder.update_run(device=CPU.type)

    @cached_property
    def dtype(self) -> torch.dtype:
        """The model's dtype, in whichever process it is."""
        import torch

        from orchestrator.models.device import choose_dtype

        config = self.settings
        if config.model.dtype == "auto" and config.training_gpus and not trains_in_driver(config):
            has_bfloat16 = named_gpu(config.compute.gpu_type or "").has_bfloat16
            return torch.bfloat16 if has_bfloat16 else torch.float32
        return choose_dtype(config.model, self.device)

    def device_type(self) -> str | None:
        """Where the model runs; None for a remote one. Raises `InputError` if GPUs are missing."""
        if self.settings.topology.is_remote:
            return None
        if samples_in_driver(self.settings):
            return self.device.type
        devices = assign_devices(self.resolved, self.run.cluster)
        return "cuda" if devices.trainers[0].gpus else self.device.type

    @property
    def samples_on_gpu(self) -> bool:
        return self.device_type() not in (None, "cpu")

    # Tasks and data

    @property
    def is_waiting(self) -> bool:
        """Whether the stage's own table names an output that is not there yet."""
        return self.run.awaits(self.stage.needs)

    def forget_environments(self) -> None:
        for name in ("environments", "eval_sets"):
            vars(self).pop(name, None)

    @cached_property
    def sandboxes(self) -> SandboxPool:
        return self.run.sandbox_pool(self.settings.sandbox)

    @cached_property
    def environments(self) -> list[Environment]:
        return [
            self.run.environment(each, self.settings.sandbox) for each in self.settings.environment
        ]

    @cached_property
    def eval_sets(self) -> list[EvalSet]:
        """Each environment's held-out tasks, and then the sets that `[evaluation]` names."""
        evaluation, first = self.settings.evaluation, next(iter(self.settings.environment), None)
        held_out = [(each, evaluation) for each in self.environments if each.eval_tasks]
        named = [
            (self.run.environment(environment_of_set(each, first), self.settings.sandbox), each)
            for each in evaluation.sets
        ]
        return [self.run.eval_set(*each) for each in (*held_out, *named)]

    def measured_sets(self, job: Job) -> dict[str, EvalSet]:
        """The sets that the job evaluates, by their names in the results. A stage that trains on an
        environment without rewards measures its held-out tasks by other means."""
        names = dict(job.sets)
        if job.trains and self.stage.samples_rollouts:
            ungraded = (e.label for e in self.settings.environment if not e.has_absolute_rewards)
            names |= {label: f"{label}@{job.name}" for label in ungraded}
        sets = self.eval_sets if names else ()
        return {names[each.name]: each for each in sets if each.name in names}

    def row_dataset(self, settings: RowDataSettings) -> RowDataset:
        """The stage's own rows, split for validation. They are read once."""
        if self._row_dataset is None:
            solved = solver_demonstrations(self.settings.environment, self.settings.seed)
            earlier = self.run.history.earlier(validation_name(self.name))
            data = RowDataset(settings, solved, earlier)
            if isinstance(data.train, TaskList):
                data.train = self._without_held_out_images(data.train)
            self._row_dataset = data
        return self._row_dataset

    def _without_held_out_images(self, rows: TaskList) -> TaskList:
        held_out = (OverlapIndex(t.store.fingerprints, t.indices) for _, t in self.run.splits())
        file = rows.store.fingerprints
        if shared := self.run.history.rows_with_held_out_images(file, rows.indices, held_out):
            count = counted(len(shared), "row")
            log.info("%s: not training on %s whose images are held out", self.name, count)
        return rows.without(shared)

    # Sampling

    def builtin_engine(self, model: Model, weights_version: int) -> Engine:
        """An engine in this process, which samples from the given model."""
        from orchestrator.inference.builtin.engine import BuiltinEngine

        max_batch = self.settings.concurrency(self.samples_on_gpu)
        return BuiltinEngine(model, self.renderer.decode, weights_version, max_batch)

    async def server_engine(
        self, weights: ModelSource, weights_version: int, room: int = 1
    ) -> Engine:
        """The run's inference servers, awake and with these weights. They are started for episodes
        `room` times as long as the config allows."""
        longest = longest_episode(self.settings)
        return await self.run.inference_pool.engine(
            self.run.config.stage_named(self.name),
            self.replica_devices(),
            weights,
            weights_version,
            longest and room * longest,
            self.longest_first_turn,
            self.renderer.processor,
        )

    async def make_room_for_training(self) -> None:
        """Puts to sleep, or stops, the inference servers on the trainer's devices."""
        await self.run.inference_pool.make_room(self.settings, self.replica_devices())

    def replica_devices(self) -> list[DeviceAssignment]:
        """Where the stage's inference servers run. Empty if it samples in this process."""
        if samples_in_driver(self.settings):
            return []
        return assign_devices(self.resolved, self.run.cluster).replicas

    @cached_property
    def remote_model(self) -> OpenAIChatModel:
        """The endpoint that `topology.engine = "openai"` evaluates."""
        return self.run.close_at_end(remote_chat_model(self.settings))

    @cached_property
    def fixed_players(self) -> FixedPlayers:
        remote = (lambda: self.remote_model) if self.settings.topology.is_remote else None
        return self.run.close_at_end(FixedPlayers(self.settings.model, remote, self.run.started_at))

    @property
    def recording_proxy(self) -> RecordingProxy:
        return self.run.recording_proxy(self.settings.rollout.endpoint)

    def episode_limits(self, sampling: RolloutConfig | Measurement) -> EpisodeLimits:
        rollout = self.settings.rollout
        params = SamplingParams(
            max_new_tokens=sampling.max_new_tokens or rollout.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            stop=tuple(sampling.stop or ()),
            kept_stop=tuple(sampling.stop or ()),
        )
        return EpisodeLimits(
            params,
            rollout.max_turns,
            rollout.max_total_tokens or self.context_length,
            rollout.timeout_s,
            rollout.max_observation_tokens,
            self.folder.snapshots.put if rollout.snapshots else None,
            rollout.tool_timeout_s,
        )

    def runner(self, engine: Engine) -> RolloutRunner:
        model = TokenChatModel(
            engine, self.renderer, self.settings.model.base, self.vocabulary_size
        )
        return self._runner(model, self.settings.in_lockstep(self.samples_on_gpu))

    def remote_runner(self) -> RolloutRunner:
        # An endpoint batches as it likes, so lockstep would not make it deterministic.
        return self._runner(self.remote_model, in_lockstep=False)

    def _runner(self, model: ChatModel, in_lockstep: bool) -> RolloutRunner:
        return RolloutRunner(
            model,
            self.settings.concurrency(self.samples_on_gpu),
            in_lockstep,
            on_rollout=self.progress.finish_rollout,
            recorder=lambda answer: self.recording_proxy.record(answer, model.count_tokens),
            reviewer=self.run.failure_reviewer,
            recall=partial(saved_episodes, self.folder.results),
            players=self.fixed_players,
        )
