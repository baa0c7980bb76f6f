"""Launches and rollouts that are graded in sandboxes."""

import asyncio
import gc

import psutil
import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.environments.coding import CodingConfig
from orchestrator.environments.grading import build_environment
from orchestrator.inference.engine import Sample, SamplingParams
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.sandbox.pool import SandboxPool
from tests import tiny
from tests.configs import MINIMAL, only_fault, write
from tests.project import rlrun, write_lines
from tests.runtime.running import open_files
from tests.sandbox.driving import mounts, remove_isolations

UNIT_TESTS = "environment.graders=[{kind='unit_tests', timeout_s=2}]"


def rows(project, **changes):
    row = {"entry_point": "f", "test": "assert f(1) == 1", "canonical_solution": "    return x"}
    tasks = [row | {"prompt": f"def f(x):\n    y = {n}\n"} for n in range(20)]
    tasks[-1] |= changes
    write_lines(project.folder / "train.jsonl", tasks)


def test_a_launch_grades_in_the_sandbox_and_leaves_nothing(project):
    rows(project)
    before = set(psutil.Process().children())
    run = project.run(UNIT_TESTS)
    grades = [rollout["grade"] for rollout in run.rollouts("train")]
    assert {(grade["reward"], grade["status"]) for grade in grades} == {(0, "ok")}
    assert any("SyntaxError" in grade["detail"] for grade in grades)
    assert set(psutil.Process().children()) <= before


def test_preflight_names_the_row_whose_reference_fails(project):
    rows(project, canonical_solution="    return 2")
    assert (
        "train.jsonl:20: grader `unit_tests`: the solution"
        in project.run(UNIT_TESTS, "evaluation.instances=", expect=2).result.stderr
    )


def test_without_isolation_a_launch_and_grade_refuse_and_the_doctor_says_why(project, monkeypatch):
    rows(project, completion="")
    remove_isolations(monkeypatch)
    monkeypatch.setattr("orchestrator.validation.doctor.TORCH_PROBE", "print(1)")
    assert "apt install bubblewrap" in project.run(UNIT_TESTS, expect=2).result.stderr
    answered = write_lines(
        project.folder / "rows.jsonl", [{"test": "assert f()", "completion": ""}]
    )
    assert rlrun("grade", project.config, answered, "--set", UNIT_TESTS).exit_code == 2
    assert "absent  sandbox" in rlrun("doctor").stdout


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "environment.graders=[{kind='unit_tests'}]",
            "graders.0.tests: no row of the generated tasks has a column `test` or `test_list`",
        ),
        ("environment.graders=[{kind='script', script='gone.py'}]", "there is no file"),
        (
            "environment.graders=[{kind='judge', url='http://localhost:1', rubric='a'}]",
            "graders.0.model: is required",
        ),
        (
            "environment.graders=[{kind='judge', url='http://localhost:1', model='m', rubric='{{'}]",
            "not valid Jinja",
        ),
        ("sandbox.image=x", "only supported when sandbox.backend is container"),
        ("sandbox.backend=container", "sandbox.image: is required"),
        ("sandbox.backend=subprocess", "warning: sandbox.backend: `subprocess` does not isolate"),
    ],
)
def test_validate_checks_graders_and_sandbox(tmp_path, override, message):
    assert message in only_fault(write(tmp_path / "c.toml", MINIMAL), override)


def play(tasks, size, concurrency, graders):
    """An instant engine answers `return n + 2`, which solves one generated task."""
    chat = Renderer(tiny.tokenizer(), {})
    reply = [*chat.encode("return n + 2"), tiny.EOS]

    class Engine:
        async def sample(self, prompt, params, *_):
            return Sample(reply, [0.0] * len(reply), "stop", 0)

    async def run():
        sandboxes = SandboxPool(SandboxConfig())
        environment = build_environment(CodingConfig(kind="coding", graders=graders), sandboxes)
        by_id = {task.id: task for task in (*environment.train_tasks, *environment.eval_tasks)}
        draws = [GroupRequest(environment, by_id[task], seed=n) for n, task in enumerate(tasks)]
        rules = EpisodeLimits(SamplingParams(32, 1.0), 1, 999, timeout_s=600)
        try:
            return await RolloutRunner(TokenChatModel(Engine(), chat), concurrency).run(
                draws, size, rules
            )
        finally:
            await sandboxes.close()

    return asyncio.run(run())


@pytest.mark.parametrize("kind", ["unit_tests", "property"])
def test_generated_tasks_suit_both_function_graders(kind):
    groups = play(["shift-2", "shift-3"], 2, 64, [{"kind": kind}])
    assert [group.rewards for group in groups] == [[1, 1], [0, 0]]


@pytest.mark.slow
@pytest.mark.parametrize("count", [1200, pytest.param(3000, marks=pytest.mark.soak)])
def test_over_1024_rollouts_at_once_all_finish_and_leave_nothing(tmp_path, monkeypatch, count):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    here, pairs = psutil.Process(), count // 20
    children, descriptors, mounted = set(here.children(recursive=True)), open_files(), mounts()
    groups = play(["shift-2", "shift-3"] * pairs, 10, count, [{"kind": "unit_tests"}])
    assert [group.rewards for group in groups] == [[1] * 10, [0] * 10] * pairs
    gc.collect()
    assert set(here.children(recursive=True)) <= children
    assert open_files() <= descriptors
    assert (mounts(), list(tmp_path.iterdir())) == (mounted, [])
