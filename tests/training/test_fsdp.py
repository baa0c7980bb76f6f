"""Several ranks learn what one process does, and write the same files."""

import asyncio
import json
import logging
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from orchestrator.errors import InputError
from orchestrator.plugins import load_function
from orchestrator.records import Grade, Group
from orchestrator.training.trainer import Trainer
from tests import image_episodes, published, ranks, tiny
from tests.inference import unlisted
from tests.trainers import GROUP_PRESETS, data_of

LORA = {"lora": {"rank": 2}}
BFLOAT16 = {"dtype": "bfloat16"}
KL = {"kl_coef": 0.1}
SMALL_PASSES = {"micro_batch_tokens": 24}
WHOLE = {"full_sharding": False}
slow, soak = pytest.mark.slow, pytest.mark.soak


@pytest.fixture(scope="module")
def two(tmp_path_factory, tiny_model):
    with ranks.started(tmp_path_factory.mktemp("logs"), tiny_model, 2) as team:
        yield team


@pytest.fixture(scope="module")
def three(tmp_path_factory, tiny_model):
    """On uneven nodes. No dimension of the tiny model but its vocabulary divides by three."""
    with ranks.started(tmp_path_factory.mktemp("logs"), tiny_model, 2, 1) as team:
        yield team


@pytest.fixture(scope="module")
def batch():
    return ranks.groups()


def assert_same_update(team, setup, batch, alone=None, tolerance=1e-5):
    expected, metrics = ranks.gradients(None, alone or setup, batch)
    actual, team_metrics = team.call(ranks.gradients, setup, batch)
    assert actual.shape == expected.shape
    assert (expected.norm(dim=1) > 0).all()
    assert ((actual - expected).norm(dim=1) < tolerance * expected.norm(dim=1)).all()
    assert team_metrics == pytest.approx(metrics, rel=10 * tolerance, abs=tolerance)


def cases(quick, more):
    return pytest.mark.parametrize(
        "options",
        [pytest.param(value, id=name) for name, value in quick.items()]
        + [pytest.param(value, id=name, marks=slow) for name, value in more.items()],
    )


QUICK = {
    "grpo": {"training": SMALL_PASSES},
    "gspo, kl": {"algorithm": {"name": "gspo", **KL}},
    "lora, kl in the reward": {"settings": LORA, "algorithm": {"name": "rloo", **KL}},
    "sft, recomputed": {
        "kind": "sft",
        "training": {"gradient_checkpointing": True, **SMALL_PASSES},
    },
    "gathered once, kl, twice": {
        "algorithm": KL,
        "training": {"updates_per_step": 2, "gradient_checkpointing": True, **SMALL_PASSES},
        **WHOLE,
    },
    "replicated, kl, twice": {
        "settings": LORA,
        "algorithm": KL,
        "training": {"updates_per_step": 2, **SMALL_PASSES},
        **WHOLE,
    },
}
WIDE = {
    **{
        f"{name}, twice": {
            "algorithm": {"name": name},
            "training": {"updates_per_step": 2, **SMALL_PASSES},
        }
        for name in GROUP_PRESETS
    },
    "kl in the reward": {"algorithm": {"name": "rloo", **KL}},
    "lora, kl, recomputed": {
        "settings": LORA,
        "algorithm": KL,
        "training": {"gradient_checkpointing": True},
    },
    "sft, lora": {"kind": "sft", "settings": LORA},
    "importance weights": {
        "topology": {"type": "single_node_split"},
        "rollout": {"max_staleness": 1},
    },
}


@cases(QUICK, WIDE)
def test_two_ranks_give_the_update_of_one(two, tiny_model, batch, options):
    assert_same_update(two, ranks.setup(tiny_model, **options), batch)


