import pytest


@pytest.fixture
def gpu():
    from tests.gpu.simulated import SimulatedGpu  # the light install has no torch

    with SimulatedGpu() as simulated:
        yield simulated
