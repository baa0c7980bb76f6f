"""The trainer on sequences with images, against plain `transformers`."""

import asyncio
import pickle
from dataclasses import replace

import pytest
import torch

from orchestrator.algorithms.losses import cross_entropy
from orchestrator.algorithms.teachers import MIN_LOGPROB, LocalTeacher
from orchestrator.errors import InputError
from orchestrator.images.files import read_image
from orchestrator.models.architecture import uses_fused_path
from orchestrator.models.fused.attention import CALL_COST, SPAN_TOKENS
from orchestrator.models.loading import load_model, trained_weights
from orchestrator.models.merging import merge_adapter
from orchestrator.models.source import ModelSource
from orchestrator.models.text_model import tower_parameters, unwrap_peft
from orchestrator.models.tree_forward import tree_forward
from orchestrator.models.vision import features
from orchestrator.models.vision.inputs import place_images, token_keys
from orchestrator.records import ImageSpan, ModelInput, Segment
from orchestrator.training.datum import Datum, with_image_bytes
from orchestrator.training.output_head import logit_transform
from orchestrator.training.packing import micro_batches
from orchestrator.training.spec import TrainerSpec
from orchestrator.training.trainer import local_trainers
from tests import tiny, tiny_vision
from tests.image_episodes import OTHER, TALL, WIDE, episodes, plain, rollouts
from tests.trainers import CPU, flat

SOAK = pytest.mark.soak


@pytest.fixture(autouse=True)
def empty_cache():
    features.forget_features()


def trainers(folder, training=None, has_value_head=False, **model):
    training = {"learning_rate": 0.01, **(training or {})}
    config = tiny.config(model={"base": "tiny", **model}, training=training)
    source = ModelSource(str(folder))
    spec = TrainerSpec(config.model, config.training, source, has_value_head=has_value_head)
    return local_trainers({"policy": spec, "reference": replace(spec, frozen=True)}, CPU).values()


def scores(trainer, data):
    outputs = asyncio.run(trainer.forward(data))
    return torch.tensor([value for output in outputs for value in output.logprobs])


def update(trainer, data, step=1):
    return asyncio.run(trainer.update(data, cross_entropy, step))


def count_encodes(*models):
    calls = []
    for model in models:
        tower = unwrap_peft(model).model.vision_model
        tower.register_forward_hook(lambda *_: calls.append(1))
    return calls


def gradients(model, logprobs):
    weights = torch.linspace(-1, 2, len(logprobs))
    return torch.autograd.grad(logprobs @ weights, [*model.parameters()], materialize_grads=True)


@pytest.mark.parametrize(
    "family",
    [*tiny_vision.FAMILIES, *(pytest.param(each, marks=SOAK) for each in tiny_vision.MIXTURES)],
)
def test_logprobs_and_gradients_equal_the_plain_models_on_a_tree_and_on_rows(vision_model, family):
    folder = vision_model(family)
    data, original = episodes(folder), tiny_vision.plain_model(folder)
    expected = plain(original, folder, data)
    expected_gradients = gradients(original, expected)
    model = load_model(ModelSource(str(folder)), CPU, torch.float32).requires_grad_(True)
    is_fused = uses_fused_path(model)
    assert is_fused == (tiny_vision.kind(family) == "smol")
    tree = None if is_fused else tree_forward(model)
    assert is_fused or tree
    for forward in [None] if is_fused else [tree, None]:
        ((layout, _),) = micro_batches(data, model, 4096, logit_transform(model), forward)
        logprobs = layout.logprobs(model, 1.0)
        torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)
        for got, wanted in zip(gradients(model, logprobs), expected_gradients, strict=True):
            assert (got - wanted).norm() <= 1e-3 * wanted.norm() + 1e-4


def test_gemmas_image_may_be_longer_than_its_window_and_than_a_block(tmp_path, monkeypatch):
    monkeypatch.setitem(SPAN_TOKENS, "cpu", 3)
    monkeypatch.setitem(CALL_COST, "cpu", -1000)
    folder = tiny_vision.save(tmp_path, "gemma3", sliding_window=3)
    data, (policy, _) = episodes(folder), trainers(folder)
    expected = plain(tiny_vision.plain_model(folder), folder, data)
    torch.testing.assert_close(scores(policy, data), expected, atol=1e-4, rtol=0)


