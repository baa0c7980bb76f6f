"""Adapters that hold more than LoRA's matrices, and adapters that were trained elsewhere."""

import json
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from orchestrator.config.model import LoraConfig
from orchestrator.errors import InputError
from orchestrator.inference.builtin.served import AdapterSwitcher, read_detachable_adapter
from orchestrator.models.loading import add_lora, load_meta_model, load_model, trained_weights
from orchestrator.models.merging import merge_adapter
from orchestrator.models.saving import save_model
from orchestrator.models.source import ModelSource
from tests import published, tiny
from tests.project import Project
from tests.published import logits
from tests.staged_runs import outcome, stopped
from tests.trainers import CPU, flat

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

WORDS = len(tiny.VOCABULARY)
NEW = ["<|start|>", "<|end|>"]
IDS = torch.tensor([[0, WORDS, 9, 10, WORDS + 1, 11]])
TEMPLATE = "{% for m in messages %}<|start|>{{ m.content }}<|end|>{% endfor %}<|start|>"
USUAL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
BOTH = ["embed_tokens", "lm_head"]
ELSEWHERE = {
    "resized": {},
    "whole": {"modules_to_save": BOTH},
    "whole-tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "rows": {"trainable_token_indices": [WORDS, WORDS + 1]},
    "lora": {"target_modules": ["q_proj", *BOTH]},
}


def load(folder, dtype=torch.float32):
    return load_model(ModelSource(str(folder)), CPU, dtype)


