"""Images in rows: the columns that hold them, and where the messages show them."""

import json

import pytest

from orchestrator.environments.dataset import DatasetConfig
from orchestrator.images.files import pixels
from orchestrator.records import IMAGE_MARK

PIL = pytest.importorskip("PIL.Image")


def test_a_path_is_read_beside_its_file(tmp_path):
    PIL.new("RGB", (4, 3), "red").save(tmp_path / "a.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Colour?", "image": "a.png"}))
    environment = DatasetConfig(kind="dataset", eval=str(tmp_path / "rows.jsonl")).build(None)
    (message,) = environment.prompt_builder.messages(environment.eval_tasks[0])
    assert message["content"] == f"{IMAGE_MARK}Colour?"
    assert pixels(message["images"][0]).getpixel((0, 0)) == (255, 0, 0)
