import pytest

from orchestrator.inference.builtin.engine import BuiltinEngine
from tests import tiny


@pytest.fixture(params=["llama", "granite", "opt"], ids=["fused", "padded", "plain"])
def model(request):
    return tiny.model(request.param)


@pytest.fixture
def engine(model):
    return BuiltinEngine(model, tiny.detokenize)
