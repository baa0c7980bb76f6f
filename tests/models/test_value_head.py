"""A model with a value head, against the classifier of `transformers` on one text at a time."""

import asyncio
import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from orchestrator.config.model import ModelConfig
from orchestrator.config.training import TrainingConfig
from orchestrator.errors import InputError
from orchestrator.models.architecture import uses_fused_path
from orchestrator.models.loading import load_meta_model, load_value_model, trained_weights
from orchestrator.models.source import ModelSource
from orchestrator.models.tree_forward import tree_forward
from orchestrator.models.value_head import classifier_class, pad_token_id
from orchestrator.records import Segment
from orchestrator.training.datum import Datum
from orchestrator.training.spec import TrainerSpec
from orchestrator.training.trainer import local_trainers
from tests import published, tiny
from tests.gpu.simulated import GPU, SimulatedGpu
from tests.trainers import CPU, flat

LORA = {"lora": {"rank": 4}}
QLORA = LORA | {"quantization": "nf4"}
PROMPT = [0, 2, 9, 10, 11, 3]
SEGMENTS = [
    Segment(PROMPT, [12, 13, 14, 15, 16], [1, 1, 0, 0, 1], [0.0] * 5),
    Segment(PROMPT, [12, 20, 1], [1, 1, 1], [0.0] * 3),
    Segment([0], [7], [1], [0.0]),
]
DATA = [Datum.from_segments(SEGMENTS[:1]), Datum.from_segments(SEGMENTS[1:])]
TEXTS = [[0, 2, 9, 1, 3, 12, 13], [0, 2, 9, 1, 3, 20, tiny.EOS], [0, 7]]
soak = pytest.mark.soak


def spec_of(source, settings=None, seed=0, **training):
    source = source if isinstance(source, ModelSource) else ModelSource(str(source))
    model = ModelConfig(base="tiny", **settings or {})
    training = TrainingConfig(learning_rate=1e-2, **training)
    return TrainerSpec(model, training, source, (seed, "stage"), has_value_head=True)


def start(spec, device=CPU):
    return local_trainers({"critic": spec}, device)["critic"]


def toward_one(batch, totals):
    return ((batch.values - 1).square() * batch.mask).sum() / totals.tokens, {}


def train(trainer, *steps):
    return [asyncio.run(trainer.update(DATA, toward_one, step)) for step in steps]


def values(trainer, data=DATA):
    return torch.tensor([v for each in asyncio.run(trainer.forward(data)) for v in each.values])


def scores(trainer):
    return values(trainer, [Datum.at_last_token(text, tiny.EOS) for text in TEXTS])


def classify(model, texts):
    return torch.cat([model(torch.tensor([text]), use_cache=False).logits[0] for text in texts])


def assert_is_the_classifier(trainer):
    model = trainer.local_model
    prefixes = [
        each.prompt_token_ids + each.response_token_ids[:index]
        for each in SEGMENTS
        for index, is_trained in enumerate(each.loss_mask)
        if is_trained
    ]
    expected = classify(model, prefixes)
    loss = (expected - 1).square().mean()
    gradient = torch.autograd.grad(loss, list(trained_weights(model).values()), allow_unused=True)
    assert expected.std() > 0.01
    assert torch.allclose(values(trainer), expected, atol=1e-4)
    (result,) = train(trainer, 1)
    assert result.loss == pytest.approx(loss.item(), rel=1e-4)
    norm = flat(each for each in gradient if each is not None).norm()
    assert result.grad_norm == pytest.approx(norm.item(), rel=1e-3)


@pytest.mark.parametrize(
    ("architecture", "settings", "path"),
    [
        ("qwen3", {}, "tuned"),
        ("llama", LORA, "tuned"),
        ("qwen2", QLORA, "tuned"),
        ("gpt2", {}, "tree"),
        ("granite", LORA, "tree"),
        ("bloom", LORA, "padded"),
        ("mamba", {}, "padded"),
    ],
)
def test_values_gradients_and_the_saved_model_are_the_classifiers(
    tmp_path, architecture, settings, path
):
    trainer = start(spec_of(tiny.save(tmp_path / "base", architecture), settings))
    model = trainer.local_model
    taken = "tuned" if uses_fused_path(model) else "tree" if tree_forward(model) else "padded"
    assert taken == path
    assert_is_the_classifier(trainer)

    expected = scores(trainer)
    asyncio.run(trainer.save_weights(tmp_path / "saved", merge=True))
    has_class = architecture not in ("granite", "mamba")
    auto = AutoModelForSequenceClassification if has_class else classifier_class(model.config)
    saved = auto.from_pretrained(tmp_path / "saved")
    assert torch.allclose(classify(saved, TEXTS), expected, atol=1e-4)
    batch = tiny.tokenizer().pad({"input_ids": TEXTS}, return_tensors="pt")
    assert torch.allclose(saved(**batch).logits[:, 0], expected, atol=1e-4)
    assert torch.allclose(scores(start(spec_of(tmp_path / "saved", seed=5))), expected, atol=1e-4)