@pytest.mark.soak
@cases({}, QUICK)
def test_three_ranks_give_it_too(three, tiny_model, batch, options):
    assert_same_update(three, ranks.setup(tiny_model, **options), batch)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("rl", {}), ("sft", {}), ("rl", WHOLE), ("rl", {"settings": LORA, **WHOLE})],
)
def test_a_rank_without_tokens_or_with_fewer_passes_takes_part(
    two, tiny_model, batch, kind, options
):
    pair = [Group(batch[0].rollouts[:2])]
    each_alone = {"updates_per_step": 2, "micro_batch_tokens": 1}
    setup = ranks.setup(tiny_model, kind, algorithm=KL, training=each_alone, **options)
    assert_same_update(two, setup, pair if kind == "rl" else [Group(pair[0].rollouts[:1])])
    lopsided = [tiny.rollout([0], [7 + n] * (90 if n == 0 else 2), reward=n) for n in range(8)]
    assert_same_update(two, setup, [Group(lopsided)])


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {}),
        pytest.param("llama", {"intermediate_size": 2048, "initializer_range": 0.05}, marks=slow),
        *(pytest.param(name, {}, marks=slow) for name in ("qwen3", "gemma3", "mixtral", "mamba")),
    ],
)
def test_tied_embeddings_and_other_architectures(two, tmp_path, batch, architecture, changes):
    model = tiny.save(tmp_path / "model", architecture, **changes)
    setup = ranks.setup(model, training={"gradient_checkpointing": True})
    assert_same_update(two, setup, batch)
    whole = ranks.setup(model, algorithm=KL, training=SMALL_PASSES, **WHOLE)
    assert_same_update(two, whole, batch)
    ranks.train(None, setup, batch, [], tmp_path / "one")
    two.call(ranks.train, setup, batch, [], tmp_path / "two")
    assert contents(tmp_path / "two") == contents(tmp_path / "one")


@pytest.mark.parametrize(
    "family",
    [pytest.param("qwen3_5", marks=slow)]
    + [pytest.param(each, marks=soak) for each in ("gemma4", "gpt_oss")],
)
def test_sharded_layers_take_a_tree(two, tmp_path, batch, family):
    model = published.save(tmp_path, family)
    setup = ranks.setup(model, training={"gradient_checkpointing": True, **SMALL_PASSES})
    assert_same_update(two, setup, batch)
    for each in (setup, ranks.setup(model, settings=BFLOAT16)):
        assert two.call(ranks.shares_prefixes, each) is True


@pytest.mark.parametrize(
    ("family", "settings", "options"),
    [
        ("idefics3", {"train_vision": True, **LORA}, {}),
        pytest.param("idefics3", {"train_vision": True}, {}, marks=soak),
        pytest.param("idefics3", {}, {}, marks=soak),
        pytest.param("idefics3", {"train_vision": True, **LORA}, WHOLE, marks=soak),
        pytest.param("qwen3_vl", {"train_vision": True}, WHOLE, marks=soak),
        pytest.param("qwen3_vl", {"train_vision": True, **LORA}, {}, marks=soak),
        pytest.param("gemma3", {"train_vision": True}, {}, marks=soak),
    ],
)
def test_ranks_may_have_different_images_or_none(two, vision_model, family, settings, options):
    model = vision_model(family)
    own, training = image_episodes.rollouts(model), {"updates_per_step": 2, **SMALL_PASSES}
    setup = ranks.setup(model, settings=settings, algorithm=KL, training=training, **options)
    assert_same_update(two, setup, [Group([own[0], own[3]]), Group(own[1:3])], tolerance=1e-4)


@soak
def test_ranks_resume_a_trained_tower_exactly(two, vision_model, tmp_path):
    model = vision_model("qwen3_vl")
    setup = ranks.setup(model, "sft", {"train_vision": True})
    batch = [Group(image_episodes.rollouts(model))]
    two.call(ranks.train, setup, batch, [1, 2], tmp_path / "whole")
    two.call(ranks.train, setup, batch, [1], tmp_path / "half")
    two.call(ranks.train, setup, batch, [2], tmp_path / "resumed", tmp_path / "half")
    assert contents(tmp_path / "resumed") == contents(tmp_path / "whole")
    name = "model.safetensors:model.visual.patch_embed.proj.weight"
    assert not torch.equal(tensors(tmp_path / "whole")[name], tensors(tmp_path / "half")[name])


@soak
def test_ranks_that_decide_differently_about_a_tree_stay_in_step(two, tmp_path):
    assert two.call(
        ranks.first_rank_fails_the_check, ranks.setup(published.save(tmp_path, "olmo3"))
    )


@soak
def test_a_check_that_fails_inside_a_layer_leaves_the_model_sharded(two, tmp_path, batch):
    for each in (unlisted.model("llama4"), tiny.tokenizer()):
        each.save_pretrained(tmp_path)
    assert two.call(ranks.shares_prefixes, ranks.setup(tmp_path)) is False
    assert_same_update(two, ranks.setup(tmp_path), batch)


@pytest.mark.parametrize("options", [{}, WHOLE], ids=["sharded", "whole"])
@pytest.mark.parametrize("settings", [{}, pytest.param(LORA, marks=slow)])
def test_bfloat16_is_computed_in_and_summed_in_float32(two, tiny_model, batch, settings, options):
    setup = ranks.setup(tiny_model, "sft", BFLOAT16 | settings, training=SMALL_PASSES, **options)
    assert_same_update(two, setup, batch, tolerance=0.03)
    gradient, _ = two.call(ranks.gradients, setup, batch)
    assert (gradient != gradient.bfloat16()).float().mean() > 0.5
    exact, _ = ranks.gradients(None, ranks.setup(tiny_model, "sft", settings), batch)
    assert (gradient - exact).norm() > 1e-3 * exact.norm()


