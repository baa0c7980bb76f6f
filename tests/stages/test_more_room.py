"""The earlier model's score with more tokens, which a run measures if its gain calls for it."""

import json
import signal
import tomllib
from statistics import fmean

import pytest
import tomli_w

from orchestrator.store.results import ResultFiles
from tests.project import read_lines, rlrun

SETTINGS = ("evaluation.instances=16", "training.steps=1", "training.learning_rate=0.05")


def reward_training(project):
    """A reply within the limit earns 1 once a step has been trained. A longer one earns a half."""
    (project.folder / "rewards.py").write_text(
        "from pathlib import Path\n"
        "def score(completions, completion_ids, **columns):\n"
        f"    is_trained = any(Path({str(project.folder)!r}).glob('run-*/metrics.jsonl'))\n"
        "    return [0.5 if len(ids) > 4 else is_trained + sum(ids) % 7 / 100 for ids in completion_ids]\n"
    )


def assert_measured_on_the_earlier_weights(run):
    def tokens(rollouts):
        return {(r["task_id"], r["sample"]): r["segments"][0]["response_token_ids"] for r in rollouts}  # fmt: skip

    first = [each for each in run.rollouts("eval") if each["step"] == 0]
    cut_off = tokens(each for each in first if each["stop_reason"] == "length")
    again = tokens(run.rollouts("more_room"))
    assert {key: ids[:4] for key, ids in again.items()} == cut_off
    assert max(map(len, again.values())) == 16
    rewards = {(r["task_id"], r["sample"]): r["grade"]["reward"] for r in first + run.rollouts("more_room")}  # fmt: skip
    more_room = run.summary["gain_details"]["more_room"]
    assert more_room["before"] == pytest.approx(sum(rewards.values()) / len(rewards))
    assert (more_room["max_new_tokens"], more_room["sampled"]) == (16, len(cut_off))
    return len(cut_off)


def test_only_the_cut_off_replies_are_sampled_again_even_after_an_interruption(
    project, monkeypatch
):
    reward_training(project)
    sampled = "evaluation.samples=4", "evaluation.temperature=1.0"
    with monkeypatch.context() as patch:
        patch.setattr(ResultFiles, "add_more_room", lambda *_: signal.default_int_handler(0, None))
        run = project.run(*SETTINGS, *sampled, expect=130)
    assert run.summary["gain_details"]["needs_more_room"]
    evaluations = read_lines(run.path / "evaluations.jsonl")
    assert "With more room (16 tokens a reply), the model at step 0" in run.resume().stdout
    assert assert_measured_on_the_earlier_weights(run) < 64
    assert read_lines(run.path / "evaluations.jsonl") == evaluations
    assert len(evaluations) == 2
    page = (run.path / "report.html").read_text()
    assert "Gold (answer):" in page
    assert " · score " in page


@pytest.mark.slow
def test_a_run_that_cannot_measure_it_gives_a_command_that_does(project):
    reward_training(project)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ResultFiles, "add_more_room", lambda *_: 1 / 0)
        run = project.run(*SETTINGS)
    assert "with more room could not be measured" in run.result.stderr
    _, *words = run.summary["gain_details"]["more_room_command"].split()
    rlrun(*(w.replace("RUN", str(run.path)) for w in words), "--run-dir", project.folder / "again")
    (score,) = json.loads((project.folder / "again/summary.json").read_text())["evaluations"]
    run.resume("--set", "training.steps=2")
    assert score["mean_reward"] == pytest.approx(run.summary["gain_details"]["more_room"]["before"])


def test_nothing_is_sampled_again_without_a_gain(project):
    project.reward("return 0.5")
    run = project.run(*SETTINGS)
    assert run.summary["evaluations"][0]["truncated_rate"] > 0.5
    assert not (run.path / "rollouts/more_room").exists()


GAME = """
from pathlib import Path

class Game:
    def __init__(self, seed):
        self.seed, self.moves = seed, []
    def prepare(self):
        return f"go {self.seed}"
    def advance(self, turn):
        self.moves.append(turn.text)
        return "next", 0, len(self.moves) == (4 if self.seed % 2 else 1)
    def grade(self, messages):
        is_trained = any(Path(FOLDER).glob("run-*/metrics.jsonl"))
        lead = len("".join(self.moves)) / 1000
        return {"a": is_trained + lead, "b": is_trained - lead}
"""


def test_each_seat_of_an_episode_of_several_turns_gets_more_room(project):
    (project.folder / "game.py").write_text(GAME.replace("FOLDER", repr(str(project.folder))))
    config = tomllib.loads(project.config.read_text())
    config["environment"] = {"kind": "python", "factory": "./game.py:Game", "seats": ["a", "b"]}
    project.config.write_text(tomli_w.dumps(config))
    sampled = "evaluation={instances=8, samples=2, temperature=1.0}"
    run = project.run(sampled, "training.steps=1", "rollout.max_new_tokens=2")

    def by_episode(rollouts):
        return {(r["task_id"], r["sample"], r["seat"]): r for r in rollouts if r["step"] == 0}

    first, again = by_episode(run.rollouts("eval")), by_episode(run.rollouts("more_room"))
    cut_off = {k for k, r in first.items() if any(t["finish_reason"] == "length" for t in r["turns"])}  # fmt: skip
    assert set(again) == cut_off < set(first)
    rewards = [each["grade"]["reward"] for each in (first | again).values()]
    summary = run.summary
    assert summary["gain_details"]["more_room"]["before"] == pytest.approx(fmean(rewards))
    assert sum(summary["gain_sources"].values()) == pytest.approx(summary["improvement"]["delta"])
