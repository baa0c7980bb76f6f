"""Runs a `verifiers` package in a worker process, whose own loop calls the rollout's chat URL."""

import asyncio
import json
import os
import shutil
import signal
import site
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from typing import Any

import orchestrator
from orchestrator.data.rows import LabelledRow
from orchestrator.data.splits import split_by_position
from orchestrator.environments.base import ChatEndpointInfo, Environment, Harness
from orchestrator.errors import MAX_TRACEBACK_CHARACTERS, InputError, OutageError, RunError
from orchestrator.integrations.verifiers.worker.package import DISABLED_URL, LoadRequest
from orchestrator.plain_data import to_plain_data
from orchestrator.records import Grade, Task
from orchestrator.runtime.child_processes import ChildLog, RestartCounter, describe_exit
from orchestrator.runtime.concurrency import clean_up, finishes_within, holding_slot

EXIT_S = 5.0
MAX_LINE_BYTES = 64 * 2**20
MIN_SECRET_CHARACTERS = 8
CANCEL_S = 10.0
GROUP_S = 240.0
MAX_DETAIL_CHARACTERS = 1000

INHERITED_VARIABLES = (
    *("PATH", "LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH", "OMP_NUM_THREADS"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NLTK_DATA"),
    *("HF_HOME", "HF_ENDPOINT", "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"),
    *("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"),
)


# With rlrun's folder on its path, the package would get rlrun's libraries in place of its own.
BOOTSTRAP = """
import sys
del sys.path[0]
if sys.version_info < (3, 11):
    sys.exit("it needs Python 3.11 or later")
from importlib.util import module_from_spec, spec_from_file_location
sys.modules["orchestrator"] = module_from_spec(spec_from_file_location("orchestrator", sys.argv[1]))
from orchestrator.integrations.verifiers.worker.main import main
main(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
"""

WorkerReply = asyncio.Future[dict[str, Any] | None]
"""Resolves to None if the worker has ended."""


@dataclass(frozen=True)
class WorkerSettings:
    """What the worker loads, and how it is started."""

    request: LoadRequest
    python: str | None
    pass_env: list[str]
    load_timeout_s: float

    @property
    def package(self) -> str:
        return self.request.package


class VerifiersWorker:
    """The process that the package runs in. `worker/main.py` describes its protocol.

    Its scratch folder is removed, but verifiers leaves a `/tmp/vf-port-*` file per tool server."""

    def __init__(self, settings: WorkerSettings) -> None:
        python, variables = settings.python or sys.executable, _worker_variables(settings)
        if not shutil.which(python):
            raise InputError(
                f"`python`: there is no interpreter {python}; make one with `python3 -m venv venv "
                f"&& venv/bin/pip install verifiers {settings.package}`"
            )
        self._settings, self._numbers = settings, count()
        self._answers: dict[int | None, WorkerReply] = {}
        self._log, self._scratch = ChildLog(), tempfile.mkdtemp(prefix="rlrun-verifiers-")
        self._channel, theirs = socket.socketpair()
        command = [python, "-c", BOOTSTRAP, orchestrator.__file__, theirs.fileno(), os.getpid()]
        with theirs:
            self._process = subprocess.Popen(
                [*map(str, command), self._scratch],
                stdin=subprocess.DEVNULL,
                stdout=self._log.fileno(),
                stderr=self._log.fileno(),
                pass_fds=[theirs.fileno()],
                cwd=self._scratch,
                env=variables | {"HOME": self._scratch, "TMPDIR": self._scratch},
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        self._writer: asyncio.StreamWriter | None = None
        self.rows: dict[str, list[dict[str, Any]]] = defaultdict(list)
        """The content of each task, by side."""
        self.exit_reason = ""
        """Empty while the process is running."""

    async def load(self) -> dict[str, list[int]]:
        """Loads the package, and returns a digest of each task under `train` and `eval`."""
        settings = self._settings
        reader, self._writer = await asyncio.open_connection(
            sock=self._channel, limit=MAX_LINE_BYTES
        )
        self._listening = asyncio.create_task(self._listen(reader))
        answer = self._ask(None, asdict(settings.request))
        if not await finishes_within(answer, settings.load_timeout_s):
            self.kill("did not load")
            error = f"it has not loaded after {settings.load_timeout_s:g} s; raise `load_timeout_s`"
        elif (reply := answer.result()) is None:
            error = f"its worker {self.exit_reason} while it loaded\n{self.last_lines()}".strip()
        elif not (error := reply.get("error", "")):
            return dict(reply["tasks"])
        raise InputError(f"the verifiers package `{settings.package}`: {self.redact(error)}")

    def start(self, **request: object) -> tuple[int, WorkerReply]:
        number = next(self._numbers)
        return number, self._ask(number, {"id": number, **request})

    def forget(self, seeds: Sequence[int]) -> None:
        self._send({"forget": list(seeds)})

    def read_grade(self, sent: dict[str, Any]) -> Grade:
        grade = Grade(**to_plain_data(sent))
        detail = self.redact(grade.detail)[:MAX_DETAIL_CHARACTERS]
        traceback = self.redact(grade.traceback)[-MAX_TRACEBACK_CHARACTERS:]
        return replace(grade, detail=detail, traceback=traceback)

    def cancel(self, number: int) -> None:
        self._send({"id": number})

    def last_lines(self) -> str:
        return self.redact(self._log.last_lines())

    def redact(self, text: str) -> str:
        for name in self._settings.pass_env:
            if len(value := os.environ.get(name, "")) >= MIN_SECRET_CHARACTERS:
                text = text.replace(value, f"[{name}]")
        return text

    def kill(self, exit_reason: str) -> None:
        if not self.exit_reason:
            self.exit_reason = exit_reason
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        while self._answers:
            self._answers.popitem()[1].set_result(None)

    async def close(self) -> None:
        """Closes the worker's input first, so that it can stop its tool servers and containers."""
        try:
            if self._writer:
                self._writer.close()
                self._listening.cancel()
            await self._exit_code(EXIT_S)
        finally:
            self.kill("was closed")
            self._channel.close()
            self._log.close()
            shutil.rmtree(self._scratch, ignore_errors=True)
        await self._exit_code(EXIT_S)

    def _ask(self, number: int | None, message: object) -> WorkerReply:
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self._send(message)
        if self.exit_reason:
            self.kill(self.exit_reason)
        return answer

    def _send(self, message: object) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(f"{json.dumps(message)}\n".encode())

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with suppress(OSError, ValueError, KeyError):
            while line := await reader.readline():
                reply = json.loads(line)
                if "row" in reply:
                    self.rows[reply["side"]].append(reply["row"])
                else:
                    self._answers.pop(reply.get("id")).set_result(reply)
        self.kill(describe_exit(await self._exit_code(EXIT_S)))

    async def _exit_code(self, seconds: float) -> int | None:
        for _ in range(int(seconds / 0.01)):
            if self._process.poll() is not None:
                break
            await asyncio.sleep(0.01)
        return self._process.returncode


class VerifiersEnvironment(Environment):
    def __init__(
        self, name: str, settings: WorkerSettings, held_out: int | None, capacity: int | None
    ) -> None:
        self.name, self.capacity = name, capacity
        self._settings, self._held_out = settings, held_out
        self.train_tasks, self.eval_tasks = [], []
        self._digests: dict[str, list[int]] = {}
        self._worker: VerifiersWorker | None = None
        self._restarts = RestartCounter(f"the worker of `{settings.package}`")
        self._restart: tuple[asyncio.Task[None], asyncio.Semaphore] | None = None

    async def start(self) -> None:
        if not self._digests:
            self._worker = VerifiersWorker(self._settings)
            self._digests = await self._worker.load()
            self._split()

    def open(self, task: Task, group_seed: int, seed: int) -> Harness:
        return VerifiersHarness(self, task, seed)

    async def grade_group(self, seeds: Sequence[int]) -> list[Grade]:
        worker = await self.worker()
        _, answer = worker.start(group=list(seeds))
        if not await finishes_within(answer, GROUP_S):
            worker.kill(f"took over {GROUP_S:g} s to score a group")
        sent = (answer.result() or {}).get("grades", {})
        lost = Grade.error(f"the package's worker {worker.exit_reason or 'was restarted'}")
        return [worker.read_grade(sent[str(s)]) if str(s) in sent else lost for s in seeds]

    def forget(self, seeds: Sequence[int]) -> None:
        if self._worker:
            self._worker.forget(seeds)

    async def close(self) -> None:
        if self._restart and self._restart[0].cancel():
            await asyncio.wait([self._restart[0]])
        await self._close_worker()

    async def worker(self) -> VerifiersWorker:
        """The worker, restarted if it has ended. The wait pauses episodes' time limits."""
        if not self._restart and self._worker and self._worker.exit_reason:
            restarted = asyncio.Semaphore(0)
            self._restart = asyncio.create_task(self._replace(self._worker)), restarted
            self._restart[0].add_done_callback(lambda _: restarted.release())
        if restart := self._restart:
            async with holding_slot(restart[1]):
                restart[0].result()
        assert self._worker
        return self._worker

    async def _replace(self, old: VerifiersWorker) -> None:
        self._restarts.record(old.exit_reason, old.last_lines())
        await self._close_worker()
        try:
            self._worker = VerifiersWorker(self._settings)
            digests = await self._worker.load()
        except InputError as error:
            raise RunError(f"at a restart: {error}") from None
        if digests != self._digests:
            raise RunError(
                f"`{self._settings.package}` gave different tasks when it was loaded again"
            )
        self._worker.rows.clear()  # the tasks have those of the first worker
        self._restart = None

    async def _close_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            await clean_up(worker.close(), f"the worker of `{self._settings.package}`")

    def _split(self) -> None:
        train, own = self._digests["train"], self._digests["eval"]
        if train and own and not self._held_out:
            self.train_tasks = self._tasks("train", range(len(train)))
            self.eval_tasks = self._tasks("eval", range(len(own)))
            return
        side = "train" if train else "eval"
        digests = self._digests[side]
        if len(digests) < 2:
            raise InputError(
                f"the verifiers package `{self._settings.package}` has fewer than two tasks, so "
                "none can be held out; check its `arguments`"
            )
        # Tasks with equal content may still differ by their index, which may be a seed.
        identities = digests if len(set(digests)) > 1 else range(len(digests))
        kept, held_out = split_by_position(identities, self._held_out)
        self.train_tasks, self.eval_tasks = self._tasks(side, kept), self._tasks(side, held_out)

    def _tasks(self, side: str, indices: Iterable[int]) -> list[Task]:
        """A task is known by its digest, which also covers the images that its row may lack."""
        assert self._worker
        rows, digests = self._worker.rows[side], self._digests[side]
        return [
            Task(
                f"{side}-{n}",
                LabelledRow(rows[n], identity={"digest": digests[n]}),
                f"{self._settings.package}, task {side}-{n}",
            )
            for n in indices
        ]


class VerifiersHarness(Harness):
    def __init__(self, environment: VerifiersEnvironment, task: Task, seed: int) -> None:
        self._environment, self._task, self._seed = environment, task, seed
        self._running: tuple[VerifiersWorker, int, WorkerReply] | None = None

    async def run(self, chat: ChatEndpointInfo) -> Grade:
        worker, (side, _, index) = await self._environment.worker(), self._task.id.partition("-")
        number, answer = worker.start(task=[side, int(index)], seed=self._seed, chat=asdict(chat))
        self._running = worker, number, answer
        if (reply := await asyncio.shield(answer)) is None:
            raise OutageError(f"the package's worker {worker.exit_reason}")
        self._environment.has_group_rewards |= bool(reply.get("awaits_group"))
        grade = worker.read_grade(reply["grade"])
        self.gives_reward = not grade.is_skipped
        return replace(grade, is_skipped=False)

    async def close(self) -> None:
        """Kills a worker that cannot cancel an episode, since it would fail every later one."""
        if self._running and not self._running[2].done():
            worker, number, answer = self._running
            worker.cancel(number)
            if not await finishes_within(answer, CANCEL_S):
                worker.kill("stopped answering")


def _worker_variables(settings: WorkerSettings) -> dict[str, str]:
    """Passes on no keys but those in `pass_env`, and disables the default hosted endpoints."""
    for name in settings.pass_env:
        if name not in os.environ:
            raise InputError(f"`pass_env`: the variable {name} is not set; export it")
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    direct = ",".join(filter(None, ["127.0.0.1,localhost", os.environ.get("NO_PROXY")]))
    variables = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ} | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, folders)),
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONHASHSEED": "0",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PRIME_INFERENCE_URL": DISABLED_URL,
        "PRIME_API_BASE_URL": DISABLED_URL,
        "OPENAI_BASE_URL": DISABLED_URL,
        "NO_PROXY": direct,
        "no_proxy": direct,
    }
    return variables | {name: os.environ[name] for name in settings.pass_env}