@slow
def test_ranks_train_an_adapter_on_a_quantized_base(two, tiny_model, batch):
    settings = {"quantization": "nf4", **LORA}
    assert_same_update(
        two, ranks.setup(tiny_model, settings=settings, algorithm=KL, **WHOLE), batch
    )


def test_passes_add_up_in_float32_before_they_are_reduced(two, tiny_model, batch):
    """Both ways compute the same passes, so they differ by float32's rounding and not bfloat16's."""
    setup = ranks.setup(tiny_model, "sft", BFLOAT16, training={"micro_batch_tokens": 1})
    each_pass, _ = two.call(ranks.gradients, setup, batch)
    once, _ = two.call(ranks.gradients, replace(setup, **WHOLE), batch)
    assert (once - each_pass).norm() < 1e-6 * each_pass.norm()
    norm = two.call(ranks.norm_with_an_unused_weight, replace(setup, **WHOLE), batch[:1])
    assert 0 < norm < float("inf")


@pytest.mark.parametrize("settings", [{}, LORA], ids=["full", "lora"])
def test_a_whole_model_has_no_traffic_between_passes(two, tiny_model, batch, settings):
    def count(tokens, **options):
        setup = ranks.setup(
            tiny_model, "sft", settings, training={"micro_batch_tokens": tokens}, **options
        )
        return two.call(ranks.collectives, setup, batch[:1])

    one_pass, many = count(10_000, **WHOLE), count(1, **WHOLE)
    assert one_pass == many
    units = 0 if settings else tiny.model().config.num_hidden_layers + 1
    assert (many["allgather_base"], many["reduce_scatter_base"]) == (units, units)
    assert many["allreduce"] == 1  # of the adapter's gradient, or else of the gradient's norm
    assert count(1).total() > 2 * many.total()


def test_passes_leave_room_for_gathered_weights_and_unreduced_gradients(two, tiny_model):
    model = tiny.model()
    layer = sum(each.numel() for each in model.model.layers[0].parameters())
    outside = model.num_parameters() - layer * len(model.model.layers)
    sharded, whole = (
        two.call(ranks.update_bytes, ranks.setup(tiny_model, settings=BFLOAT16, **options))
        for options in ({}, WHOLE)
    )
    assert sharded == 2 * (outside + 2 * layer) + 4 * 2 * layer
    assert whole == (2 + 4) * model.num_parameters() + 4 * 2 * layer


def test_a_model_is_read_once_for_the_policy_its_reference_and_a_resume(two, tiny_model, tmp_path):
    for name, settings in {"full": {}, "lora": LORA}.items():
        setup = ranks.setup(tiny_model, settings=settings, algorithm=KL)
        ranks.train(None, setup, [], [], tmp_path / name)
        assert two.call(ranks.loads, setup, tmp_path / name) == 1


def test_ranks_take_turns_only_to_load_weights_that_need_converting(two, tiny_model):
    stored, converted = (ranks.setup(tiny_model, settings=each) for each in ({}, BFLOAT16))
    assert [two.call(ranks.takes_turns, each) for each in (stored, converted)] == [False, True]


@cases(
    {"loss": {"algorithm": KL}},
    {"reward, lora": {"algorithm": {"name": "rloo", **KL}, "settings": LORA}},
)
def test_a_reference_apart_equals_the_one_in_the_trainer(two, tiny_model, batch, options):
    apart, held = (ranks.setup(tiny_model, is_reference_apart=x, **options) for x in (True, False))
    failed = tiny.rollout([0], [7], reward=None)
    batch = [
        Group([failed, tiny.rollout([0], [8])]),
        Group([failed, *batch[0].rollouts]),
        *batch[1:],
    ]
    assert_same_update(two, apart, batch, alone=held)
    assert torch.equal(*(ranks.gradients(None, each, batch)[0] for each in (apart, held)))


def test_a_gradient_that_is_not_finite_on_one_rank_is_skipped_on_all(
    two, tiny_model, tmp_path, caplog
):
    pair = [tiny.rollout([0], [7 + n] * 3, reward=n) for n in range(2)]
    pair[1].segments[0].logprobs[0] = float("nan")
    setup = ranks.setup(tiny_model, **WIDE["importance weights"])
    with caplog.at_level(logging.WARNING):
        (metrics,) = two.call(ranks.train, setup, [Group(pair)], [1], tmp_path)
    assert (metrics["skipped_updates"], metrics.get("grad_norm")) == (1, None)
    assert caplog.text.count("the gradient is not finite") == 1
    saved = tensors(tmp_path)
    state = [saved.pop(name) for name in list(saved) if name.startswith("state.safetensors")]
    assert not any(each.any() for each in state)
    torch.testing.assert_close(saved, tensors(tiny_model), rtol=0, atol=0)


