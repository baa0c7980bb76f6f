"""The probe raises no alarm at the rate with which a real model does best in a sweep."""

import json
import shutil

import pytest
import tomli_w

from orchestrator.bundled import CONFIGS
from tests.project import rlrun

pytestmark = pytest.mark.soak

RATE = "training.learning_rate"
TASKS = {
    "own-data": (
        {"extends": str(CONFIGS / "own-data/config.toml")},
        [3e-6, 1e-5, 3e-5, 1e-4, 3e-4],
    ),
    "quickstart-lora": (
        {
            "extends": str(CONFIGS / "quickstart.toml"),
            "seed": 7,
            "model": {"lora": {"rank": 16}},
            "rollout": {"group_size": 8},
            "training": {"steps": 8},
            "evaluation": {"instances": 64},
        },
        [3e-5, 1e-4, 3e-4, 1e-3, 3e-3],
    ),
}


@pytest.mark.parametrize(("settings", "rates"), TASKS.values(), ids=TASKS)
def test_the_best_rate_of_a_sweep_raises_no_alarm(settings, rates, tmp_path):
    config, sweep, folder = tmp_path / "config.toml", tmp_path / "sweep.toml", tmp_path / "sweep"
    config.write_text(tomli_w.dumps(settings))
    grid = {"parallel": 1, "grid": {RATE: rates}}
    sweep.write_text(tomli_w.dumps({"extends": config.name, "sweep": grid}))

    result = rlrun("sweep", sweep, "--run-dir", folder)
    assert result.exit_code == 0, result.output
    trials = json.loads((folder / "summary.json").read_text())["trials"]
    scores = {each["overrides"][RATE]: each["value"] for each in trials}
    print(scores)
    for checkpoints in folder.glob("trials/*/checkpoints"):  # they take gigabytes
        shutil.rmtree(checkpoints)

    best = max(scores, key=scores.get)
    probed = json.loads(rlrun("probe", config, "--json", "--set", f"{RATE}={best}").stdout)
    print(probed["stages"][0]["trial"])
    assert scores[best] > 0.8
    assert not [each for each in probed["findings"] if each["kind"].startswith("rate_")]
