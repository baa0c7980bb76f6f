"""Ranks on this machine, and work that a test gives to them and to one process alike."""

import asyncio
import copy
import os
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor

from orchestrator.algorithms.critic import ValueLoss
from orchestrator.algorithms.losses import cross_entropy
from orchestrator.algorithms.policy_gradient import policy_gradient_step
from orchestrator.algorithms.supervised import validation_loss
from orchestrator.cluster.base import DeviceAssignment
from orchestrator.cluster.local import LocalHost
from orchestrator.config.run import Config
from orchestrator.heartbeat import beat
from orchestrator.models.loading import trained_weights
from orchestrator.models.sharded_weights import copy_into, full_tensor
from orchestrator.models.source import ModelSource
from orchestrator.models.tree_forward import tree_forward
from orchestrator.training import distributed
from orchestrator.training.fsdp import FsdpModel
from orchestrator.training.ranks.group import RankGroup
from orchestrator.training.spec import TrainerSpec
from orchestrator.training.trainer import local_trainers
from orchestrator.training.worker import Worker
from tests import tiny
from tests.trainers import CPU, data_of, in_groups, optimizer_of

DEADLINE_S = 120


@dataclass
class Setup:
    kind: str
    config: Config
    weights: ModelSource
    is_reference_apart: bool
    full_sharding: bool = True

    @property
    def spec(self):
        return TrainerSpec(
            self.config.model, self.config.training, self.weights, full_sharding=self.full_sharding
        )

    def trainers(self):
        """On a rank, they hold that rank's shards."""
        has_reference = self.kind == "rl" and self.config.algorithm.kl_coef
        reference = {"reference": replace(self.spec, frozen=True)} if has_reference else {}
        if self.is_reference_apart:
            return local_trainers({"policy": self.spec}, CPU) | local_trainers(reference, CPU)
        return local_trainers({"policy": self.spec, **reference}, CPU)


def setup(
    model, kind="rl", settings=None, is_reference_apart=False, full_sharding=True, **sections
):
    config = tiny.config(model={"base": "tiny", **(settings or {})}, **sections)
    return Setup(kind, config, ModelSource(str(model)), is_reference_apart, full_sharding)


def groups(architecture="llama"):
    return in_groups(tiny.sampled_rollouts(tiny.model(architecture)))


@dataclass
class Started:
    ranks: RankGroup
    runner: asyncio.Runner
    logs: Path
    deaths: list = field(default_factory=list)

    def run(self, work):
        return self.runner.run(asyncio.wait_for(work, DEADLINE_S))

    def call(self, function, *arguments, **keywords):
        return self.run(self.ranks.call(function, *arguments, **keywords))

    def pid(self, rank):
        return pid_of(self.logs / f"trainer-rank-{rank}.log")


def pid_of(log):
    return int(log.read_text().rpartition("started as process ")[2].split()[0])


@contextmanager
def started(logs, model, *nodes, **compute):
    """With so many ranks on each node. All nodes are this machine."""
    deaths, own = [], setup(model, compute={"gpu_count": 0, **compute})
    with asyncio.Runner() as runner:
        running = Started(RankGroup("trainer", logs, deaths.append), runner, logs, deaths)
        devices = [DeviceAssignment(LocalHost([]), processes=count) for count in nodes]
        try:
            running.run(
                running.ranks.start(
                    devices,
                    own.config.compute,
                    partial(Worker, {"policy": own.spec}, seeds_steps=True),
                )
            )
            yield running
        finally:
            running.run(running.ranks.close())


def work(_, seconds):
    """The last rank is busy, and the others wait for it."""
    end = time.monotonic() + seconds
    while distributed.current_rank() == distributed.world_size() - 1 and time.monotonic() < end:
        beat()
        time.sleep(0.05)
    return distributed.all_gather(distributed.current_rank())


def fail(_, error, on):
    if distributed.current_rank() in on:
        raise error
    distributed.all_gather(None)


def signal_self(_, number, on):
    if distributed.current_rank() in on:
        print("my last words")
        os.kill(os.getpid(), number)
    distributed.all_gather(None)


def _step(models, own, batch, step):
    batch, policy = copy.deepcopy(batch), models["policy"]
    rollouts = [rollout for group in batch for rollout in group.rollouts]
    if own.kind == "rl":
        metrics = asyncio.run(policy_gradient_step(own.config, models, batch, batch[0], step))
        metrics |= {f"advantage {n}": rollout.advantage for n, rollout in enumerate(rollouts)}
    else:
        metrics = asyncio.run(policy.update(data_of(rollouts), cross_entropy, step)).metrics()
        metrics["validation_loss"] = asyncio.run(validation_loss(policy, data_of(rollouts)))
    return {k: v for k, v in metrics.items() if v is not None and not k.endswith("_seconds")}


