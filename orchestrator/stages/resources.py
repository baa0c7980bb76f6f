"""The environments, tokenizer, sandboxes and servers that a run's jobs use."""

import heapq
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from orchestrator.cluster.base import Cluster
from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.evaluation import Measurement
from orchestrator.config.rollout import RolloutConfig
from orchestrator.config.run import Config
from orchestrator.data.splits import validation_name
from orchestrator.environments.base import Environment
from orchestrator.environments.building import EvalSet, build_environment
from orchestrator.environments.demonstrations import SftDataset
from orchestrator.environments.evaluation_sets import as_dataset
from orchestrator.environments.history import SplitHistory
from orchestrator.environments.prompted import SavedTaskIndex
from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.inference.engine import Engine, SamplingParams
from orchestrator.inference.pool import InferencePool
from orchestrator.jobs.shared import Shared
from orchestrator.models.device import choose_device, choose_dtype
from orchestrator.models.loading import Model, load_model
from orchestrator.models.source import ModelSource
from orchestrator.planning.inputs import named_gpu
from orchestrator.planning.placement import trains_in_driver
from orchestrator.planning.plan import Job, Plan
from orchestrator.progress import Progress
from orchestrator.records import Rollout
from orchestrator.rollout.chat_model import ChatModel, Reply
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.episode import EpisodeLimits, EpisodeRequest, EpisodeResult
from orchestrator.rollout.factories import context_length, load_chat, vocabulary_size
from orchestrator.rollout.failure_review import FailureReviewer
from orchestrator.rollout.runner import RolloutRunner
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.stages.devices import open_cluster
from orchestrator.stages.outputs import output_folder
from orchestrator.store.inputs import input_files
from orchestrator.store.results import Line, ResultFiles
from orchestrator.store.run_folder import RunFolder

if TYPE_CHECKING:
    from orchestrator.serving.recording_proxy import RecordingProxy


@dataclass
class Resources:
    run_config: Config
    plan: Plan
    folder: RunFolder
    progress: Progress
    stage: str = ""
    shared: Shared = field(default_factory=Shared)
    stages_here: tuple[str, ...] = ()
    """Those that a batch job has the hardware for, its own first. Empty: all."""

    def of_stage(self, stage: str) -> "Resources":
        return self.shared.get(lambda: replace(self, stage=stage), "workspace", stage)

    @cached_property
    def config(self) -> Config:
        """The stage's settings."""
        views = self.run_config.views
        return next((view for view in views if view.name == self.stage), views[0]).config

    @property
    def placed_config(self) -> Config:
        """The settings that this process was given its hardware for."""
        return self.of_stage(self.stages_here[0]).config if self.stages_here else self.run_config

    @property
    def is_here(self) -> bool:
        return self.stage in self.stages_here or not self.stages_here

    @property
    def base(self) -> ModelSource:
        return ModelSource(self.config.model.base, self.config.model.revision)

    @cached_property
    def device(self) -> torch.device:
        """Of this process."""
        in_driver = trains_in_driver(self.config)
        return choose_device(self.config.compute) if in_driver else torch.device("cpu")

    @cached_property
    def dtype(self) -> torch.dtype:
        """Of the model, wherever that is."""
        config = self.config
        if config.model.dtype == "auto" and config.training_gpus and not trains_in_driver(config):
            has_bfloat16 = named_gpu(config.compute.gpu_type or "").has_bfloat16
            return torch.bfloat16 if has_bfloat16 else torch.float32
        return choose_dtype(config.model, self.device)

    @property
    def cluster(self) -> Cluster:
        """One for the whole run."""
        return self.shared.get(lambda: open_cluster(self.placed_config), "cluster")

    @property
    def samplers(self) -> InferencePool:
        return self.shared.get(InferencePool, "samplers")

    @cached_property
    def sandboxes(self) -> SandboxPool:
        settings, hidden = self.config.sandbox, [self.folder.path, *input_files(self.run_config)]
        return self.shared.get(lambda: SandboxPool(settings, hidden, self.cluster), settings)

    @cached_property
    def environments(self) -> list[Environment]:
        return [self._environment(config) for config in self.config.environment]

    @cached_property
    def held_out_sets(self) -> list[EvalSet]:
        evaluation, first = self.config.evaluation, next(iter(self.config.environment), None)
        own = [(each, evaluation) for each in self.environments if each.eval_tasks]
        named = [(self._environment(as_dataset(each, first)), each) for each in evaluation.sets]
        # Stages that share an environment leave the same rows out of it.
        return [
            EvalSet(each, measurement, self.shared.get(set, "left out", id(each)))
            for each, measurement in (*own, *named)
        ]

    @property
    def history(self) -> SplitHistory:
        def read() -> SplitHistory:
            config_file = Path(self.folder.run()["config_file"])
            return SplitHistory.of(config_file, self.run_config.model.base, self.folder)

        return self.shared.get(read, "history")

    def _environment(self, config: EnvironmentConfig) -> Environment:
        def build() -> Environment:
            environment = build_environment(config, sandboxes)
            self.history.restore(environment, config)
            return environment

        sandboxes = self.sandboxes
        return self.shared.get(build, config, self.config.sandbox)

    @cached_property
    def demonstrations(self) -> SftDataset:
        ((_, stage),) = self.config.sft_stages
        return SftDataset(stage, self.config, self.history.earlier(validation_name(self.stage)))

    @cached_property
    def chat(self) -> Renderer:
        model = self.config.model
        settings = model.chat_template, model.chat_template_kwargs
        return self.shared.get(lambda: load_chat(self.base, model), "chat", *settings)

    @cached_property
    def context_length(self) -> int:
        return sys.maxsize if self.config.topology.is_remote else context_length(self.base)

    @cached_property
    def vocabulary_size(self) -> int:
        return vocabulary_size(self.base)

    def weights_of(self, job: Job) -> ModelSource:
        """Those that it starts from."""
        maker = next((each for each in self.plan.jobs if each.name == job.weights), None)
        if maker is None:
            return self.base
        return ModelSource(str(output_folder(maker, self.plan, self.folder)), adapted=self.base)

    def load_weights(
        self, job: Job, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> Model:
        self.progress.begin_activity("loading weights")
        return load_model(self.weights_of(job), device or self.device, dtype or self.dtype)

    def engine(self, model: Model, weights_version: int) -> Engine:
        max_batch = self.config.rollout.concurrency
        return BuiltinEngine(model, self.chat.decode, weights_version, max_batch)


RECALLED_EPISODES = 8


def episode_rules(workspace: Resources, sampling: RolloutConfig | Measurement) -> EpisodeLimits:
    rollout = workspace.config.rollout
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
        rollout.max_total_tokens or workspace.context_length,
        rollout.timeout_s,
        rollout.max_observation_tokens,
        workspace.folder.snapshots.put if rollout.snapshots else None,
        rollout.tool_timeout_s,
    )