def shaken(model):
    torch.manual_seed(1)
    for weight in trained_weights(model).values():
        weight.data += 0.05 * torch.randn_like(weight)
    return model.eval()


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def trained_elsewhere(base, folder, size=WORDS + 2, **settings):
    """Saves an adapter as a script with peft alone would, and returns its model."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer()
    if size:
        tokenizer.add_tokens(NEW, special_tokens=True)
        model.resize_token_embeddings(size, mean_resizing=False)
    settings = {"r": 2, "lora_alpha": 4, "target_modules": ["q_proj"]} | settings
    with warnings.catch_warnings(action="ignore"):
        model = shaken(
            peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
        )
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ELSEWHERE)
def test_an_adapter_with_added_tokens_loads_saves_and_merges(tmp_path, kind, tied):
    base = tiny.save(tmp_path / "base", tie_word_embeddings=tied)
    expected = logits(trained_elsewhere(base, tmp_path / "theirs", **ELSEWHERE[kind]), IDS)
    assert ModelSource(str(tmp_path / "theirs")).vocabulary_size() == WORDS + 2
    load_meta_model(ModelSource(str(tmp_path / "theirs")))
    model = load(tmp_path / "theirs")
    close(logits(model, IDS), expected)

    save_model(model, tmp_path / "ours")
    ModelSource(str(tmp_path / "theirs")).tokenizer().save_pretrained(tmp_path / "ours")
    close(logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "ours").eval(), IDS), expected)  # fmt: skip
    save_model(merge_adapter(model), tmp_path / "merged")
    merged = published.load(tmp_path / "merged")
    close(logits(merged, IDS), expected)
    assert merged.config.tie_word_embeddings == (tied and kind not in ("whole", "lora"))


def test_an_adapters_targets_are_saved_in_the_same_order_by_every_process(tiny_model, tmp_path):
    save_model(add_lora(load(tiny_model), LoraConfig(rank=2), None, 0), tmp_path)
    targets = json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"]
    assert len(targets) >= len(USUAL)
    assert targets == sorted(targets)


def test_an_adapter_may_have_cut_the_spare_rows_off_the_embeddings(tmp_path):
    base = tiny.save(tmp_path / "base", vocab_size=WORDS + 10)
    expected = logits(trained_elsewhere(base, tmp_path / "adapter"), IDS)
    close(logits(load(tmp_path / "adapter"), IDS), expected)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickled_adapter_may_have_resized_the_embeddings(tiny_model, tmp_path, is_zip):
    expected = logits(trained_elsewhere(tiny_model, tmp_path), IDS)
    file = tmp_path / "adapter_model.safetensors"
    torch.save(load_file(file), file.with_suffix(".bin"), _use_new_zipfile_serialization=is_zip)
    file.unlink()
    close(logits(load(tmp_path), IDS), expected)


@pytest.mark.parametrize("targets", [None, ["q_proj", "experts.gate_up_proj", "experts.down_proj"]])
def test_the_text_only_class_refuses_an_adapter_that_it_would_ignore(tmp_path, targets):
    base = published.save(tmp_path / "base", "qwen3_5_moe", layers=2)
    model = shaken(add_lora(load(base), LoraConfig(rank=2, target_modules=targets), None, seed=0))
    save_model(model, tmp_path / "adapter")
    close(logits(published.load_result(tmp_path / "adapter", base)), logits(model))
    close(logits(load(tmp_path / "adapter")), logits(model))
    with pytest.raises(ValueError, match=r"not found in the base model|No modules were targeted"):
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_an_adapter_of_the_text_only_class_acts_on_the_multimodal_one(tmp_path, family):
    base = published.save(tmp_path / "base", family, layers=2)
    settings = {"target_modules": USUAL, "modules_to_save": ["norm"]}  # the tower has one too
    expected = logits(trained_elsewhere(base, tmp_path / "theirs", size=None, **settings))
    model = load(tmp_path / "theirs")
    close(logits(model), expected)
    save_model(model, tmp_path / "ours")
    close(logits(published.load_result(tmp_path / "ours", base)), expected)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors: {n.replace("layers", "blocks"): t for n, t in tensors.items()}, "fits no layer"),
        (lambda tensors: dict(list(tensors.items())[1:]), "has no weights for .*layers.0.self_attn.q_proj"),
        (lambda tensors: {n: t.repeat(2, 2) for n, t in tensors.items()}, "size mismatch for .*q_proj"),
    ],
    ids=["names", "missing", "shapes"],
)  # fmt: skip
@pytest.mark.parametrize("loader", [load, lambda folder: load_meta_model(ModelSource(str(folder)))])
def test_an_adapter_that_does_not_fit_is_refused(tiny_model, tmp_path, damage, cause, loader):
    trained_elsewhere(tiny_model, tmp_path, size=None)
    file = tmp_path / "adapter_model.safetensors"
    save_file(damage({name: each.clone() for name, each in load_file(file).items()}), file)
    with pytest.raises(InputError, match=cause):
        loader(tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "qwen3_5_moe", "gemma3", "gemma4"])
def test_the_usual_targets_reach_every_mlp_and_no_tower_or_router(tmp_path, family):
    base = published.save(tmp_path / "base", family, layers=2)
    model = shaken(add_lora(load(base), LoraConfig(rank=2, target_modules=USUAL), None, seed=0))
    names = [name for name, _ in model.named_parameters() if ".lora_" in name]
    assert sum(".layers.1.mlp." in name for name in names) >= 4
    assert not [n for n in names if any(p in n for p in ("tower", "visual", "router", ".gate."))]
    expected = logits(model)
    save_model(model, tmp_path / "adapter")
    close(logits(published.load_result(tmp_path / "adapter", base)), expected)
    close(logits(load(tmp_path / "adapter")), expected)
    close(logits(merge_adapter(model)), expected)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("gemma3", {"target_modules": ["fc1"]}, "`fc1` is outside the text decoder"),
        ("qwen3_moe", {"target_modules": ["up_proj"]}, "name both or neither"),
        ("olmo3", {"modules_to_save": ["lm_haed"]}, "modules_to_save: no layer .*`lm_head`"),
        ("olmo3", {"target_modules": ["lm_head"]}, "move it to model.lora.modules_to_save"),
        ("lfm2", {"modules_to_save": ["lm_head"]}, "also name `embed_tokens`"),
    ],
)
def test_settings_that_cannot_apply_are_refused(family, settings, cause):
    with pytest.raises(InputError, match=cause):
        add_lora(published.model(family, layers=2), LoraConfig(**settings), None, 0, token_ids=[5])


def test_in_bfloat16_what_is_trained_whole_stays_float32_and_survives_merging(tiny_model):
    settings = LoraConfig(rank=2, modules_to_save=[*BOTH, "norm"])
    model = add_lora(load(tiny_model, torch.bfloat16), settings, None, seed=0)
    assert {each.dtype for each in trained_weights(model).values()} == {torch.float32}
    output = model(input_ids=published.IDS).logits
    assert output.dtype == torch.bfloat16
    output.sum().backward()
    assert all(each.grad is not None for each in trained_weights(model).values())

    head = model.get_base_model().lm_head
    before = head.original_module.weight.float().clone()
    head.weight.data += 1e-4  # far below the spacing of most values
    change = merge_adapter(model).lm_head.weight.float() - before
    assert float(change.mean()) == pytest.approx(1e-4, rel=0.3)


def test_a_server_attaches_and_detaches_whole_layers_and_rows(tiny_model, tmp_path):
    settings = LoraConfig(rank=2, modules_to_save=["norm", "lm_head"])
    model = shaken(add_lora(load(tiny_model), settings, None, seed=0, token_ids=[9, 10]))
    save_model(model, tmp_path)
    switcher = AdapterSwitcher(load(tiny_model))
    before = flat(switcher.base.parameters())
    switcher.activate(read_detachable_adapter(tmp_path))
    close(logits(switcher.model), logits(model))
    switcher.activate(None)
    assert torch.equal(flat(switcher.model.parameters()), before)
    assert torch.equal(logits(switcher.model), logits(load(tiny_model)))


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        pytest.param("llama", "false", marks=pytest.mark.soak),
        ("llama", "{rank=2}"),
        ("llama", "{rank=2, modules_to_save=['embed_tokens', 'lm_head']}"),
        pytest.param("gemma3_text", "{rank=2}", marks=pytest.mark.soak),
    ],
)
def test_tokens_that_the_config_adds_are_trained_saved_and_resumed(tmp_path, family, lora):
    base = (tiny.save if family == "llama" else published.save)(tmp_path / "base", family)
    project = Project(tmp_path, base)
    overrides = (
        f"model={{base='{base}', lora={lora}, added_tokens={NEW}, chat_template='{TEMPLATE}'}}",
        "training={steps=2, learning_rate=0.01, checkpoint_every=1}",
        "algorithm.kl_coef=0.1",
        "evaluation.instances=2",
    )
    with published.logits_when_saved(IDS) as trained:
        run = project.run(*overrides)
    assert run.metrics[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert run.metrics[1]["kl"] > 1e-4
    assert max(step["logprob_gap_max"] for step in run.metrics) < 1e-3

    result = run.path / "model"
    auto = AutoModelForCausalLM if lora == "false" else peft.AutoPeftModelForCausalLM
    saved = auto.from_pretrained(result).eval()
    close(logits(saved, IDS), trained[-1])
    close(logits(load(result), IDS), trained[-1])
    for table in (saved.get_input_embeddings(), saved.get_output_embeddings()):
        assert not torch.equal(*table.weight[-2:])  # both began as the mean of the others
    assert ModelSource(str(result)).tokenizer().convert_tokens_to_ids(NEW) == [WORDS, WORDS + 1]

    resumed = stopped(project, "rl", 2, *overrides)
    resumed.resume()
    assert outcome(resumed) == outcome(run)


def test_a_token_beyond_the_embeddings_is_refused_only_if_it_is_used(project, tmp_path):
    tokenizer, base = tiny.tokenizer(), tiny.save(tmp_path / "base")
    tokenizer.add_tokens(NEW, special_tokens=True)
    tokenizer.save_pretrained(base)
    project.run(f"model.base={base}", command=("eval",))
    used = (f"model.base={base}", f"model.chat_template='{TEMPLATE}'")
    refused = project.run(*used, command=("eval",), expect=2)
    assert "list its token in model.added_tokens" in " ".join(refused.result.output.split())
    project.run(*used, f"model.added_tokens={NEW}", command=("eval",))


@pytest.mark.parametrize("lora", ["false", "{rank=2}"])
def test_training_goes_on_from_an_adapter(project, tmp_path, lora):
    before = logits(trained_elsewhere(project.model, tmp_path / "theirs", **ELSEWHERE["rows"]), IDS)
    overrides = (f"model.base={tmp_path / 'theirs'}", "training.learning_rate=1e-4")
    with published.logits_when_saved(IDS) as trained:
        run = project.run(*overrides, f"model.lora={lora}")
    assert 1e-4 < (trained[-1] - before).abs().max() < 0.2
    close(logits(load(run.path / "model"), IDS), trained[-1])
    if lora != "false":
        saved = json.loads((run.path / "model/adapter_config.json").read_text())
        assert saved["base_model_name_or_path"] == str(project.model)
        refused = project.run(*overrides, "model.lora.rank=8", expect=2)
        assert "set it to { rank = 2, alpha = 4 }" in " ".join(refused.result.output.split())
