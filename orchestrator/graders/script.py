"""The `script` grader: runs the user's own program in a sandbox."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.graders import GraderConfig, Seconds
from orchestrator.config.issues import Issue
from orchestrator.config.section import FilePath
from orchestrator.errors import (
    GraderError,
    GraderTimeoutError,
    InputError,
    NoScoreError,
)
from orchestrator.graders.code.base import SandboxedGrader
from orchestrator.graders.code.extraction import extract_program
from orchestrator.graders.code.suite import describe_exit
from orchestrator.images.nested import with_data_urls
from orchestrator.records import Attempt, Grade, Task
from orchestrator.sandbox.base import PYTHON, SandboxFileError, last_line

if TYPE_CHECKING:
    from orchestrator.sandbox.pool import SandboxPool


RUN_AS_PROGRAM = 'chmod +x -- "$0" && exec "$0"'


class ScriptGraderConfig(GraderConfig):
    """Runs your own program in a fresh sandbox. Its last line of output is the score."""

    kind: Literal["script"]
    script: FilePath
    """A Python file, or a file that starts with `#!`. It reads the attempt as JSON from stdin."""
    files: list[FilePath] = []
    """Other files to copy into the sandbox, beside the script."""
    timeout_s: Seconds = 60.0
    """The time limit for one reply. A script that exceeds it has failed."""

    uses_sandbox = True

    @property
    def paths(self) -> list[Path]:
        return [Path(each) for each in (self.script, *self.files)]

    @requires(Access.FILES)
    def check_files(self, context: CheckContext) -> Iterator[Issue]:
        for key, message in _file_errors(self):
            yield context.error(key, message)

    def build(self, sandboxes: "SandboxPool") -> "ScriptGrader":
        return ScriptGrader(self, sandboxes)


class ScriptGrader(SandboxedGrader):
    """A user's program, in a fresh sandbox that the model's code has never run in."""

    def __init__(self, config: ScriptGraderConfig, sandboxes: "SandboxPool") -> None:
        super().__init__(sandboxes)
        self._timeout_s = config.timeout_s
        try:
            self._files = {path.name: path.read_bytes() for path in config.paths}
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from None
        for _, message in _file_errors(config):
            raise InputError(message)
        program = f"./{Path(config.script).name}"
        is_python = program.endswith(".py")
        self._command = [PYTHON, program] if is_python else ["sh", "-c", RUN_AS_PROGRAM, program]

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        given = {
            "completion": attempt.completion,
            "completion_answer": attempt.answer,
            "completion_thinking": attempt.thinking,
            "code": extract_program(attempt.completion),
            "task": task.row,
            "messages": attempt.messages,
            "group_seed": attempt.group_seed,
        }
        stdin = json.dumps(with_data_urls(given)).encode()
        async with self._sandboxes.fresh() as sandbox:
            try:
                for name, content in self._files.items():
                    await sandbox.write_file(name, content)
            except SandboxFileError as error:
                raise GraderError(f"{error}; raise sandbox.disk_mb") from None
            run = await sandbox.exec(self._command, self._timeout_s, stdin)
        if run.exit_code or run.exceeded:
            failure = GraderTimeoutError if run.exceeded == "time" else NoScoreError
            raise failure(f"the script gave no score: {describe_exit(run, self._timeout_s)}")
        try:
            return Grade(float(last_line(run.stdout)), detail=last_line(run.stderr)[:200])
        except ValueError:
            line = last_line(run.stdout)
            raise NoScoreError(f"the script's last line is {line!r:.80}, not a number") from None


def _file_errors(config: ScriptGraderConfig) -> Iterator[tuple[str, str]]:
    """Yields the key and the message of each reason why the files cannot be run."""
    script, *others = config.paths
    names = {script.name}
    for index, path in enumerate(others):
        if path.name in names:
            yield f".files.{index}", f"two of the script's files are named {path.name}; rename one"
        names.add(path.name)
    with suppress(OSError):  # a missing file is reported with the config's other inputs
        if not script.name.endswith(".py") and script.is_file():
            with script.open("rb") as file:
                if file.read(2) != b"#!":
                    yield ".script", f"{script} is not a .py file, so it must start with #!"
