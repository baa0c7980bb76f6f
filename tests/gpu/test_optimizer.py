"""The optimizer on a simulated GPU: when it waits, and where its state is."""

import math

import pytest
import torch

from orchestrator.config.training import TrainingConfig
from orchestrator.models.device import upload
from orchestrator.training import optimizer as optimizer_module
from orchestrator.training.optimizer import Optimizer
from tests.gpu.simulated import GPU
from tests.trainers import CPU

SHAPES = {f"layer{n}.weight": (64, 64) for n in range(8)} | {"norm.weight": (64,)}
PARAMETERS = sum(map(math.prod, SHAPES.values()))


class Training:
    def __init__(self, device, **settings):
        self.device = device
        self.weights = {
            name: torch.ones(shape, dtype=torch.bfloat16, device=device, requires_grad=True)
            for name, shape in SHAPES.items()
        }
        config = TrainingConfig(learning_rate=0.01, weight_decay=0.1, **settings)
        self.optimizer = Optimizer(self.weights, config)

    def backward(self, step, scale=1.0):
        generator = torch.Generator().manual_seed(step)
        for weight in self.weights.values():
            gradient = scale * torch.randn(weight.shape, generator=generator)
            weight.backward(upload(gradient, self.device, torch.bfloat16))

    def train(self, steps, scale=1.0):
        for step in steps:
            self.backward(step, scale)
            if not math.isfinite(self.optimizer.update(step)):
                self.optimizer.note_skipped()
        return self

    def values(self):
        tensors = self.weights | self.optimizer.tensors()
        return {name: each.detach().cpu().clone() for name, each in tensors.items()}


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(optimizer_module, "OFFLOAD_BUCKET_PARAMETERS", 5000)


def assert_same(got, expected):
    torch.testing.assert_close(got.values(), expected.values(), rtol=0, atol=0)


@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize(("name", "waits"), [("adamw", 0), ("adamw_8bit", 1)])
def test_an_update_gives_what_a_cpu_does_and_hardly_waits(gpu, name, waits, offloads):
    training = Training(GPU, optimizer=name, offload_optimizer=offloads).train([1])
    training.backward(2)
    gpu.reset()
    norm = training.optimizer.update(2)
    assert gpu.waits.total() == waits
    assert norm.item() > 1  # so it was clipped
    assert_same(training, Training(CPU, optimizer=name).train([1, 2]))


@pytest.mark.parametrize("settings", [{}, {"offload_optimizer": True}, {"optimizer": "adamw_8bit"}])
def test_a_gradient_that_is_not_finite_changes_nothing(gpu, settings):
    training = Training(GPU, **settings).train([1]).train([2], scale=math.inf).train([3])
    assert training.optimizer.updates == 2
    assert_same(training, Training(GPU, **settings).train([1, 3]))


def test_the_moments_are_allocated_before_the_first_pass(gpu):
    training = Training(GPU)
    at_start = gpu.live_bytes
    assert at_start >= 14 * PARAMETERS
    assert training.optimizer.peak_bytes == pytest.approx(16 * PARAMETERS, rel=0.01)
    training.train([1])
    assert gpu.live_bytes == at_start


def test_offloaded_state_is_on_the_gpu_only_a_bucket_at_a_time(gpu):
    training = Training(GPU, offload_optimizer=True).train([1])
    assert gpu.live_bytes < 2.5 * PARAMETERS
    assert training.optimizer.peak_bytes == pytest.approx(4 * PARAMETERS, rel=0.01)
    training.backward(2)
    gpu.reset()
    training.optimizer.update(2)
    assert gpu.peak_bytes < 6.5 * PARAMETERS + 12 * 5000


@pytest.mark.parametrize("saver_offloads", [False, True])
def test_a_checkpoint_resumes_exactly_with_or_without_offloading(gpu, saver_offloads, tmp_path):
    first = Training(GPU, offload_optimizer=saver_offloads).train([1])
    first.backward(2)
    first.optimizer.update(2)  # its copies to the host are still under way
    first.optimizer.save(tmp_path / "state")
    resumed = Training(GPU, offload_optimizer=not saver_offloads)
    for name, weight in resumed.weights.items():
        weight.detach().copy_(first.weights[name].detach())
    resumed.optimizer.load(tmp_path / "state")
    assert_same(resumed.train([3]), first.train([3]))
