"""A model's processor, and the pixel budget."""

import json
import shutil
from dataclasses import replace

import pytest
import torch

from orchestrator.config.model import LoraConfig, ModelConfig
from orchestrator.errors import InputError
from orchestrator.images.files import pixels
from orchestrator.models.loading import add_lora, load_model
from orchestrator.models.saving import save_model
from orchestrator.models.source import ModelSource
from orchestrator.models.vision.processor import load_processor
from orchestrator.rollout.chat_templates import load_renderer
from tests import tiny_vision

SIZES = [(40, 24), (24, 40), (16, 16), (1, 1), (3, 5), (200, 31), (33, 170), (97, 101)]
KINDS = ["idefics3", "qwen2_vl", "gemma3"]


def processor_of(folder, max_pixels=None):
    return load_processor(ModelSource(str(folder), max_pixels=max_pixels))


def assert_prepares_as(processor, plain, image):
    own = plain(text=[plain.image_token], images=[pixels(image)], return_tensors="pt")
    assert list(processor.expansion_ids(image)) == own["input_ids"][0].tolist()
    tensors = processor.tensors(image)
    assert "pixel_values" in tensors
    assert all(torch.equal(each, own[name]) for name, each in tensors.items())


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", *KINDS])
def test_tokens_and_pixels_are_those_of_the_plain_processor(vision_model, family):
    folder = vision_model(family)
    processor, plain = processor_of(folder), tiny_vision.plain_processor(folder)
    for size in SIZES:
        image = tiny_vision.image(1, *size)
        assert_prepares_as(processor, plain, image)
        cost, count = processor.settings.cost(size), processor.token_count(image)
        assert count <= cost.tokens <= min(count + 2, processor.settings.cost().tokens)
        assert processor.grid(image) == processor.settings.grid(*size)
        if grid := processor.grid(image):
            assert processor.tensors(image)["image_grid_thw"].tolist() == [[1, *(2 * n for n in grid)]]  # fmt: skip


@pytest.mark.parametrize(
    ("family", "budget", "most"),
    [("idefics3", 256, 4), ("idefics3", 1279, 4), ("idefics3", 1280, 20), ("idefics3", 10**6, 20), ("qwen2_vl", 448, 7), ("gemma3", 256, 4)],
)  # fmt: skip
def test_the_budget_bounds_an_images_placeholders(vision_model, family, budget, most):
    processor = processor_of(vision_model(family), budget)
    images = (tiny_vision.image(1, *size) for size in SIZES)
    counts = [processor.expansion_ids(each).count(processor.placeholder_id) for each in images]
    assert most - 1 <= max(counts) <= most


@pytest.mark.parametrize(
    ("family", "least"), [("idefics3", 256), ("qwen2_vl", 64), ("gemma3", 256)]
)
def test_a_budget_that_cannot_be_met_names_the_least(vision_model, family, least):
    with pytest.raises(InputError, match=f"max_pixels is {least - 1}, .* at least {least} pixels"):
        processor_of(vision_model(family), least - 1)


@pytest.mark.parametrize(("family", "is_nested"), [("idefics3", True), ("qwen2_vl", False)])
def test_a_saved_model_keeps_its_budget_and_its_template(vision_model, tmp_path, family, is_nested):
    base, saved = shutil.copytree(vision_model(family), tmp_path / "base"), tmp_path / "saved"
    if is_nested:  # as `transformers` now saves a processor
        tiny_vision.plain_processor(base).save_pretrained(base)
        (base / "preprocessor_config.json").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": "old"}))
    template = "New: " + tiny_vision.chat_template(family)
    config = ModelConfig(base=str(base), max_pixels=256, chat_template=template)
    source, image = ModelSource.of(config), tiny_vision.image(1)
    renderer = load_renderer(source, config)
    save_model(load_model(source, torch.device("cpu"), torch.float32), saved)
    renderer.save(saved)

    plain = tiny_vision.plain_processor(saved)
    assert plain.chat_template == template
    assert_prepares_as(renderer.processor, plain, image)
    assert_prepares_as(processor_of(saved), plain, image)
    assert renderer.processor.token_count(image) < processor_of(base).token_count(image)


