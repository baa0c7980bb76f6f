import json
import os
import signal

import pytest
from typer.testing import CliRunner

from orchestrator.cli.app import app
from orchestrator.cli.burst import burst_lines, load_sandbox, to_json
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.sandbox.base import CommandResult, SandboxError
from orchestrator.sandbox.burst import BurstResult, Lifecycle, histogram, percentile
from orchestrator.sandbox.subprocess import SubprocessSandbox
from tests.sandbox.driving import Sleeper, bursting, eventually


def burst(*arguments):
    return CliRunner().invoke(app, ["burst", *map(str, arguments)])


def test_it_runs_on_every_back_end(backend, tmp_path):
    settings = [
        f"--set=sandbox.{key}={json.dumps(value)}"
        for key, value in backend.model_dump(exclude_defaults=True).items()
    ]
    result = burst("-n", 5, "-c", 2, "--json", *settings)
    report = json.loads(result.stdout)
    assert (
        result.exit_code,
        report["backend"],
        report["n"],
        report["ok"],
        report["concurrency"],
    ) == (0, backend.backend, 5, 5, 2)
    assert report["lifecycles_per_s"] == 5 / report["elapsed_s"]
    assert "5/5  0 failed" in result.stderr


def test_failures_are_counted_by_kind(monkeypatch):
    outcomes = [
        CommandResult(0, b"1\n"),
        CommandResult(0, b"2\n"),
        CommandResult(3, stderr=b"a\nb\n"),
        CommandResult(4),
        CommandResult(137, exceeded="time"),
        SandboxError("runtime", "gone"),
        KeyError("bug"),
    ]
    real = SubprocessSandbox.exec

    async def scripted(self, command, timeout_s):
        if "print(1)" not in command:
            return await real(self, command, timeout_s)
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(SubprocessSandbox, "exec", scripted)
    result = burst("--backend", "subprocess", "-n", 7, "-c", 1, "--json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"]) == (1, 1)
    assert report["errors"] == {
        "wrong_output": {"count": 1, "example": r"printed b'2\n', not b'1\n'"},
        "exit_code": {"count": 2, "example": "exit code 3: b"},
        "time_limit": {"count": 1, "example": "killed at the limit on time"},
        "runtime": {"count": 1, "example": "gone"},
        "internal": {"count": 1, "example": "KeyError: 'bug'"},
    }


def test_other_code_may_print_anything():
    assert burst("--backend", "subprocess", "-n", 1, "--code", "print(2)").exit_code == 0


def test_a_sandboxs_output_cannot_steer_the_terminal():
    result = burst(
        "--backend", "subprocess", "-n", 2, "--code", r"raise SystemExit('\x1b[2J[red]')"
    )
    assert result.exit_code == 1
    assert r"2 exit_code, such as: exit code 1: \x1b[2J[red]" in result.stdout
    assert "0 of 2 lifecycles ok" in result.stdout


def test_options_win_over_set_and_set_over_the_file(tmp_path):
    config = tmp_path / "run.toml"
    config.write_text(
        '[sandbox]\nbackend = "subprocess"\nconcurrency = 9\ndisk_mb = 3\nmemory_mb = 99\n[training]\nsteps = "faulty"\n'
    )
    loaded = load_sandbox(
        config, ["sandbox.disk_mb=5", "sandbox.concurrency=4"], concurrency=2, backend=None
    )
    assert loaded == SandboxConfig(backend="subprocess", concurrency=2, disk_mb=5, memory_mb=99)
    assert load_sandbox(None, []).backend == "local"
    assert load_sandbox(None, [], preload=["json", "os.path"]).preload == ["json", "os.path"]


@pytest.mark.parametrize(
    ("text", "arguments", "words"),
    [
        (None, ["-n", 0], "-n"),
        (None, ["--backend", "locl"], "local"),
        (None, ["--preload", "a b"], "sandbox.preload"),
        (None, ["--set", "sandbox.memory=1"], "memory_mb"),
        (None, ["--set", "seed=1"], "only keys that begin with `sandbox.`"),
        (None, ["--backend", "container", "--set", "sandbox.image=any"], "install it"),
        (None, ["absent.toml"], "absent.toml"),
        ("[sandbx]\n", [], "did you mean `sandbox`"),
        ("[sandbox]\nprocesses = 1\n", [], "run.toml:2"),
        ("[training]\nsteps = = 1\n", [], "run.toml:2"),
    ],
)
def test_bad_input_exits_2(tmp_path, monkeypatch, text, arguments, words):
    monkeypatch.setenv("PATH", str(tmp_path))
    if text:
        (tmp_path / "run.toml").write_text(text)
    result = burst(*arguments, *[tmp_path / "run.toml"] * bool(text))
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


def test_ctrl_c_cleans_up(tmp_path):
    sleeper = Sleeper()
    code = f"import os; os.system('{sleeper.command}')"
    with bursting(
        "--backend",
        "subprocess",
        "-c",
        "2",
        "--code",
        code,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    ) as process:
        eventually(lambda: sleeper.count() == 2)
        process.send_signal(signal.SIGINT)
        stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, stdout, stderr.splitlines()[-1]) == (
        130,
        "",
        "error: stopped by SIGINT",
    )
    assert not list(tmp_path.iterdir())
    eventually(lambda: not sleeper.count())


def test_percentiles_and_buckets():
    assert [percentile(range(1, 11), each) for each in (10, 25, 50, 99, 100)] == [1, 3, 5, 10, 10]
    assert histogram([0, 1, 2, 5, 6], 3) == [(0, 2, 2), (2, 4, 1), (4, 6, 2)]
    assert histogram([7, 7], 3) == [(7, 7, 2)]


def test_the_report_describes_the_successes():
    result = BurstResult(
        "local", 3, 2, 9.0, 0.5, [Lifecycle(0.001, 0.002, 0.003), Lifecycle(0.004, 0.008, 0.016)]
    )
    result.count_failure("open", "two\nlines")
    lines = list(burst_lines(result))
    assert lines[0] == "2 of 3 lifecycles ok on local, 2 at once, in 0.50 s: 4.0 per second"
    assert lines[3].split() == ["6.0", "to", "8.0", "1", "#" * 40]
    assert lines[-1] == "  1 open, such as: two lines"
    assert to_json(result)["phases_ms"] == {
        "create": {"p50": 1, "p90": 4},
        "exec": {"p50": 2, "p90": 8},
        "close": {"p50": 3, "p90": 16},
    }
