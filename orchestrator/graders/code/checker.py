"""Runs a test suite against a reply's code in a sandbox, and scores the results."""

import json
import re
import secrets
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Literal

from orchestrator.config.graders import FunctionGraderSection
from orchestrator.errors import GraderError
from orchestrator.graders.code import harness
from orchestrator.graders.code.extraction import ExtractedCode
from orchestrator.records import Grade
from orchestrator.sandbox.base import PYTHON, CommandResult, SandboxError, TrustedSource, last_line
from orchestrator.sandbox.pool import SandboxPool

SuiteStep = tuple[str, Literal["given", "setup", "test"]]
"""Source, and whether it comes with the problem, prepares the tests, or is one."""

HARNESS_FILES = ("mirrors.py", "wire.py", "candidate.py", "solution.py", "checker.py")


@dataclass(frozen=True)
class Suite:
    steps: tuple[SuiteStep, ...]
    own: tuple[str, ...] = ()
    """Names that are the reply's to define, whatever else has them."""
    classes: tuple[str, ...] = ()
    """The source of those that the tests define for the reply to use."""
    refused: tuple[str, ...] = ()
    """Attributes that the tests may not take from an object of the reply's."""

    @property
    def size(self) -> int:
        return sum(role == "test" for _, role in self.steps)


async def run_suite(
    sandboxes: SandboxPool,
    config: FunctionGraderSection,
    suite: Suite,
    code: ExtractedCode,
    seed: int,
    in_place: bool = True,
) -> Grade:
    timeout_s, partial_credit = config.timeout_s, config.partial_credit
    if not code.answers:
        return Grade(0.0, detail="the reply has no code")
    # Only the checker learns this, so no other process can write a line that counts.
    secret = secrets.token_hex(16)
    job = {
        "secret": secret,
        "code": [[*suite.classes, *code.given], code.helpers, code.answers],
        "refused": suite.refused,
        "in_place": in_place,
        "steps": suite.steps,
        "own": suite.own,
        "seed": seed,
        "goes_on": partial_credit,
    }
    async with sandboxes.fresh() as sandbox:
        run = await sandbox.exec([PYTHON, "-c", _program()], timeout_s, json.dumps(job).encode())
    events = [json.loads(line) for line in re.findall(f"{secret} (.*)\n".encode(), run.stdout)]
    failure = next((detail for event, detail in events if event == "failed"), "")
    # Once the reply's code has started, whatever goes wrong may be its doing. An error then
    # would let it escape the zero.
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
def _program() -> TrustedSource:
    sources = (resources.files(harness).joinpath(name).read_text("utf-8") for name in HARNESS_FILES)
    joined = re.sub(r"(?m)^from orchestrator\..*$", "", "\n".join(sources))
    return TrustedSource(f"from __future__ import annotations\n{joined}\ncheck()\n")
