"""However a rank fails, the driver reports it promptly, and no process is left behind."""

import asyncio
import errno
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from orchestrator.errors import InputError, RunError
from orchestrator.launch.run import explain_failure
from orchestrator.progress import Progress
from orchestrator.training.ranks import group, main
from orchestrator.training.ranks.messages import Raised
from orchestrator.training.worker import Worker
from tests import ranks
from tests.killing import wait_until
from tests.runtime.running import await_end

slow = pytest.mark.slow


def family(team, count):
    processes = [psutil.Process(team.pid(rank)) for rank in range(count)]
    return [*processes, *{process.parent() for process in processes}]


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        (InputError("a bad key"), InputError, "a bad key"),
        (RunError("a grader said: out of memory"), RunError, "a grader said"),
        (MemoryError(), RunError, "out of memory in"),
        (RuntimeError("CUDA out of memory. Tried"), RunError, "out of memory in"),
        (
            caused(InputError("can't load"), RuntimeError("bad_alloc")),
            InputError,
            "out of memory in",
        ),
        (OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), RunError, "the disk is full"),
        (KeyError("x"), RunError, "rank 1 failed: KeyError: 'x'; see its.log"),
    ],
)
def test_an_error_keeps_its_meaning(error, kind, words):
    arrived = Raised.of(error).as_error("rank 1", "its.log")
    assert type(arrived) is kind
    assert explain_failure(arrived, Progress(), Path()).startswith(words)


@slow
def test_ranks_outlast_what_they_can_and_one_that_fails_alone_holds_nobody_up(tmp_path, tiny_model):
    with ranks.started(tmp_path, tiny_model, 2, stall_timeout_s=3) as team:
        processes = family(team, 2)
        sockets = [each for process in processes for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}

        team.run(asyncio.sleep(3.5))  # idle
        team.call(ranks.work, seconds=4)
        with pytest.raises(TimeoutError):
            team.run(asyncio.wait_for(team.ranks.call(ranks.work, seconds=1), 0.1))
        assert team.call(Worker.update_count, "policy") == 0
        with pytest.raises(InputError, match="on all"):
            team.call(ranks.fail, InputError("on all"), on=[0, 1])
        for process in processes:
            process.terminate()
        assert team.call(ranks.work, seconds=0.5) == [0, 1]

        with pytest.raises(RunError, match=r"trainer rank 1 on .* failed: MemoryError"):
            team.call(ranks.fail, MemoryError(), on=[1])
        await_end(processes)
        with pytest.raises(RunError, match="the trainer has ended"):
            team.call(Worker.update_count, "policy")
        assert not team.deaths


@pytest.mark.soak
@pytest.mark.parametrize("nodes", [(2,), (1, 1)])
def test_a_rank_that_is_killed_in_a_call_is_named(tmp_path, tiny_model, nodes):
    with ranks.started(tmp_path, tiny_model, *nodes) as team:
        processes = family(team, 2)
        with pytest.raises(RunError, match=r"trainer rank 1 on .* by signal 9") as caught:
            team.call(ranks.signal_self, signal.SIGKILL, on=[1])
        assert str(caught.value).endswith("my last words")
        await_end(processes)


@pytest.mark.soak
def test_a_frozen_rank_is_a_stall_and_is_named(tmp_path, tiny_model):
    with ranks.started(tmp_path, tiny_model, 2, stall_timeout_s=3) as team:
        processes = family(team, 2)
        with pytest.raises(RunError, match=r"trainer rank 1 on .* is frozen.*stall_timeout_s"):
            team.call(ranks.signal_self, signal.SIGSTOP, on=[1])
        await_end(processes)


@pytest.mark.soak
def test_the_end_of_torchrun_between_calls_is_told_at_once(tmp_path, tiny_model):
    async def until_told():
        while not team.deaths:  # noqa: ASYNC110
            await asyncio.sleep(0.05)

    with ranks.started(tmp_path, tiny_model, 2) as team:
        processes = family(team, 2)
        processes[-1].kill()
        team.run(until_told())
        assert "trainer node 0" in str(*team.deaths)
        await_end(processes)


def test_a_rank_takes_no_caller_without_the_key():
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = free.getsockname()

    def connect_silently():
        caller = socket.socket()
        return caller.close() if caller.connect_ex(place) else silent.append(caller) or True

    silent = []
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(main.accept_driver, *place, b"the key")
        wait_until(connect_silently)
        refused = group.connect_to_rank(*place, "another key")
        with (
            group.connect_to_rank(*place, "the key") as driver,
            accepted.result() as rank,
            silent[0],
        ):
            assert rank.getpeername() == driver.getsockname()
    assert refused is None
