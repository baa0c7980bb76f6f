import itertools
import signal
from types import SimpleNamespace

import pytest

from orchestrator import slurm_client
from tests.fake_slurm import FakeSlurm

MINUTES = itertools.count(-1e9, 60)


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    # On this clock every cached answer is too old, so each change to the fake queue shows at once.
    monkeypatch.setattr(slurm_client, "time", SimpleNamespace(monotonic=lambda: next(MINUTES)))
    before = signal.getsignal(signal.SIGUSR1)
    yield FakeSlurm(tmp_path / "bin").install(monkeypatch)
    signal.signal(signal.SIGUSR1, before)
