"""What each setting of the loss, the optimiser and the adapter does, worked out by hand."""

import math

import pytest
import torch
from orchestrator.training.supervised import SupervisedTrainer

from orchestrator.algorithms.losses import LossInputs, PolicyLoss
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.model import LoraConfig
from orchestrator.config.training import TrainingConfig
from orchestrator.models.loading import add_lora
from orchestrator.records import Group
from orchestrator.training.datum import Totals
from orchestrator.training.optimizer import Optimizer
from orchestrator.training.trainer import Trainer
from tests import tiny


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (-(1.2 + 1.2) / 2 + 0.8) / 2),
        ({"clip_low": 0.4}, (-(1.2 + 1.2) / 2 + 0.6) / 2),
        ({"clip_high": 2.0}, (-(2 + 3) / 2 + 0.8) / 2),
        ({"aggregation": "token_mean"}, (-1.2 - 1.2 + 0.8) / 3),
        ({"aggregation": "fixed"}, (-1.2 - 1.2 + 0.8) / (2 * 10)),
        ({"clip_high": 99.0}, (-(2 + 8) / 2 + 0.8) / 2),
        ({"clip_high": 99.0, "ratio": "sequence_mean"}, (-4 + 0.8) / 2),
        ({"clip_high": 99.0, "ratio": "sequence"}, (-16 + 0.8) / 2),
        ({"loss": "cispo"}, ((2 + 5) / 2 - 0.5) / 2),
        ({"loss": "cispo", "ratio_cap": 3.0}, ((2 + 3) / 2 - 0.5) / 2),
        ({"kl_coef": 0.5}, -0.2 + 0.5 * (math.e - 2) * ((2 + 8) / 2 + 0.5) / 2),
        ({"kl_coef": 0.5, "kl_in": "reward"}, -0.2),
    ],
    ids=str,
)
def test_the_loss(settings, expected):
    """A good rollout whose tokens have the ratios 2 and 8, and a bad one with 0.5."""
    logprobs, ratios = torch.full((2, 2), -1.0), torch.tensor([[2, 8], [0.5, 1]])
    mask, advantages = torch.tensor([[True, True], [True, False]]), torch.tensor([1.0, -1.0])
    inputs = LossInputs(logprobs, logprobs - ratios.log(), logprobs + 1, mask, advantages)
    loss, _ = PolicyLoss(AlgorithmConfig(**settings), 10)(inputs, Totals(2, 3))
    assert loss.item() == pytest.approx(expected, abs=1e-5)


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


def layer_runs(kind, **training):
    model, calls = tiny.model("granite"), []
    rollouts = [tiny.rollout([0, 5], [7 + n, 8], reward=n) for n in range(4)]
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    if kind == "sft":
        SupervisedTrainer(model, TrainingConfig(**training)).step(rollouts, 1)
    else:
        Trainer(model, tiny.config(training=training)).step([Group(rollouts)], 1)
    return len(calls)


@pytest.mark.parametrize("kind", ["rl", "sft"])
def test_both_kinds_of_training_save_memory_when_asked(kind):
    assert layer_runs(kind) == 1
    assert layer_runs(kind, micro_batch_tokens=1) == 4
    assert layer_runs(kind, gradient_checkpointing=True) == 2


@pytest.mark.parametrize(
    ("settings", "expected"), [({"rank": 4}, 2 * 4), ({"rank": 4, "alpha": 2.0}, 0.5 * 4), ({"rank": 3, "alpha": 3.0}, 3)]
)  # fmt: skip
def test_an_adapter_adds_its_rank_scaled_by_alpha_to_the_layers_named(settings, expected):
    model = add_lora(tiny.model(), LoraConfig(target_modules=["v_proj"], **settings), None, 0)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert all(".v_proj." in name for name in trained)
    for each in trained.values():
        each.data.fill_(1)
    layer, one = model.get_base_model().model.layers[0].self_attn.v_proj, torch.eye(32)[0]
    assert (layer(one) - layer.base_layer(one)).tolist() == pytest.approx([expected] * 16)
