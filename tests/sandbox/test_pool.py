import asyncio

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat_count
from orchestrator.runtime.concurrency import PausableTimeout
from orchestrator.sandbox import pool as pool_module
from orchestrator.sandbox.base import CommandResult, Sandbox, SandboxError
from orchestrator.sandbox.spec import SandboxSpec
from tests.sandbox.driving import with_pool


class FakeSandbox(Sandbox):
    def __init__(self, backend):
        self.backend = backend

    async def exec(self, command, timeout_s, stdin=b""):
        await self.backend.step("exec")
        return CommandResult(0)

    async def close(self):
        await self.backend.step("close")
        self.backend.live -= 1


class FakeBackend:
    """A step waits for its entry in `gates`, and raises its entry in `faults` once."""

    caveats = ("it is fake.",)

    def __init__(self):
        self.steps, self.gates, self.faults = [], {}, {}
        self.live = self.most_live = 0

    async def step(self, name):
        self.steps.append(name)
        await (self.gates[name].wait() if name in self.gates else asyncio.sleep(0))
        if name in self.faults:
            raise self.faults.pop(name)

    async def build(self):
        pass

    async def start(self):
        await self.step("start")

    async def open(self):
        await self.step("open")
        self.live += 1
        self.most_live = max(self.most_live, self.live)
        return FakeSandbox(self)

    async def close(self):
        await self.step("shut down")

    async def hold(self, name, work):
        """Starts the work, and returns its task once that is stuck at the step."""
        self.gates[name], task = asyncio.Event(), asyncio.create_task(work)
        while name not in self.steps:  # noqa: ASYNC110
            await asyncio.sleep(0)
        return task


@pytest.fixture
def fake(monkeypatch):
    backend = FakeBackend()
    monkeypatch.setattr(pool_module, "build_sandbox_backend", lambda *_: backend)
    return backend


def run(scenario, concurrency=1):
    return with_pool(SandboxConfig(), scenario, concurrency=concurrency)


async def use(pool):
    async with pool.fresh() as sandbox:
        return await sandbox.exec(["true"], 1)


def use_many(count, concurrency=1):
    return run(
        lambda pool: asyncio.gather(*(use(pool) for _ in range(count)), return_exceptions=True),
        concurrency,
    )


async def cancel_repeatedly(task):
    for _ in range(20):
        task.cancel()
        await asyncio.sleep(0)


def test_thousands_of_callers_share_one_start_and_keep_to_the_cap(fake, caplog):
    assert use_many(3000, concurrency=7) == [CommandResult(0)] * 3000
    assert (fake.most_live, fake.live, fake.steps.count("start"), fake.steps[-1]) == (
        7,
        0,
        1,
        "shut down",
    )
    assert caplog.messages == ["sandbox: it is fake."]


def test_an_unused_back_end_never_starts(fake):
    run(lambda pool: asyncio.sleep(0))
    assert fake.steps == []


def test_a_failed_start_is_told_to_every_caller(fake):
    fault = fake.faults["start"] = InputError("install it")
    assert use_many(3) == [fault] * 3
    assert fake.steps == ["start", "shut down"]


def test_one_callers_cancellation_does_not_stop_the_start(fake):
    async def scenario(pool):
        (await fake.hold("start", use(pool))).cancel()
        await asyncio.sleep(0)
        fake.gates["start"].set()
        assert await use(pool) == CommandResult(0)

    run(scenario)


@pytest.mark.parametrize("step", ["open", "exec"])
def test_a_failure_costs_one_caller(fake, step):
    fault = fake.faults[step] = SandboxError(step, "broken")
    assert use_many(3) == [fault, CommandResult(0), CommandResult(0)]
    assert fake.live == 0


def test_a_failed_close_is_logged_and_changes_no_result(fake, caplog):
    fake.faults["close"] = OSError("busy")
    assert use_many(3) == [CommandResult(0)] * 3
    assert caplog.messages[1:] == ["a sandbox was not cleaned up: OSError: busy"]


def test_an_open_that_hangs_is_a_sandbox_error(fake, monkeypatch):
    monkeypatch.setattr(pool_module, "OPEN_DEADLINE_S", 0.01)
    fake.gates["open"] = asyncio.Event()
    assert [error.kind for error in use_many(2)] == ["open", "open"]


