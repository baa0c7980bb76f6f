import asyncio
import sys

import psutil
import pytest

from orchestrator.cluster.base import DeviceAssignment, Service, ServiceEndedError
from orchestrator.cluster.local import LocalHost
from orchestrator.errors import RunError

STATION = DeviceAssignment(LocalHost([], name="here"), ("3",), threads=2)


def started(logs, *command):
    return Service.start("replica 0", STATION, command, {"WORD": "hello"}, logs)


def test_a_wait_ends_with_the_service_and_gives_its_last_lines(tmp_path):
    async def run():
        script = 'echo "$WORD $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS" >&2; exit 3'
        await (await started(tmp_path, "sh", "-c", script)).while_alive(asyncio.sleep(60))

    with pytest.raises(
        ServiceEndedError, match=r"replica 0 on here exited with code 3.*\nhello 3 2"
    ):
        asyncio.run(run())


def test_stopping_ends_a_group_that_ignores_the_first_signal(tmp_path, monkeypatch):
    monkeypatch.setattr("orchestrator.cluster.local.STOP_GRACE_S", 0.2)

    async def run():
        service = await started(tmp_path, "sh", "-c", "trap '' TERM; sleep 60 & echo $!; wait")
        while not service.last_lines():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        grandchild = psutil.Process(int(service.last_lines()))
        await service.stop()
        await service.stop()
        return grandchild, service.ending.result()

    grandchild, how = asyncio.run(run())
    assert "signal 9" in how
    assert not psutil.wait_procs([grandchild], 5)[1] or grandchild.status() == "zombie"


def test_a_program_that_is_missing_is_named(tmp_path):
    with pytest.raises(RunError, match=r"cannot start .*nowhere: No such file"):
        asyncio.run(started(tmp_path, f"{sys.executable}-nowhere"))
