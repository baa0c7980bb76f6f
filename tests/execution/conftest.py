import signal

import pytest

from orchestrator.store import queue
from tests.fake_slurm import FakeSlurm


class _Forgetful(dict):
    def __contains__(self, key):
        return False


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    monkeypatch.setattr(queue, "_answers", _Forgetful())
    before = signal.getsignal(signal.SIGUSR1)
    yield FakeSlurm(tmp_path / "bin").install(monkeypatch)
    signal.signal(signal.SIGUSR1, before)
