"""What a command does when it can't write, and what it lets through to the terminal."""

import os
import resource
import subprocess
import sys

import pytest

from tests.project import ROOT, rlrun
from tests.reporting.synthetic import SyntheticRun, improving_run

COMMAND = [sys.executable, "-m", "orchestrator"]


def start(*arguments, max_file_bytes=resource.RLIM_INFINITY, stdout=subprocess.PIPE):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        timeout=120,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes,) * 2),
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return improving_run(tmp_path_factory.mktemp("runs") / "run").path


@pytest.mark.parametrize("command", ["show RUN", "status RUN --json", "export-rollouts RUN", "--help"])  # fmt: skip
def test_output_to_a_full_disk_ends_with_one_line(command, run):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        result = start(*command.replace("RUN", str(run)).split(), stdout=full)
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: can't write the output: No space left")


def test_output_to_a_closed_pipe_ends_with_one_line(run):
    reader, writer = os.pipe()
    os.close(reader)
    result = start("export-rollouts", run, stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, "error: can't write the output: Broken pipe\n")


@pytest.mark.parametrize("command", ["init own-data --dir OUT", "export-rollouts RUN -o OUT/best.jsonl"])  # fmt: skip
def test_a_file_that_does_not_fit_leaves_nothing_behind(command, run, tmp_path):
    arguments = command.replace("RUN", str(run)).replace("OUT", str(tmp_path / "new")).split()
    result = start(*arguments, max_file_bytes=1500)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert list(tmp_path.iterdir()) == []


def test_a_run_that_fails_on_a_full_disk_is_not_taken_for_killed(tmp_path, monkeypatch):
    run = SyntheticRun(tmp_path / "run").train(2)

    def no_room(_):
        raise OSError(28, os.strerror(28))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_room)
        run.end("failed", "the disk is full in rl; free some space")
    said = rlrun("status", run.path).stdout
    assert "sums: failed" in said
    assert "the disk is full in rl" in said
