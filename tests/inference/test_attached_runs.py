"""Runs through vLLM's client. The server is in a thread of this process, to be quick."""

import asyncio
import threading
from contextlib import AsyncExitStack
from unittest.mock import AsyncMock

import pytest
import torch

from orchestrator.errors import RunError
from orchestrator.inference.pool import InferencePool
from orchestrator.store.results import ResultFiles
from tests import tiny
from tests.inference.over_http import KEY, server_of
from tests.staged_runs import LORA, stopped
from tests.stages import test_more_room as more_room


@pytest.fixture
def served():
    return tiny.model()


@pytest.fixture
def attached(served, monkeypatch):
    """The override that makes a run sample from it."""
    monkeypatch.setenv("TOKEN", KEY)
    loop, ending = asyncio.new_event_loop(), AsyncExitStack()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def run(work):
        return asyncio.run_coroutine_threadsafe(work, loop).result(60)

    url = run(ending.enter_async_context(server_of(served)))
    yield f"topology={{engine='vllm', url='{url}', api_key_env='TOKEN'}}"
    run(ending.aclose())
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.mark.slow
def test_a_resumed_adapter_is_in_the_server_for_the_first_rollout(project, attached):
    training = "training={steps=4, learning_rate=1e-2, checkpoint_every=2}"
    settings = *LORA, training, "algorithm.kl_coef=0.1"
    run = stopped(project, "rl", 3, attached, *settings)
    run.resume()
    third = [r for r in run.rollouts("train") if r["step"] == 3]
    assert {r["weights_version"] for r in third} == {2}
    tiny.assert_logprobs_reproduce(run.path / "checkpoints/rl/step-000002", third)
    expected = [line["kl"] for line in project.run(*settings).metrics]
    assert expected[2] > 1e-3
    assert [line["kl"] for line in run.metrics] == pytest.approx(expected, abs=1e-4)


def test_rows_are_generated_through_vllms_client_with_the_latest_weights(project, attached):
    generate = "{kind='generate', tasks=3, keep_cut_off=true, min_reward=0}"
    sft = "{kind='sft', data='stage:generate', training={steps=1}}"
    run = project.run(attached, "evaluation.instances=1", f"stages=[{generate}, {sft}, {generate}]")
    samples = run.rollouts("generate")
    for stage, weights in (("generate", project.model), ("generate-2", run.path / "model")):
        own = [each for each in samples if each["stage"] == stage]
        assert len(own) == 12
        tiny.assert_logprobs_reproduce(weights, own)


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [(), LORA])
def test_the_earlier_weights_get_more_room_on_the_server(project, attached, served, adapter):
    more_room.reward_training(project)
    base = served.model.norm.weight.clone()
    stages = "stages=[{kind='rl', name='one'}, {kind='rl', name='two'}]"
    run = project.run(attached, *more_room.SETTINGS, stages, *adapter)
    more_room.assert_measured_on_the_earlier_weights(run)
    tiny.assert_logprobs_reproduce(project.model, run.rollouts("more_room")[:2])
    assert adapter or not torch.equal(served.model.norm.weight, base)


@pytest.mark.slow
def test_a_server_that_is_lost_after_the_last_evaluation_fails_no_run(
    project, attached, monkeypatch
):
    def lose_server(*_):
        monkeypatch.setattr(InferencePool, "engine", AsyncMock(side_effect=RunError("it is gone")))

    more_room.reward_training(project)
    monkeypatch.setattr(ResultFiles, "add_more_room", lose_server)
    run = project.run(attached, *more_room.SETTINGS)
    assert "the server may still have the earlier weights" in run.result.stderr
    assert run.summary["verdict"] == "better"


def test_a_server_out_of_memory_names_the_job_and_the_remedy(project, attached, served):
    def too_much(*_):
        if (project.folder / "run-1/metrics.jsonl").exists():
            torch.empty(2**60, dtype=torch.uint8)

    served.get_input_embeddings().register_forward_pre_hook(too_much)
    run = project.run(attached, expect=1)
    assert run.summary["error"] == "out of memory in rl while sampling; lower rollout.concurrency"
