import asyncio

import pytest

from orchestrator.errors import InputError
from orchestrator.records import Task
from tests.graders.building import running

OBJECT = {"type": "object", "required": ["city"]}


def check(grader, gold):
    async def self_test():
        async with running(grader | {"answer": "a"}) as rubric:
            await rubric.self_test(Task("1", {"a": gold}, "rows.jsonl:3"))

    asyncio.run(self_test())


@pytest.mark.parametrize(
    ("grader", "good", "bad"),
    [
        ({"kind": "math"}, "3 + 4 = 7\n#### 7", r"\frac{1}{"),
        ({"kind": "exact"}, " 007 ", "<think>a</think>b"),
        ({"kind": "json", "json_schema": OBJECT}, '{"city": "Oslo"}', '{"town": "Oslo"}'),
        ({"kind": "json", "json_schema": OBJECT}, {"city": "Oslo"}, "Oslo"),
        ({"kind": "json", "json_schema": {"type": "string"}}, "12", 12),
        ({"kind": "regex", "pattern": r"<a>(\d+)</a>"}, "12", "12.5"),
        ({"kind": "regex", "pattern": r"-?\d+"}, -3, "three"),
        ({"kind": "regex", "pattern": r"(?i)answer: (yes|no)$|\((?P<letter>[a-d])\)"}, "B", "E"),
        ({"kind": "regex", "pattern": r"Answer:( [A-D])"}, "B", "b"),
    ],
)
def test_a_gold_answer_must_be_able_to_earn_the_reward(grader, good, bad):
    check(grader, good)
    with pytest.raises(InputError, match=r"rows\.jsonl:3: grader .* the gold answer"):
        check(grader, bad)


@pytest.mark.parametrize(
    "pattern", [r"(?<=#### )\d+", r"(\d+)(?= apples)", r"#\K\d+", r"(?x) = (\d+) # n"]
)
def test_a_pattern_that_looks_around_is_given_the_benefit_of_the_doubt(pattern):
    check({"kind": "regex", "pattern": pattern}, "12")


def test_a_grader_that_rewards_an_empty_reply_is_refused(monkeypatch):
    from orchestrator.graders.exact import ExactGrader
    from orchestrator.records import Grade

    async def generous(self, task, attempt):
        return Grade(1.0)

    monkeypatch.setattr(ExactGrader, "grade", generous)
    with pytest.raises(InputError, match="an empty reply earns a reward"):
        check({"kind": "exact"}, "a")
