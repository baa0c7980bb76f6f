import asyncio
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.sandbox.base import CommandResult, SandboxError, SandboxFileError
from tests.sandbox.driving import (
    Sleeper,
    bursting,
    eventually,
    python,
    shell,
    with_pool,
    with_sandbox,
)

CONFIG = SandboxConfig(backend="subprocess")


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path


def test_it_warns_of_all_that_it_lacks(caplog):
    with_pool(CONFIG, lambda pool: pool.start())
    for words in (
        "does not isolate",
        "`processes` is not enforced",
        "not the scratch folder",
        "`memory_mb`",
    ):
        assert words in caplog.text


def test_a_command_is_this_interpreter_as_a_direct_child(temporary):
    code = "import json, os, sys; print(json.dumps([sys.executable, os.getppid(), os.getcwd(), dict(os.environ)]))"
    result = with_sandbox(CONFIG, lambda sandbox: python(sandbox, code))
    executable, parent, folder, environment = json.loads(result.stdout)
    assert (executable, parent) == (sys.executable, os.getpid())
    assert Path(folder).is_relative_to(temporary)
    expected = {"HOME": folder, "TMPDIR": folder, "PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"}
    assert expected.items() <= environment.items()


def test_a_file_may_be_exactly_as_large_as_the_limit():
    async def scenario(sandbox):
        await sandbox.write_file("fits", bytes(2**20))
        with pytest.raises(SandboxFileError):
            await sandbox.write_file("does not", bytes(2**20 + 1))

    with_sandbox(CONFIG, scenario, disk_mb=1)


@pytest.mark.skipif(sys.platform != "linux", reason="macOS has no such limit")
def test_memory_is_limited_for_each_process():
    result = with_sandbox(CONFIG, lambda sandbox: python(sandbox, "b'x' * 2**29"), memory_mb=256)
    assert result.exit_code == 1
    assert result.stderr.endswith(b"MemoryError\n")


@pytest.mark.slow
def test_a_stalled_event_loop_holds_up_neither_input_nor_output():
    async def scenario(sandbox):
        asyncio.get_running_loop().call_soon(time.sleep, 4)
        result = await sandbox.exec(["cat"], 3, bytes(2**21))
        assert (result.exit_code, len(result.stdout)) == (0, 2**21)

    with_sandbox(CONFIG, scenario)


def test_a_process_that_left_the_group_is_not_waited_for():
    code = (
        "import subprocess; print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid)"
    )
    result = with_sandbox(CONFIG, lambda sandbox: python(sandbox, code))
    os.kill(int(result.stdout), signal.SIGKILL)
    assert (result.exit_code, result.exceeded) == (0, None)


def test_what_a_command_does_to_itself_is_no_sandbox_error():
    async def scenario(sandbox):
        assert await shell(sandbox, "kill -9 0") == CommandResult(137)
        assert (await python(sandbox, "\0")).exit_code == 126
        assert (await python(sandbox, "#" * 2**22)).exit_code == 126
        assert await shell(sandbox, 'rmdir "$HOME"') == CommandResult(0)
        assert (await shell(sandbox, "true")).exit_code == 126

    with_sandbox(CONFIG, scenario)


def test_closing_removes_locked_and_deep_folders_but_follows_no_link(temporary):
    (kept := temporary / "kept").mkdir()
    (kept / "file").touch()
    code = f"""
import os
print(os.getcwd(), end='')
os.symlink({str(kept)!r}, 'link')
os.makedirs('locked/inner'); os.chmod('locked', 0)
for _ in range(1500): os.mkdir('d'); os.chdir('d')
"""

    async def scenario(sandbox):
        result = await python(sandbox, code)
        assert result.exit_code == 0
        await sandbox.close()
        assert not await asyncio.to_thread(os.path.lexists, result.stdout)
        with pytest.raises(SandboxError, match="closed"):
            await shell(sandbox, "true")

    with_sandbox(CONFIG, scenario)
    assert sorted(temporary.rglob("*")) == [kept, kept / "file"]


def test_no_descriptor_is_leaked():
    async def scenario(pool):
        counts = []
        for _ in range(10):
            async with pool.fresh() as sandbox:
                await shell(sandbox, "cat", b"text")
            counts.append(len(os.listdir("/dev/fd")))  # noqa: PTH208
        assert len(set(counts)) == 1

    with_pool(CONFIG, scenario)


def test_nothing_is_left_after_kill_9(temporary):
    sleeper = Sleeper()
    code = f"import os; os.system('touch file; {sleeper.command} & {sleeper.command}')"
    with bursting("--backend", "subprocess", "-c", "2", "--code", code) as process:
        eventually(lambda: sleeper.count() == 4)
        assert len(list(temporary.rglob("file"))) == 2
        process.kill()
        process.communicate(timeout=60)  # the reaper shares stderr, so this awaits its end too
    eventually(lambda: not sleeper.count())
    assert not list(temporary.iterdir())