@pytest.mark.parametrize(
    ("step", "steps"), [("open", ["open", "close"]), ("close", ["open", "exec", "close"])]
)
def test_repeated_cancellation_skips_no_cleanup(fake, step, steps):
    """Held at `open`, the sandbox arrives after its caller was cancelled."""

    async def scenario(pool):
        task = await fake.hold(step, use(pool))
        await cancel_repeatedly(task)
        assert not task.done()
        fake.gates[step].set()
        await asyncio.wait([task])
        assert (task.cancelled(), fake.live, fake.steps[1:]) == (True, 0, steps)

    run(scenario)


def test_repeated_cancellation_does_not_extend_cleanup(fake, monkeypatch, caplog):
    monkeypatch.setattr("orchestrator.runtime.concurrency.CLEANUP_DEADLINE_S", 0.2)

    async def scenario(pool):
        task = await fake.hold("close", use(pool))
        while not task.done():  # a deadline that began anew each time would never come
            await cancel_repeatedly(task)
        assert task.cancelled()
        del fake.gates["close"]
        assert await use(pool) == CommandResult(0)

    run(scenario)
    assert "not cleaned up within 0.2 s" in caplog.text


@pytest.fixture
def made(monkeypatch):
    """Every backend that the pool makes, each with its `spec`."""
    backends = []

    def make(config, hidden, spec):
        backends.append(FakeBackend())
        backends[-1].spec = spec
        return backends[-1]

    monkeypatch.setattr(pool_module, "build_sandbox_backend", make)
    return backends


def test_a_spec_for_each_row_keeps_few_backends_and_closes_none_that_is_in_use(made):
    async def scenario(pool):
        async with pool.lasting():
            for number in range(1000):
                async with pool.fresh(SandboxSpec(requirements=f"dep=={number}")):
                    pass
            running = [each for each in made if "shut down" not in each.steps]
            assert running[0] is made[0]
            assert (
                running[-pool_module.MAX_IDLE_BACKENDS :] == made[-pool_module.MAX_IDLE_BACKENDS :]
            )
            assert len(running) < 2 * pool_module.MAX_IDLE_BACKENDS
        async with pool.fresh(SandboxSpec(requirements="dep==0")):
            assert len(made) == 1002

    run(scenario)
    assert {each.steps.count("shut down") for each in made} == {1}


def test_a_failed_start_is_tried_again_after_a_pause(fake, monkeypatch):
    async def scenario(pool):
        clock = [0.0]
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: clock[0])
        fake.faults["start"] = InputError("the daemon is down")
        first = await fake.hold("start", use(pool))
        clock[0] += 5
        fake.gates["start"].set()
        for attempt in (first, use(pool)):
            with pytest.raises(InputError, match="the daemon is down"):
                await attempt
        clock[0] += 5
        assert await use(pool) == CommandResult(0)

    run(scenario)
    assert fake.steps.count("start") == 2


def test_a_backend_that_once_started_and_now_does_not_is_an_outage(fake, monkeypatch):
    monkeypatch.setattr(pool_module, "MAX_IDLE_BACKENDS", 0)

    async def scenario(pool):
        await use(pool)
        fake.faults["start"] = InputError("the daemon is down")
        with pytest.raises(SandboxError, match="the daemon is down"):
            await use(pool)

    run(scenario)


def test_a_long_build_is_progress_and_counts_against_no_deadline(fake, monkeypatch):
    async def scenario(pool):
        clock = [0.0]
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: clock[0])

        async def build():
            for _ in range(3):
                before = beat_count()
                clock[0] += 2 * pool_module.START_DEADLINE_S
                for _ in range(3):
                    await asyncio.sleep(0)
                assert beat_count() > before

        fake.build = build
        async with PausableTimeout(1).running():
            assert await use(pool) == CommandResult(0)

    run(scenario)


def test_only_the_configs_requirements_are_trusted(made, tmp_path):
    (file := tmp_path / "requirements.txt").write_text("a==1\n")

    async def scenario(pool):
        await pool.start()
        file.write_text("a==2\n")
        await pool.start(SandboxSpec(workdir="/app"))
        await pool.start(SandboxSpec(requirements="b"))

    with_pool(SandboxConfig(requirements=str(file)), scenario)
    given = [(each.spec.requirements, each.spec.trusts_requirements) for each in made]
    assert given == [("a==1\n", True), ("a==1\n", True), ("b", False)]


def test_a_closed_pool_starts_nothing(fake):
    async def scenario(pool):
        await pool.close()
        with pytest.raises(SandboxError, match="closed"):
            await use(pool)

    run(scenario)
    assert fake.steps == []
