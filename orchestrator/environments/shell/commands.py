"""Runs a command, and tells how it went."""

import json

from orchestrator.sandbox.protocol import Execution, Sandbox, last_line


async def run(sandbox: Sandbox, command: str, timeout_s: float, stdin: bytes = b"") -> Execution:
    return await sandbox.exec(["sh", "-c", "--", command], timeout_s, stdin)


def has_failed(result: Execution) -> bool:
    return bool(result.exit_code or result.exceeded)


def as_observation(result: Execution, most_bytes: int) -> str:
    streams = {"stdout": result.stdout, "stderr": result.stderr}
    shown = {name: data[-most_bytes:].decode(errors="replace") for name, data in streams.items()}
    ending = {
        "exit_code": result.exit_code,
        "reason": f"{result.exceeded}_limit" if result.exceeded else "exited",
        "truncated": any(len(data) > most_bytes for data in streams.values()),
    }
    return json.dumps(shown | ending, ensure_ascii=False)


def how_it_ended(result: Execution) -> str:
    if result.exceeded:
        return f"was killed at its limit on {result.exceeded}"
    last_words = last_line(result.stderr) or last_line(result.stdout)
    return f"ended with exit code {result.exit_code}: {last_words:.200}".removesuffix(": ")
