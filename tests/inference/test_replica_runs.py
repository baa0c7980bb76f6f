"""Runs that sample from real servers."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import published, tiny_vision
from tests.model_server import rlrun_serve
from tests.staged_runs import LORA, outcome, staged
from tests.stages.test_multi_turn_runs import PYTHON, agent
from tests.tiny import assert_logprobs_reproduce, plain_logprobs

pytestmark = pytest.mark.slow

SPLIT = "topology.type=single_node_split"


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("MKL_NUM_THREADS", "1")
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def rollouts(run):
    return {name: each for name, each in outcome(run).items() if name.startswith("rollouts")}


def test_one_replica_lasts_through_the_stages_and_samples_as_the_driver_would(project):
    settings = staged(project, "kind='sft', DEMOS, batch_size=8", "kind='rl'"), "evaluation.every=1"
    split = project.run(SPLIT, *settings)
    assert rollouts(split) == rollouts(project.run(*settings))
    assert (split.path / "logs/replica-0.log").read_text().count("serving") == 1


@pytest.mark.soak
def test_a_replica_follows_a_multimodal_model_with_added_tokens(project, tmp_path):
    base = published.save(tmp_path / "base", "gemma3", layers=2)
    stages = "[{kind='rl', name='a', model.lora={rank=2, modules_to_save=['norm']}}, {kind='rl', name='b'}]"
    run = project.run(
        SPLIT, f"model.base={base}", "model.added_tokens=['<new>']", f"stages={stages}"
    )
    assert [line["logprob_gap_max"] < 1e-3 < line["grad_norm"] for line in run.metrics] == [
        True
    ] * 4


@pytest.mark.soak
def test_a_replica_is_given_images_the_budget_and_a_trained_tower(project, tmp_path):
    base, rows = tiny_vision.save(tmp_path / "base", "qwen2_5_vl"), tmp_path / "seen.jsonl"
    for number in range(8):
        tiny_vision.picture(number).save(tmp_path / f"{number}.png")
    rows.write_text("\n".join(json.dumps({"prompt": "ab", "image": f"{n}.png"}) for n in range(8)))
    (reward := tmp_path / "reward.py").write_text(
        "def odd(completion):\n    return sum(completion.encode()) % 2\n"
    )
    graders = f"[{{kind='python', function='{reward}:odd'}}]"
    run = project.run(
        SPLIT,
        f"model={{base='{base}', max_pixels=400, train_vision=true}}",
        f"environment={{kind='dataset', train='{rows}', eval='{rows}', images='image', graders={graders}}}",
    )
    assert [line["logprob_gap_max"] < 1e-3 < line["grad_norm"] for line in run.metrics] == [True] * 2  # fmt: skip


def test_an_attached_server_is_given_the_right_weights_whatever_it_held(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "a-test-token")
    flags = "--allow-updates", "--api-key-env", "TOKEN", "--set", "topology.engine=vllm"
    with rlrun_serve(project.model, *flags) as (_, url):
        attached = f"topology={{engine='vllm', url='{url}', api_key_env='TOKEN'}}"
        runs = []
        for settings in (("rollout.temperature=0.7",), LORA):
            runs.append(project.run(attached, *settings))
            assert max(line["logprob_gap_max"] for line in runs[-1].metrics) < 1e-4
        full, adapter = (run.path / "model" for run in runs)
        for model in (project.model, full, adapter, project.model):
            command = "eval", "--model", model
            there = project.run(attached, "rollout.deterministic=true", command=command)
            here = project.run(command=command)
            assert there.rollouts("eval") == here.rollouts("eval")
    assert_logprobs_reproduce(project.model, there.rollouts("eval"))


def test_turns_that_overlap_with_training_begin_on_no_older_adapter_than_they_name(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    ahead = "rollout.max_staleness=2", "rollout.concurrency=6", "rollout.max_turns=3"
    kept = "training={steps=5, learning_rate=3e-3, checkpoint_every=1, keep_checkpoints=9}"
    run = agent(tmp_path).run(SPLIT, PYTHON, *LORA, *ahead, kept)
    assert {line["stale_dropped"] for line in run.metrics} == {0}
    folders = {n: run.path / f"checkpoints/rl/step-{n:06d}" for n in range(1, 5)}
    adapted = {n: AutoModelForCausalLM.from_pretrained(each) for n, each in folders.items()}
    later = [each for each in run.rollouts("train") if each["weights_version"]]
    assert later
    for rollout in later:
        # An update may come while a request waits or samples, but none after the rollout's step.
        possible = range(rollout["weights_version"], rollout["step"])
        if len(possible) == 1:
            assert_logprobs_reproduce(folders[possible[0]], [rollout])
        segment = rollout["segments"][0]
        ids = segment["prompt_token_ids"], segment["response_token_ids"][:1]
        firsts = (plain_logprobs(adapted[version], *ids).item() for version in possible)
        assert min(abs(first - segment["logprobs"][0]) for first in firsts) < 1e-3
