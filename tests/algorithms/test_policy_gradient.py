"""One RL step, from graded groups to the gradient and the metrics."""

import asyncio
import copy
import itertools
import math
import sys
from types import SimpleNamespace

import pytest
import torch

from orchestrator.algorithms.losses import cross_entropy, ppo
from orchestrator.config.model import LoraConfig
from orchestrator.models.loading import add_lora, trained_weights
from orchestrator.models.tree_forward import tree_forward
from orchestrator.records import Grade, Group, Segment
from orchestrator.training import chunked_logprobs, packing, worker
from orchestrator.training.trainer import Trainer
from tests import tiny
from tests.trainers import GROUP_PRESETS, Rl, data_of, flat, in_groups


def gradients(groups, architecture="llama", drift=True, algorithm=None, **training):
    """The gradient of each update. The weights drift before each, the same way whatever the
    gradient was, so that later updates are off-policy and the KL is not 0."""
    model = tiny.model(architecture)
    rl = Rl(model, tiny.config(algorithm=algorithm or {}, training=training))
    generator, seen = torch.Generator().manual_seed(0), []

    def move():
        for parameter in model.parameters():
            parameter.data += drift * 0.01 * torch.randn(parameter.shape, generator=generator)

    def update(step):
        seen.append(flat(p.grad for p in model.parameters()))
        model.zero_grad()
        move()
        return torch.tensor(1.0)

    move()
    rl.optimizer.update = update
    metrics = rl.step(copy.deepcopy(groups), step=1)
    return torch.stack(seen), metrics


def assert_same(actual, expected):
    assert expected.norm() > 0
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.fixture
def groups():
    return in_groups(tiny.sampled_rollouts(tiny.model()))


@pytest.mark.parametrize("preset", GROUP_PRESETS)
def test_the_gradient_does_not_depend_on_the_split_or_on_packing(preset, groups, monkeypatch):
    settings = {"algorithm": {"name": preset, "kl_coef": 0.1}, "updates_per_step": 2}
    whole, metrics = gradients(groups, micro_batch_tokens=4096, **settings)
    for is_fused, forward in ((True, tree_forward), (False, tree_forward), (False, lambda _: None)):
        for module in (packing, worker):
            monkeypatch.setattr(module, "uses_fused_path", lambda _, answer=is_fused: answer)
        monkeypatch.setattr(worker, "tree_forward", forward)
        for budget in (1, 45, 4096):
            split, split_metrics = gradients(groups, micro_batch_tokens=budget, **settings)
            assert_same(split, whole)
            assert split_metrics["loss"] == pytest.approx(metrics["loss"], abs=1e-5)


@pytest.mark.parametrize("is_fused", [True, False])
def test_the_gradient_is_the_policy_gradient_over_sampled_tokens_only(
    groups, monkeypatch, is_fused
):
    for module in (packing, worker):
        monkeypatch.setattr(module, "uses_fused_path", lambda _: is_fused)
    monkeypatch.setitem(chunked_logprobs.SOFTMAX_CHUNK_ELEMENTS, "cpu", 200)
    for member in groups[1].rollouts:  # no signal: not computed, but counted
        member.grade = Grade(1.0)
    groups[0].rollouts[0].grade = Grade.error("broken")  # neither computed nor counted
    member = groups[2].rollouts[1]  # an observation, then a rewritten history
    member.segments = [
        Segment([0, 7], [8, 9, 10], [1, 0, 1], [0.0] * 3),
        Segment([0], [7, 1], [1, 1], [0.0] * 2),
    ]

    model, loss = tiny.model(), 0
    for group in groups:
        rewards = torch.tensor(group.rewards)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        for rollout, advantage in zip(group.scored, advantages, strict=True):
            own = torch.cat(
                [
                    tiny.plain_logprobs(model, s.prompt_token_ids, s.response_token_ids)[
                        torch.tensor(s.loss_mask) == 1
                    ]
                    for s in rollout.segments
                ]
            )
            loss -= advantage * own.mean() / 15
    loss.backward()
    assert_same(gradients(groups, drift=False)[0][0], flat(p.grad for p in model.parameters()))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma3", "opt"])
def test_gradient_checkpointing_recomputes_the_same_gradient_without_dropout(architecture, groups):
    recomputed, _ = gradients(groups, architecture, gradient_checkpointing=True)
    assert_same(recomputed, gradients(groups, architecture)[0])


def test_gradient_checkpointing_runs_each_layer_twice(groups):
    model, calls = tiny.model("granite"), []
    rl = Rl(model, tiny.config(training={"gradient_checkpointing": True}))
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    rl.step(groups, 1)
    assert len(calls) == 2