def test_a_rank_keeps_only_its_shards(two, tiny_model, batch):
    setup = ranks.setup(tiny_model, algorithm=KL)
    everything = ranks.numbers_held(None, setup, batch)
    assert two.call(ranks.numbers_held, setup, batch) == everything / 2


def test_a_step_without_signal_still_measures_the_gap(two, tiny_model):
    flat = ranks.groups()
    for rollout in (rollout for group in flat for rollout in group.rollouts):
        rollout.grade = Grade(1.0)
    setup = ranks.setup(tiny_model)
    (_, expected), (seen, metrics) = (
        ranks.gradients(None, setup, flat),
        two.call(ranks.gradients, setup, flat),
    )
    assert not len(seen)
    assert metrics == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({}, 0.01), pytest.param(LORA, 0.01, marks=soak), pytest.param(BFLOAT16, 0.3, marks=soak)],
)
def test_ranks_move_along_an_update_as_one_process_does(
    two, tiny_model, batch, settings, tolerance
):
    own = ranks.setup(tiny_model, "sft", settings, training={"learning_rate": 0})
    expected, _ = ranks.moved_logprobs(None, own, batch)
    actual, peaks = two.call(ranks.moved_logprobs, own, batch)
    assert (actual - expected).norm() < tolerance * expected.norm()
    assert peaks == 2


def contents(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def tensors(folder):
    files = folder.rglob("*.safetensors")
    return {f"{f.name}:{name}": value for f in files for name, value in load_file(f).items()}


def assert_same_checkpoint(actual, expected, tolerance):
    assert contents(actual).keys() == contents(expected).keys()
    for file in expected.glob("*.json"):
        own, other = (json.loads(each.read_text()) for each in (file, actual / file.name))
        assert set(own.pop("target_modules", ())) == set(other.pop("target_modules", ()))
        assert own == other
    torch.testing.assert_close(tensors(actual), tensors(expected), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("settings", "options"),
    [({}, {}), (LORA, {}), (BFLOAT16, {}), (LORA, WHOLE), pytest.param({}, WHOLE, marks=slow)],
    ids=["full", "lora", "bfloat16", "replicated", "gathered once"],
)
@pytest.mark.parametrize("others", ["one", pytest.param("three", marks=pytest.mark.soak)])
def test_a_checkpoint_resumes_on_any_number_of_ranks(
    request, two, tiny_model, tmp_path, batch, settings, options, others
):
    setup = ranks.setup(tiny_model, settings=settings, training={"learning_rate": 1e-3}, **options)

    def alone(function, *arguments):
        return function(None, *arguments)

    other = alone if others == "one" else request.getfixturevalue(others).call
    two.call(ranks.train, setup, batch, [1], tmp_path / "a")
    other(ranks.train, setup, batch, [], tmp_path / "copy", tmp_path / "a")
    assert_same_checkpoint(tmp_path / "copy", tmp_path / "a", tolerance=0)
    other(ranks.train, setup, batch, [2], tmp_path / "b", tmp_path / "a")
    two.call(ranks.train, setup, batch, [3], tmp_path / "c", tmp_path / "b")
    alone(ranks.train, setup, batch, [1, 2, 3], tmp_path / "unbroken")
    assert_same_checkpoint(
        tmp_path / "c", tmp_path / "unbroken", 0.02 if settings is BFLOAT16 else 2e-5
    )


@pytest.mark.parametrize("options", [{}, WHOLE], ids=["sharded", "replicated"])
def test_an_adapter_is_merged_as_in_one_process(two, tiny_model, tmp_path, batch, options):
    setup = ranks.setup(tiny_model, settings=LORA, training={"learning_rate": 1e-3}, **options)
    ranks.train(None, setup, batch, [1], tmp_path / "one", merge=True)
    two.call(ranks.train, setup, batch, [1], tmp_path / "two", merge=True)
    assert_same_checkpoint(tmp_path / "two", tmp_path / "one", tolerance=1e-5)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3", {}),
        ("qwen3_5", {"lora": {"rank": 2, "modules_to_save": ["lm_head", "embed_tokens", "norm"]}}),
        ("gemma4", {}),
        ("mistral3", {"added_tokens": ["<new>"], **LORA, **BFLOAT16}),
    ],
)
@pytest.mark.soak
def test_a_published_checkpoint_is_trained_saved_and_restored_as_in_one_process(
    two, tmp_path, batch, family, settings
):
    base = published.save(tmp_path / "base", family)
    setup = ranks.setup(base, settings=settings, algorithm=KL, training={"learning_rate": 1e-3})
    setup.weights = replace(setup.weights, added_tokens=tuple(settings.get("added_tokens", ())))
    assert_same_update(two, setup, batch[:2], tolerance=0.05 if "dtype" in settings else 1e-4)
    ranks.train(None, setup, batch[:1], [1], tmp_path / "one")
    two.call(ranks.train, setup, batch, [], tmp_path / "two", tmp_path / "one")
    assert_same_checkpoint(tmp_path / "two", tmp_path / "one", tolerance=0)


