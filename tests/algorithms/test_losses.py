import math

import pytest
import torch

from orchestrator.algorithms.losses import LossInputs, PolicyLoss
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.records import Group
from orchestrator.training.datum import Totals
from orchestrator.training.trainer import Trainer
from tests import tiny


def test_each_token_is_weighted_up_to_the_cap_and_the_kl_is_not():
    logprobs = torch.full((1, 3), -2.0, requires_grad=True)
    old, mask = logprobs.detach(), torch.ones(1, 3, dtype=torch.bool)
    sampled = old - torch.tensor([[0.5, 1.5, 9.0]]).log()
    inputs = LossInputs(logprobs, old, old + 1, mask, torch.ones(1), sampled)
    objective = PolicyLoss(AlgorithmConfig(kl_coef=0.1), 3, importance_cap=2.0)
    loss, _ = objective(inputs, Totals(1, 3))
    assert loss.item() == pytest.approx(-(0.5 + 1.5 + 2) / 3 + 0.1 * (math.e - 2))
    (gradient,) = torch.autograd.grad(loss, logprobs)
    assert gradient[0].tolist() == pytest.approx([-(w + 0.1) / 3 for w in (0.5, 1.5, 2)])


@pytest.mark.parametrize(
    ("sections", "weight"),
    [
        ({}, 1),
        ({"algorithm": {"importance_cap": 1.5}}, 1.5),
        ({"topology": {"engine": "vllm"}}, 2),
        ({"topology": {"type": "single_node_split"}, "rollout": {"max_staleness": 1}}, 2),
    ],
)
def test_the_weights_apply_where_sampler_and_trainer_may_differ(sections, weight):
    def norm(config):
        rollouts = tiny.sampled_rollouts(tiny.model())[:4]
        for segment in (each for rollout in rollouts for each in rollout.segments):
            segment.logprobs = [value - 5 for value in segment.logprobs]
        return Trainer(tiny.model(), config).step([Group(rollouts)], 1)["grad_norm"]

    assert norm(tiny.config(**sections)) == pytest.approx(weight * norm(tiny.config()), rel=1e-4)