def test_a_frozen_tower_encodes_each_image_once_for_all_models_and_never_changes(vision_model):
    folder = vision_model("idefics3")
    policy, reference = trainers(folder, {"micro_batch_tokens": 16, "weight_decay": 0.1})
    model, data = policy.local_model, episodes(folder)
    calls, tower = count_encodes(model, reference.local_model), [*tower_parameters(model)]
    before, first = flat(tower), scores(reference, data)
    update(policy, data)
    later = scores(policy, data)
    assert len(calls) == 3
    assert torch.equal(flat(tower), before)
    assert not torch.allclose(later, first, atol=1e-2)
    features.forget_features()
    scores(policy, data[2:])
    assert torch.equal(scores(policy, data), later)


def test_the_cache_keeps_to_its_size_and_tells_budgets_apart(vision_model, monkeypatch):
    folder = vision_model("idefics3")
    model, small = (
        load_model(ModelSource(str(folder), max_pixels=budget), CPU, torch.float32)
        for budget in (None, 256)
    )
    encode, calls = features.encoder_for(model), count_encodes(model)
    monkeypatch.setattr(features.cache, "max_bytes", 2 * encode(WIDE).nbytes)
    for image in (OTHER, WIDE, TALL, WIDE):
        encode(image)
    assert len(calls) == 3
    encode(OTHER)
    assert len(calls) == 4
    assert features.encoder_for(small)(OTHER).shape[1] == 4 < encode(OTHER).shape[1]


def test_a_long_wait_for_the_tower_is_logged(vision_model, monkeypatch, caplog):
    model = load_model(ModelSource(str(vision_model("idefics3"))), CPU, torch.float32)
    monkeypatch.setattr(features, "cache", features.FeatureCache(1 << 20))
    caplog.set_level("INFO", features.__name__)
    for image, interval in ((WIDE, 1e9), (TALL, 0), (WIDE, 0)):
        monkeypatch.setattr(features, "LOG_INTERVAL_S", interval)
        features.encoder_for(model)(image)
    (line,) = caplog.messages
    assert "has encoded 2 images so far" in line


@pytest.mark.parametrize(
    ("family", "lora"), [("idefics3", False), pytest.param("qwen3_vl", {"rank": 4}, marks=SOAK)]
)
def test_a_trained_tower_is_never_stale_and_resumes_exactly(vision_model, tmp_path, family, lora):
    folder, settings = vision_model(family), {"train_vision": True, "lora": lora}
    training = {"gradient_checkpointing": True}
    (policy, reference), data = trainers(folder, training, **settings), episodes(folder)
    model, first = policy.local_model, scores(policy, data)
    tower = [each for each in tower_parameters(model) if each.requires_grad]
    before = flat(tower)
    update(policy, data)
    assert not torch.equal(flat(tower), before)
    torch.testing.assert_close(scores(policy, data), plain(model, folder, data), atol=1e-4, rtol=0)
    assert torch.equal(scores(reference, data), first)

    asyncio.run(policy.save(tmp_path / "saved"))
    resumed, _ = trainers(folder, training, **settings)
    scores(resumed, data)
    asyncio.run(resumed.load(tmp_path / "saved"))
    assert torch.equal(scores(resumed, data), scores(policy, data))
    assert update(resumed, data, 2).loss == update(policy, data, 2).loss
    weights = [flat(trained_weights(each.local_model).values()) for each in (resumed, policy)]
    assert torch.equal(*weights)
    saved = load_model(
        ModelSource(str(folder)).trained_into(tmp_path / "saved"), CPU, torch.float32
    )
    assert not torch.allclose(plain(merge_adapter(saved), folder, data), first, atol=1e-2)