@pytest.mark.parametrize(("updates", "clips"), [(1, False), (4, True)])
def test_gspo_clips_only_with_several_updates(groups, updates, clips):
    training = {"updates_per_step": updates, "learning_rate": 1e-2}
    metrics = Rl(tiny.model(), tiny.config(algorithm={"name": "gspo"}, training=training)).step(
        groups, 1
    )
    assert (metrics["clip_fraction"] > 0) == clips
    assert metrics["logprob_gap_max"] < 1e-4


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("preset", ["grpo", "rloo"])
def test_kl_starts_at_zero_and_the_reference_stays_put(groups, preset, lora):
    model = add_lora(tiny.model(), LoraConfig(rank=4), None, 0) if lora else tiny.model()
    config = tiny.config(
        algorithm={"name": preset, "kl_coef": 0.1}, training={"learning_rate": 1e-2}
    )
    rl = Rl(model, config)
    trainable = set(trained_weights(model))
    assert rl.step(groups, 1)["kl"] == pytest.approx(0, abs=1e-8)
    assert rl.step(groups, 2)["kl"] > 1e-3
    assert set(trained_weights(model)) == trainable
    assert all("lora" in name for name in trainable) == lora


def test_rloo_takes_the_kl_out_of_the_reward(groups):
    model, reference = tiny.model(), tiny.model()
    rl = Rl(model, tiny.config(algorithm={"name": "rloo", "kl_coef": 0.5}))
    model.lm_head.weight.data *= 1.5
    rewards = []
    for member in groups[0].rollouts:
        ids = member.segments[0].prompt_token_ids, member.segments[0].response_token_ids
        kl = (tiny.plain_logprobs(model, *ids) - tiny.plain_logprobs(reference, *ids)).sum()
        rewards.append(member.grade.reward - 0.5 * kl.item())
    rl.step(groups, 1)
    expected = [reward - (sum(rewards) - reward) / 3 for reward in rewards]
    assert [member.advantage for member in groups[0].rollouts] == pytest.approx(expected, abs=1e-4)


def test_a_failed_grade_is_left_out_of_the_baseline_and_a_lone_score_is_dropped():
    groups = [
        Group([tiny.rollout([0], [7 + i], reward=reward) for i, reward in enumerate(rewards)])
        for rewards in ([1.0, None, 0.0], [None, 1.0, None])
    ]
    Rl(tiny.model(), tiny.config(algorithm={"name": "dr_grpo"})).step(groups, 1)
    assert [[r.advantage for r in g.rollouts] for g in groups] == [[0.5, None, -0.5], [None] * 3]


@pytest.mark.parametrize("cause", ["no signal", "all masked", "not finite"])
def test_an_update_is_skipped_and_counted(groups, cause):
    model = tiny.model()
    for member in (member for group in groups for member in group.rollouts):
        member.grade = Grade(1.0) if cause == "no signal" else member.grade
        member.stop_reason = "length"
    if cause == "not finite":
        model.lm_head.weight.register_hook(lambda gradient: gradient * torch.inf)
    config = tiny.config(algorithm={"mask_truncated": cause == "all masked"})
    metrics = Rl(model, config).step(groups, 1)
    assert metrics["skipped_updates"] == 1
    assert metrics["grad_norm"] == (None if cause == "not finite" else 0)
    assert torch.equal(flat(model.parameters()), flat(tiny.model().parameters()))


def test_rounding_alone_neither_clips_nor_moves_the_kl_in_bfloat16():
    model = tiny.model(hidden_size=256).bfloat16()
    groups = in_groups(tiny.sampled_rollouts(model))
    algorithm = {"name": "gspo", "kl_coef": 0.1}
    config = tiny.config(algorithm=algorithm, training={"learning_rate": 0.0})
    metrics = Rl(model, config).step(groups, 1)
    assert (metrics["clip_fraction"], metrics["kl"]) == (0, 0)


def test_gspo_has_one_ratio_for_a_rollout_from_the_mean_over_its_sampled_tokens(monkeypatch):
    """Each rollout has an observation between its replies, and they differ in length."""
    members = [tiny.rollout([0], [7] * (2 + n), reward=n) for n in range(4)]
    for n, member in enumerate(members):
        ids, mask = [8, 20, 21 + n, *[9] * (1 + n)], [1, 0, 0, *[1] * (1 + n)]
        member.segments = [Segment([0, 5], ids, mask, [0.0] * len(ids))]
    model, seen = tiny.model(), []
    algorithm = {"name": "gspo", "loss": "recorder:loss"}
    rl = Rl(model, tiny.config(algorithm=algorithm, training={"updates_per_step": 2}))

    def recording(logprobs, ratio, *rest):
        seen.append(ratio.flatten().tolist())
        return ppo(logprobs, ratio, *rest)

    def update(step):
        model.lm_head.weight.data.copy_(later.lm_head.weight)
        return torch.tensor(1.0)

    monkeypatch.setitem(sys.modules, "recorder", SimpleNamespace(loss=recording))
    later = tiny.model()
    later.lm_head.weight.data *= 1.5
    rl.optimizer.update = update
    rl.step([Group(members)], 1)
    expected = []
    for (segment,) in (member.segments for member in members[2:]):
        ids = segment.prompt_token_ids, segment.response_token_ids
        change = tiny.plain_logprobs(later, *ids) - tiny.plain_logprobs(tiny.model(), *ids)
        expected.append(change[torch.tensor(segment.loss_mask) == 1].mean().exp().item())
    assert seen == [[1, 1], pytest.approx(expected, rel=1e-4)]


