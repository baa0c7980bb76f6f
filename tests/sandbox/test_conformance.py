"""What every backend must do."""

import asyncio
import re
import time

import pytest

from orchestrator.sandbox.base import CommandResult, SandboxFileError
from orchestrator.sandbox.supervision import MAX_OUTPUT_BYTES
from tests.sandbox.conftest import backend_fixture
from tests.sandbox.driving import PATIENCE_S, Sleeper, python, shell, soon, with_pool, with_sandbox

ALL_BYTES = bytes(range(256))
backend = backend_fixture(pytest.mark.slow)


def test_exit_codes_and_signals(backend):
    async def scenario(sandbox):
        for code in (0, 1, 125, 126, 127, 137, 255):
            assert await shell(sandbox, f"exit {code}") == CommandResult(code)
        assert (await python(sandbox, "raise SystemExit(3)")).exit_code == 3
        for number in (9, 11, 15):
            result = await python(sandbox, f"import os; os.kill(os.getpid(), {number})")
            assert (result.exit_code, result.exceeded) == (128 + number, None)

    with_sandbox(backend, scenario)


def test_an_exception_is_exit_code_1_with_a_traceback(backend):
    result = with_sandbox(backend, lambda sandbox: python(sandbox, "print('before'); 1 / 0"))
    assert (result.exit_code, result.stdout) == (1, b"before\n")
    assert result.stderr.endswith(b"ZeroDivisionError: division by zero\n")


def test_a_missing_program_is_127(backend):
    result = with_sandbox(backend, lambda sandbox: sandbox.exec(["no-such-program"], PATIENCE_S))
    assert (result.exit_code, result.stdout) == (127, b"")
    assert b"no-such-program" in result.stderr


def test_streams_are_separate_and_binary(backend):
    code = "import os; data = bytes(range(256)); os.write(1, data); os.write(2, data[::-1])"
    assert with_sandbox(backend, lambda sandbox: python(sandbox, code)) == CommandResult(
        0, ALL_BYTES, ALL_BYTES[::-1]
    )


def test_stdin_is_read_to_its_end(backend):
    async def scenario(sandbox):
        for data in (b"", b"\n\nno newline", ALL_BYTES * 8192):
            assert await sandbox.exec(["cat"], PATIENCE_S, data) == CommandResult(0, data)

    with_sandbox(backend, scenario)


def test_unread_stdin_blocks_nothing_and_reaches_no_later_command(backend):
    async def scenario(sandbox):
        assert await shell(sandbox, "exit 4", ALL_BYTES * 8192) == CommandResult(4)
        assert await shell(sandbox, "cat") == CommandResult(0)

    with_sandbox(backend, scenario)


def test_stdin_is_gone_once_it_has_been_read(backend):
    code = """
import os, stat, sys
status = os.fstat(0)
has_a_name = stat.S_ISREG(status.st_mode) and status.st_nlink > 0
print(len(sys.stdin.buffer.read()), has_a_name, os.read(0, 99), os.listdir())
"""
    result = with_sandbox(backend, lambda sandbox: python(sandbox, code, stdin=b"the tests"))
    assert result == CommandResult(0, b"9 False b'' []\n")


def test_arguments_stay_text(backend):
    words = [
        "two words",
        "",
        "$HOME",
        "`true`",
        "a;b",
        "'",
        '"',
        "*",
        "-c",
        "line\nbreak",
        "\\",
        "é日本",
        "x" * 20_000,
    ]

    async def scenario(sandbox):
        expected = CommandResult(0, "".join(f"{word}|" for word in words).encode())
        assert await sandbox.exec(["printf", "%s|", *words], PATIENCE_S) == expected
        assert (
            await python(sandbox, "import sys; print(*sys.argv[1:], sep='|', end='|')", *words)
            == expected
        )

    with_sandbox(backend, scenario)


