"""What the plan counts for images, and what validation says of them and the model."""

import json

import pytest

from orchestrator.images.drawing import draw
from orchestrator.images.files import file_content
from tests.configs import faults, flags, model_folder, only_fault, plan, write
from tests.project import rlrun, write_lines

pytestmark = pytest.mark.extras

TOWER = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "patch_size": 16}
TOWER_PARAMETERS = 12 * 12 * 768**2 + 768 * (768 + 3584)
TILES = {
    "image_processor_type": "Idefics3ImageProcessor",
    "size": {"longest_edge": 2048},
    "max_image_size": {"longest_edge": 512},
}
ONE_TILE, TRAINED = f"model.max_pixels={512 * 512}", "model.train_vision=true"
CPU, TEXT_MODEL = "compute.gpu_count=0", "model.base=./text"
SOKOBAN = 'environment=[{kind="sokoban", view="picture", held_out=2}]'
ARITHMETIC = 'environment=[{kind="arithmetic"}]'
SFT = 'stages=[{kind="sft", data="./rows.jsonl"}]'


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_folder(tmp_path / "text")
    folder = model_folder(tmp_path / "model", model_type="idefics3", vision_config=TOWER)
    write(folder / "preprocessor_config.json", json.dumps(TILES))
    write(folder / "processor_config.json", '{"image_seq_len": 64}')
    return write(
        tmp_path / "c.toml",
        """
        [model]
        base = "./model"
        [environment]
        kind = "shapes"
        pictures = 12
        held_out = 8
        [compute]
        gpu_type = "B200"
        gpu_count = 1
        """,
    )


@pytest.fixture
def rows(path):
    """The last has two images."""
    path.with_name("a.bmp").write_bytes(file_content(draw(20, [])))
    own = [
        {"prompt": f"{n}?", "completion": "1", "images": ["a.bmp"] * (1 + n // 19)}
        for n in range(20)
    ]
    write_lines(path.with_name("rows.jsonl"), own)


def parts(path, *overrides):
    return plan(path, *overrides)["memory"][0]["parts"]


def printed(path, *overrides):
    return rlrun("plan", path, *flags(overrides)).stdout


def test_the_budget_decides_the_prompts_length_and_the_towers_memory(path):
    whole, small = plan(path), plan(path, ONE_TILE)
    assert [(p["images"]["tiles"], p["images"]["tokens"]) for p in (whole, small)] == [
        (17, 1128),
        (1, 67),
    ]
    assert whole["prompt_tokens"] - small["prompt_tokens"] == 1128 - 67
    assert parts(path)["tower"] == 17 * parts(path, ONE_TILE)["tower"] > 0
    assert parts(path)["kv_cache"] > parts(path, ONE_TILE)["kv_cache"]


def test_a_trained_tower_has_gradients_optimizer_state_and_activations(path):
    kept = "training.offload_optimizer=false"
    frozen, trained = parts(path, kept), parts(path, kept, TRAINED)
    assert trained["optimizer"] - frozen["optimizer"] == 12 * TOWER_PARAMETERS
    assert trained["gradients"] - frozen["gradients"] == 4 * TOWER_PARAMETERS
    assert trained["tower"] > 2 * frozen["tower"]
    lora = kept, "model.lora.rank=8"
    added = parts(path, *lora, TRAINED)["optimizer"] - parts(path, *lora)["optimizer"]
    assert added == 8 * 12 * 8 * (4 * 2 * 768 + 2 * (768 + 3072))


def test_the_cache_of_features_is_in_the_hosts_memory(path):
    assert parts(path, CPU, ONE_TILE)["image_cache"] == (12 + 8) * 67 * 3584 * 4
    assert parts(path, ONE_TILE)["image_cache"] == 0


def test_only_a_cpu_is_told_what_one_tile_would_save(path):
    advice = "With model.max_pixels = 262144, it would be one tile and 67 tokens: 1/17"
    assert advice in printed(path, CPU)
    assert "256 x 256 becomes 4,456,448 pixels in 17 tiles, and 1,128 tokens" in printed(path)
    assert "With model.max_pixels" not in printed(path) + printed(path, CPU, ONE_TILE)


def test_each_turn_of_a_game_has_a_picture(path):
    def cache(*overrides):
        return parts(path, CPU, SOKOBAN, "rollout.max_new_tokens=4", *overrides)["kv_cache"]

    assert "up to 1 in a prompt and 1 in each later turn" in printed(path, SOKOBAN)
    assert cache() > 5 * cache(ONE_TILE)


def test_the_row_with_most_images_is_counted(path, rows):
    images = plan(path, SFT, ONE_TILE)["images"]
    assert (images["in_prompt"], images["prompt_tokens"], images["size"]) == (2, 134, [20, 20])


@pytest.mark.parametrize(("key", "count"), [("", 0), (', images="photo"', 1)])
def test_rows_on_the_hub_have_an_image_if_the_config_says_so(path, key, count):
    graders = 'graders=[{kind="exact"}]'
    rows = (
        f'environment=[{{kind="dataset", train={{hub="org/rows", split="train"}}, {graders}{key}}}]'
    )
    images = plan(path, rows)["images"]
    assert (images["is_assumed"], images["prompt_tokens"]) == (True, 1128 * count)


def test_a_model_that_sees_is_planned_as_before_on_text(path):
    planned = plan(path, ARITHMETIC)
    assert "images" not in planned
    assert planned["memory"][0]["parts"].keys() == parts(path, ARITHMETIC, TEXT_MODEL).keys()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([TEXT_MODEL], "error: environment: `shapes` shows pictures, and model.base cannot read"),
        ([TEXT_MODEL, SOKOBAN], "`sokoban` shows pictures, and model.base cannot read images"),
        ([TEXT_MODEL, ARITHMETIC, ONE_TILE], "error: model.max_pixels: is for a model that sees"),
        ([TEXT_MODEL, ARITHMETIC, TRAINED], "error: model.train_vision: is for a model that sees"),
        ([ARITHMETIC, TRAINED], "warning: model.train_vision: has no effect"),
        (["model.max_pixels=512"], "error: model.max_pixels: is 512, but this model's processor makes at least 262,144"),
        (["rollout.max_prompt_tokens=1000"], "take 1,128 tokens, which is more than rollout.max_prompt_tokens (1,000)"),
        (["rollout.max_total_tokens=1000"], "error: model.max_pixels: the images of a prompt take 1,128"),
        ([SOKOBAN, "rollout.max_total_tokens=4000"], "warning: model.max_pixels: the images of 12 turns take 13,536"),
        ([SFT, "stages.0.max_tokens=2000"], "the images of a row take 2,256 tokens"),
    ],
)  # fmt: skip
def test_what_cannot_work_is_found_before_a_launch(path, rows, overrides, message):
    assert message in only_fault(path, *overrides)


