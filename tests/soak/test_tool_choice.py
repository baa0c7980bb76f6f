"""A real model learns from RL which tool to call, with the shipped config."""

from statistics import fmean

import pytest

from orchestrator.bundled import CONFIGS
from tests.configs import write
from tests.soak.launching import measured_launch

pytestmark = pytest.mark.soak

EXAMPLE = CONFIGS / "tool-choice"
# The model sees the same three tools, but every result is another number.
BROKEN_TOOLS = '''
def phone(name: str) -> str:
    """A phone number."""
    return "1000"

def room(name: str) -> str:
    """A room number."""
    return "1000"

def salary(name: str) -> str:
    """A weekly salary."""
    return "1000"
'''
WITH_CONTROLS = f"""
extends = '{EXAMPLE}/config.toml'

[[evaluation.sets]]
name = "broken"
data = '{EXAMPLE}/directory.py:held_out'
instances = 24
tools = ["./broken.py:phone", "./broken.py:room", "./broken.py:salary"]

[[evaluation.sets]]
name = "removed"
data = '{EXAMPLE}/directory.py:held_out'
instances = 24
tools = []
"""


def before_and_after_rl(run, name):
    by_step = {}
    for rollout in run.rollouts(f"eval/{name}"):
        by_step.setdefault(rollout["step"], []).append(rollout["grade"]["components"])
    _, before, after = (
        {grader: fmean(each[grader] for each in scores) for grader in scores[0]}
        for _, scores in sorted(by_step.items())
    )
    for grader in before:
        print(f"{name}, {grader}: {before[grader]:.3f} to {after[grader]:.3f}")
    return before, after


@pytest.mark.parametrize("seed", [0, 1])
def test_rl_gains_over_its_warm_up_by_calling_the_right_tool(seed, tmp_path):
    write(tmp_path / "broken.py", BROKEN_TOOLS)
    write(tmp_path / "config.toml", WITH_CONTROLS)
    run, _ = measured_launch(tmp_path / "config.toml", tmp_path / "run", "--set", f"seed={seed}")
    before, after = before_and_after_rl(run, "dataset")
    controls = [before_and_after_rl(run, name) for name in ("broken", "removed")]
    gain = run.summary["stages"][1]["improvement"]
    print(f"RL: {gain['delta']:+.3f} ({gain['ci95'][0]:+.3f} to {gain['ci95'][1]:+.3f})")

    assert gain["ci95"][0] > 0
    assert after["valid_call"] > before["valid_call"]
    assert after["right_call"] > before["right_call"]
    # Any one tool is right for a third of the questions, so always calling it would not pass.
    assert after["exact"] > 0.5
    assert [scores["exact"] for control in controls for scores in control] == [0] * 4
    assert max(line["logprob_gap_max"] or 0 for line in run.metrics) < 1e-3
