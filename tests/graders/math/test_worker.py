import asyncio
import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from orchestrator.graders.math.grader import MathGrader, MathWorkerError
from orchestrator.records import Attempt, Task
from tests.sandbox.driving import eventually

RUNAWAY = r"\boxed{\binom{10^{9}}{10^{8}}}"
ROOT = r"\boxed{\sqrt{16}}"
PARENT = """
import psutil, time
from orchestrator.graders.math.grader import MathGrader, Task
grader = MathGrader("answer")
grader.check(Task("t", {"answer": "x + 1"}))
try:
    print(psutil.Process().children()[0].pid, flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    pass
"""


@pytest.fixture
def fresh():
    grader = MathGrader("answer")
    yield grader
    asyncio.run(grader.close())


def against_four(grader, reply):
    return grader.grade(Task("t", {"answer": "4"}), Attempt(reply))


def test_a_runaway_is_wrong_from_any_thread_and_the_next_item_grades(grade):
    with ThreadPoolExecutor(1) as thread:
        verdict = thread.submit(grade, "4", RUNAWAY).result()
    assert (verdict.reward, verdict.status) == (0, "failed")
    assert verdict.detail.endswith("ran out of time")
    assert grade("4", ROOT).reward == 1


def test_a_cold_start_and_a_queue_fail_no_right_answer_and_leave_the_loop_free(fresh):
    async def crowd():
        runaway = asyncio.create_task(against_four(fresh, RUNAWAY))
        queued = [asyncio.create_task(against_four(fresh, ROOT)) for _ in range(63)]
        await asyncio.sleep(0)
        assert (await against_four(fresh, "4")).reward == 1
        assert not runaway.done()
        queued.pop(0).cancel()
        return await asyncio.gather(runaway, *queued)

    assert [verdict.reward for verdict in asyncio.run(crowd())] == [0] + [1] * 62


@pytest.mark.parametrize(
    "reply",
    [
        "9" * 100_000,
        r"\boxed{" * 5_000 + "5" + "}" * 5_000,
        r"\boxed{" + "(" * 400 + "5" + ")" * 400 + "}",
        r"\boxed{1e999999999}",
        r"\boxed{4}, or " + "9" * 5_000,
        "1, " * 500_000,
        "\x00\ud800\ue000\x01\x02",
    ],
    ids=lambda reply: ascii(reply[:16]),
)
def test_oversized_or_broken_text_is_wrong(grade, reply):
    assert grade("4", reply).reward == 0


def test_model_text_is_never_executed(grade, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r},'w')"
    for answer in (code, rf"\text{{{code}}}", rf"\operatorname{{{code}}}(1)", f"x_{{{code}}}"):
        assert grade("x + 1", rf"\boxed{{{answer}}}").reward == 0
    assert not list(tmp_path.iterdir())


def test_a_worker_that_cannot_start_is_an_exception_and_plain_answers_need_none(
    fresh, tmp_path, monkeypatch
):
    (tmp_path / "sympy.py").write_text("raise ImportError('sympy is broken')")
    monkeypatch.syspath_prepend(tmp_path)
    assert asyncio.run(against_four(fresh, r"\boxed{\frac{8}{2}}")).reward == 1
    with pytest.raises(MathWorkerError, match="sympy is broken"):
        asyncio.run(against_four(fresh, ROOT))


@pytest.mark.parametrize(("deaths", "reward", "status"), [(1, 1, "ok"), (2, 0, "failed")])
def test_a_comparison_that_crashes_twice_is_the_failure_of_its_reply(
    fresh, tmp_path, monkeypatch, deaths, reward, status
):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "forks = []\n"
        "os.register_at_fork(\n"
        "    before=lambda: forks.append(1),\n"
        f"    after_in_child=lambda: len(forks) <= {deaths} and os.kill(os.getpid(), 9),\n"
        ")\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    verdict = asyncio.run(against_four(fresh, ROOT))
    assert (verdict.reward, verdict.status) == (reward, status)


def test_a_dead_worker_is_replaced_and_close_ends_it(fresh):
    others = set(psutil.Process().children())
    asyncio.run(against_four(fresh, ROOT))
    (worker,) = set(psutil.Process().children()) - others
    worker.kill()
    eventually(lambda: worker.status() == psutil.STATUS_ZOMBIE)
    assert asyncio.run(against_four(fresh, ROOT)).reward == 1
    (replacement,) = set(psutil.Process().children()) - others
    asyncio.run(fresh.close())
    assert not replacement.is_running()


@pytest.mark.skipif(not hasattr(os, "pidfd_open"), reason="needs Linux to watch a non-child")
@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT], ids=lambda ending: ending.name)
def test_the_worker_ends_silently_with_its_parent(ending, pytestconfig):
    with subprocess.Popen(
        [sys.executable, "-c", PARENT],
        cwd=pytestconfig.rootpath,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        worker = os.pidfd_open(int(parent.stdout.readline()))
        os.killpg(parent.pid, ending)
        ended = select.select([worker], [], [], 30)[0]
        os.close(worker)
        assert ended
        assert parent.stderr.read() == b""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory limit")
def test_a_comparison_that_wants_too_much_memory_is_stopped(pytestconfig):
    program = (
        "from orchestrator.graders.math import worker;"
        "print(worker.decide_in_fork(lambda: bytes(worker.MEMORY_BYTES), '[]'))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=pytestconfig.rootpath)
    assert printed.strip() == b"ran out of memory"


@pytest.mark.parametrize("gold", ["4", r"\sqrt{2}"])
def test_a_tower_of_powers_is_wrong_from_any_thread_and_the_next_item_grades(grade, gold):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(grade, gold, r"\boxed{9^{9^{9^{9^{9}}}}}").result(60).reward == 0
    assert grade("4", ROOT).reward == 1
