"""Grades a shell episode by the files that it left, in sandboxes that the model never used."""

import json
from contextlib import suppress
from dataclasses import dataclass

from orchestrator.environments.base import last_reply
from orchestrator.environments.shell.checks.run import Check, CheckResult, run_check
from orchestrator.environments.shell.checks.scores import (
    DO_NOT_FIT,
    RUN_NAMED_TESTS,
    grade_commands,
    grade_named_tests,
)
from orchestrator.environments.shell.tasks import ShellTask
from orchestrator.environments.shell.workspace import Submission
from orchestrator.graders.failures import RETRY_DELAYS_S
from orchestrator.images.nested import with_data_urls
from orchestrator.records import Grade, Message
from orchestrator.runtime.retries import retry
from orchestrator.sandbox.base import SandboxError, SandboxFileError
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.sandbox.trees import Tree


@dataclass(frozen=True)
class Verifier:
    sandboxes: SandboxPool

    async def grade(
        self, task: ShellTask, submission: Submission, messages: list[Message]
    ) -> Grade:
        """The model's code may be what kills a check, so that is a failure and not an outage."""
        given = {"completion": last_reply(messages), "messages": with_data_urls(messages)}
        stdin = json.dumps(given).encode()
        commands = [["sh", "-c", "--", command] for command in task.verify]
        results = []
        for words in commands or [["sh", "-c", RUN_NAMED_TESTS, "sh", *task.named_test_files]]:
            check = Check(
                words,
                task.verify_timeout_s,
                stdin=stdin,
                own_files=_files(submission.verifier_files.written),
                changed_files=_files(submission.changes.written),
                named_tests=task.named_tests,
                runs_only_named=not commands,
            )
            results.append(await self._run_check(check, submission))
        if task.fail_to_pass:
            return grade_named_tests(task, results[0])
        return grade_commands(task, results)

    async def _run_check(self, check: Check, submission: Submission) -> CheckResult:
        try:
            return await self._try_with_retries(check, submission)
        except SandboxError as error:
            # It is an outage, and this raises, only if the sandbox also fails without the outputs.
            await self._try_check(check, submission.without_changes())
            # The sandbox may have just recovered.
            with suppress(SandboxError):
                return await self._try_check(check, submission)
            return CheckResult.not_run(f"it brings its sandbox down on these outputs: {error}")

    async def _try_with_retries(self, check: Check, submission: Submission) -> CheckResult:
        delays = iter(RETRY_DELAYS_S)
        return await retry(
            lambda: self._try_check(check, submission),
            SandboxError,
            lambda _: next(delays, None),
        )

    async def _try_check(self, check: Check, submission: Submission) -> CheckResult:
        """Each check gets a fresh sandbox, so that one cannot rewrite the files of the next."""
        async with self.sandboxes.fresh(submission.spec) as sandbox:
            try:
                await submission.put(sandbox)
            except SandboxFileError as error:
                return CheckResult.not_run(f"{DO_NOT_FIT}: {error}")
            return await run_check(sandbox, check)


def _files(tree: Tree) -> list[str]:
    return [path for path, entry in tree.items() if entry.kind == "file"]
