"""Runs the episodes of an agent: starts its program, and reads its completion and its reward."""

import asyncio
import json
import os
import secrets
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.config.command import CommandSettings
from orchestrator.environments.agent.process import AgentProcess
from orchestrator.environments.agent.variables import REWARD_FILE, agent_variables
from orchestrator.environments.base import ChatEndpointInfo, Environment, Harness
from orchestrator.environments.observations import as_grade
from orchestrator.environments.seats import as_seat_grades
from orchestrator.errors import InputError, NoScoreError, OutageError
from orchestrator.images.nested import with_data_urls
from orchestrator.records import Grade, Task
from orchestrator.redaction import redact
from orchestrator.runtime.child_processes import describe_exit, variables_without_secrets
from orchestrator.runtime.open_files import raise_open_file_limit
from orchestrator.runtime.reaper import Reaper

MAX_REWARD_BYTES = 2**16


class NoRewardError(NoScoreError):
    """An agent without graders has exited normally, and written no reward."""


class AgentEnvironment(Environment):
    takes_seats = True

    def __init__(
        self,
        name: str,
        train_tasks: Sequence[Task],
        eval_tasks: Sequence[Task],
        command: CommandSettings,
        capacity: int | None,
        reads_reward: bool,
        has_graders: bool,
    ) -> None:
        self.name, self.train_tasks, self.eval_tasks = name, train_tasks, eval_tasks
        self.command, self.capacity = command, capacity
        self.inherited = variables_without_secrets()
        self.reads_reward, self.needs_own_reward = reads_reward, reads_reward and not has_graders
        self._scratch: tuple[Path, Reaper] | None = None

    async def start(self) -> None:
        raise_open_file_limit()

    def open(self, task: Task, group_seed: int, seed: int) -> "AgentHarness":
        return AgentHarness(self, task, group_seed)

    def new_reward_file(self) -> Path:
        """A path that is not yet a file, in a folder that goes when rlrun does."""
        if not self._scratch:
            folder = Path(tempfile.mkdtemp(prefix="rlrun-agents-")).absolute()
            self._scratch = folder, Reaper(folder)
        return self._scratch[0] / f"{secrets.token_hex(16)}.json"

    async def close(self) -> None:
        scratch, self._scratch = self._scratch, None
        if scratch:
            await asyncio.to_thread(scratch[1].close)


class AgentHarness(Harness):
    def __init__(self, environment: AgentEnvironment, task: Task, group_seed: int) -> None:
        self._environment, self._task, self._group_seed = environment, task, group_seed

    async def run(self, chat: ChatEndpointInfo) -> Grade | dict[str, Grade]:
        environment, process = self._environment, AgentProcess()
        command, reward_file = environment.command, environment.new_reward_file()
        variables = agent_variables(
            command, environment.inherited, chat, self._group_seed, reward_file
        )
        stdin = json.dumps(with_data_urls(self._task.row)).encode() + b"\n"
        try:
            await process.run(command.argv, command.cwd, variables, stdin)
            if process.flood:
                raise NoScoreError(f"the agent wrote {process.flood}")
            if process.exit_code:
                last_line = process.stderr.rpartition("\n")[2].strip()[:300]
                ending = f"the agent {describe_exit(process.exit_code)}"
                failure = OutageError if process.exit_code == os.EX_TEMPFAIL else NoScoreError
                raise failure(f"{ending}: {last_line}" if last_line else ending)
            self.completion = process.stdout.rstrip("\r\n")
            return self._own_grade(reward_file, chat.seat_urls)
        finally:
            self.stderr = process.stderr
            with suppress(OSError):
                reward_file.unlink()

    def _own_grade(self, reward_file: Path, seats: Collection[str]) -> Grade | dict[str, Grade]:
        # Unlike `Path.is_file`, this never raises.
        if not (self._environment.reads_reward and os.path.isfile(reward_file)):  # noqa: PTH113
            if self._environment.needs_own_reward:
                raise NoRewardError(f"the agent wrote no ${REWARD_FILE}, and there are no graders")
            self.gives_reward = False
            return as_seat_grades(0, seats) if seats else Grade(0.0)
        with reward_file.open("rb") as file:
            content = file.read(MAX_REWARD_BYTES + 1)
        if len(content) > MAX_REWARD_BYTES:
            raise NoScoreError(f"the agent's ${REWARD_FILE} is over {MAX_REWARD_BYTES:,} bytes")
        try:
            reward = _read_json(content)
            return as_seat_grades(reward, seats) if seats else as_grade(reward)
        except (ValueError, OverflowError, RecursionError, InputError):
            text = redact(content.decode(errors="replace"))
            raise NoScoreError(
                f"the agent's ${REWARD_FILE} holds {text!r:.80}, and not a number or a JSON "
                "object of numbers"
            ) from None


def _read_json(content: bytes) -> object:
    try:
        return json.loads(content)
    except ValueError:  # a shell's calculator writes one half as `.5`
        return float(content)
