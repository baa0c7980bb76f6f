"""Grades an episode by what it left behind, in sandboxes that the model never had a shell in."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.environments.protocol import last_reply
from orchestrator.environments.shell.commands import has_failed, how_it_ended, run
from orchestrator.environments.shell.files import Files, put, put_given
from orchestrator.environments.shell_rows import ShellTask
from orchestrator.grading.triage import RETRY_DELAYS_S
from orchestrator.records import Grade, Message
from orchestrator.sandbox.pool import Sandboxes
from orchestrator.sandbox.protocol import SandboxError, SandboxFileError


@dataclass(frozen=True)
class Verifier:
    sandboxes: Sandboxes
    shared_files: Files

    async def grade(self, task: ShellTask, outputs: Files, messages: list[Message]) -> Grade:
        """Only exit codes count, since code that a check runs can print anything. Whatever ends
        a check may be that code's doing, so it is a failure and not an error."""
        given = json.dumps({"completion": last_reply(messages), "messages": messages}).encode()
        verdicts = [await self._verdict(task, check, outputs, given) for check in task.verify]
        failures, count = list(filter(None, verdicts)), len(verdicts)
        passed = count - len(failures)
        tally = f"passed {passed} of {count}; " * (count > 1)
        return Grade(passed / count, detail=tally + failures[0] if failures else "passed")

    async def _verdict(self, task: ShellTask, check: str, outputs: Files, given: bytes) -> str:
        try:
            return await self._persist(task, check, outputs, given)
        except SandboxError as error:
            # It is an outage, and this raises, only if the sandbox also fails without the outputs.
            await self._failure(task, check, {}, given)
            # The sandbox may have just recovered.
            with suppress(SandboxError):
                return await self._failure(task, check, outputs, given)
            return f"`{check:.60}` brings its sandbox down on these outputs: {error}"

    async def _persist(self, task: ShellTask, check: str, outputs: Files, given: bytes) -> str:
        for delay_s in RETRY_DELAYS_S:
            try:
                return await self._failure(task, check, outputs, given)
            except SandboxError:
                await asyncio.sleep(delay_s)
        return await self._failure(task, check, outputs, given)

    async def _failure(self, task: ShellTask, check: str, outputs: Files, given: bytes) -> str:
        """Empty if it passes. A sandbox for each, so that one can't rewrite the next."""
        async with self.sandboxes.fresh(task.verifier_image or task.image) as sandbox:
            await put_given(sandbox, self.shared_files, task.verifier_files)
            try:
                await put(sandbox, outputs)
            except SandboxFileError as error:
                return f"the outputs don't fit beside the verifier: {error}"
            result = await run(sandbox, check, task.verify_timeout_s, given)
        return f"`{check:.60}` {how_it_ended(result)}" if has_failed(result) else ""
