"""The loss of supervised fine-tuning."""

import asyncio

import pytest
import torch

from orchestrator.algorithms.losses import cross_entropy
from orchestrator.algorithms.supervised import validation_loss
from orchestrator.records import Segment
from orchestrator.training.datum import Datum
from tests import tiny
from tests.trainers import trainer


@pytest.mark.parametrize("architecture", ["llama", "opt"])
@pytest.mark.parametrize("budget", [1, 500])
def test_loss_and_gradient_are_those_of_transformers_on_masked_labels(architecture, budget):
    segments = [
        Segment([0, 4, 9, 3], [6, 7, 1, 2, 8, 3, 10, 1], [1, 1, 1, 0, 0, 0, 1, 1]),
        Segment([0, 4, 9, 3], [6, 7, 1], [1, 1, 1]),
        Segment([0, 2, 3], [17, 20, 19, 12, 1], [1] * 5),
    ]
    data = [Datum.from_segments([segment]) for segment in segments]
    width = max(len(segment.token_ids) for segment in segments)
    ids, labels = torch.ones(3, width, dtype=torch.long), torch.full((3, width), -100)
    for index, segment in enumerate(segments):
        own, mask = (
            torch.tensor(segment.token_ids),
            [0] * len(segment.prompt_token_ids) + segment.loss_mask,
        )
        ids[index, : len(own)] = own
        labels[index, : len(own)] = own.where(torch.tensor(mask).bool(), -100)
    plain = tiny.model(architecture)
    loss = plain(input_ids=ids, labels=labels).loss
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in plain.parameters()])

    policy = trainer(tiny.model(architecture), micro_batch_tokens=budget)
    assert asyncio.run(validation_loss(policy, data)) == pytest.approx(loss.item(), rel=1e-5)
    metrics = asyncio.run(policy.update(data, cross_entropy, 1)).metrics()
    assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx(
        (loss.item(), norm.item()), rel=1e-4
    )
