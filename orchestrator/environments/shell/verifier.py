"""Grades a shell episode by the files that it left, in sandboxes that the model never used."""

import json
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.environments.base import last_reply
from orchestrator.environments.shell.commands import describe_execution, has_failed, run_command
from orchestrator.environments.shell.tasks import ShellTask
from orchestrator.environments.shell.workspace import Files, put_files, put_task_files
from orchestrator.graders.failures import RETRY_DELAYS_S
from orchestrator.records import Grade, Message
from orchestrator.runtime.retries import retry
from orchestrator.sandbox.base import SandboxError, SandboxFileError
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.sandbox.spec import SandboxSpec


@dataclass(frozen=True)
class Verifier:
    sandboxes: SandboxPool
    shared_files: Files

    async def grade(self, task: ShellTask, outputs: Files, messages: list[Message]) -> Grade:
        """The share of the task's checks that exit with 0.

        Only exit codes count, since the model's code can print anything. That code may also be
        what kills a check, so a killed check is a failure and not an outage."""
        stdin = json.dumps({"completion": last_reply(messages), "messages": messages}).encode()
        results = [await self._run_check(task, check, outputs, stdin) for check in task.verify]
        failures, count = list(filter(None, results)), len(results)
        passed = count - len(failures)
        score = f"passed {passed} of {count}; " * (count > 1)
        return Grade(passed / count, detail=score + failures[0] if failures else "passed")

    async def _run_check(self, task: ShellTask, check: str, outputs: Files, stdin: bytes) -> str:
        """Why the check failed, or an empty string if it passed."""
        try:
            return await self._try_with_retries(task, check, outputs, stdin)
        except SandboxError as error:
            # It is an outage, and this raises, only if the sandbox also fails without the outputs.
            await self._try_check(task, check, {}, stdin)
            # The sandbox may have just recovered.
            with suppress(SandboxError):
                return await self._try_check(task, check, outputs, stdin)
            return f"`{check:.60}` brings its sandbox down on these outputs: {error}"

    async def _try_with_retries(
        self, task: ShellTask, check: str, outputs: Files, stdin: bytes
    ) -> str:
        delays = iter(RETRY_DELAYS_S)
        return await retry(
            lambda: self._try_check(task, check, outputs, stdin),
            SandboxError,
            lambda _: next(delays, None),
        )

    async def _try_check(self, task: ShellTask, check: str, outputs: Files, stdin: bytes) -> str:
        """Each check gets a fresh sandbox, so that one cannot rewrite the files of the next."""
        async with self.sandboxes.fresh(SandboxSpec(task.verifier_image or task.image)) as sandbox:
            await put_task_files(sandbox, self.shared_files, task.verifier_files)
            try:
                await put_files(sandbox, outputs)
            except SandboxFileError as error:
                return f"the outputs do not fit beside the verifier: {error}"
            result = await run_command(sandbox, check, task.verify_timeout_s, stdin)
        return f"`{check:.60}` {describe_execution(result)}" if has_failed(result) else ""
