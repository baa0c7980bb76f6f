import os
import signal

import psutil
import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import RunError
from orchestrator.graders.math import grader
from orchestrator.graders.math.grader import MathWorkerClient, MathWorkerError
from orchestrator.runtime.child_processes import restarts_limited
from orchestrator.sandbox.base import SandboxError
from orchestrator.sandbox.local import fork_server
from tests.project import rlrun, write_lines
from tests.runtime.running import await_end
from tests.sandbox.driving import python, with_pool


@pytest.fixture
def client():
    client = MathWorkerClient()
    yield client
    client.close()


@pytest.fixture
def on_worker_start(tmp_path, monkeypatch):
    """Runs source in place of the worker's import of sympy."""
    monkeypatch.syspath_prepend(tmp_path)
    return (tmp_path / "sympy.py").write_text


def test_a_worker_that_keeps_dying_fails_the_command_with_its_last_lines(
    tmp_path, on_worker_start, caplog
):
    on_worker_start("import sys; print('one', file=sys.stderr); sys.exit('two')")
    config = tmp_path / "config.toml"
    config.write_text("[environment]\nkind = 'dataset'\ngraders = [{kind = 'math'}]")
    rows = write_lines(tmp_path / "rows.jsonl", [{"answer": "x + 1", "completion": "1"}] * 4)
    result = rlrun("grade", config, rows, "--set", "compute.max_restarts=2")
    assert (result.exit_code, result.stdout) == (1, "")
    said = "Its last lines:\none\ntwo"
    assert f"compute.max_restarts (2) is used up. {said}" in result.stderr
    assert caplog.messages == [
        f"the math worker exited with code 1; restart {n} of 2. {said}" for n in (1, 2)
    ]


def test_a_silent_worker_is_ended_and_counts(client, on_worker_start, monkeypatch):
    on_worker_start("import time; time.sleep(600)")
    monkeypatch.setattr(grader, "REPLY_TIMEOUT_S", 0.1)
    with restarts_limited(1):
        with pytest.raises(MathWorkerError, match=r"gave no reply in 0\.1 s"):
            client.ask("parses", ["x"] * 10**6, []).result()  # more than a pipe would hold
        with pytest.raises(RunError, match="the math worker gave no reply"):
            client.ask("parses", ["x"], []).result()


def test_a_comparison_that_prints_and_crashes_is_no_restart(client, on_worker_start):
    on_worker_start(
        "import os, sys, __main__\n"
        "crash = lambda *_: (os.write(1, b'noise\\n'), os.kill(os.getpid(), 9))\n"
        "for question in sys.stdin:\n"
        "    print(__main__.decide_in_fork(crash, question), flush=True)"
    )
    with restarts_limited(0):
        for _ in range(2):
            assert client.ask("parses", ["x"], []).result() == "crashed"


def server_processes():
    family = psutil.Process().children(recursive=True)
    return [each for each in family if "sandbox.local.guest" in " ".join(each.cmdline())][:2]


def test_the_fork_server_is_replaced_when_dead_or_stalled_until_that_fails_the_run(
    monkeypatch, caplog
):
    async def scenario(pool):
        async def use():
            async with pool.fresh() as sandbox:
                return (await python(sandbox, "print(1)")).stdout

        await use()
        stalled = server_processes()
        stalled[1].suspend()
        with monkeypatch.context() as patch:
            patch.setattr(fork_server, "FORK_DEADLINE_S", 0.1)
            with pytest.raises(SandboxError, match="did not fork a sandbox"):
                await use()
        await_end(stalled)
        assert await use() == b"1\n"
        os.kill((dead := server_processes())[1].pid, signal.SIGKILL)
        await_end(dead)
        for _ in range(2):
            with pytest.raises(RunError, match=r"fork server exited .*max_restarts \(1\)"):
                await use()

    with restarts_limited(1):
        with_pool(SandboxConfig(), scenario)
    assert "fork server did not fork a sandbox within 0.1 s; restart 1 of 1" in caplog.text


def test_code_that_dies_in_a_sandbox_is_no_restart():
    async def scenario(pool):
        codes = []
        for _ in range(2):
            async with pool.fresh() as sandbox:
                result = await python(sandbox, "import os; os.kill(os.getpid(), 9)")
                codes.append(result.exit_code)
        return codes

    with restarts_limited(0):
        assert with_pool(SandboxConfig(), scenario) == [137, 137]
