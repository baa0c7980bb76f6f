"""What the jobs of one process share. Each part is made when it is first asked for."""

import sys
from contextlib import AsyncExitStack
from functools import cached_property

import torch

from orchestrator.config.evaluation import Measurement
from orchestrator.config.rollout import RolloutConfig
from orchestrator.config.run import Config
from orchestrator.environments.building import HeldOutSet, build_environment, build_named_set
from orchestrator.environments.protocol import Environment
from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.inference.protocol import SamplingParams
from orchestrator.models.device import choose_device, choose_dtype
from orchestrator.models.loading import Model, load_model
from orchestrator.models.source import ModelSource
from orchestrator.planning.plan import Job, Plan
from orchestrator.progress import Progress
from orchestrator.rollout.chat import Chat
from orchestrator.rollout.episode import Rules
from orchestrator.rollout.player import Player
from orchestrator.sandbox.pool import Sandboxes
from orchestrator.store.provenance import input_files
from orchestrator.store.run_folder import RunFolder


class Workspace(AsyncExitStack):
    def __init__(self, config: Config, plan: Plan, folder: RunFolder, progress: Progress) -> None:
        super().__init__()
        self.config = config
        self.plan = plan
        self.folder = folder
        self.progress = progress
        self.base = ModelSource(config.model.base, config.model.revision)

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.config.compute)

    @cached_property
    def dtype(self) -> torch.dtype:
        return choose_dtype(self.config.model, self.device)

    @cached_property
    def sandboxes(self) -> Sandboxes:
        sandboxes = Sandboxes(self.config.sandbox, [self.folder.path, *input_files(self.config)])
        self.push_async_callback(sandboxes.close)
        return sandboxes

    @cached_property
    def environments(self) -> list[Environment]:
        environments = []
        for config in self.config.environment:
            environments.append(build_environment(config, self.sandboxes))
            self.push_async_callback(environments[-1].close)
        return environments

    @cached_property
    def held_out_sets(self) -> list[HeldOutSet]:
        evaluation = self.config.evaluation
        sets = [HeldOutSet(each, evaluation) for each in self.environments if each.eval_tasks]
        first = next(iter(self.config.environment), None)
        for config in evaluation.sets:
            sets.append(build_named_set(config, first, self.sandboxes))
            self.push_async_callback(sets[-1].environment.close)
        return sets

    @cached_property
    def chat(self) -> Chat:
        tokenizer = self.base.tokenizer()
        if self.config.model.chat_template:
            tokenizer.chat_template = self.config.model.chat_template
        return Chat(tokenizer, self.config.model.chat_template_kwargs, self.base.declared_eos_ids())

    @cached_property
    def context_length(self) -> int:
        return getattr(self.base.text_config(), "max_position_embeddings", None) or sys.maxsize

    def rules(self, sampling: RolloutConfig | Measurement) -> Rules:
        rollout = self.config.rollout
        params = SamplingParams(
            max_new_tokens=sampling.max_new_tokens or rollout.max_new_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            stop=tuple(sampling.stop or ()),
            stop_token_ids=self.chat.eos_ids,
        )
        max_total_tokens = rollout.max_total_tokens or self.context_length
        return Rules(
            params,
            rollout.max_turns,
            max_total_tokens,
            rollout.timeout_s,
            rollout.max_observation_tokens,
        )

    def load_weights(self, job: Job) -> Model:
        self.progress.begin_activity("loading weights")
        source = self.base if job.weights == "base" else ModelSource(str(self.folder.model))
        return load_model(source, self.device, self.dtype)

    def player(self, model: Model, weights_version: int) -> Player:
        return Player(
            BuiltinEngine(model, self.chat.decode, weights_version),
            self.chat,
            self.config.rollout.concurrency,
            self.config.rollout.deterministic,
            on_rollout=self.progress.finish_rollout,
        )
