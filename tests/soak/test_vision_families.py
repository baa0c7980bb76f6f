"""Each family of vision-language models, in whole runs of several turns with several images."""

import pytest

from tests.tiny_vision import FAMILIES
from tests.vision_runs import check_a_run_with_images

pytestmark = pytest.mark.soak


@pytest.mark.parametrize("train_vision", ["false", "true"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_is_exact(tmp_path, monkeypatch, vision_model, family, train_vision):
    monkeypatch.chdir(tmp_path)
    check_a_run_with_images(tmp_path, vision_model(family), f"model.train_vision={train_vision}")