def test_a_group_that_takes_several_passes_goes_through_a_trained_tower_once(vision_model):
    folder = vision_model("idefics3")
    data, original = episodes(folder)[:2], tiny_vision.plain_model(folder)
    policy, _ = trainers(folder, {"micro_batch_tokens": 16}, train_vision=True)
    calls, seen = count_encodes(policy.local_model), []
    name = "model.vision_model.embeddings.patch_embedding.weight"
    weight = policy.local_model.get_parameter(name)
    weight.register_post_accumulate_grad_hook(lambda each: seen.append(each.grad.clone()))
    update(policy, data)
    (-plain(original, folder, data).mean()).backward()
    assert len(calls) == 3
    torch.testing.assert_close(seen[-1], original.get_parameter(name).grad, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_a_critic_sees_the_images(vision_model, family):
    folder = vision_model(family)
    (critic, _), data = trainers(folder, has_value_head=True), episodes(folder)
    model, original, hidden = critic.local_model, tiny_vision.plain_model(folder), []
    original.lm_head.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0][0]))
    plain(original, folder, data[:1])
    (segment,) = data[0].segments
    values = model.score(hidden[0])[len(segment.prompt) - 1 : -1, 0]
    expected = values[torch.tensor(segment.loss_mask).bool()]
    torch.testing.assert_close(scores(critic, data)[: len(expected)], expected, atol=1e-4, rtol=0)


def test_keys_differ_by_image_and_any_part_of_one_can_be_placed(vision_model):
    folder = vision_model("qwen3_vl")
    model = load_model(ModelSource(str(folder)), CPU, torch.float32)
    one, two = (tiny_vision.model_input(folder, "a", each, "b") for each in (WIDE, OTHER))
    keys, (span,) = token_keys(model, one), one.images
    assert one.token_ids == two.token_ids
    assert keys[span.start] != token_keys(model, two)[span.start]
    whole, part = place_images(model, keys), place_images(model, keys[span.start + 2 :])
    assert torch.equal(part.features, whole.features[:, 2:])
    cut = ModelInput(one.token_ids, (replace(span, stop=span.stop - 1),))
    with pytest.raises(
        InputError, match="placeholders in its sequence, but this model's processor"
    ):
        token_keys(model, cut)


def test_images_reach_the_ranks_as_bytes_and_once(tmp_path):
    (file := tmp_path / "a.png").write_bytes(WIDE.source)
    spans = [ImageSpan(read_image(file), 0, 1), ImageSpan(read_image(file), 1, 2)]
    data = [Datum.from_segments([Segment([6], [6, 9], [0, 1], images=spans)])] * 2
    sent = pickle.dumps(with_image_bytes(data))
    assert sent.count(WIDE.source) == 1
    assert [each.source for each in pickle.loads(sent)[1].images] == [WIDE.source] * 2


def test_train_vision_needs_a_tower_and_an_adapter_that_reaches_it(vision_model, tmp_path):
    tiny.model().save_pretrained(tmp_path / "text")
    with pytest.raises(InputError, match=r"model\.train_vision: .* has no vision tower"):
        trainers(tmp_path / "text", train_vision=True, lora={"rank": 2})
    policy, _ = trainers(vision_model("idefics3"), lora={"rank": 2})
    asyncio.run(policy.save_weights(tmp_path / "adapter"))
    with pytest.raises(InputError, match="has no layers in the vision tower"):
        trainers(tmp_path / "adapter", train_vision=True, lora={"rank": 2})


def test_an_adapter_on_a_quantized_decoder_trains_the_tower(vision_model):
    folder, data = vision_model("idefics3"), episodes(vision_model("idefics3"))
    policy, _ = trainers(folder, train_vision=True, lora={"rank": 2}, quantization="nf4")
    model = policy.local_model
    before = features.encoder_for(model)(WIDE).detach()
    update(policy, data)
    assert not torch.allclose(features.encoder_for(model)(WIDE), before, atol=1e-4)
    torch.testing.assert_close(scores(policy, data), plain(model, folder, data), atol=1e-3, rtol=0)


def test_a_teacher_sees_the_images_even_after_a_token_that_it_lacks(vision_model):
    folder = vision_model("idefics3")
    (_, frozen), (rollout, *_) = trainers(folder), rollouts(folder)
    (own,) = rollout.segments
    later = [replace(each, start=each.start + 1, stop=each.stop + 1) for each in own.images[2:]]
    response, mask = [9999, *own.response_token_ids], [1, *own.loss_mask]
    rollout.segments = [
        Segment(own.prompt_token_ids, response, mask, images=own.images[:2] + later)
    ]
    (got,) = asyncio.run(LocalTeacher(frozen, 9999).logprobs([rollout]))
    expected = plain(tiny_vision.plain_model(folder), folder, episodes(folder)[:1])
    assert got == pytest.approx([MIN_LOGPROB, *expected.tolist()], abs=1e-4)