def test_an_adapter_keeps_its_budget_and_says_how_it_differs_from_its_base(vision_model, tmp_path):
    source = ModelSource(str(vision_model("idefics3")), max_pixels=256)
    model = load_model(source, torch.device("cpu"), torch.float32)
    save_model(add_lora(model, LoraConfig(rank=2), None, seed=0), tmp_path)
    later, image = processor_of(tmp_path), tiny_vision.image(1)
    assert later.expansion(image) == load_processor(source).expansion(image)
    assert later.changed_settings == {"size": {"longest_edge": 16}, "do_image_splitting": False}


def test_an_image_that_the_processor_refuses_is_named(vision_model):
    strip = replace(tiny_vision.image(1), width=900, height=2)
    with pytest.raises(InputError, match=r"image of 900 by 2 pixels: .*aspect ratio"):
        processor_of(vision_model("qwen2_vl")).token_count(strip)


def test_a_text_model_and_a_checkpoint_without_a_processor_have_none(
    tiny_model, vision_model, tmp_path
):
    ignored = shutil.ignore_patterns("*processor_config.json")
    bare = shutil.copytree(vision_model("gemma3"), tmp_path / "bare", ignore=ignored)
    assert (processor_of(tiny_model), processor_of(bare)) == (None, None)


def test_a_family_whose_tower_is_unknown_has_no_processor(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("idefics3"), tmp_path / "llava")
    own = json.loads((folder / "config.json").read_text())
    llava = {"model_type": "llava", "image_token_index": own["image_token_id"]}
    (folder / "config.json").write_text(json.dumps(llava))
    assert processor_of(folder) is None


def test_gemmas_stored_pan_and_scan_acts_as_in_the_plain_processor(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("gemma3"), tmp_path / "model")
    file = folder / "preprocessor_config.json"
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8, "pan_and_scan_max_num_crops": 4, "pan_and_scan_min_ratio_to_activate": 1.2}  # fmt: skip
    file.write_text(json.dumps(json.loads(file.read_text()) | crops))
    processor, plain = processor_of(folder), tiny_vision.plain_processor(folder)
    for image in (tiny_vision.image(1, 16, 16), tiny_vision.image(1, 900, 300)):
        assert_prepares_as(processor, plain, image)
        assert processor.token_count(image) <= processor.settings.cost().tokens


@pytest.mark.parametrize("family", KINDS)
def test_the_image_processors_settings_are_enough(vision_model, tmp_path, family):
    folder = shutil.copytree(vision_model(family), tmp_path / "model")
    whole, image = processor_of(vision_model(family)), tiny_vision.image(1)
    (folder / "processor_config.json").unlink(missing_ok=True)
    unnamed = {key: value for key, value in whole.settings.image.items() if "processor" not in key}
    (folder / "preprocessor_config.json").write_text(json.dumps(unnamed))
    assert processor_of(folder).grid(image) == whole.grid(image)
    assert processor_of(folder).expansion_ids(image) == whole.expansion_ids(image)


@pytest.mark.parametrize("change", [{"image_processor_type": None}, {"do_resize": False}, {}])
def test_qwens_positions_follow_the_grid_that_its_tower_gets(vision_model, tmp_path, change):
    folder = shutil.copytree(vision_model("qwen2_vl"), tmp_path / "model")
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    processor = processor_of(folder)
    for image in (tiny_vision.image(1, 64, 32), tiny_vision.image(1, 32, 64)):
        rows, columns = processor.grid(image)
        assert processor.tensors(image)["image_grid_thw"].tolist() == [[1, 2 * rows, 2 * columns]]