def test_files_last_within_a_sandbox_and_not_across(backend):
    names = ["plain", "deep/er/still.txt", "with space", "-rf", "$(true)'\"", "é\n日本", "-d/x"]

    async def scenario(pool):
        async with pool.fresh() as sandbox, pool.fresh() as neighbour:
            for name in names:
                await sandbox.write_file(name, name.encode() + ALL_BYTES)
            for name in names:
                assert await sandbox.read_file(name) == name.encode() + ALL_BYTES
            await sandbox.write_file("plain", b"")
            assert await sandbox.read_file("plain") == b""
            await python(
                sandbox, "open('made', 'wb').write(open('deep/er/still.txt', 'rb').read(4))"
            )
            assert await sandbox.read_file("made") == b"deep"
            assert await shell(neighbour, "ls -A") == CommandResult(0)
        async with pool.fresh() as successor:
            assert await shell(successor, "ls -A") == CommandResult(0)

    with_pool(backend, scenario, concurrency=2)


def test_a_file_that_cannot_be_had_leaves_the_sandbox_well(backend):
    async def scenario(sandbox):
        await python(
            sandbox,
            f"import os; os.mkfifo('fifo'); os.mkdir('folder'); open('big', 'wb').write(bytes({MAX_OUTPUT_BYTES + 1}))",
        )
        for name, reason in {
            "absent": "no such file",
            "fifo": "no such file",
            "folder": "no such file",
            "big": "larger than 10 MiB",
        }.items():
            with pytest.raises(SandboxFileError, match=f"{name}: .*{reason}"):
                await sandbox.read_file(name)
        with pytest.raises(SandboxFileError, match="folder"):
            await sandbox.write_file("folder", b"x")
        assert await shell(sandbox, "echo well") == CommandResult(0, b"well\n")

    with_sandbox(backend, scenario)


def test_the_hosts_environment_stays_outside(backend, monkeypatch):
    for name in ("RLRUN_TEST_SECRET", "ftp_proxy"):
        monkeypatch.setenv(name, "not-for-the-sandbox")

    async def scenario(sandbox):
        for result in (
            await shell(sandbox, "env"),
            await python(sandbox, "import os; print(os.environ)"),
        ):
            assert b"PATH" in result.stdout
            assert b"not-for-the-sandbox" not in result.stdout

    with_sandbox(backend, scenario)


def test_a_timeout_kills_the_command_and_keeps_its_output(backend):
    sleeper = Sleeper()

    async def scenario(sandbox):
        result = await shell(
            sandbox,
            f"trap '' TERM INT; echo begun; {sleeper.command} & while :; do :; done",
            timeout_s=2,
        )
        assert (result.exit_code, result.exceeded, result.stdout) == (137, "time", b"begun\n")
        await soon(lambda: not sleeper.count())
        assert await shell(sandbox, "echo next") == CommandResult(0, b"next\n")

    with_sandbox(backend, scenario)


def test_closing_its_streams_does_not_end_a_command(backend):
    async def scenario(sandbox):
        assert await shell(sandbox, "exec <&- >&- 2>&-; sleep 0.2; exit 5") == CommandResult(5)
        assert (
            await shell(sandbox, "exec <&- >&- 2>&-; sleep 600", timeout_s=0.5)
        ).exceeded == "time"

    with_sandbox(backend, scenario)


@pytest.mark.slow
def test_a_stalled_event_loop_is_not_the_commands_fault(backend):
    async def scenario(sandbox):
        asyncio.get_running_loop().call_later(0.3, time.sleep, 4)
        assert await shell(sandbox, "sleep 0.6; echo done", timeout_s=3) == CommandResult(
            0, b"done\n"
        )

    with_sandbox(backend, scenario)


def test_background_children_end_with_their_command(backend):
    sleeper = Sleeper()

    async def scenario(sandbox):
        assert await shell(sandbox, f"{sleeper.command} & sleep 0.2; echo done") == CommandResult(
            0, b"done\n"
        )
        await soon(lambda: not sleeper.count())

    with_sandbox(backend, scenario)