def gradients(_, own, batch):
    """Returns each update's full gradient, and the metrics. The weights drift before each update,
    independently of the gradient, so that later updates are off-policy and the KL is not 0."""
    models, generator, seen = own.trainers(), torch.Generator().manual_seed(0), []
    optimizer = optimizer_of(models["policy"])
    weights, apply = trained_weights(models["policy"].local_model).values(), optimizer.update
    values = [full_tensor(each.detach()).float().clone() for each in weights]

    def drift():
        for weight, value in zip(weights, values, strict=True):
            copy_into(weight, value.add_(0.01 * torch.randn(value.shape, generator=generator)))

    def update(step):
        gradients = optimizer.gradients().values()
        seen.append(torch.cat([full_tensor(each).flatten() for each in gradients]))
        norm = apply(step)
        drift()
        return norm

    drift()
    optimizer.update = update
    metrics = _step(models, own, batch, 1)
    return torch.stack(seen) if seen else torch.zeros(0), metrics


def moved_logprobs(_, own, batch):
    """Returns the change of each logprob after a move along a step, and the count of peaks."""
    models, data = own.trainers(), data_of(each for group in batch for each in group.rollouts)
    policy = models["policy"]
    _step(models, own, batch, 1)
    asyncio.run(policy.dither_weights())
    logprobs = []
    for rate in (0, 1e-3):
        asyncio.run(policy.move_weights(rate))
        logprobs.append([x for each in asyncio.run(policy.forward(data)) for x in each.logprobs])
    return torch.tensor(logprobs).diff(dim=0), len(asyncio.run(policy.peak_memory()))


def numbers_held(_, own, batch):
    """Counts this process's numbers after a step: the policy, the reference and AdamW's state."""
    models = own.trainers()
    _step(models, own, batch, 1)
    tensors = [each for each in optimizer_of(models["policy"]).tensors().values() if each.ndim]
    tensors += [each for model in models.values() for each in model.local_model.parameters()]
    return sum((t.to_local() if isinstance(t, DTensor) else t).numel() for t in tensors)


def collectives(_, own, batch):
    """Counts the collective operations of one update, by kind. Objects travel by `allgather`."""
    policy = own.trainers()["policy"]
    data = data_of(rollout for group in batch for rollout in group.rollouts)
    with torch.profiler.profile() as profile:
        asyncio.run(policy.update(data, cross_entropy, 1))
    names = (event.name for event in profile.events() if event.name.startswith("c10d::"))
    return Counter(name.removeprefix("c10d::").strip("_") for name in names)


def shares_prefixes(_, own):
    model = FsdpModel(own.spec, CPU).model
    forward = tree_forward(model)
    assert all(isinstance(weight, DTensor) for weight in model.parameters())
    return forward is not None


def first_rank_fails_the_check(_, own):
    model, is_first = FsdpModel(own.spec, CPU).model, torch.distributed.get_rank() == 0
    if is_first:
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    outcomes = [None, None]
    torch.distributed.all_gather_object(outcomes, tree_forward(model) is not None)
    return outcomes == [False, True]


def update_bytes(_, own):
    return FsdpModel(own.spec, CPU).update_bytes


def loads(_, own, checkpoint):
    """Counts the whole models that this rank loads in order to start and then resume."""
    with patch.object(TrainerSpec, "load", autospec=True, side_effect=TrainerSpec.load) as load:
        asyncio.run(own.trainers()["policy"].load(checkpoint))
    return load.call_count


def norm_with_an_unused_weight(_, own, batch):
    """No pass reaches that weight, as none reaches a vision tower."""

    def load(*arguments, real=TrainerSpec.load, **options):
        model = real(*arguments, **options)
        model.unused = torch.nn.Linear(2, 2, dtype=model.dtype)
        return model

    with patch.object(TrainerSpec, "load", load):
        return _step(own.trainers(), own, batch, 1)["grad_norm"]


def takes_turns(_, own):
    """Whether the ranks load the model one after another."""
    turns = patch.object(distributed, "one_rank_at_a_time", wraps=distributed.one_rank_at_a_time)
    with turns as taken:
        own.trainers()
    return taken.called


def train(_, own, batch, steps, save_to, restore_from=None, merge=False):
    models = own.trainers()
    policy = models["policy"]
    if restore_from:
        asyncio.run(policy.load(restore_from))
    metrics = [_step(models, own, batch, step) for step in steps]
    asyncio.run(policy.save_weights(save_to, merge=True) if merge else policy.save(save_to))
    return metrics


def train_critic(_, own, batch, step, save_to, restore_from=None):
    """Returns the update, whose outputs are the values from before it."""
    (critic,) = local_trainers({"critic": replace(own.spec, has_value_head=True)}, CPU).values()
    if restore_from:
        asyncio.run(critic.load(restore_from))
    data = data_of(rollout for group in batch for rollout in group.rollouts)
    data = [datum.with_fields(old_values=0, returns=n % 3) for n, datum in enumerate(data)]
    result = asyncio.run(critic.update(data, ValueLoss(10), step))
    asyncio.run(critic.save(save_to))
    asyncio.run(critic.save_weights(save_to / "merged", merge=True))
    return result
