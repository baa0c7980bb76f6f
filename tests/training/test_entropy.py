"""The entropy of the whole distribution, from the chunked head to the loss."""

import copy

import pytest
import torch

from orchestrator.config.model import LoraConfig
from orchestrator.models.architecture import uses_fused_path
from orchestrator.models.loading import add_lora
from orchestrator.models.tree_forward import tree_forward
from orchestrator.records import Group
from orchestrator.training import chunked_logprobs
from orchestrator.training.output_head import logit_transform
from orchestrator.training.packing import micro_batches
from tests import tiny
from tests.algorithms.test_policy_gradient import assert_same, gradients
from tests.trainers import data_of, flat

# The first two share a row of logits, from which different tokens were sampled.
ROLLOUTS = [tiny.rollout([0, 5], [7, 8, 9]), tiny.rollout([0, 5], [6, 30, 31, 32, 1])]


def plain(model, temperature=1.0):
    """The logprobs and the entropies, by their definitions."""
    parts = []
    for (segment,) in (rollout.segments for rollout in ROLLOUTS):
        logits = model(input_ids=torch.tensor([segment.token_ids])).logits[0, 1:-1]
        each = torch.distributions.Categorical(logits=logits.double() / temperature)
        parts.append(
            torch.stack([each.log_prob(torch.tensor(segment.response_token_ids)), each.entropy()])
        )
    return torch.cat(parts, 1).float()


@pytest.mark.parametrize(
    ("architecture", "variant"),
    [
        ("llama", ""),  # the tuned path, where some chunks are kept and the others recomputed
        ("llama", "cold"),  # so that most probabilities are exactly 0
        ("gemma2", ""),  # a soft cap
        ("granite", "lora"),  # a scale
        ("phi", ""),  # a bias
        ("opt", ""),  # padded
        ("opt", "from logits"),
        ("gemma2", "from logits"),
    ],
)
def test_entropies_and_their_gradient_are_exact(architecture, variant, monkeypatch):
    monkeypatch.setitem(chunked_logprobs.HEAD_CHUNK_ELEMENTS, "cpu", 1)
    monkeypatch.setitem(chunked_logprobs.SOFTMAX_CHUNK_ELEMENTS, "cpu", 200)
    monkeypatch.setitem(chunked_logprobs.KEPT_LOGITS, "cpu", 250)
    monkeypatch.setattr(chunked_logprobs, "MIN_VOCABULARY_CHUNK", 16)
    model, temperature = tiny.model(architecture), 0.02 if variant == "cold" else 0.7
    if variant == "lora":
        model = add_lora(model, LoraConfig(rank=2, target_modules=["lm_head", "q_proj"]), None, 0)
    for weight in (each for each in model.parameters() if each.requires_grad):
        weight.data += 0.1 * torch.randn_like(weight)
    reference = copy.deepcopy(model)
    transform = None if variant == "from logits" else logit_transform(model)
    forward = None if uses_fused_path(model) else tree_forward(model)
    ((layout, _),) = micro_batches(data_of(ROLLOUTS), model, None, transform, forward)
    found, expected = layout.logprobs(model, temperature, True), plain(reference, temperature)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)

    def gradient(result, of):
        weights = torch.stack([0.1 * torch.linspace(-1, 2, 8), torch.linspace(3, -2, 8)])
        trained = [each for each in of.parameters() if each.requires_grad]
        return flat(torch.autograd.grad((result * weights).sum(), trained))

    assert_same(gradient(found, model), gradient(expected, reference))


@pytest.mark.parametrize("budget", [1, 4096])
def test_the_bonus_is_the_mean_over_all_tokens_even_of_groups_without_signal(budget):
    model = tiny.model()
    entropy = plain(model)[1].mean()
    (found,), metrics = gradients(
        [Group(ROLLOUTS)], drift=False, algorithm={"entropy_coef": 0.5}, micro_batch_tokens=budget
    )
    assert_same(found, flat(torch.autograd.grad(-0.5 * entropy, list(model.parameters()))))
    assert (metrics["entropy"], metrics["loss"]) == pytest.approx(
        (entropy.item(), -0.5 * entropy.item())
    )
