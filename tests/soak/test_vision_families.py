"""Each family of vision-language models, in whole runs of several turns with several images."""

import pytest

from tests.tiny_vision import FAMILIES, MIXTURES
from tests.vision_runs import check_a_run_with_images

pytestmark = pytest.mark.soak


@pytest.mark.parametrize("train_vision", ["false", "true"])
@pytest.mark.parametrize("family", [*FAMILIES, *MIXTURES])
def test_a_run_is_exact(tmp_path, monkeypatch, vision_model, family, train_vision):
    monkeypatch.chdir(tmp_path)
    check_a_run_with_images(tmp_path, vision_model(family), f"model.train_vision={train_vision}")


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma3"])
def test_a_run_with_an_adapter_and_a_budget_is_exact(tmp_path, monkeypatch, vision_model, family):
    monkeypatch.chdir(tmp_path)
    overrides = "model.lora.rank=4", "model.max_pixels=512", "algorithm.kl_coef=0.1"
    check_a_run_with_images(tmp_path, vision_model(family), *overrides)
