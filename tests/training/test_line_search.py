"""A step at a rate of 0, and a move along it, do what a step at the move's rate does."""

import asyncio

import pytest
import torch

from orchestrator.algorithms.losses import cross_entropy
from orchestrator.config.model import LoraConfig
from orchestrator.models.loading import add_lora, trained_weights
from tests import tiny
from tests.trainers import data_of, flat, trainer, trainers

DATA = data_of([tiny.rollout([0, 5, 6], [7, 8, 9]), tiny.rollout([0, 5], [6, 30, 31, 32, 1])])


def weights(policy):
    return flat(trained_weights(policy.local_model).values())


def updated(model, **training):
    policy = trainer(model, **training)
    before = weights(policy)
    asyncio.run(policy.update(DATA, cross_entropy, 1))
    return policy, before


@pytest.mark.parametrize(
    ("has_lora", "optimizer", "tolerance"),
    [(False, "adamw", 1e-3), (True, "adamw", 1e-3), (False, "adamw_8bit", 0.15)],
)
def test_a_move_puts_the_weights_where_an_update_would(has_lora, optimizer, tolerance):
    def model():
        whole = tiny.model(intermediate_size=136)  # large enough for 8 bits
        return add_lora(whole, LoraConfig(rank=4), None, 0) if has_lora else whole

    real, before = updated(model(), learning_rate=1e-3, optimizer=optimizer)
    trial, _ = updated(model(), learning_rate=0, optimizer=optimizer)
    assert weights(trial).equal(before)
    for rate in (5e-3, -4e-3):
        asyncio.run(trial.move_weights(rate))
    assert (weights(trial) - weights(real)).norm() < tolerance * (weights(real) - before).norm()


def test_dithering_keeps_bfloat16_from_rounding_a_move_away():
    def distance(dithers):
        config = tiny.config(
            model={"base": "tiny", "dtype": "bfloat16"}, training={"learning_rate": 0}
        )
        policy = trainers(tiny.model().bfloat16(), config)["policy"]
        asyncio.run(policy.update(DATA, cross_entropy, 1))
        states = policy.workers.optimizers["policy"].states()
        signs, before = flat(state["exp_avg"].sign() for _, state in states), weights(policy)
        if dithers:
            asyncio.run(policy.dither_weights())
        asyncio.run(policy.move_weights(3e-5))
        return float((before - weights(policy)) @ signs / signs.abs().sum())

    torch.manual_seed(0)
    assert distance(dithers=False) < 0.2 * 3e-5
    assert distance(dithers=True) == pytest.approx(3e-5, rel=0.25)
