"""What each setting of AdamW, its clipping and its schedule does, worked out by hand."""

import math

import pytest
import torch

from orchestrator.config.training import TrainingConfig
from orchestrator.errors import InputError
from orchestrator.training.optimizer import Optimizer, learning_rate


def updated(start, gradients, **settings):
    config = TrainingConfig(learning_rate=0.1, schedule="constant", max_grad_norm=0, **settings)
    weight = start.clone().requires_grad_()
    optimizer = Optimizer({"w": weight}, config)
    for gradient in gradients:
        weight.grad = torch.full_like(weight, gradient)
        optimizer.update(step=1)
    return weight.item()


@pytest.mark.parametrize(("first", "second"), [(0.5, 0.99), (0.9, 0.5)])
def test_the_betas_say_how_long_a_gradient_is_remembered(first, second):
    remembered = first / (1 + first) / math.sqrt(second / (1 + second))
    weight = updated(torch.zeros(1), [1, 0], adam_beta1=first, adam_beta2=second)
    assert weight == pytest.approx(-0.1 * (1 + remembered), rel=1e-4)


def test_weight_decay_shrinks_matrices_only():
    assert updated(torch.ones(1, 1), [0], weight_decay=2) == pytest.approx(0.8)
    assert updated(torch.ones(1), [0], weight_decay=2) == updated(torch.ones(1, 1), [0]) == 1


def test_updates_smaller_than_the_rounding_of_bfloat16_add_up():
    weight = torch.ones(4, 4, dtype=torch.bfloat16, requires_grad=True)
    optimizer = Optimizer({"w": weight}, TrainingConfig(learning_rate=1e-3, schedule="constant"))
    for _ in range(100):
        weight.sum().backward()
        optimizer.update(step=1)
    assert weight[0, 0].item() == pytest.approx(0.9, abs=4e-3)


@pytest.mark.parametrize(("limit", "applied"), [(1.0, 1.0), (0.0, 50.0), (80.0, 50.0)])
def test_the_norm_is_reported_before_clipping(limit, applied):
    weight = torch.zeros(2, requires_grad=True)
    optimizer = Optimizer({"w": weight}, TrainingConfig(max_grad_norm=limit, adam_beta1=0))
    weight.grad = torch.tensor([30.0, 40.0])
    assert optimizer.update(step=1).item() == pytest.approx(50)
    assert optimizer.tensors()["w.exp_avg"].norm().item() == pytest.approx(applied)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25]),
    ],
)
def test_warm_up_and_decay(schedule, expected):
    config = TrainingConfig(steps=5, warmup_steps=2, learning_rate=1.0, schedule=schedule)
    assert [learning_rate(config, step) for step in range(1, 6)] == pytest.approx(expected)


class Regression:
    """Pulls a matrix, an embedding and a bias towards targets, with noise in the gradient."""

    def __init__(self, optimizer):
        shapes = {"up.weight": (64, 100), "embed_tokens.weight": (64, 100), "up.bias": (64,)}
        self.weights = {
            name: torch.zeros(shape, requires_grad=True) for name, shape in shapes.items()
        }
        config = TrainingConfig(optimizer=optimizer, learning_rate=0.02, schedule="constant")
        self.optimizer = Optimizer(self.weights, config)

    def train(self, steps):
        for step in steps:
            generator = torch.Generator().manual_seed(step)
            for weight in self.weights.values():
                noise = torch.randn(weight.shape, generator=generator)
                weight.grad = (weight.detach() - 1 + noise) * (step > 1)  # LoRA's A starts at 0 too
            self.optimizer.update(step)
        return self.weights["up.weight"].detach()


def test_moments_in_8_bits_take_a_quarter_of_the_memory_and_follow_those_in_float32():
    plain, small = Regression("adamw"), Regression("adamw_8bit")
    expected, got = plain.train(range(1, 41)), small.train(range(1, 41))
    assert expected.mean() > 0.3
    assert 0 < (got - expected).norm() < 0.03 * expected.norm()
    state = small.optimizer.tensors()
    assert sum(v.nbytes for k, v in state.items() if k.startswith("up.weight")) < 2.04 * 6400
    assert {state[f"{n}.exp_avg"].dtype for n in ("embed_tokens.weight", "up.bias")} == {
        torch.float32
    }


def test_moments_in_8_bits_are_restored_exactly_and_only_as_what_they_are(tmp_path):
    first, resumed, file = Regression("adamw_8bit"), Regression("adamw_8bit"), tmp_path / "state"
    first.train(range(1, 4))
    first.optimizer.save(file)
    for name, weight in resumed.weights.items():
        weight.data.copy_(first.weights[name])
    resumed.optimizer.load(file)
    assert torch.equal(resumed.train(range(4, 7)), first.train(range(4, 7)))
    with pytest.raises(InputError, match="was not written by `adamw`"):
        Regression("adamw").optimizer.load(file)