@pytest.mark.parametrize(
    ("sections", "weight"),
    [
        ({}, 1),
        ({"algorithm": {"importance_cap": 1.5}}, 1.5),
        ({"topology": {"engine": "vllm"}}, 2),
        ({"topology": {"engine": "vllm"}, "algorithm": {"importance_cap": False}}, 1),
        ({"topology": {"engine": "vllm"}, "algorithm": {"importance_mask_above": 200}}, math.e**5),
        ({"topology": {"type": "single_node_split"}, "rollout": {"max_staleness": 1}}, 2),
    ],
)
def test_the_weights_apply_where_sampler_and_trainer_may_differ(sections, weight):
    def norm(config):
        rollouts = tiny.sampled_rollouts(tiny.model())[:4]
        for segment in (each for rollout in rollouts for each in rollout.segments):
            segment.logprobs = [value - 5 for value in segment.logprobs]
        return Rl(tiny.model(), config).step([Group(rollouts)], 1)["grad_norm"]

    assert norm(tiny.config(**sections)) == pytest.approx(weight * norm(tiny.config()), rel=1e-4)


def test_the_weights_apply_on_a_gpu(groups, monkeypatch):
    assert "importance_weight_mean" not in gradients(groups, drift=False)[1]
    monkeypatch.setattr(Trainer, "is_on_gpu", True)
    assert gradients(groups, drift=False)[1]["importance_weight_mean"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("budget", [1, 45, 4096])
def test_masked_weights_and_their_metrics_follow_the_formula_in_any_split(groups, budget):
    rollouts, model = [r for group in groups for r in group.rollouts], tiny.model()
    ratios = itertools.cycle([0.3, 0.8, 1, 3, 7])
    for segment in (each for rollout in rollouts for each in rollout.segments):
        segment.logprobs = [value - math.log(next(ratios)) for value in segment.logprobs]
    bounds = {"importance_mask_below": 0.5, "importance_mask_above": 5}
    algorithm = {"aggregation": "token_mean", "advantage": "centered", **bounds}
    (gradient,), metrics = gradients(
        groups, drift=False, algorithm=algorithm, micro_batch_tokens=budget
    )

    objective, weights, tokens = 0, [], sum(each.token_count for each in rollouts)
    for group in groups:
        mean = sum(each.grade.reward for each in group.rollouts) / len(group.rollouts)
        for rollout in (each for each in group.rollouts if each.grade.reward != mean):
            for segment in rollout.segments:
                ids = segment.prompt_token_ids, segment.response_token_ids
                logits = model(torch.tensor([ids[0] + ids[1]])).logits[0, len(ids[0]) - 1 :]
                for position in itertools.compress(itertools.count(), segment.loss_mask):
                    logprob = logits[position].log_softmax(-1)[ids[1][position]]
                    ratio = math.exp(logprob.item() - segment.logprobs[position])
                    weights.append(ratio if 0.5 <= ratio <= 5 else 0)
                    objective += weights[-1] * (rollout.grade.reward - mean) * logprob / tokens
    assert_same(gradient, flat(torch.autograd.grad(-objective, list(model.parameters()))))
    assert metrics["importance_weight_mean"] == pytest.approx(sum(weights) / len(weights), rel=1e-4)
    assert metrics["importance_masked_fraction"] == weights.count(0) / len(weights) > 0.2


def layer_runs(kind, **training):
    model, calls = tiny.model("granite"), []
    rollouts = [tiny.rollout([0, 5], [7 + n, 8], reward=n) for n in range(4)]
    rl = Rl(model, tiny.config(training=training))
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    if kind == "sft":
        asyncio.run(rl.models["policy"].update(data_of(rollouts), cross_entropy, 1))
    else:
        rl.step([Group(rollouts)], 1)
    return len(calls)


@pytest.mark.parametrize("kind", ["rl", "sft"])
def test_both_kinds_of_training_save_memory_when_asked(kind):
    assert layer_runs(kind) == 1
    assert layer_runs(kind, micro_batch_tokens=1) == 4
    assert layer_runs(kind, gradient_checkpointing=True) == 2
