import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from orchestrator.bundled import CONFIGS, starter_files
from orchestrator.wording import printable
from tests.project import Run, rlrun, write_lines


def command(project, *arguments):
    run_dir = project.folder / "run"
    return [
        sys.executable,
        "-m",
        "orchestrator",
        "launch",
        project.config,
        "--run-dir",
        run_dir,
        *arguments,
    ]


def test_plan_lists_jobs_with_their_dependencies(project):
    plan = json.loads(rlrun("plan", project.config, "--json", "--set", "training.steps=5").stdout)
    assert [(job["kind"], job["depends_on"]) for job in plan["jobs"]] == [
        ("preflight", []),
        ("evaluate", ["preflight"]),
        ("rl", ["evaluate-before"]),
        ("evaluate", ["rl"]),
    ]
    assert "40 rollouts" in rlrun("plan", project.config, "--set", "training.steps=5").stdout


def test_validate_imports_nothing_heavy_and_opens_no_socket(project):
    code = """
import sys
from orchestrator.cli.app import app
sys.addaudithook(lambda event, _: event.startswith(("socket.", "subprocess.")) and sys.exit(event))
app(["validate", *sys.argv[1:]], standalone_mode=False)
heavy = {"torch", "transformers", "huggingface_hub", "httpx", "rich", "asyncio", "jsonschema"}
sys.exit(" ".join(heavy & sys.modules.keys()) or 0)
"""
    done = subprocess.run(
        [sys.executable, "-c", code, project.config, CONFIGS], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "no problems" in done.stdout


def test_grade_starts_without_torch():
    code = "import sys, orchestrator.cli.app, orchestrator.cli.rollouts, orchestrator.offline_grading.rows; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("template", starter_files())
def test_init_writes_a_config_that_plans_and_never_overwrites(template, tmp_path):
    if template == "shapes":
        pytest.importorskip("PIL")  # or `validate` rightly warns
    config = Path(rlrun("init", template, "--dir", tmp_path).stderr.split()[3].rstrip(","))
    assert rlrun("validate", tmp_path, "--strict").exit_code == 0
    assert rlrun("plan", config).exit_code == 0
    assert template in " ".join(rlrun("init", "--help").stdout.split())
    config.write_text("mine")
    assert rlrun("init", template, "--dir", tmp_path).exit_code == 2
    assert config.read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "completed"), [("rlrun val", "validate"), ("rlrun init own-d", "own-data")]
)
def test_bash_completes_commands_and_templates(words, completed):
    request = {
        "_RLRUN_COMPLETE": "complete_bash",
        "COMP_WORDS": words,
        "COMP_CWORD": str(words.count(" ")),
    }
    program = Path(sys.executable).with_name("rlrun")
    assert subprocess.check_output([program], env=os.environ | request, text=True).split() == [
        completed
    ]


@pytest.mark.extras
def test_grade_prints_a_line_per_row_in_order_and_needs_no_model(tmp_path):
    (tmp_path / "r.py").write_text(
        "def f(completion):\n print('noise')\n return 1 / len(completion)"
    )
    config = tmp_path / "config.toml"
    config.write_text(
        '[environment]\nkind = "dataset"\n'
        'graders = [{kind = "math"}, {kind = "python", function = "r.py:f", weight = 0.5}]'
    )
    rows = [{"answer": 7, "completion": text} for text in ("7", "", "12")] + [{"completion": "7"}]
    result = rlrun("grade", config, write_lines(tmp_path / "rows.jsonl", rows))
    grades = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(grade["reward"], grade["status"]) for grade in grades] == [
        (1.5, "ok"), (0, "failed"), (0.25, "ok"), (None, "error"),
    ]  # fmt: skip
    assert "ZeroDivisionError" in grades[1]["detail"]

    result = rlrun("grade", config, write_lines(tmp_path / "rows.jsonl", [rows[0], {"answer": 7}]))
    assert (result.exit_code, result.stdout) == (2, "")
    assert "rows.jsonl:2: needs the reply" in result.stderr
    assert "has no rows" in rlrun("grade", config, write_lines(tmp_path / "rows.jsonl", [])).stderr


def test_a_run_or_a_users_file_is_never_overwritten(project):
    run = project.run(command=("eval",))
    before = run.summary
    for folder, message in ((run.path, "already holds a run"), (project.folder, "would overwrite")):
        result = rlrun("launch", project.config, "--run-dir", folder)
        assert result.exit_code == 2
        assert message in result.stderr
    assert run.summary == before
    assert project.config.exists()


def test_each_launch_gets_a_new_folder_under_runs(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    for _ in range(2):
        assert rlrun("eval", project.config, "--set", "name=../a b").exit_code == 0
    assert len(list(project.folder.glob("runs/a-b-*/summary.json"))) == 2


@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, pytest.param(signal.SIGHUP, marks=pytest.mark.soak)]
)
def test_a_signal_ends_the_run_as_interrupted(project, number):
    run = Run(project.folder / "run")
    arguments = command(
        project, "--set", "training.steps=100000", "--set", "rollout.max_new_tokens=99"
    )
    heeded = partial(signal.signal, number, signal.SIG_DFL)  # the tests may run under nohup
    with subprocess.Popen(
        arguments, stderr=subprocess.PIPE, text=True, preexec_fn=heeded
    ) as process:
        assert any("step 2/" in line for line in process.stderr)
        process.send_signal(number)
        _, rest = process.communicate(timeout=60)
    assert process.returncode == 128 + number
    assert "Traceback" not in rest
    assert run.summary["status"] == "interrupted"
    assert run.summary["steps"] == len(run.metrics) >= 2
    assert (run.path / f"checkpoints/rl/step-{len(run.metrics):06}/model.safetensors").exists()


def test_a_run_outlives_the_reader_of_its_progress_and_stdout_holds_only_results(project):
    project.reward("import os; os.system('echo noise'); return 1")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command(project), text=True, **pipes) as process:
        process.stderr.close()
        results = process.stdout.read()
    assert process.returncode == 0
    assert [line.split()[0] for line in results.splitlines()] == ["Unclear", "No", "Report:"]


def test_a_terminal_gets_a_live_display(project):
    project.reward("time.sleep(0.05); return 1")
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command(project), stderr=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError):  # how a closed terminal reads
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert process.returncode == 0
    assert re.search(rb"\x1b\[1mrl  step 1/2  reward 1.000  \d+ tokens/s  \S+ left", screen)


def test_control_characters_are_shown_and_not_obeyed():
    assert printable("a\x1b[2J\rb\nc") == "a\\x1b[2J\\rb\nc"


def test_ctrl_c_during_the_first_imports_shows_no_traceback():
    code = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, given: event == "import" and given[0] == "typer" and signal.raise_signal(signal.SIGINT))
from orchestrator.__main__ import main
main()
"""
    done = subprocess.run([sys.executable, "-c", code, "schema"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")
