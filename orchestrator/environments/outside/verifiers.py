"""An environment package of `verifiers`, whose own loop calls the rollout's chat URL."""

import asyncio
from collections.abc import Iterable

from orchestrator.config.environments.verifiers import VerifiersConfig
from orchestrator.environments.outside.verifiers_process import Answer, Worker
from orchestrator.environments.protocol import ChatAccess, Environment, Harness
from orchestrator.environments.split import hold_out
from orchestrator.errors import InputError, OutageError, RunError
from orchestrator.plain_data import plain
from orchestrator.processes.cleanup import clean_up
from orchestrator.processes.clock import finishes, turn
from orchestrator.processes.restarts import Restarts
from orchestrator.records import Grade, Task

CANCEL_S = 10.0
MAX_DETAIL_CHARACTERS = 1000


class VerifiersEnvironment(Environment):
    def __init__(self, config: VerifiersConfig) -> None:
        self.name, self.capacity, self._config = config.label, config.max_episodes, config
        self.train_tasks, self.eval_tasks = [], []
        self._digests: dict[str, list[int]] = {}
        self._worker: Worker | None = None
        self._restarts = Restarts(f"the worker of `{config.package}`")
        self._restart: tuple[asyncio.Task[None], asyncio.Semaphore] | None = None

    async def start(self) -> None:
        if not self._digests:
            self._worker = Worker(self._config)
            self._digests = await self._worker.load()
            self._split()

    def open(self, task: Task, group_seed: int, seed: int) -> Harness:
        return VerifiersHarness(self, task)

    async def close(self) -> None:
        if self._restart and self._restart[0].cancel():
            await asyncio.wait([self._restart[0]])
        await self._close_worker()

    async def worker(self) -> Worker:
        """A new one if the last has ended. Episodes wait for it together, and off their clocks."""
        if not self._restart and self._worker and self._worker.fate:
            over = asyncio.Semaphore(0)
            self._restart = asyncio.create_task(self._replace(self._worker)), over
            self._restart[0].add_done_callback(lambda _: over.release())
        if restart := self._restart:
            async with turn(restart[1]):
                restart[0].result()
        assert self._worker
        return self._worker

    async def _replace(self, old: Worker) -> None:
        self._restarts.record(old.fate, old.last_lines())
        await self._close_worker()
        try:
            self._worker = Worker(self._config)
            digests = await self._worker.load()
        except InputError as error:
            raise RunError(f"at a restart: {error}") from None
        if digests != self._digests:
            raise RunError(f"`{self._config.package}` gave other tasks when it was loaded again")
        self._restart = None

    async def _close_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            await clean_up(worker.close(), f"the worker of `{self._config.package}`")

    def _split(self) -> None:
        train, own = self._digests["train"], self._digests["eval"]
        if train and own and not self._config.held_out:
            self.train_tasks = self._tasks("train", range(len(train)))
            self.eval_tasks = self._tasks("eval", range(len(own)))
            return
        side = "train" if train else "eval"
        digests = self._digests[side]
        if len(digests) < 2:
            raise InputError(
                f"the verifiers package `{self._config.package}` has fewer than two tasks, so none "
                "can be held out; check its `arguments`"
            )
        # Tasks that are all alike may yet differ by their number, as where it is a seed.
        identities = digests if len(set(digests)) > 1 else range(len(digests))
        kept, held_out = hold_out(identities, self._config.held_out)
        self.train_tasks, self.eval_tasks = self._tasks(side, kept), self._tasks(side, held_out)

    def _tasks(self, side: str, indices: Iterable[int]) -> list[Task]:
        digests, origin = self._digests[side], self._config.package
        return [Task(f"{side}-{n}", {"digest": digests[n]}, origin) for n in indices]


class VerifiersHarness(Harness):
    def __init__(self, environment: VerifiersEnvironment, task: Task) -> None:
        self._environment, self._task = environment, task
        self._playing: tuple[Worker, int, Answer] | None = None

    async def run(self, chat: ChatAccess) -> Grade:
        worker, (side, _, index) = await self._environment.worker(), self._task.id.partition("-")
        number, answer = worker.play(side, int(index), chat)
        self._playing = worker, number, answer
        if (reply := await asyncio.shield(answer)) is None:
            raise OutageError(f"the package's worker {worker.fate}")
        grade = Grade(**plain(reply["grade"]))
        if grade.reward is None:
            return Grade.error(worker.redact(grade.detail)[:MAX_DETAIL_CHARACTERS])
        return grade

    async def close(self) -> None:
        """A worker that can't cancel an episode is stuck, and would fail every later one."""
        if self._playing and not self._playing[2].done():
            worker, number, answer = self._playing
            worker.cancel(number)
            if not await finishes(answer, CANCEL_S):
                worker.kill("stopped answering")
