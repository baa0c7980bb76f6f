"""PPO's critic, against formulas that are written out independently."""

import asyncio
import copy
from dataclasses import replace

import pytest
import torch

from orchestrator.algorithms.critic import Critic, ValueLoss, gae, whitened
from orchestrator.algorithms.policy_gradient import policy_gradient_step
from orchestrator.models.loading import trained_weights
from orchestrator.models.source import ModelSource
from orchestrator.records import Grade, Group, Segment, Turn
from orchestrator.training.datum import MicroBatch, Totals
from orchestrator.training.spec import TrainerSpec
from orchestrator.training.trainer import local_trainers
from tests import tiny
from tests.trainers import CPU, flat, optimizer_of

GAMMA, LAMBDA, KL = 0.9, 0.8, 0.3


def as_a_sum(rewards, values):
    """The definition: a discounted sum of the later tokens' TD errors."""
    following = torch.cat([values[1:], torch.zeros(1)])
    errors = rewards + GAMMA * following - values
    weights = (GAMMA * LAMBDA) ** torch.arange(len(errors))
    return torch.stack([errors[t:] @ weights[: len(errors) - t] for t in range(len(errors))])


def test_gae_is_the_discounted_sum_of_td_errors():
    rewards, values = torch.tensor([0.0, 2, -1, 0, 1]), torch.tensor([0.5, -1, 3, 0.25, 2])
    got = gae(rewards.tolist(), values.tolist(), GAMMA, LAMBDA)
    assert got == pytest.approx(as_a_sum(rewards, values).tolist(), abs=1e-5)
    assert gae([0, 0, 1], [0.5, 0.25, 0.75], 1, 1) == [0.5, 0.75, 0.25]


def test_whitening_spans_the_rows_and_survives_equal_advantages():
    assert whitened([[1], [2, 3]]) == [pytest.approx([-1]), pytest.approx([0, 1])]
    assert whitened([[4], [4]]) == [[0], [0]]
    assert whitened([[4]]) == [[0]]


def test_a_value_gains_nothing_by_moving_beyond_the_clip():
    values = torch.tensor([[0.1, 0.5, -0.5, 9.0]], requires_grad=True)
    fields = {"old_values": torch.zeros(1, 4), "returns": torch.ones(1, 4)}
    batch = MicroBatch(values, torch.tensor([[True, True, True, False]]), fields)
    loss, stats = ValueLoss(0.2)(batch, Totals(1, 3))
    loss.backward()
    assert loss.item() == pytest.approx((0.9**2 + 0.8**2 + 1.5**2) / 6)
    assert values.grad[0].tolist() == pytest.approx([-0.3, 0, -0.5, 0])
    assert stats["clipped_tokens"] == 1


def episodes():
    """The first has three turns: two in one segment around an observation, and one in another."""
    segments = [
        Segment([0, 2, 9], [10, 11, 30, 31, 12], [1, 1, 0, 0, 1], [0.0] * 5),
        Segment([0, 2, 20], [13, 14], [1, 1], [0.0] * 2),
    ]
    turns = [replace(Turn("", n, "stop", 0), reward=r) for n, r in ((2, 0.5), (1, -1), (2, 0))]
    long = replace(tiny.rollout([0], [7], reward=1.5), segments=segments, turns=turns)
    equal = [tiny.rollout([0, 2, 8], reply, reward=1.0) for reply in ([7, 8, 1], [7, 9])]
    return [Group([long]), Group([*equal, tiny.rollout([0, 2, 8], [7], reward=None)])]


def step(folder, groups, algorithm, **training):
    """Returns the models as they began, the gradient of each, and the metrics."""
    config = tiny.config(algorithm={"name": "ppo", **algorithm}, training=training)
    spec = TrainerSpec(config.model, config.training, ModelSource(str(folder)))
    specs = {"policy": spec, "critic": replace(spec, has_value_head=True)}
    models = local_trainers(specs | {"reference": replace(spec, frozen=True)}, CPU)
    generator = torch.Generator().manual_seed(0)
    for weight in models["policy"].local_model.parameters():  # so that the KL is not 0
        weight.data += 0.02 * torch.randn(weight.shape, generator=generator)
    before, gradients = {r: copy.deepcopy(each.local_model) for r, each in models.items()}, {}
    for role in specs:
        optimizer = optimizer_of(models[role])

        def update(number, role=role, optimizer=optimizer, apply=optimizer.update):
            gradients[role] = flat(each.to_dense() for each in optimizer.gradients().values())
            return apply(number)

        optimizer.update = update
    sources = [Critic(config, models["critic"])]
    metrics = asyncio.run(policy_gradient_step(config, models, groups, groups[0], 1, sources))
    return before, gradients, metrics


