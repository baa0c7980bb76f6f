"""Real runs explain their gain."""

import math

import pytest

from orchestrator.bundled import CONFIGS
from orchestrator.reporting.text import result_lines, verdict_lines
from tests.soak.launching import measured_launch
from tests.stages.test_more_room import (
    SETTINGS,
    assert_measured_on_the_earlier_weights,
    reward_training,
)

pytestmark = pytest.mark.soak


def test_the_gain_on_word_problems_is_from_cut_off_replies_and_subtraction_is_lost(tmp_path):
    run, _ = measured_launch(CONFIGS / "arithmetic.toml", tmp_path / "run", "--set=seed=0")
    summary = run.summary
    print(*result_lines(summary), sep="\n")
    sources, change = summary["gain_sources"], summary["improvement"]
    assert math.fsum(sources.values()) == pytest.approx(change["delta"])
    assert sources["cut_off"] > sources["unreadable"] + sources["wrong"]
    assert summary["gain_details"]["more_room"]["before"] > change["before"]
    assert "came from replies that had been cut off" in (run.path / "report.html").read_text()
    add, subtract = summary["slices"]
    assert add["ci95"][0] > 0 > subtract["ci95"][1]
    assert (summary["verdict"], subtract["is_worse"]) == ("mixed", True)
    assert "the slice operation = subtract" in " ".join(verdict_lines(summary))


@pytest.mark.parametrize("adapter", [(), ("model.lora.rank=4",)])
def test_replicas_measure_the_earlier_model_with_more_room(project, adapter):
    reward_training(project)
    split = "topology={type='single_node_split', cpu_replicas=1}", "rollout.max_prompt_tokens=12"
    assert_measured_on_the_earlier_weights(project.run(*SETTINGS, *split, *adapter))
