"""Turn credit against episode credit, on a task of many turns that each have their own reward."""

from statistics import fmean, stdev

import pytest
import tomli_w

from tests import tiny
from tests.project import Project

pytestmark = pytest.mark.soak

SEEDS = range(5)
T_975 = 2.776  # for four degrees of freedom
TURNS = 8
CIPHER = f"""
import random

LETTERS, DIGITS = set("abcdefghijklm"), set("0123456789")
KEY = dict(zip("wxyz", [LETTERS, DIGITS, DIGITS, LETTERS]))


class Cipher:
    def __init__(self, seed):
        self.letters = random.Random(seed).choices(list(KEY), k={TURNS})

    def prepare(self):
        return self.letters[0]

    def advance(self, turn):
        reward = (turn.text in KEY[self.letters.pop(0)]) / {TURNS}
        if not self.letters:
            return None, reward, True
        return dict(observation=self.letters[0], reward=reward, reset=True)
"""
METHODS = {
    "episode": {},
    "turn": {"credit": "turn"},
    "turn, discount 0.5": {"credit": "turn", "discount": 0.5},
}


def test_turn_credit_learns_more_from_the_same_rollouts(tmp_path):
    project = Project(
        tmp_path, tiny.save(tmp_path / "model", initializer_range=0.02, num_hidden_layers=1)
    )
    (tmp_path / "cipher.py").write_text(CIPHER)
    settings = {
        "model": {"base": str(project.model)},
        "environment": {"kind": "python", "factory": "./cipher.py:Cipher"},
        "rollout": {"prompts_per_step": 2, "max_turns": TURNS, "max_new_tokens": 1},
        "training": {"steps": 30, "learning_rate": 1e-2},
        "evaluation": {"instances": 32, "temperature": 1.0},
    }
    scores = {name: [] for name in METHODS}
    for name, algorithm in METHODS.items():
        project.config.write_text(tomli_w.dumps(settings | {"algorithm": algorithm}))
        for seed in SEEDS:
            run = project.run(f"seed={seed}")
            scores[name].append(run.summary["evaluations"][-1]["mean_reward"])
        print(f"{name}: held-out reward {' '.join(f'{each:.3f}' for each in scores[name])}")

    lows = []
    for name in list(METHODS)[1:]:
        gains = [a - b for a, b in zip(scores[name], scores["episode"], strict=True)]
        mean, margin = fmean(gains), T_975 * stdev(gains) / len(gains) ** 0.5
        print(f"{name} less episode: {mean:+.3f} ({mean - margin:+.3f} to {mean + margin:+.3f})")
        lows.append(mean - margin)
    assert min(lows) > 0
