"""Runs a task's commands in a sandbox, and says how they ended."""

import json

from orchestrator.sandbox.base import (
    CommandResult,
    Sandbox,
    last_line,
)


async def run_command(
    sandbox: Sandbox, command: str, timeout_s: float, stdin: bytes = b""
) -> CommandResult:
    return await sandbox.exec(["sh", "-c", "--", command], timeout_s, stdin)


def has_failed(result: CommandResult) -> bool:
    return bool(result.exit_code or result.exceeded)


def as_observation(result: CommandResult, max_bytes: int) -> str:
    streams = {"stdout": result.stdout, "stderr": result.stderr}
    shown = {name: data[-max_bytes:].decode(errors="replace") for name, data in streams.items()}
    ending = {
        "exit_code": result.exit_code,
        "reason": f"{result.exceeded}_limit" if result.exceeded else "exited",
        "truncated": any(len(data) > max_bytes for data in streams.values()),
    }
    return json.dumps(shown | ending, ensure_ascii=False)


def describe_execution(result: CommandResult) -> str:
    if result.exceeded:
        return f"was killed at its limit on {result.exceeded}"
    last_output = last_line(result.stderr) or last_line(result.stdout)
    return f"ended with exit code {result.exit_code}: {last_output:.200}".removesuffix(": ")
