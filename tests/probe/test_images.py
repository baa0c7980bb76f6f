"""The probe on a config whose tasks have images."""

import tomli_w

from tests import tiny_vision
from tests.probe.probing import probe


def test_it_samples_and_tries_an_update(tmp_path):
    grader = {"kind": "regex", "pattern": "[ -~]$"}  # a random reply ends so about half the time
    settings = {
        "model": {"base": str(tiny_vision.save(tmp_path / "model")), "max_pixels": 256},
        "environment": {"kind": "shapes", "pictures": 4, "held_out": 4, "graders": [grader]},
        "rollout": {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 2},
        "training": {"steps": 2},
    }
    (config := tmp_path / "config.toml").write_text(tomli_w.dumps(settings))
    found = probe(config)
    assert found["not_probed"] == []
    assert found["stages"][0]["trial"]["update_seconds"] > 0
    assert not found.kinds & {"no_signal", "failed_replies"}
