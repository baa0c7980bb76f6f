"""What the jobs of one stage work with. Each part is made when it is first asked for."""

import sys
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from orchestrator.cluster.protocol import Cluster
from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.run import Config
from orchestrator.environments.building import HeldOutSet, build_environment
from orchestrator.environments.demonstrations import Demonstrations
from orchestrator.environments.history import History
from orchestrator.environments.inheritance import as_dataset
from orchestrator.environments.protocol import Environment
from orchestrator.environments.split_record import validation_name
from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.inference.protocol import Engine
from orchestrator.jobs.outputs import output_folder
from orchestrator.jobs.policies import context_length, load_chat, vocabulary_size
from orchestrator.jobs.samplers import Samplers
from orchestrator.jobs.shared import Shared
from orchestrator.jobs.stations import open_cluster
from orchestrator.models.device import choose_device, choose_dtype
from orchestrator.models.loading import Model, load_model
from orchestrator.models.source import ModelSource
from orchestrator.planning.hardware import named_gpu
from orchestrator.planning.plan import Job, Plan
from orchestrator.planning.seating import trains_in_driver
from orchestrator.progress import Progress
from orchestrator.rollout.chat import Chat
from orchestrator.sandbox.pool import Sandboxes
from orchestrator.store.inputs import input_files
from orchestrator.store.run_folder import RunFolder


@dataclass
class Workspace:
    run_config: Config
    plan: Plan
    folder: RunFolder
    progress: Progress
    stage: str = ""
    shared: Shared = field(default_factory=Shared)
    stages_here: tuple[str, ...] = ()
    """Those that a batch job has the hardware for, its own first. Empty: all."""

    def of_stage(self, stage: str) -> "Workspace":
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
    def samplers(self) -> Samplers:
        return self.shared.get(Samplers, "samplers")

    @cached_property
    def sandboxes(self) -> Sandboxes:
        settings, hidden = self.config.sandbox, [self.folder.path, *input_files(self.run_config)]
        return self.shared.get(lambda: Sandboxes(settings, hidden, self.cluster), settings)

    @cached_property
    def environments(self) -> list[Environment]:
        return [self._environment(config) for config in self.config.environment]

    @cached_property
    def held_out_sets(self) -> list[HeldOutSet]:
        evaluation, first = self.config.evaluation, next(iter(self.config.environment), None)
        own = [(each, evaluation) for each in self.environments if each.eval_tasks]
        named = [(self._environment(as_dataset(each, first)), each) for each in evaluation.sets]
        # Stages that share an environment leave the same rows out of it.
        return [
            HeldOutSet(each, measurement, self.shared.get(set, "left out", id(each)))
            for each, measurement in (*own, *named)
        ]

    @property
    def history(self) -> History:
        def read() -> History:
            config_file = Path(self.folder.run()["config_file"])
            return History.of(config_file, self.run_config.model.base, self.folder)

        return self.shared.get(read, "history")

    def _environment(self, config: EnvironmentConfig) -> Environment:
        def build() -> Environment:
            environment = build_environment(config, sandboxes)
            self.history.restore(environment, config)
            return environment

        sandboxes = self.sandboxes
        return self.shared.get(build, config, self.config.sandbox)

    @cached_property
    def demonstrations(self) -> Demonstrations:
        ((_, stage),) = self.config.sft_stages
        return Demonstrations(stage, self.config, self.history.earlier(validation_name(self.stage)))

    @cached_property
    def chat(self) -> Chat:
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
