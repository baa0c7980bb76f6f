import pytest

from orchestrator.reporting.summary import summarize
from tests.configs import MINIMAL, write
from tests.project import rlrun
from tests.reporting.synthetic import FAILS, OUTAGE, graded_run

NONE, ALL = [0] * 40, [1] * 40
GAMED = {"format": NONE, "correct": ALL}, {"format": ALL, "correct": NONE}


def gates(tmp_path, gate, *scores, **options):
    run = graded_run(tmp_path / "run", *({"sums": each} for each in scores), gate=gate, **options)
    return summarize(run.folder)


def test_each_of_several_gates_is_judged_and_may_name_a_grader(tmp_path):
    written = [{"min_reward": 0.9}, {"grader": "correct", "min_reward": 0.5}, {"grader": "format", "min_improvement": 0.5}]  # fmt: skip
    summary = gates(tmp_path, written, *GAMED)
    assert [each["passed"] for each in summary["gates"]] == [True, False, True]
    assert summary["gate"] == summary["gates"][1]
    said = rlrun("status", tmp_path / "run").stdout
    assert "the grader correct on sums failed: mean score 0 is below min_reward 0.5" in said


def test_a_penalty_improves_by_falling_and_can_have_a_ceiling(tmp_path):
    conditions = ("correct", "min_improvement"), ("correct", "max_reward"), ("format", "max_reward")
    written = [{"grader": grader, key: 0.5} for grader, key in conditions]
    summary = gates(tmp_path, written, *GAMED, weights={"format": 1, "correct": -1})
    assert [each["passed"] for each in summary["gates"]] == [True, True, False]


@pytest.mark.parametrize(
    ("gate", "before", "after", "overlap", "words"),
    [
        ({"min_reward": 0.99}, NONE, [OUTAGE, *ALL[1:]], None, "0.975, in the worst case for 1 unscored"),
        ({"min_improvement": 0.4, "max_error_rate": 1.0}, NONE, [OUTAGE, 1] * 20, None, "below min_improvement"),
        ({"min_reward": -0.5}, [-1, -3] * 20, [FAILS] * 39 + [-0.1], None, "below min_reward"),
        ({"min_reward": 0.4}, NONE, ALL[:20] + NONE[20:], range(20), "on the tasks never trained on"),
        ({"min_improvement": 0.1}, NONE, ALL, range(40), "every task of the set was also trained on"),
        ({"grader": "maht", "min_reward": 0.0}, NONE, ALL, None, "did you mean `math`"),
    ],
)  # fmt: skip
def test_a_gate_is_not_won_by_what_was_not_measured(tmp_path, gate, before, after, overlap, words):
    summary = gates(tmp_path, gate, {"math": before}, {"math": after}, overlap=overlap and {"sums": overlap})  # fmt: skip
    (failure,) = summary["gate"]["failures"]
    assert words in failure


def test_an_improvement_that_was_never_measured_is_not_said_to_pass(tmp_path):
    written = [{"min_improvement": 0.5}, {"min_improvement": 0.5, "min_reward": 0.0}]
    (gate,) = gates(tmp_path, written, {"math": NONE})["gates"]
    assert (gate["passed"], gate["not_judged"]) == (True, ["min_improvement"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[evaluation.gate]\ngrader = "maht"\nmin_reward = 1', "evaluation.gate.grader: `arithmetic` has no grader named `maht`; did you mean `math`"),
        ('[[evaluation.gate]]\nmin_reward = 1\n[[evaluation.gate]]\nset = "arithmetic"', "evaluation.gate.1: has no condition"),
        ("[[evaluation.gate]]\nmin_rewrd = 1", "did you mean `min_reward`"),
        ('[[stages]]\nkind = "rl"\n[[stages.evaluation.gate]]\ngrader = "x"\nmin_reward = 1', "stages.0.evaluation.gate.0.grader"),
        ("[evaluation]\ngate = 3", "should be a table"),
    ],
)  # fmt: skip
def test_a_faulty_gate_is_refused_at_validation(tmp_path, text, words):
    result = rlrun("validate", write(tmp_path / "c.toml", MINIMAL, text))
    assert (result.exit_code, words in result.output) == (2, True), result.output
