"""The losses over pairs, beside their formulas and TRL's own code."""

import asyncio

import pytest
import torch
from torch.nn.functional import softplus

from orchestrator.algorithms.preference import DpoLoss
from orchestrator.models.fused.transformer import FusedTransformer
from orchestrator.records import Segment
from orchestrator.training.datum import Datum
from tests import tiny
from tests.trainers import flat, optimizer_of, trainer

BETA, GAMMA = 0.3, 0.7
LOSSES = ("sigmoid", "ipo", "simpo")
PAIRS = [
    (tiny.PROMPTS[0], [9, 10, 1], [20, 21, 22, 23, 1]),
    (tiny.PROMPTS[1], [12, 13, 14, 15, 1], [1]),
    (tiny.PROMPTS[3], [30, 31, 1], [30, 32, 1]),
]


def data_of(pairs):
    return [
        Datum.from_segments([Segment(prompt, reply, [1] * len(reply), [])], unit=unit)
        for unit, (prompt, *replies) in enumerate(pairs)
        for reply in replies
    ]


def reference_model():
    model = tiny.model()
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    return model


def gradient_of(model):
    return flat(each.grad for each in model.parameters())


def rlrun_update(name, budget=None):
    """The update's result and gradient, and the figures that validation gives the same pairs."""
    model, data, loss, seen = tiny.model(), data_of(PAIRS), DpoLoss(name, BETA, GAMMA), []
    policy, reference = trainer(model, micro_batch_tokens=budget), None
    if name != "simpo":
        reference = asyncio.run(trainer(reference_model()).forward(data))
        data = [d.with_fields(reference=r.logprobs) for d, r in zip(data, reference, strict=True)]
    figures = loss.measure(asyncio.run(policy.forward(data)), reference)
    optimizer = optimizer_of(policy)
    update = optimizer.update
    optimizer.update = lambda step: seen.append(gradient_of(model)) or update(step)
    return asyncio.run(policy.update(data, loss, 1)), seen[0], figures


def assert_same(name, loss, gradient, margin, budget=None):
    result, own, figures = rlrun_update(name, budget)
    assert result.loss == pytest.approx(float(loss), rel=1e-4)
    assert (own - gradient).norm() < 1e-4 * gradient.norm()
    assert result.stats["margin"] == pytest.approx(float(margin), abs=1e-4)
    for key, value in (("loss", result.loss), ("margin", result.stats["margin"])):
        assert sum(each[key] for each in figures) / len(PAIRS) == pytest.approx(value, abs=1e-4)
    return result


@pytest.mark.parametrize("budget", [None, 1], ids=["one pass", "a pass for each pair"])
@pytest.mark.parametrize("name", LOSSES)
def test_loss_and_gradient_equal_the_formula(name, budget):
    model, reference, losses, margins = tiny.model(), reference_model(), [], []
    for prompt, *replies in PAIRS:
        good, bad = (tiny.plain_logprobs(model, prompt, each) for each in replies)
        if name != "simpo":
            good, bad = (own - tiny.plain_logprobs(reference, prompt, each).detach() for own, each in zip((good, bad), replies, strict=True))  # fmt: skip
        total, mean = good.sum() - bad.sum(), good.mean() - bad.mean()
        losses.append({"sigmoid": softplus(-BETA * total), "ipo": (mean - 0.5 / BETA) ** 2, "simpo": softplus(GAMMA - BETA * mean)}[name])  # fmt: skip
        margins.append(BETA * (mean if name == "simpo" else total).detach())
    (loss := torch.stack(losses).mean()).backward()
    margins = torch.stack(margins)
    result = assert_same(name, loss.detach(), gradient_of(model), margins.mean(), budget)
    assert result.stats["accuracy"] == pytest.approx(float((margins > 0).float().mean()))


@pytest.mark.parametrize("budget", [None, 1])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"], ids=["tuned", "general"])
def test_a_pairs_prompt_is_computed_once(architecture, budget, monkeypatch):
    model, prompt, counted = tiny.model(architecture), [0, *range(6, 46)], []
    policy = trainer(model, micro_batch_tokens=budget)
    if architecture == "llama":
        call = FusedTransformer.__call__
        monkeypatch.setattr(FusedTransformer, "__call__", lambda own, ids, *a, **k: counted.append(ids.numel()) or call(own, ids, *a, **k))  # fmt: skip
    else:
        model.get_input_embeddings().register_forward_hook(lambda _, given, __: counted.append(given[0].numel()))  # fmt: skip
    data = data_of([(prompt, [9, 10, 1], [20, 21, 22, 1])])
    asyncio.run(policy.forward(data))
    asyncio.run(policy.update(data, DpoLoss("simpo", BETA), 1))
    assert counted == [len(prompt) + 2 + 3] * 2  # nothing is predicted from an end of turn


def trl_arguments(config, tmp_path, **own):
    from datasets import Dataset

    shared = {"output_dir": str(tmp_path), "use_cpu": True, "bf16": False, "report_to": []}
    return {
        "model": tiny.model(),
        "args": config(**shared, gradient_checkpointing=False, beta=BETA, **own),
        "processing_class": tiny.tokenizer(),
        "train_dataset": Dataset.from_list([{"prompt": "a", "chosen": "c", "rejected": "d"}]),
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sigmoid", "ipo"])
def test_loss_and_gradient_equal_those_of_trls_dpo_trainer(name, tmp_path):
    from trl import DPOConfig, DPOTrainer

    peer = DPOTrainer(ref_model=reference_model(), **trl_arguments(DPOConfig, tmp_path, loss_type=[name]))  # fmt: skip
    keys = "prompt_ids", "chosen_ids", "rejected_ids"
    batch = peer.data_collator([dict(zip(keys, pair, strict=True)) for pair in PAIRS])
    (loss := peer.compute_loss(peer.model, batch)).backward()
    logged = {key.removeprefix("rewards/"): own[0] for key, own in peer._metrics["eval"].items()}
    result = assert_same(name, loss.detach(), gradient_of(peer.model), logged["margins"])
    assert result.stats["accuracy"] == pytest.approx(logged["accuracies"])


@pytest.mark.slow
def test_loss_and_gradient_equal_those_of_trls_simpo(tmp_path):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    settings = {"loss_type": "simpo", "cpo_alpha": 0.0, "simpo_gamma": GAMMA, "max_length": 64}
    peer = CPOTrainer(**trl_arguments(CPOConfig, tmp_path, **settings))
    rows = [
        {
            f"{side}_{key}": value
            for side, reply in zip(("chosen", "rejected"), replies, strict=True)
            for key, value in (
                ("input_ids", prompt + reply),
                ("attention_mask", [1] * len(prompt + reply)),
                ("labels", [-100] * len(prompt) + reply),
            )
        }
        for prompt, *replies in PAIRS
    ]
    loss, logged = peer.get_batch_loss_metrics(peer.model, peer.data_collator(rows))
    loss.backward()
    assert_same("simpo", loss.detach(), gradient_of(peer.model), logged["rewards/margins"])