PAIR_LOSS = """
def pair_loss(batch, totals):
    ratios = (batch.logprobs - batch.fields["reference_logprobs"]).sum(-1)
    chosen, rejected = ratios.view(-1, 2).T
    margins = chosen - rejected
    return -margins.sigmoid().log().sum() / (totals.sequences / 2), {"pairs": len(margins)}
"""


def test_a_loss_from_a_users_file_trains_on_pairs_as_in_one_process(
    two, tiny_model, tmp_path, batch
):
    """The file is loaded after the ranks have started."""
    (tmp_path / "preferences.py").write_text(PAIR_LOSS)
    loss = load_function(f"{tmp_path}/preferences.py:pair_loss")
    setup, data = ranks.setup(tiny_model), data_of(r for group in batch for r in group.rollouts)
    sharded, alone = Trainer("policy", setup.spec, two.ranks), setup.trainers()["policy"]

    async def train(policy):
        outputs = await policy.forward(data)
        pairs = [
            replace(datum, unit=index // 2).with_fields(reference_logprobs=output.logprobs)
            for index, (datum, output) in enumerate(zip(data, outputs, strict=True))
        ]
        return [await policy.update(pairs, loss, step) for step in (1, 2)]

    expected, actual = asyncio.run(train(alone)), two.run(train(sharded))
    assert (alone.world_size, sharded.world_size) == (1, 2)
    assert actual[1].loss < actual[0].loss == pytest.approx(0.693147)
    for got, wanted in zip(actual, expected, strict=True):
        assert got.stats == {"pairs": 8}
        assert (got.loss, got.grad_norm) == pytest.approx((wanted.loss, wanted.grad_norm), rel=1e-4)
    with pytest.raises(InputError, match="at the top level of its file"):
        two.run(sharded.update(data, lambda *given: loss(*given), 3))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        pytest.param("llama", {}, marks=slow),
        pytest.param("llama", {"settings": LORA}, marks=soak),
        pytest.param("llama", {"settings": LORA | {"quantization": "nf4"}, **WHOLE}, marks=soak),
        pytest.param("llama", {"settings": LORA | BFLOAT16}, marks=soak),
        pytest.param("llama", {"settings": BFLOAT16, **WHOLE}, marks=soak),
        pytest.param("gpt2", {"settings": LORA}, marks=slow),
        pytest.param("mixtral", {}, marks=soak),
        pytest.param("mamba", {}, marks=soak),
    ],
)
def test_a_value_head_trains_and_resumes_as_in_one_process(
    two, batch, tmp_path, architecture, options
):
    model = tiny.save(tmp_path / "base", architecture)
    setup = ranks.setup(model, training={"learning_rate": 1e-3, **SMALL_PASSES}, **options)
    tolerance = 0.05 if "dtype" in options.get("settings", ()) else 1e-3
    for step in (1, 2):  # in the second, each continues from the other's checkpoint
        alone, team = (tmp_path / f"{name}-{step}" for name in ("alone", "team"))
        own, theirs = (tmp_path / f"{name}-1" if step > 1 else None for name in ("alone", "team"))
        expected = ranks.train_critic(None, setup, batch, step, alone, theirs)
        actual = two.call(ranks.train_critic, setup, batch, step, team, own)
        assert actual.loss == pytest.approx(expected.loss, rel=tolerance)
        assert actual.grad_norm == pytest.approx(expected.grad_norm, rel=tolerance)
        for got, wanted in zip(actual.outputs, expected.outputs, strict=True):
            assert got.values == pytest.approx(wanted.values, abs=tolerance)
    ours, wanted = (load_file(each / "merged/model.safetensors") for each in (team, alone))
    assert ours.keys() == wanted.keys()
    assert torch.allclose(ours["score.weight"], wanted["score.weight"], atol=tolerance / 10)