def per_token(rollout, compute):
    parts = [compute(each)[torch.tensor(each.loss_mask).bool()] for each in rollout.segments]
    return torch.cat(parts)


def logprobs(model, rollout):
    return per_token(
        rollout, lambda s: tiny.plain_logprobs(model, s.prompt_token_ids, s.response_token_ids)
    )


def values(model, rollout):
    def before_each_token(segment):
        ids = torch.tensor([segment.prompt_token_ids + segment.response_token_ids[:-1]])
        hidden = model.model(ids).last_hidden_state[0, len(segment.prompt_token_ids) - 1 :]
        return model.score(hidden)[:, 0]

    return per_token(rollout, before_each_token)


@pytest.mark.parametrize(
    ("budget", "credit", "first"),
    [
        (None, {}, [0, 0.5, -1, 0, 2]),
        (4, {}, [0, 0.5, -1, 0, 2]),
        (None, {"credit": "episode"}, [0, 0, 0, 0, 1.5]),
    ],
)
def test_a_step_has_the_gradients_of_the_formulas_for_any_split(tiny_model, budget, credit, first):
    algorithm = {"kl_coef": KL, "critic": {"gamma": GAMMA, "gae_lambda": LAMBDA}, **credit}
    groups = episodes()
    models, gradients, metrics = step(tiny_model, groups, algorithm, micro_batch_tokens=budget)

    rollouts = [each for group in groups for each in group.scored]
    ours, predicted, advantages = [], [], []
    for rollout, rewards in zip(rollouts, (first, [0, 0, 1], [0, 1]), strict=True):
        ours.append(logprobs(models["policy"], rollout))
        predicted.append(values(models["critic"], rollout))
        penalty = KL * (ours[-1] - logprobs(models["reference"], rollout))
        advantages.append(as_a_sum(torch.tensor(rewards) - penalty, predicted[-1]).detach())
    ours, predicted, advantages = map(torch.cat, (ours, predicted, advantages))
    returns = advantages + predicted.detach()
    losses = {
        "policy": -(ours * (advantages - advantages.mean()) / advantages.std()).mean(),
        "critic": (predicted - returns).square().mean() / 2,
    }
    for role, loss in losses.items():
        expected = flat(torch.autograd.grad(loss, list(trained_weights(models[role]).values())))
        assert (gradients[role] - expected).norm() < 1e-4 * expected.norm()
    assert metrics["value_loss"] == pytest.approx(losses["critic"].item(), rel=1e-4)
    explained = 1 - advantages.var() / returns.var()
    assert metrics["explained_variance"] == pytest.approx(explained.item(), abs=1e-4)
    assert groups[1].rollouts[-1].advantage is None


def test_only_the_critic_trains_while_it_warms_up(tiny_model):
    _, gradients, metrics = step(tiny_model, episodes(), {"critic": {"warmup_steps": 1}})
    assert list(gradients) == ["critic"]
    assert metrics["value_loss"] > 0


def test_a_step_of_outages_trains_nothing(tiny_model):
    _, gradients, metrics = step(tiny_model, [Group([tiny.rollout([0], [7], reward=None)])], {})
    assert (gradients, metrics["value_loss"]) == ({}, None)


def test_the_kl_penalty_cannot_lift_a_failed_reply_above_the_others(tiny_model):
    groups = [Group([tiny.rollout([0], [token])]) for token in range(7, 13)]
    step(tiny_model, groups, {"kl_coef": KL})
    best = max((group.rollouts[0] for group in groups), key=lambda each: each.advantage)
    assert best.advantage > 0.5
    best.grade = replace(Grade(0.0), status="failed")
    step(tiny_model, groups, {"kl_coef": KL})
    assert best.advantage == pytest.approx(min(group.rollouts[0].advantage for group in groups))
