import signal

import pytest

from orchestrator import slurm_client
from tests.fake_slurm import FakeSlurm


class _Forgetful(dict):
    def __contains__(self, key):
        return False


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm_client, "_answers", _Forgetful())
    before = signal.getsignal(signal.SIGUSR1)
    yield FakeSlurm(tmp_path / "bin").install(monkeypatch)
    signal.signal(signal.SIGUSR1, before)
