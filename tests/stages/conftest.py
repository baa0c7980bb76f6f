import pytest

from orchestrator.stages import evaluate


@pytest.fixture(autouse=True)
def _evaluations_retry_at_once(monkeypatch):
    monkeypatch.setattr(evaluate, "RETRY_DELAYS_S", [0] * len(evaluate.RETRY_DELAYS_S))
