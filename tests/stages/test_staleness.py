"""Sampling that runs ahead of training, as `rollout.max_staleness` allows."""

import asyncio
import signal
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from orchestrator.errors import RunError
from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.models.loading import load_model
from orchestrator.stages import models
from orchestrator.stages.resources import Resources
from orchestrator.training.trainer import Trainer, local_trainers
from tests import tiny
from tests.staged_runs import outcome

SPLIT = ("topology.type=single_node_split", "training.steps=6", "training.checkpoint_every=1")


class EngineOverFiles(BuiltinEngine):
    """Has its own copy of the model, and loads each update from disk, as a server does."""

    async def update_weights(self, weights, version):
        await super().update_weights(load_file(weights / "model.safetensors"), version)


@pytest.fixture(autouse=True)
def _in_one_process(monkeypatch):
    """The placement and the weight sync are a split topology's. Only its processes are left out."""

    async def server_engine(resources, weights, version):
        model = load_model(weights, resources.device, resources.dtype)
        return EngineOverFiles(model, resources.renderer.decode, version)

    def trainers(specs, *_):
        return nullcontext(local_trainers(specs, torch.device("cpu")))

    monkeypatch.setattr(Resources, "server_engine", server_engine)
    monkeypatch.setattr(models, "distributed_trainers", trainers)


def tasks(run):
    return [(r["step"], r["task_id"], r["seed"]) for r in run.rollouts("train")]


def test_sampling_runs_ahead_as_far_as_allowed_on_the_same_tasks(project):
    in_turn, ahead = project.run(*SPLIT), project.run(*SPLIT, "rollout.max_staleness=2")
    assert [line["staleness_max"] for line in in_turn.metrics] == [0] * 6
    assert [line["staleness_max"] for line in ahead.metrics][:3] == [0, 1, 2]
    assert all(0 <= r["step"] - 1 - r["weights_version"] <= 2 for r in ahead.rollouts("train"))
    assert {line["stale_dropped"] for line in ahead.metrics} == {0}
    assert tasks(ahead) == tasks(in_turn)


def test_a_stale_rollout_has_the_logprobs_of_the_version_that_it_names(project):
    run = project.run(*SPLIT, "rollout.max_staleness=2", "training.keep_checkpoints=9")
    stale = [r for r in run.rollouts("train") if 0 < r["weights_version"] < r["step"] - 1]
    assert stale
    for version in {r["weights_version"] for r in stale}:
        own = [r for r in stale if r["weights_version"] == version]
        tiny.assert_logprobs_reproduce(run.path / f"checkpoints/rl/step-{version:06d}", own)


def test_an_evaluation_on_the_way_measures_the_weights_of_its_step(project):
    run = project.run(*SPLIT, "rollout.max_staleness=3", "evaluation.every=2")
    versions = {(r["step"], r["weights_version"]) for r in run.rollouts("eval")}
    assert versions == {(0, 0), (2, 2), (4, 4), (6, 6)}


def test_a_resume_samples_the_batches_that_were_ahead_anew(project, monkeypatch):
    settings = (*SPLIT, "rollout.max_staleness=2")
    whole, update = project.run(*settings), Trainer.update

    def failing(self, *arguments):
        if 4 in arguments:
            raise OSError("the trainer fails")
        return update(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "update", failing)
        broken = project.run(*settings, expect=1)
    assert len(broken.metrics) == 3
    broken.resume()
    assert tasks(broken) == tasks(whole)


def test_rollouts_that_are_too_old_are_dropped_and_counted(project, monkeypatch):
    sample = BuiltinEngine.sample

    async def lagging(self, prompt, params, *rest):
        result = await sample(self, prompt, params, *rest)
        return replace(result, weights_version=0) if params.seed % 4 == 0 else result

    monkeypatch.setattr(BuiltinEngine, "sample", lagging)
    run = project.run(*SPLIT, "rollout.max_staleness=1")
    old = [r for r in run.rollouts("train") if r["weights_version"] < r["step"] - 2]
    assert 0 < len(old) == sum(line["stale_dropped"] for line in run.metrics)
    assert {r["advantage"] for r in old} == {None}
    assert "older than rollout.max_staleness" in run.result.stderr


def test_batches_that_overlap_share_the_concurrency(project, monkeypatch):
    sample, under_way, most = BuiltinEngine.sample, set(), []

    async def counting(self, prompt, params, *rest):
        under_way.add(params.seed)
        most.append(len(under_way))
        try:
            return await sample(self, prompt, params, *rest)
        finally:
            under_way.remove(params.seed)

    monkeypatch.setattr(BuiltinEngine, "sample", counting)
    # A large logprob gap would be measured again, with requests that are not episodes.
    gentle = "training.learning_rate=1e-6"
    project.run(*SPLIT, "rollout.max_staleness=2", "rollout.concurrency=12", gentle)
    assert max(most) == 12  # more than a batch, and less than three


def test_a_sampler_that_takes_no_updates_stops_the_run(project, monkeypatch):
    publish = BuiltinEngine.update_weights
    monkeypatch.setattr(BuiltinEngine, "update_weights", lambda self, _, n: publish(self, {}, n))
    run = project.run(*SPLIT, "training.learning_rate=0.03", expect=1)
    assert "the sampler does not compute the trainer's model" in run.summary["error"]
    assert [line["logprob_gap_mean"] > 0.2 for line in run.metrics] == [False, True, True, True]


def test_staleness_does_not_hide_a_sampler_that_takes_no_updates(project, monkeypatch):
    publish = BuiltinEngine.update_weights
    monkeypatch.setattr(BuiltinEngine, "update_weights", lambda self, _, n: publish(self, {}, n))
    run = project.run(*SPLIT, "training.learning_rate=0.03", "rollout.max_staleness=1", expect=1)
    assert "the sampler does not compute the trainer's model" in run.summary["error"]
    assert any(line["staleness_max"] for line in run.metrics[-3:])


def test_neither_rounding_nor_staleness_is_taken_for_wrong_weights(project):
    project.run(*SPLIT, "model.dtype=bfloat16", "rollout.temperature=0.05")
    stale = project.run(*SPLIT, "training.learning_rate=0.03", "rollout.max_staleness=2")
    assert all(line["logprob_gap_mean"] > 0.2 for line in stale.metrics[1:4])
    assert all(line["fresh_logprob_gap"] < 1e-3 for line in stale.metrics[2:5])


@pytest.mark.parametrize("exit_code", [1, 130])
def test_a_step_is_kept_if_the_run_ends_while_it_is_published(project, monkeypatch, exit_code):
    settings = *SPLIT, "training.checkpoint_every=9"
    whole, publish, waited_out = project.run(*settings), BuiltinEngine.update_weights, []

    async def failing(self, weights, version):
        if version == 3 and exit_code == 1:
            raise RunError("the sampler is gone")
        if version == 3:
            asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGINT)
            waited_out.append(await asyncio.sleep(10))
        await publish(self, weights, version)

    with monkeypatch.context() as patch:
        patch.setattr(BuiltinEngine, "update_weights", failing)
        broken = project.run(*settings, expect=exit_code)
    assert not waited_out
    assert (broken.path / "checkpoints/rl/step-000003").is_dir()
    broken.resume()
    assert outcome(broken) == outcome(whole)
