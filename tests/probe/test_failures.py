"""The findings about replies that got no proper score, although no code raised."""

from types import SimpleNamespace

import pytest

from orchestrator.probe.failures import report_failures
from orchestrator.probe.stage import Sample, StageProbe
from orchestrator.records import Grade, Group
from tests import tiny

FAILED, LOST = Grade.failed("it took too long"), Grade.error("the judge is down")


@pytest.mark.parametrize(
    ("grade", "count", "expected"),
    [
        (FAILED, 1, {}),
        (FAILED, 4, {"failed_replies": False}),
        (FAILED, 20, {"failed_replies": True}),
        (LOST, 1, {"grader_errors": False}),
    ],
)
def test_failures_stop_a_run_only_if_no_reply_has_a_score(grade, count, expected):
    rollouts = [tiny.rollout([0], [7]) for _ in range(20)]
    for each in rollouts[:count]:
        each.grade = grade
    resources = SimpleNamespace(resolved=SimpleNamespace(written_key=str))
    stage = StageProbe(SimpleNamespace(stage="rl"), resources, True, True)
    sample = Sample(SimpleNamespace(name="tasks"), None, None, 20, groups=[Group(rollouts)])

    report_failures(stage, sample)

    assert {each.kind: each.stops for each in stage.findings} == expected
    assert all(grade.detail in each.evidence for each in stage.findings)
