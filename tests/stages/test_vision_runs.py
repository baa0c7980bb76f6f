"""Whole runs of each kind of stage, with images."""

import math
import re

import pytest
import torch

from tests import tiny_vision
from tests.configs import flags, write
from tests.docs import programs
from tests.docs.pages import example
from tests.project import Project, rlrun, write_lines
from tests.vision_runs import check_a_run_with_images


@pytest.fixture(autouse=True)
def _in_the_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_rl_on_several_turns_with_images_is_exact(tmp_path, vision_model):
    check_a_run_with_images(tmp_path, vision_model("qwen2_5_vl"), "model.max_pixels=512")


def rows(folder, name, seeds, **columns):
    for seed in seeds:
        tiny_vision.picture(seed).save(folder / f"{seed}.png")
    return write_lines(folder / name, ({"prompt": "what?", "image": f"{n}.png"} | columns for n in seeds))  # fmt: skip


def stage(kind, more=""):
    data = "data='rows.jsonl', validation_data='held.jsonl'"
    return f"stages=[{{kind='{kind}', {data}, batch_size=2{more}}}, {{kind='export'}}]"


@torch.no_grad()
def reply_logprobs(folder, seed, reply):
    pieces = "<s><user>\n", (image := tiny_vision.image(seed)), f"what?</s><assistant>\n{reply}</s>"
    ids = tiny_vision.model_input(folder, *pieces).token_ids
    policy, processor = tiny_vision.plain_model(folder), tiny_vision.plain_processor(folder)
    return tiny_vision.plain_logprobs(policy, processor, ids, [image])[-len(reply) - 1 :]


def test_sft_reports_the_plain_models_loss_with_the_exported_processor(tmp_path, vision_model):
    rows(tmp_path, "rows.jsonl", range(4), completion="red")
    rows(tmp_path, "held.jsonl", [9], completion="red")
    project = Project(tmp_path, vision_model("idefics3"))
    run = project.run(stage("sft"), "model.max_pixels=256", "model.lora.rank=4", "evaluation.instances=1")  # fmt: skip
    (export,) = run.path.glob("exports/*")
    assert "tiles" not in run.result.output
    assert tiny_vision.plain_processor(export).image_processor.do_image_splitting is False
    loss = -reply_logprobs(export, 9, "red").mean().item()
    assert run.metrics[-1]["validation_loss"] == pytest.approx(loss, abs=1e-3)


def test_the_manuals_sft_on_a_folder_runs_and_warns_of_tiles(tmp_path, vision_model):
    for seed, place in enumerate(("cat", "dog") * 2):
        (own := tmp_path / "photos" / place).mkdir(parents=True, exist_ok=True)
        tiny_vision.picture(seed).save(own / f"{seed}.png")
    write(tmp_path / "labels.py", programs.LABELS)
    config = write(tmp_path / "c.toml", example("how-to/images.md", "labels.py"))
    settings = flags([f"model.base={vision_model('idefics3')}", "stages.0.epochs=1"])
    result = rlrun("launch", config, *settings)
    assert result.exit_code == 0, result.output
    assert "also trained on" not in result.output
    assert re.search(r"warning: an image becomes \d+ tiles.*max_pixels = 256,", result.output)


def test_dpo_reports_the_plain_models_loss(tmp_path, vision_model):
    rows(tmp_path, "rows.jsonl", range(4), chosen="red", rejected="blue")
    rows(tmp_path, "held.jsonl", [9], chosen="red", rejected="blue")
    base = vision_model("gemma3")
    run = Project(tmp_path, base).run(stage("dpo"), "evaluation.instances=1")
    (export,) = run.path.glob("exports/*")
    chosen, rejected = (
        (reply_logprobs(export, 9, each) - reply_logprobs(base, 9, each)).sum().item()
        for each in ("red", "blue")
    )
    assert chosen - rejected > 0.1
    loss = math.log1p(math.exp(-0.1 * (chosen - rejected)))
    assert run.metrics[-1]["validation_loss"] == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "more", "problem"),
    [
        ("sft", ", max_tokens=40", "its images take 30, which model.max_pixels can lower"),
        ("reward_model", "", "a reward model cannot read images"),
    ],
)
def test_a_row_that_a_stage_cannot_take_is_named(tmp_path, vision_model, kind, more, problem):
    columns = {"completion": "red"} if kind == "sft" else {"chosen": "red", "rejected": "blue"}
    rows(tmp_path, "rows.jsonl", range(2), **columns)
    rows(tmp_path, "held.jsonl", [9], **columns)
    run = Project(tmp_path, vision_model("idefics3")).run(stage(kind, more), expect=2)
    output = " ".join(run.result.output.split())
    assert problem in output
    assert "rows.jsonl" in output
