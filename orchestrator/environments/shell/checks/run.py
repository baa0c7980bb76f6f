"""Runs one command of a verifier, such that the tests in it cannot be passed by ending them."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache
from typing import NamedTuple

from orchestrator.environments.shell.checks import guest
from orchestrator.environments.shell.checks.guest.runner import REPORT_MARK, signature
from orchestrator.environments.shell.commands import describe_execution
from orchestrator.redaction import redact
from orchestrator.sandbox.base import (
    PYTHON,
    CommandResult,
    Sandbox,
    StdlibSource,
    standalone_source,
)
from orchestrator.wording import clipped

MAX_DETAIL_CHARACTERS, MAX_SAVED_BYTES = 1000, 16 * 2**10
OUTPUT = "verifier output"
"""The key in a grade's `extras`."""
UNPROTECTED = (
    "the verifier starts pytest in a way that drops rlrun's plugin, so the code under test can "
    "pass by exiting early; keep $PYTHONPATH when you set it, and do without `python -I` or `-E`"
)
PHRASES = {
    "error": "had an error",
    "missing": "was not found",
    "skipped": "was skipped",
    "deselected": "was deselected",
}
PYTEST_SUMMARY = re.compile(rb"(?m)^=* ?\d+ (passed|failed|errors?)\b.* in [\d.]+ ?s")


@dataclass(frozen=True)
class Check:
    words: Sequence[str]
    timeout_s: float
    _: KW_ONLY
    stdin: bytes = b""
    own_files: Sequence[str] = ()
    """The verifier's files and folders. Its tests and scripts must not change while tests run."""
    changed_files: Sequence[str] | None = None
    """The code under test. By default, that is all but the tests and the installed packages."""
    reward_files: Sequence[str] = ()
    named_tests: Sequence[str] = ()
    runs_only_named: bool = False


class Failure(NamedTuple):
    node_id: str
    outcome: str
    message: str

    def __str__(self) -> str:
        outcome = PHRASES.get(self.outcome, self.outcome)
        return f"{self.node_id or 'the tests'} {outcome}: {self.message}".removesuffix(": ")


@dataclass(frozen=True)
class CheckResult:
    command: CommandResult
    fault: str = ""
    """Why nothing that the check says can be believed, if so."""
    sessions: int = 0
    """How many times it started pytest or unittest."""
    failures: Sequence[Failure] = ()
    """The first of the tests that failed, or of the named tests that did not pass."""
    failure_count: int = 0
    outcomes: Sequence[str] = ()
    """The outcome of each named test, unless there is a fault."""
    rewards: Mapping[str, bytes] = field(default_factory=dict)

    @classmethod
    def not_run(cls, why: str) -> "CheckResult":
        return cls(CommandResult(1), why)

    @property
    def has_passed(self) -> bool:
        return not (self.fault or self.command.exit_code)

    @property
    def is_unprotected(self) -> bool:
        """Whether a pytest ran without the plugin. Ask only where no model wrote the code."""
        summary = PYTEST_SUMMARY.search(self.command.stdout[-MAX_SAVED_BYTES:])
        return bool(summary) and not self.sessions and not self.fault

    def describe(self) -> str:
        parts = [self.fault] * bool(self.fault) + [str(each) for each in self.failures]
        shown = parts[:1] or [f"it {describe_execution(self.command)}"]
        for part in parts[1:]:
            if len("; ".join([*shown, part])) > MAX_DETAIL_CHARACTERS - 30:
                break
            shown.append(part)
        more = self.failure_count + bool(self.fault) - len(shown)
        text = "; ".join(shown + [f"and {more:,} more"] * (more > 0))
        return clipped(_valid(text), MAX_DETAIL_CHARACTERS)

    @property
    def extras(self) -> dict[str, str]:
        """The end of its stdout and stderr, for the grade of a check that failed."""
        stdout, stderr = self.command.stdout.strip(), self.command.stderr.strip()
        stderr_bytes = max(MAX_SAVED_BYTES // 4, MAX_SAVED_BYTES - len(stdout))
        stdout_bytes = MAX_SAVED_BYTES - min(len(stderr), stderr_bytes)
        tails = filter(None, [stdout[-stdout_bytes:], stderr[-stderr_bytes:]])
        text = redact(b"\n".join(tails).decode(errors="replace"))
        return {OUTPUT: text} if text else {}


async def run_check(sandbox: Sandbox, check: Check) -> CheckResult:
    """Raises only what `Sandbox.exec` does, whatever the code under test does."""
    key = secrets.token_hex(16)
    request = {
        "key": key,
        "sources": {
            "startup": _source("startup"),
            "watch": _source("node_ids", "processes", "files", "monitor", "authors", "plugin"),
        },
        "own_files": check.own_files,
        "changed_files": check.changed_files,
        "reward_files": check.reward_files,
        "named_tests": check.named_tests,
        "selected_tests": check.named_tests if check.runs_only_named else (),
    }
    stdin = json.dumps(request).encode() + b"\n" + check.stdin
    run = await sandbox.exec([PYTHON, "-c", _runner(), *check.words], check.timeout_s, stdin)
    output, _, line = run.stdout.rpartition(REPORT_MARK)
    signed, _, content = line.partition(b"\n")[0].partition(b" ")
    if run.exceeded or signed != signature(content, key):
        return CheckResult(run, f"it {describe_execution(run)}")
    report = json.loads(content)
    result = CheckResult(
        replace(run, stdout=output),
        report["fault"],
        report["sessions"],
        [Failure(*each) for each in report["failures"]],
        report["failure_count"],
    )
    if result.fault:
        return result
    rewards = {path: bytes.fromhex(text) for path, text in report["rewards"].items()}
    return replace(result, outcomes=report["outcomes"], rewards=rewards)


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()


def _source(*modules: str) -> str:
    return standalone_source(*(f"{guest.__name__}.{module}" for module in modules))


@cache
def _runner() -> StdlibSource:
    # With `-c`, a file in the working folder could stand in for a module of the standard library.
    safe_path = "import sys\nsys.path[:] = filter(None, sys.path)\n"
    modules = "node_ids", "processes", "files", "named_tests", "runner"
    return StdlibSource(safe_path + _source(*modules))
