"""Self-play on a tiny model, in the game of the `self-play` example."""

import re
from collections import Counter, defaultdict

import pytest

from tests import tiny
from tests.project import ROOT, Run, rlrun

pytestmark = pytest.mark.soak

SETTINGS = (
    "rollout.prompts_per_step=4",
    "rollout.group_size=16",
    "training.steps=80",
    "training.learning_rate=3e-3",
    "evaluation.instances=256",
)


def moves_by_pile(rollouts):
    moves = defaultdict(Counter)
    for rollout in rollouts:
        for turn in rollout["turns"]:
            question = rollout["messages"][turn["context_start"]]["content"]
            moves[int(re.search(r"\d+$", question)[0])][turn["text"]] += 1
    return {pile: moves[pile].most_common(1)[0][0] for pile in sorted(moves)}


def train(folder, seed, *settings):
    model = tiny.save(folder / "model", initializer_range=0.05, num_hidden_layers=1)
    keys = (f"model.base={model}", f"seed={seed}", *SETTINGS, *settings)
    flags = [part for key in keys for part in ("--set", key)]
    config = ROOT / "configs/self-play/config.toml"
    result = rlrun("launch", config, "--run-dir", folder / "run", *flags)
    assert result.exit_code == 0, result.output
    run = Run(folder / "run")
    last = [each for each in run.rollouts("eval") if each["step"] == len(run.metrics)]
    print(result.output[result.output.rindex("on python") - 10 :], moves_by_pile(last))
    return run


@pytest.mark.parametrize("seed", [0, 1])
def test_self_play_raises_the_win_rate_against_a_random_player(tmp_path, seed):
    run = train(tmp_path, seed)
    assert {line["reward_mean"] for line in run.metrics} == {0}
    win_rate = run.summary["improvement"]["by_seat"][0]
    assert win_rate["metric"] == "win_rate"
    assert win_rate["ci95"][0] > 0
    assert run.summary["verdict"] == "better"