@soak
@pytest.mark.parametrize("settings", [{}, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("family", [*tiny.ARCHITECTURES, *published.FAMILIES])
def test_every_family_takes_a_value_head(tmp_path, family, settings):
    own = published if family in published.FAMILIES else tiny
    own.model(family).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    spec = spec_of(tmp_path / "base", settings)
    trainer, second = start(spec), start(spec)
    assert_is_the_classifier(trainer)
    expected = scores(trainer)
    asyncio.run(trainer.save(tmp_path / "checkpoint"))
    asyncio.run(second.load(tmp_path / "checkpoint"))
    assert torch.equal(scores(second), expected)
    asyncio.run(trainer.save_weights(tmp_path / "saved", merge=True))
    assert torch.allclose(scores(start(spec_of(tmp_path / "saved"))), expected, atol=1e-4)


def test_the_seed_alone_decides_a_new_head(tiny_model):
    first, again, other = (values(start(spec_of(tiny_model, seed=seed))) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.allclose(first, other)


@pytest.mark.parametrize("settings", [{}, LORA], ids=["full", "lora"])
def test_a_restored_trainer_takes_the_same_step(tiny_model, tmp_path, settings):
    first, second = (start(spec_of(tiny_model, settings)) for _ in range(2))
    train(first, 1)
    asyncio.run(first.save(tmp_path))
    asyncio.run(second.load(tmp_path))
    train(first, 2)
    train(second, 2)
    assert torch.equal(values(first), values(second))


@pytest.mark.parametrize(
    "lora",
    [{}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["q_proj", "lm_head"]}],
    ids=["usual", "saved head", "adapted head"],
)
def test_it_starts_from_a_policys_adapter(tiny_model, tmp_path, lora):
    settings = {"lora": {"rank": 4, **lora}}
    base = replace(ModelSource(str(tiny_model)), added_tokens=() if lora else ("<new>",))
    policy = start(replace(spec_of(base, settings), has_value_head=False))
    train(policy, 1)
    asyncio.run(policy.save_weights(tmp_path / "adapter"))
    base.tokenizer().save_pretrained(tmp_path / "adapter")
    asyncio.run(policy.save_weights(tmp_path / "merged", merge=True))

    expected = values(start(spec_of(tmp_path / "merged")))
    assert not torch.allclose(values(start(spec_of(base, settings))), expected, atol=1e-3)
    adapter = base.trained_into(tmp_path / "adapter")
    continued, merged = start(spec_of(adapter, settings)), start(spec_of(adapter))
    assert torch.allclose(values(continued), expected, atol=1e-4)
    assert torch.allclose(values(merged), expected, atol=1e-4)
    assert_is_the_classifier(continued)
    assert load_meta_model(adapter, has_value_head=True).peft_config


def test_its_adapter_is_a_classifiers(tiny_model, tmp_path):
    trainer = start(spec_of(tiny_model, LORA))
    train(trainer, 1)
    asyncio.run(trainer.save_weights(tmp_path))
    assert json.loads((tmp_path / "adapter_config.json").read_text())["task_type"] == "SEQ_CLS"
    saved = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=1)
    assert torch.allclose(classify(saved, TEXTS), scores(trainer), atol=1e-4)
    for settings in (LORA, {}):
        again = start(spec_of(tmp_path, settings, seed=5))
        assert torch.allclose(scores(again), scores(trainer), atol=1e-4)


def test_the_padding_is_the_tokenizers_or_else_the_end_of_text(tmp_path):
    folder = tiny.save(tmp_path, "gpt2", pad_token_id=None)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for token, expected in (("<unk>", 5), (None, tiny.EOS)):
        tokenizer.pad_token = token
        tokenizer.save_pretrained(folder)
        source = ModelSource(str(folder))
        assert pad_token_id(source) == expected
        assert load_value_model(source, CPU, torch.float32).config.pad_token_id == expected


def test_a_classifier_with_several_labels_is_refused(tmp_path):
    config = tiny.model(num_labels=3).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="a classifier with 3 labels"):
        start(spec_of(tmp_path))


@pytest.mark.parametrize(("architecture", "settings"), [("qwen3", LORA), ("gemma3", {})])
def test_an_update_on_a_gpu_agrees_with_the_cpu(tmp_path, caplog, architecture, settings):
    folder = tiny.save(tmp_path, architecture)
    (expected,) = train(start(spec_of(folder, settings)), 1)
    spec = spec_of(folder, settings | {"dtype": "bfloat16"}, gradient_checkpointing=True)
    with SimulatedGpu() as gpu:
        (result,) = train(start(spec, GPU), 1)
    assert any(call.kernel == "varlen" for call in gpu.attention)
    assert "turned off" not in caplog.text
    assert result.loss == pytest.approx(expected.loss, rel=0.03)
    assert result.grad_norm == pytest.approx(expected.grad_norm, rel=0.06)
