"""Ranks on this machine, and work that a test gives to them and to one process alike."""

import asyncio
import copy
import os
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from orchestrator.training.learner import Learner
from orchestrator.training.scorer import Scorer

from orchestrator.cluster.base import DeviceAssignment
from orchestrator.cluster.local import LocalHost
from orchestrator.heartbeat import beat
from orchestrator.models.loading import trained_weights
from orchestrator.models.sharded_weights import copy_into, full_tensor
from orchestrator.models.source import ModelSource
from orchestrator.records import Group
from orchestrator.rollout.demonstrations import Demonstration
from orchestrator.training import distributed
from orchestrator.training.ranks.group import RankGroup
from orchestrator.training.spec import TrainerSpec
from tests import tiny

CPU = torch.device("cpu")
DEADLINE_S = 120


def recipe(model, kind="rl", settings=None, is_reference_apart=False, **sections):
    config = tiny.config(model={"base": "tiny", **(settings or {})}, **sections)
    return TrainerSpec(
        kind, config, config.training, ModelSource(str(model)), 0, is_reference_apart
    )


def groups(architecture="llama"):
    rollouts = tiny.sampled_rollouts(tiny.model(architecture))
    return [Group(rollouts[start : start + 4]) for start in range(0, len(rollouts), 4)]


@dataclass
class Started:
    ranks: RankGroup
    runner: asyncio.Runner
    logs: Path
    losses: list = field(default_factory=list)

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
    losses, own = [], recipe(model, compute={"gpu_count": 0, **compute})
    with asyncio.Runner() as runner:
        running = Started(RankGroup("trainer", logs, losses.append), runner, logs, losses)
        stations = [DeviceAssignment(LocalHost([]), processes=count) for count in nodes]
        try:
            running.run(running.ranks.start(stations, own.config.compute, partial(Learner, own)))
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


def _step(learner, own, batch, step, scores=None):
    if own.kind == "rl":
        update = learner.reinforce(copy.deepcopy(batch), batch[0], step, scores)
        metrics = update.metrics | {f"advantage {g}.{n}": a for g, group in enumerate(update.advantages) for n, a in enumerate(group)}  # fmt: skip
    else:
        rows = [Demonstration(each.segments) for group in batch for each in group.rollouts]
        metrics = learner.imitate(rows, step) | {"validation_loss": learner.loss(rows)}
    return {key: value for key, value in metrics.items() if value is not None and not key.endswith("_seconds")}  # fmt: skip


def gradients(_, own, batch):
    """Those of each update, whole, and the metrics. The weights drift before each, the same way
    whatever the gradient was, so that later updates are off-policy and the KL is not 0."""
    scores = Scorer(own, CPU).score(batch) if own.is_reference_apart else None
    learner, generator, seen = Learner(own, CPU), torch.Generator().manual_seed(0), []
    optimizer, weights = learner._trainer.optimizer, trained_weights(learner.model).values()
    masters, apply = list(optimizer._masters.values()), optimizer.update
    values = [full_tensor(each.detach()).float().clone() for each in weights]

    def drift():
        for weight, value in zip(weights, values, strict=True):
            copy_into(weight, value.add_(0.01 * torch.randn(value.shape, generator=generator)))

    def update(step):
        seen.append(torch.cat([full_tensor(each.grad).flatten() for each in masters]))
        norm = apply(step)
        drift()
        return norm

    drift()
    optimizer.update = update
    metrics = _step(learner, own, batch, 1, scores)
    return torch.stack(seen) if seen else torch.zeros(0), metrics


def numbers_held(_, own, batch):
    """After a step: of the policy, the reference and AdamW's averages."""
    learner = Learner(own, CPU)
    _step(learner, own, batch, 1)
    trainer = learner._trainer
    averages = [each for each in trainer.optimizer.tensors().values() if each.ndim]
    tensors = *learner.model.parameters(), *trainer._reference._model.parameters(), *averages
    return sum(getattr(each, "_local_tensor", each).numel() for each in tensors)


def train(_, own, batch, steps, save_to, restore_from=None, merge=False):
    learner = Learner(own, CPU)
    if restore_from:
        learner.restore(restore_from)
    metrics = [_step(learner, own, batch, step) for step in steps]
    learner.save(save_to, merge=True) if merge else learner.save_checkpoint(save_to)
    return metrics