def engine_player(workspace: Resources, engine: Engine) -> RolloutRunner:
    config = workspace.config
    policy = TokenChatModel(engine, workspace.chat, config.model.base, workspace.vocabulary_size)
    return policy_player(workspace, policy, config.rollout.in_waves)


def policy_player(workspace: Resources, policy: ChatModel, in_waves: bool) -> RolloutRunner:
    return RolloutRunner(
        policy,
        workspace.config.rollout.concurrency,
        in_waves,
        on_rollout=workspace.progress.finish_rollout,
        recorder=lambda answer: recording_endpoint(workspace).record(answer),
        reviewer=workspace.shared.get(FailureReviewer, "reviewer"),
        recall=partial(_earlier_episodes, workspace.folder.results),
    )


def _earlier_episodes(
    results: ResultFiles, environment: Environment, rules: EpisodeLimits
) -> list[EpisodeResult]:
    """The run's latest episodes that were scored, and among them first those whose tools worked."""

    def saved() -> Iterator[Line]:
        for line in results.evaluations():
            yield from results.evaluation_rollouts(line["set"], line["step"])
        for line in results.metrics():
            yield from results.training_rollouts(line["stage"], line["step"])

    def tools_used(line: Line) -> int:
        sound = (turn for turn in line["turns"] if not turn.get("info", {}).get("tool_errors"))
        return len({call["name"] for turn in sound for call in turn.get("tool_calls", ())})

    own = (line for line in saved() if line["environment"] == environment.name)
    scored = enumerate(line for line in own if line["grade"]["status"] == "ok")
    best = heapq.nlargest(
        RECALLED_EPISODES, scored, key=lambda each: (tools_used(each[1]), each[0])
    )
    sides = [SavedTaskIndex(environment, is_training) for is_training in (True, False) if best]
    episodes = []
    for rollout in (Rollout.from_saved(line) for _, line in best):
        found = (side.find(rollout.task_id, rollout.messages) for side in sides)
        if task := next(filter(None, found), None):
            replies = [Reply(turn, turn.text, prompt_tokens=0) for turn in rollout.turns]
            assignment = EpisodeRequest(environment, task, rollout.seed, rollout.sample)
            episodes.append(
                EpisodeResult(assignment, rules, rollout, replies, len(replies), [], None)
            )
    return episodes


def recording_endpoint(workspace: Resources) -> "RecordingProxy":
    from orchestrator.serving.recording_proxy import RecordingProxy  # slow to import

    settings, model = workspace.config.rollout.endpoint, workspace.config.model.base
    return workspace.shared.get(
        lambda: RecordingProxy(settings, model), "endpoint", settings.host, settings.port
    )
