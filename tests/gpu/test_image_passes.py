"""The trainer's passes with images on the simulated GPU, against the CPU."""

import asyncio

import pytest
import torch

from orchestrator.algorithms.losses import cross_entropy
from orchestrator.models.source import ModelSource
from orchestrator.models.vision.features import forget_features
from orchestrator.training.spec import TrainerSpec
from orchestrator.training.trainer import local_trainers
from tests import tiny
from tests.gpu.simulated import GPU, SimulatedGpu
from tests.image_episodes import episodes
from tests.trainers import CPU


@pytest.mark.parametrize(
    ("family", "dtype", "train_vision"),
    [
        ("idefics3", "bfloat16", False),
        ("gemma3", "bfloat16", True),
        pytest.param("qwen3_vl", "float32", True, marks=pytest.mark.slow),
    ],
)
def test_an_update_is_that_of_the_cpu(vision_model, family, dtype, train_vision):
    folder = vision_model(family)
    config = tiny.config(model={"base": "tiny", "dtype": dtype, "train_vision": train_vision})
    spec, data = (
        TrainerSpec(config.model, config.training, ModelSource(str(folder))),
        episodes(folder),
    )

    def step(device):
        (policy,) = local_trainers({"policy": spec}, device).values()
        asyncio.run(policy.forward(data))
        result = asyncio.run(policy.update(data, cross_entropy, 1))
        forget_features()
        return torch.tensor([x for each in result.outputs for x in each.logprobs]), result.grad_norm

    expected, expected_norm = step(CPU)
    with SimulatedGpu():
        logprobs, norm = step(GPU)
    tolerance = 1e-4 if dtype == "float32" else 0.1
    torch.testing.assert_close(logprobs, expected, atol=tolerance, rtol=0)
    assert norm == pytest.approx(expected_norm, rel=tolerance)