def test_a_budget_makes_the_images_fit(path):
    assert faults(path, "rollout.max_total_tokens=1000", ONE_TILE) == []


def test_a_tower_that_rlrun_does_not_know_is_named(path):
    model_folder(path.with_name("model"), model_type="llava", vision_config=TOWER)
    assert "knows only the vision towers of gemma3, idefics3" in only_fault(path)


def test_a_damaged_file_of_the_processor_is_named(path):
    write(path.with_name("model") / "preprocessor_config.json", "{")
    assert "preprocessor_config.json does not hold a JSON object" in only_fault(path)


def test_pictures_need_the_extra(path, monkeypatch):
    monkeypatch.setattr("orchestrator.errors.find_spec", lambda name: name != "PIL" or None)
    assert "`pip install '.[vision]'`" in only_fault(path, SOKOBAN, ONE_TILE)
    assert rlrun("launch", path, "--set", SOKOBAN).exit_code == 2


def test_an_adapter_is_merged_before_a_stage_that_adapts_the_tower_too(path):
    stages = 'stages=[{kind="rl", name="a"}, {kind="rl", name="b", model.train_vision=true}]'
    for more, is_merged in (([], True), ([TRAINED], False)):
        result = rlrun("plan", path, *flags([ONE_TILE, "model.lora={}", stages, *more]))
        assert ("then merged" in " ".join(result.output.split())) == is_merged
    fault = only_fault(path, ONE_TILE, "model.lora={}", "model.quantization=nf4", stages)
    assert "model.train_vision: must be the same in every training stage" in fault


def test_a_small_square_image_takes_more_tiles_than_a_large_wide_one(path):
    images = pytest.importorskip("PIL.Image")
    for name, size in (("wide.png", (900, 300)), ("square.png", (20, 20))):
        images.new("RGB", size).save(path.with_name(name))
    own = [{"prompt": "?", "completion": "1", "image": f"{n}.png"} for n in ("wide", "square")]
    write_lines(path.with_name("rows.jsonl"), own)
    assert plan(path, SFT, "environment=")["images"]["tiles"] == 17
