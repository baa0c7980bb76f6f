"""The verdict of real runs, whose graders change their minds once a step has been trained."""

import json

from tests.project import read_lines, rlrun, write_lines

REWARDS = """
from pathlib import Path

def rises(completion):
    return float(any(Path({folder!r}).glob("run-*/metrics.jsonl")))

def falls(completion):
    return 1 - rises(completion)
"""
COMMON = "evaluation.instances=20", "training.steps=1", "stages=[{kind='rl'}, {kind='export'}]"


def grader(project, function, name, weight=1.0):
    (project.folder / "turning.py").write_text(REWARDS.format(folder=str(project.folder)))
    return f"{{kind='python', function='{project.folder}/turning.py:{function}', name='{name}', weight={weight}}}"


def assert_mixed_everywhere(run, name):
    texts = [run.result.stdout, rlrun("status", run.path).stdout]
    texts += [(run.path / file).read_text() for file in ("report.md", "report.html", "exports/export/README.md")]  # fmt: skip
    for text in texts:
        assert "Better on" not in text
        assert any("Mixed" in line and name in line for line in text.splitlines())
    assert run.summary["verdict"] == "mixed"
    assert json.loads(rlrun("status", run.path, "--json").stdout)["verdict"] == "mixed"


def test_a_reward_that_rises_while_a_grader_falls_is_mixed(project):
    graders = grader(project, "rises", "format"), grader(project, "falls", "correct", 0.5)
    run = project.run(*COMMON, f"environment.graders=[{', '.join(graders)}]")
    assert_mixed_everywhere(run, "correct")
    assert 'data-change="better"' not in (run.path / "report.html").read_text()
    last = read_lines(run.path / "evaluations.jsonl")[-1]
    assert list(last["grader_scores"]["correct"].values()) == [[0]] * 20


def test_a_second_set_that_falls_is_mixed(project):
    rows = write_lines(project.folder / "hard.jsonl", [{"prompt": f"{n}"} for n in range(500, 520)])
    hard = f"{{name='hard', data='{rows}', graders=[{grader(project, 'falls', 'kept')}]}}"
    own = f"environment.graders=[{grader(project, 'rises', 'learned')}]"
    assert_mixed_everywhere(project.run(*COMMON, own, f"evaluation.sets=[{hard}]"), "hard")


def test_the_gates_of_a_run_and_of_a_stage_decide_the_exit_code_and_are_saved(project):
    graders = grader(project, "rises", "right"), grader(project, "falls", "rude", -1.0)
    gates = "[{grader='right', min_reward=1.0}, {grader='rude', min_improvement=0.5}]"
    stages = (
        "stages=[{kind='rl', evaluation.gate=[{min_reward=1.0}, {grader='right', max_reward=0.5}]}]"
    )
    own = f"environment.graders=[{', '.join(graders)}]"
    run = project.run(*COMMON, own, f"evaluation.gate={gates}", stages, expect=3)
    assert [gate["passed"] for gate in run.summary["gates"]] == [True, True, True, False]
    assert run.summary["verdict"] == "better"
    run.resume("--force", "--set", "stages.0.evaluation.gate.1.max_reward=1.0")
