"""Runs a test suite against a reply's code in a sandbox, and scores the results."""

import json
import re
import secrets
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Literal

from orchestrator.errors import GraderError
from orchestrator.graders.code.base import FunctionGraderConfig
from orchestrator.graders.code.extraction import ExtractedCode
from orchestrator.graders.code.implicit_imports import prelude
from orchestrator.records import Grade
from orchestrator.sandbox.base import (
    PYTHON,
    CommandResult,
    PreloadableSource,
    SandboxError,
    TrustedSource,
    last_line,
    standalone_source,
)

if TYPE_CHECKING:
    from orchestrator.sandbox.pool import SandboxPool

SuiteStep = tuple[str, Literal["given", "setup", "test"]]
"""Source code, and whether it comes with the problem, prepares the tests, or is a test."""

HARNESS = "orchestrator.graders.code.harness"


@dataclass(frozen=True)
class Suite:
    steps: tuple[SuiteStep, ...]
    reply_names: tuple[str, ...] = ()
    """The names that the reply must define, even if the row's code defines them too."""
    classes: tuple[str, ...] = ()
    """The source of the classes that the tests define for the reply to use."""
    refused_attributes: tuple[str, ...] = ()
    """Attributes that the tests may not read from one of the reply's objects."""
    has_implicit_imports: bool = False
    """Whether the reply may use LeetCode's names without importing them."""

    @property
    def size(self) -> int:
        return sum(role == "test" for _, role in self.steps)


async def run_suite(
    sandboxes: "SandboxPool",
    config: FunctionGraderConfig,
    suite: Suite,
    code: ExtractedCode,
    seed: int,
    in_place: bool = True,
) -> Grade:
    timeout_s, partial_credit = config.timeout_s, config.partial_credit
    if not code.answers:
        return Grade.unreadable("the reply has no code")
    given = [*suite.classes, *code.given]
    if suite.has_implicit_imports:
        names = suite.reply_names
        given.insert(0, prelude([*given, *code.helpers, *code.answers, *names], own=names))
    # Only the checker learns this, so no other process can write a line that counts.
    secret = secrets.token_hex(16)
    job = {
        "secret": secret,
        "code": [given, code.helpers, code.answers],
        "refused_attributes": suite.refused_attributes,
        "in_place": in_place,
        "steps": suite.steps,
        "reply_names": suite.reply_names,
        "seed": seed,
        "continue_after_failure": partial_credit,
    }
    program = _checker()
    async with sandboxes.fresh() as sandbox:
        run = await sandbox.exec([PYTHON, "-c", program], timeout_s, json.dumps(job).encode())
    events = [json.loads(line) for line in re.findall(f"{secret} (.*)\n".encode(), run.stdout)]
    failure = next((detail for event, detail in events if event == "failed"), "")
    # Once the reply's code has started, it may be the cause of anything that goes wrong. Raising
    # would give no reward, and so let it escape a score of 0.
    was_silenced = run.is_truncated or (run.exit_code > 128 and not run.exceeded)
    kinds = [event for event, _ in events]
    before = kinds[: kinds.index("started")] if "started" in kinds else kinds
    if "failed" in before or not ("started" in kinds or was_silenced):
        _raise_for_broken_tests(run, failure)
    # Tests that pass without the reply earn it nothing.
    passed, size = kinds.count("passed") - len(before), suite.size - len(before)
    if run.exceeded not in (None, "time") or not size:
        passed, size = 0, size or 1
    return grade_from_counts(passed, size, failure or describe_exit(run, timeout_s), partial_credit)


def grade_from_counts(passed: int, size: int, failure: str, partial_credit: bool) -> Grade:
    if passed == size:
        return Grade(1.0, detail="passed")
    if partial_credit:
        return Grade(passed / size, detail=f"passed {passed} of {size}; {failure}")
    return Grade(0.0, detail=failure)


def describe_exit(run: CommandResult, timeout_s: float) -> str:
    if run.exceeded == "time":
        return f"not done within timeout_s ({timeout_s:g})"
    if run.exceeded:
        return f"killed at the sandbox's limit on {run.exceeded}"
    return f"ended with exit code {run.exit_code}: {last_line(run.stderr):.200}".removesuffix(": ")


def _raise_for_broken_tests(run: CommandResult, failure: str) -> None:
    if failure:
        raise GraderError(f"the tests fail before they use the reply: {failure}")
    if run.exceeded:
        raise GraderError(f"the tests reach the limit on {run.exceeded} before they use the reply")
    if run.exit_code:
        raise SandboxError("checker", f"the checker did not start: {last_line(run.stderr)}")
    raise GraderError("the tests never use the reply's code")


@cache
def _checker() -> PreloadableSource:
    return PreloadableSource(harness_program("check()", "wire", "loading", "candidate", "checker"))


@cache
def harness_program(start: str, *files: str) -> TrustedSource:
    """Joins these files of the harness, and ends with the statement `start`."""
    source = standalone_source(*(f"{HARNESS}.{name}" for name in files))
    return TrustedSource(f"from __future__ import annotations\n{source}\n{start}\n")
