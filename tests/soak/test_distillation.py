"""A real student learns from a real teacher, with the shipped config."""

import pytest

from orchestrator.bundled import CONFIGS
from tests.soak.launching import measured_launch

pytestmark = pytest.mark.soak


@pytest.mark.parametrize("seed", [0, 1])
def test_the_held_out_teacher_kl_falls(seed, tmp_path):
    config = CONFIGS / "distill/config.toml"
    run, _ = measured_launch(config, tmp_path / "run", "--set", f"seed={seed}")
    print((run.path / "report.md").read_text())
    (kl,) = (each for each in run.summary["stages"][0]["figures"] if each["metric"] == "teacher_kl")
    assert kl["held_out"]
    assert kl["ci95"][1] < 0
