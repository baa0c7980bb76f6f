"""Whole commands with the bare `backend = "prime"`, against the stand-in."""

import asyncio
import json
import signal

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.sandbox.requirements.own_pytest import copy_pytest
from tests.configs import write
from tests.docs.conftest import talker  # noqa: F401
from tests.environments import test_harbor_forgeries as forgeries
from tests.environments.harboring import task_folder, with_environment
from tests.environments.shelling import play
from tests.integrations.prime.server import IMAGE, KEY, running
from tests.project import Project, rlrun, write_lines
from tests.sandbox.driving import PATIENCE_S, Sleeper, bursting, eventually
from tests.sandbox.machine import IS_ROOT

pytestmark = pytest.mark.soak
TABLE = '[sandbox]\nbackend = "prime"\n'
TEST = "from calc import add\ndef test_add(): assert add(2, 3) == 5\n"
FIX = "echo 'def add(a, b): return a + b' > calc.py"


@pytest.fixture
def server(tmp_path):
    """Its image has `python` and pytest."""
    (packages := tmp_path / "packages").mkdir()
    packages.chmod(0o755)
    copy_pytest(packages)
    (tools := tmp_path / "tools").mkdir()
    tools.chmod(0o755)
    (tools / "python").symlink_to("/usr/bin/python3")
    options = [
        "--ro-bind",
        packages,
        "/usr/lib/python3/dist-packages",
        "--ro-bind",
        tools,
        "/opt/bin",
    ]
    with running() as server:
        server.images[IMAGE] = {"options": options}
        yield server
        assert server.created
        assert not server.boxes


def test_code_is_graded(server, tmp_path):
    grader = '[environment]\nkind = "dataset"\ngraders = [{ kind = "io_tests" }]\n'
    config = write(tmp_path / "config.toml", grader, TABLE)
    replies = ["print(int(input()) * 2)", "print(5)", "import os; os._exit(0)"]
    rows = [{"tests": [{"input": "2", "output": "4"}], "completion": each} for each in replies]
    result = rlrun("grade", config, write_lines(tmp_path / "rows.jsonl", rows))
    assert [json.loads(line)["reward"] for line in result.stdout.splitlines()] == [1, 0, 0]


def test_a_shell_task_passes_preflight_and_the_key_is_not_saved(server, tmp_path, talker):  # noqa: F811
    project = Project(tmp_path, talker)
    row = {"verify": "python -m pytest -q test_calc.py", "solution": FIX}
    row |= {
        "task_files": {"calc.py": "def add(a, b): return 0"},
        "verifier_files": {"test_calc.py": TEST},
    }
    write_lines(tmp_path / "train.jsonl", [row | {"prompt": f"Fix it{end}"} for end in "!?"])
    shell = '[environment]\nkind = "shell"\ntrain = "train.jsonl"\n'
    project.config = write(tmp_path / "shell.toml", 'extends = "config.toml"\n', shell, TABLE)
    server.faults["create"] = [server.error(500)]
    run = project.run("evaluation.instances=1", command=("eval",))
    assert run.summary["evaluations"][0]["mean_reward"] == 0
    files = [each for each in tmp_path.rglob("*") if each.is_file()]
    assert [each for each in files if KEY.encode() in each.read_bytes()] == []


@pytest.mark.skipif(not IS_ROOT, reason="the stand-in's machines are the test's user")
def test_a_harbor_task_with_an_image_scores_its_fix_and_no_forgery(server, tmp_path):
    settings = f'[environment]\ndocker_image = "{IMAGE}"\nworkdir = "/app"\n'
    files = {name.replace("/repository", ""): text for name, text in forgeries.REPOSITORY.items()}
    task_folder(tmp_path / "task", files | {"task.toml": settings, "environment/Dockerfile": None})
    planted = "\n".join(forgeries.PLANTED.values())
    commands = {"planted": planted, **forgeries.IN_THE_CODE, "fix": f"{planted}\n{forgeries.FIX}"}

    async def scenario(environment):
        rollouts = await asyncio.gather(*(play(environment, each) for each in commands.values()))
        return {name: each.grade for name, (each,) in zip(commands, rollouts, strict=True)}

    grades = with_environment(tmp_path / "task", scenario, SandboxConfig(backend="prime"))
    rewards = {name: grade.reward for name, grade in grades.items()}
    assert rewards == dict.fromkeys(commands, 0) | {"fix": 1}, grades


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_deletes_every_sandbox(server, ending):
    sleeper = Sleeper()
    code = f"import subprocess; subprocess.run({sleeper.command.split()})"
    with bursting("--backend", "prime", "-n", "9", "-c", "3", "--code", code) as process:
        eventually(lambda: sleeper.count() == 3)
        process.send_signal(ending)
        assert KEY not in "".join(process.communicate(timeout=PATIENCE_S))
