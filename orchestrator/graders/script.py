"""The `script` grader: runs the user's own program in a sandbox."""

import json
from pathlib import Path

from orchestrator.config.graders import ScriptGraderConfig
from orchestrator.errors import GraderError, GraderTimeoutError, InputError, NoScoreError
from orchestrator.graders.code.base import SandboxedGrader
from orchestrator.graders.code.checker import describe_exit
from orchestrator.graders.code.extraction import extract_program
from orchestrator.records import Attempt, Grade, Task
from orchestrator.sandbox.base import PYTHON, SandboxFileError, last_line
from orchestrator.sandbox.pool import SandboxPool

RUN_AS_PROGRAM = 'chmod +x -- "$0" && exec "$0"'


class ScriptGrader(SandboxedGrader):
    """A user's program, in a fresh sandbox that the model's code has never run in."""

    def __init__(self, config: ScriptGraderConfig, sandboxes: SandboxPool) -> None:
        super().__init__(sandboxes)
        self._timeout_s = config.timeout_s
        self._files: dict[str, bytes] = {}
        for path in map(Path, (config.script, *config.files)):
            if path.name in self._files:
                raise InputError(f"two of the script's files are named {path.name}; rename one")
            try:
                self._files[path.name] = path.read_bytes()
            except OSError as error:
                raise InputError(f"{path}: {error.strerror}") from None
        name = Path(config.script).name
        self._command = [PYTHON, f"./{name}"]
        if not name.endswith(".py"):
            if not self._files[name].startswith(b"#!"):
                raise InputError(f"{config.script}: is no .py file, so it must start with #!")
            self._command = ["sh", "-c", RUN_AS_PROGRAM, f"./{name}"]

    async def grade(self, task: Task, attempt: Attempt) -> Grade:
        given = {
            "completion": attempt.completion,
            "code": extract_program(attempt.completion),
            "task": task.row,
            "messages": attempt.messages,
            "group_seed": attempt.group_seed,
        }
        async with self._sandboxes.fresh() as sandbox:
            try:
                for name, content in self._files.items():
                    await sandbox.write_file(name, content)
            except SandboxFileError as error:
                raise GraderError(f"{error}; raise sandbox.disk_mb") from None
            run = await sandbox.exec(self._command, self._timeout_s, json.dumps(given).encode())
        if run.exit_code or run.exceeded:
            failure = GraderTimeoutError if run.exceeded == "time" else NoScoreError
            raise failure(f"the script gave no score: {describe_exit(run, self._timeout_s)}")
        try:
            return Grade(float(last_line(run.stdout)), detail=last_line(run.stderr)[:200])
        except ValueError:
            line = last_line(run.stdout)
            raise NoScoreError(f"the script's last line is {line!r:.80}, not a number") from None
