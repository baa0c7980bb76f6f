import pytest

from tests.inference.vllm.mock import MockVllm


@pytest.fixture
def server():
    with MockVllm() as server:
        yield server
