"""Runs git on the host, on repositories that are treated as untrusted data."""

import asyncio
import os
import re
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

from orchestrator.environments.shell.sources import PROTOCOLS, without_login
from orchestrator.errors import InputError
from orchestrator.heartbeat import expected_wait
from orchestrator.redaction import redact
from orchestrator.runtime.concurrency import clean_up

DEADLINE_S = 3600.0
MAX_OUTPUT_BYTES = 2**26
SETTINGS = (
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=false",
    "gc.auto=0",  # a commit may still be needed after its branch has gone
    "maintenance.auto=false",
    "fetch.unpackLimit=1",  # a pack arrives whole or not at all
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=300",
)
VARIABLES = {
    "GIT_ALLOW_PROTOCOL": ":".join(PROTOCOLS),
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "GCM_INTERACTIVE": "never",
    "SSH_ASKPASS_REQUIRE": "never",
    "LC_ALL": "C",
}
# Git's other variables could point it at another repository.
KEPT_VARIABLES = ("GIT_SSH", "GIT_SSL", "GIT_HTTP", "GIT_PROXY", "GIT_CONFIG", "GIT_EXEC_PATH")
WITHOUT_USER_SETTINGS = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_COUNT": "0",
}


class GitError(InputError):
    pass


async def git(
    repository: Path,
    *arguments: str,
    stdin: bytes = b"",
    max_bytes: int = MAX_OUTPUT_BYTES,
    variables: dict[str, str] | None = None,
) -> bytes:
    """Runs a command in a bare repository. Only `fetch` reads the user's settings, which may hold
    proxies and credential helpers."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name.startswith(KEPT_VARIABLES)
    }
    own = VARIABLES | ({} if arguments[0] == "fetch" else WITHOUT_USER_SETTINGS)
    settings = (word for each in SETTINGS for word in ("-c", each))
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as errors:
        given.write(stdin)
        given.seek(0)
        try:
            process = await asyncio.create_subprocess_exec(
                *("git", f"--git-dir={repository}", *settings, *arguments),
                stdin=given,
                stdout=asyncio.subprocess.PIPE,
                stderr=errors,
                cwd=repository,
                env=inherited | own | (variables or {}),
                start_new_session=True,  # without a terminal, ssh cannot prompt
            )
        except FileNotFoundError:
            raise InputError("`repository` needs git; install it on this machine") from None
        output = await _output(process, max_bytes)
        if process.returncode:
            errors.seek(0)
            raise GitError(_reason(errors.read(2**16)) or f"git {arguments[0]} failed")
    return output


async def _output(process: asyncio.subprocess.Process, max_bytes: int) -> bytes:
    assert process.stdout
    output = bytearray()
    try:
        async with asyncio.timeout(DEADLINE_S):
            with expected_wait(DEADLINE_S):
                while chunk := await process.stdout.read(2**20):
                    output += chunk
                    if len(output) > max_bytes:
                        raise GitError(f"git gave more than {max_bytes // 2**20} MB")
                await process.wait()
    except TimeoutError:
        raise GitError(f"git did not finish within {DEADLINE_S:g} s") from None
    finally:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)  # it then removes its lock files
            await clean_up(_drained(process), "git")
    return bytes(output)


async def _drained(process: asyncio.subprocess.Process) -> None:
    await process.communicate()


def _reason(stderr: bytes) -> str:
    lines = redact(without_login(stderr.decode(errors="replace"))).splitlines()
    told = [re.sub("^(fatal|error): ", "", line).strip() for line in lines]
    return "; ".join(list(filter(None, told))[:2])[:400]