def test_the_last_10_mib_of_each_stream_are_kept(backend):
    code = "import sys; getattr(sys, sys.argv[1]).buffer.write(b'<' * int(sys.argv[2]) + b'end')"
    kept = b"<" * (MAX_OUTPUT_BYTES - 3) + b"end"

    async def scenario(sandbox):
        for stream, extra in (("stdout", 0), ("stdout", 1), ("stderr", 2**20)):
            result = await python(sandbox, code, stream, str(MAX_OUTPUT_BYTES - 3 + extra))
            is_kept = (
                getattr(result, stream) == kept
            )  # pytest would take minutes to show a difference
            assert (result.exit_code, result.is_truncated, is_kept) == (0, bool(extra), True)

    with_sandbox(backend, scenario)


def test_an_endless_flood_runs_out_of_time(backend):
    result = with_sandbox(backend, lambda sandbox: sandbox.exec(["yes"], 2))
    assert (result.exceeded, result.is_truncated, len(result.stdout)) == (
        "time",
        True,
        MAX_OUTPUT_BYTES,
    )


LIMITS = {
    "memory": (r"memory", {"memory_mb": 256}, "data = b'x' * (N * 2**20)", 32, 600),
    "processes": (
        r"processes",
        {"processes": 16},
        "import subprocess\nfor _ in range(N): subprocess.Popen(['sleep', '600'])",
        4,
        40,
    ),
    "file size": (
        r"disk|file size",
        {"disk_mb": 4},
        "with open('file', 'wb') as file: file.write(bytes(N * 2**20))",
        3,
        5,
    ),
    "scratch folder": (
        r"disk|scratch",
        {"disk_mb": 4},
        "for n in range(N):\n with open(str(n), 'wb') as file: file.write(bytes(2**20))",
        3,
        8,
    ),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_a_limit_holds_unless_a_caveat_names_it(backend, limit, caplog):
    mention, settings, code, within, beyond = LIMITS[limit]

    async def scenario(pool):
        await pool.start()
        if backend.backend != "local" and re.search(mention, "\n".join(caplog.messages)):
            pytest.skip("a caveat names it")
        async with pool.fresh() as sandbox:
            result = await python(sandbox, f"N = {beyond}\n{code}")
            assert result.exit_code != 0
            assert result.exceeded != "time"
        async with pool.fresh() as sandbox:
            assert await python(sandbox, f"N = {within}\n{code}") == CommandResult(0)

    with_pool(backend, scenario, **settings)


def test_cancelling_kills_the_command_and_frees_the_slot(backend):
    sleeper = Sleeper()

    async def scenario(pool):
        async def use():
            async with pool.fresh() as sandbox:
                await shell(sandbox, f"{sleeper.command} & {sleeper.command}", timeout_s=600)

        task = asyncio.create_task(use())
        await soon(lambda: sleeper.count() == 2)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        await soon(lambda: not sleeper.count())
        async with pool.fresh() as sandbox:
            assert await shell(sandbox, "echo next") == CommandResult(0, b"next\n")

    with_pool(backend, scenario, concurrency=1)


def test_a_cancelled_command_leaves_its_sandbox_usable(backend):
    if backend.backend == "collimate":
        pytest.skip("its API can end a command only with the sandbox")
    sleeper = Sleeper()

    async def scenario(sandbox):
        task = asyncio.create_task(shell(sandbox, f"echo stale; {sleeper.command}", timeout_s=600))
        await soon(sleeper.count)
        task.cancel()
        await asyncio.wait([task])
        await soon(lambda: not sleeper.count())
        assert await shell(sandbox, "echo next") == CommandResult(0, b"next\n")

    with_sandbox(backend, scenario)


def test_closing_the_pool_ends_open_sandboxes(backend):
    sleeper = Sleeper()

    async def scenario(pool):
        async with pool.fresh() as sandbox:
            task = asyncio.create_task(shell(sandbox, sleeper.command, timeout_s=600))
            await soon(sleeper.count)
            await pool.close()
            await soon(lambda: not sleeper.count())
            await asyncio.gather(task, return_exceptions=True)

    with_pool(backend, scenario)


def test_closing_twice_is_harmless(backend, caplog):
    async def scenario(pool):
        async with pool.fresh() as sandbox:
            await sandbox.close()
            await sandbox.close()
        await pool.close()

    with_pool(backend, scenario)
    assert "not cleaned up" not in caplog.text
