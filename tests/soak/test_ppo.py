"""PPO against TRL's own trainer, and on a real model. The learning test prints what it learned."""

import os
import subprocess
import sys
from itertools import chain, pairwise
from pathlib import Path
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM

from orchestrator.algorithms.critic import ValueLoss, gae, whitened
from orchestrator.bundled import CONFIGS
from orchestrator.training.datum import MicroBatch, Totals
from tests.project import read_lines
from tests.soak.launching import measured_launch
from tests.soak.peers import peer_source
from tests.tiny import plain_logprobs

pytestmark = pytest.mark.soak

LAST_TRL_WITH_PPO = "1.12.0"


@pytest.fixture(scope="module")
def trl(tmp_path_factory, tiny_model):
    source, output = peer_source("trl", LAST_TRL_WITH_PPO), tmp_path_factory.mktemp("trl") / "run"
    variables = {"PYTHONPATH": str(source), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("trl_ppo.py"), tiny_model, output],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    run = torch.load(output)
    assert Path(run["file"]).is_relative_to(source)
    return run


def test_the_value_loss_and_its_gradient_equal_trls(trl):
    assert any(0 < update["vf_clipfrac"] < 1 for update in trl["updates"])
    for update in trl["updates"]:
        mask = ~update["padding_mask_p1"][update["micro_batch_inds"]]
        assert not mask.all()
        values = update["vpred"].clone().requires_grad_()
        fields = {"old_values": update["mb_values"], "returns": update["mb_return"]}
        totals = Totals(len(mask), int(mask.sum()))
        loss, stats = ValueLoss(trl["cliprange_value"])(MicroBatch(values, mask, fields), totals)
        loss.backward()
        torch.testing.assert_close(loss.detach(), update["vf_loss"], rtol=1e-6, atol=0)
        torch.testing.assert_close(values.grad, update["gradient"], rtol=1e-6, atol=1e-9)
        torch.testing.assert_close(stats["clipped_tokens"] / totals.tokens, update["vf_clipfrac"])


def test_the_returns_and_the_whitened_advantages_equal_trls(trl):
    """TRL puts the reward on one more position after a reply's end, which is not whitened."""
    for update in trl["updates"]:
        rows = []
        for row, is_kept in enumerate(~update["padding_mask_p1"]):
            rewards, values = (update[key][row][is_kept] for key in ("rewards", "values"))
            own = gae(rewards.tolist(), values.tolist(), trl["gamma"], trl["lam"])
            torch.testing.assert_close(torch.tensor(own) + values, update["returns"][row][is_kept])
            rows.append(own[: int((~update["padding_mask"][row]).sum())])
        ours = torch.tensor([each for row in whitened(rows) for each in row])
        torch.testing.assert_close(ours, update["advantages"][~update["padding_mask"]])


def describe(rollouts, base):
    """Fluency is measured by the model that PPO began with."""
    replies = [rollout["segments"][0]["response_token_ids"] for rollout in rollouts]
    prompts = [rollout["segments"][0]["prompt_token_ids"] for rollout in rollouts]
    with torch.no_grad():
        own = [plain_logprobs(base, *pair) for pair in zip(prompts, replies, strict=True)]
    sampled = [sum(rollout["segments"][0]["logprobs"]) for rollout in rollouts]
    bigrams = [list(pairwise(reply)) for reply in replies]
    return {
        "score": fmean(rollout["grade"]["reward"] for rollout in rollouts),
        "tokens": fmean(map(len, replies)),
        "perplexity": float(torch.cat(own).mean().neg().exp()),
        "KL a reply": fmean(sampled) - fmean(float(each.sum()) for each in own),
        "repeated bigrams": 1 - sum(len(set(each)) for each in bigrams) / sum(map(len, bigrams)),
        "distinct bigrams": len(set(chain(*bigrams))) / sum(map(len, bigrams)),
    }


@pytest.mark.parametrize("seed", [0, 1])
def test_ppo_makes_reviews_positive(seed, tmp_path):
    run, _ = measured_launch(CONFIGS / "ppo.toml", tmp_path / "run", "--set", f"seed={seed}")
    print(run.summary["improvement"])
    for key in ("reward_mean", "value_loss", "explained_variance"):
        print(key, [round(line[key], 2) for line in run.metrics])
    base = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    figures = []
    for file in sorted((run.path / "rollouts" / "eval").rglob("*.jsonl")):
        rollouts = read_lines(file)
        figures.append(describe(rollouts, base))
        print(figures[-1])
        for rollout in rollouts[:12]:
            print(repr("".join(message["content"] for message in rollout["messages"])))
    before, after = figures
    assert run.summary["improvement"]["ci95"][0] > 0
    assert after["repeated bigrams"] < before["repeated bigrams"] + 0.1
    assert max(line["logprob_gap_max"] for line in run.metrics) < 1e-2
