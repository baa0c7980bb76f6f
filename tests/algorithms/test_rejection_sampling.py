"""Which of a task's episodes become rows."""

import json

import pytest

from orchestrator.algorithms.rejection_sampling import (
    Candidate,
    PassRule,
    SeenScores,
    preference_pair,
    select_best,
)
from orchestrator.environments.dataset import DatasetConfig
from orchestrator.records import Grade, Rollout, Segment, Turn
from orchestrator.store.files import fields_of

QUESTION = {"role": "user", "content": "?"}


def assistant(text):
    return {"role": "assistant", "content": text}


def reloaded(rollout):
    return Candidate.from_saved(
        json.loads(json.dumps(Candidate.to_saved(rollout), default=fields_of))
    )


def candidate(text, grade, finish_reason="stop"):
    turn = Turn(text, 1, finish_reason, 0, message=assistant(text))
    return reloaded(Rollout("t", "e", 0, 0, [QUESTION, turn.message], [], [turn], grade, "done", 0))


def function(name, weight=1.0):
    return {"kind": "python", "function": f"rewards:{name}", "weight": weight}


def graded(graders, scores):
    """A candidate for each tuple of the graders' scores, and the rule that they lead to."""
    config, seen, candidates = DatasetConfig(kind="dataset", graders=graders), SeenScores(), []
    for number, own in enumerate(scores):
        parts = list(zip(config.graders, own, strict=True))
        reward = sum(grader.weight * score for grader, score in parts)
        grade = Grade(reward, components={grader.name: score for grader, score in parts})
        candidates.append(candidate(str(number), grade))
        seen.add(candidates[-1])
    return candidates, PassRule.inferred(config, seen)


MATH, LENGTH, FORMAT = {"kind": "math"}, {"kind": "length", "max": 9}, {"kind": "regex", "pattern": "a"}  # fmt: skip
REWARD_MODEL = {"kind": "reward_model", "model": "org/model"}


@pytest.mark.parametrize(
    ("graders", "scores", "kept"),
    [
        pytest.param([MATH, FORMAT], [(0, 1), (0, 0)], "", id="a bonus lifts a wrong reply to 1"),
        pytest.param([MATH, LENGTH | {"weight": -0.5}], [(1, 0.9), (0, 0), (1, 0.2)], "20", id="a penalty keeps right ones below 1"),
        pytest.param([{"kind": "unit_tests"}], [(0.1,), (0.3,), (0.6,), (0.9,)], "", id="partial credit"),
        pytest.param([REWARD_MODEL], [(-3,), (-1.5,), (-2,)], "120", id="signed scores"),
        pytest.param([MATH, REWARD_MODEL], [(0, 9), (1, -4)], "1", id="a reward model beside a check"),
        pytest.param([function("f")], [(0,), (0.1,)], "", id="marks for format alone"),
        pytest.param([function("f")], [(-1,), (0.1,), (0.5,), (1,)], "3", id="marks up to 1"),
        pytest.param([function("right"), function("tidy", 0.2)], [(0, 1), (0, 0)], "", id="a function that never passed"),
        pytest.param([function("right"), function("tidy")], [(2, 0), (0, 0)], "0", id="a lesser function that never passed"),
        pytest.param([function("right"), function("short")], [(0, 0.2), (0, 0.4), (0, 0.6), (0, 0.8)], "", id="a continuous bonus"),
        pytest.param([function("f", 0.5)], [(0,), (1,)], "1", id="a small weight"),
        pytest.param([function("f")], [(-0.2,), (-0.1,), (0.8,), (0.9,)], "32", id="a check less a penalty"),
        pytest.param([function("f")], [(-9,), (-7,), (-3,), (-2,)], "32", id="a function with signed scores"),
        pytest.param([function("f")], [(0,), (0.05,), (1,), (1.1,), (2,), (2.05,)], "54", id="marks for format and answer, with a bonus"),
        pytest.param([function("f")], [(n / 3,) for n in range(6)], "543210", id="a continuous score is best-of-n"),
    ],
)  # fmt: skip
def test_by_default_no_wrong_reply_is_kept_for_being_the_least_bad(graders, scores, kept):
    candidates, rule = graded(graders, scores)
    best = select_best(candidates, rule, keep=None, allows_cut_off=False)
    assert "".join(each.rollout.turns[0].text for each in best.kept) == kept
    assert best.dropped == ["below_pass"] * (len(scores) - len(kept))


def test_replies_without_a_score_of_their_own_are_neither_kept_nor_rejected():
    candidates = [
        candidate("outage", Grade.error("down")),
        candidate("failed", Grade(-9.0, "failed")),
        candidate("skipped", Grade(-9.0, is_skipped=True)),
        candidate("cut", Grade(5.0), "length"),
        candidate("good", Grade(-1.0)),
        candidate("good ", Grade(-3.0)),
        candidate("worse", Grade(-2.0)),
    ]
    best = select_best(candidates, PassRule(), keep=1, allows_cut_off=False)
    assert best.kept == [candidates[4]]
    assert sorted(best.dropped) == [
        "cut_off",
        "duplicate",
        "failed",
        "outage",
        "skipped",
        "surplus",
    ]
    pair = preference_pair(best.kept[0], candidates, PassRule(), min_gap=None)
    assert (pair["chosen"], pair["rejected"]) == ([assistant("good")], [assistant("worse")])
    assert preference_pair(best.kept[0], candidates, PassRule(), min_gap=1.5) is None


def test_two_right_replies_make_a_pair_only_if_a_gap_is_asked_for():
    candidates, rule = graded([MATH, LENGTH], [(1, 1), (1, 0.9)])
    assert preference_pair(candidates[0], candidates, rule, min_gap=None) is None
    assert preference_pair(candidates[0], candidates, rule, min_gap=0.1)["rejected_reward"] == 1.9


def test_only_sampled_replies_are_learned_even_if_a_context_repeats_them():
    same, last = assistant("same"), assistant("last")
    messages = [QUESTION, same, QUESTION, same, QUESTION, same, QUESTION, last, QUESTION]
    turns = [
        Turn("same", 1, "stop", 0, message=same),
        Turn("last", 2, "stop", 0, context_start=4, message=last),
    ]
    segments = [Segment([0], [7], [1], [0.0]), Segment([0], [8, 9], [1, 1], [0.0, 0.0])]
    episode = reloaded(Rollout("t", "e", 0, 0, messages, segments, turns, Grade(1.0), "done", 0))
    shown = same | {"weight": 0}
    assert episode.conversations == [
        {"messages": [QUESTION, shown, QUESTION, same], "sampled_token_ids": [[7]]},
        {"messages": [QUESTION, shown, QUESTION, last], "sampled_token_ids": [[8, 9]]},
    ]


def test_tokens_that_spell_a_secret_are_not_saved(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", secret := "sk-0123456789abcdefghij")
    turn = Turn(secret, 1, "stop", 0, message=assistant(secret))
    segments = [Segment([0], [7], [1], [0.0])]
    rollout = Rollout("t", "e", 0, 0, [QUESTION, turn.message], segments, [turn], Grade(1.0), "done", 0)  # fmt: skip
    assert Candidate.to_saved(rollout)["segments"] == []
