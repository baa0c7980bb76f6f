"""Self-play on a tiny model, in the game of the `self-play` example."""

import re
from collections import Counter, defaultdict

import pytest
import torch

from tests import tiny
from tests.project import ROOT, Run, rlrun

pytestmark = pytest.mark.soak

SETTINGS = (
    "environment.options={rules=''}",  # the model reads no English
    "rollout.prompts_per_step=8",
    "rollout.max_new_tokens=1",
    "training.steps=40",
    "training.learning_rate=3e-3",
    "evaluation.instances=200",
)


def moves_by_pile(rollouts):
    moves = defaultdict(Counter)
    for rollout in rollouts:
        for turn in rollout["turns"]:
            question = rollout["messages"][turn["context_start"]]["content"]
            moves[int(re.search(r"\d+$", question)[0])][turn["text"]] += 1
    return {pile: moves[pile].most_common(1)[0][0] for pile in sorted(moves)}


def save_random_player(folder):
    """It names one of the three moves at random, so what it gains is strategy and not format."""
    policy = tiny.model("phi", initializer_range=0.05, num_hidden_layers=1)
    with torch.no_grad():
        policy.lm_head.bias[[tiny.VOCABULARY.index(move) for move in "123"]] = 8.0
    policy.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def train(folder, seed, *settings):
    model = save_random_player(folder / "model")
    keys = (f"model.base={model}", f"seed={seed}", *SETTINGS, *settings)
    flags = [part for key in keys for part in ("--set", key)]
    config = ROOT / "configs/self-play/config.toml"
    result = rlrun("launch", config, "--run-dir", folder / "run", *flags)
    assert result.exit_code == 0, result.output
    run = Run(folder / "run")
    last = [each for each in run.rollouts("eval") if each["step"] == len(run.metrics)]
    print(*result.output.splitlines()[-12:], sep="\n")
    print("The commonest move for each pile:", moves_by_pile(last))
    return run


@pytest.mark.parametrize("seed", [0, 1])
def test_self_play_raises_the_win_rate_against_a_random_player(tmp_path, seed):
    run = train(tmp_path, seed)
    assert {line["reward_mean"] for line in run.metrics} == {0}
    win_rate = run.summary["improvement"]["by_seat"][0]
    assert win_rate["metric"] == "win_rate"
    assert win_rate["ci95"][0] > 0
    assert run.summary["verdict"] == "better"
    # Greedy decoding makes the starting model worse than random, so that alone is a low bar.
    assert run.summary["evaluations"][-1]["by_seat"][0]["ci95"][0] > 0.5
