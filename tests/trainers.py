"""Trainers over a model that a test holds, and their steps as plain function calls."""

import asyncio
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch

from orchestrator.algorithms.advantage_source import KlPenalty
from orchestrator.algorithms.policy_gradient import group_comparison, policy_gradient_step
from orchestrator.config.algorithm import PRESETS
from orchestrator.config.model import LoraConfig
from orchestrator.models.loading import add_lora, trained_weights
from orchestrator.models.source import ModelSource
from orchestrator.records import Group
from orchestrator.training.datum import Datum
from orchestrator.training.spec import TrainerSpec
from orchestrator.training.trainer import local_trainers
from tests import tiny

CPU = torch.device("cpu")
GROUP_PRESETS = [name for name, preset in PRESETS.items() if "critic" not in preset]


@dataclass(frozen=True)
class GivenModel(TrainerSpec):
    given: Any = None

    def load(self, device, on_host=False):
        return self.given


def with_random_lora(model):
    """A new adapter changes nothing, which would hide one that is left out."""
    model = add_lora(model, LoraConfig(rank=4), None, 0)
    for name, weight in trained_weights(model).items():
        if "lora_B" in name:
            weight.data.normal_(std=0.05)
    return model


def data_of(rollouts):
    return [Datum.from_segments(rollout.segments) for rollout in rollouts]


def trainers(model, config):
    spec = GivenModel(config.model, config.training, ModelSource("tiny"), given=model)
    reference = {"reference": replace(spec, frozen=True)} if config.algorithm.kl_coef else {}
    return local_trainers({"policy": spec, **reference}, model.device)


def trainer(model, **training):
    return trainers(model, tiny.config(training=training))["policy"]


def optimizer_of(policy):
    return policy.workers.optimizers[policy.role]


def score(model, rollouts, temperature=1.0, budget=None):
    """Each rollout's logprobs, as the trainer computes them."""
    forward = trainer(model, micro_batch_tokens=budget).forward(data_of(rollouts), temperature)
    return [torch.tensor(output.logprobs) for output in asyncio.run(forward)]


class Rl:
    def __init__(self, model, config):
        self.config, self.models = config, trainers(model, config)
        self.optimizer = optimizer_of(self.models["policy"])

    def step(self, groups, step):
        return asyncio.run(policy_gradient_step(self.config, self.models, groups, groups[0], step))


def advantages(groups, algorithm, kl=None, **sections):
    """What lists of rollouts get, without a model. `kl` has the penalties of each one's tokens."""

    async def kl_penalties(_):
        return kl and [KlPenalty(sum(own), own) for own in kl]

    batch = SimpleNamespace(groups=list(map(Group, groups)), kl_penalties=kl_penalties)
    source = group_comparison(tiny.config(algorithm=algorithm, **sections))
    return [value for _, value in asyncio.run(source.estimate(batch)).by_rollout]


def in_groups(rollouts):
    return [Group(rollouts[start : start + 4]) for start in range(0, len(rollouts), 4)]


def flat(tensors):
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])
