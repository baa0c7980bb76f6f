"""The planned peak against the measured one. Each test prints the figures in the docs."""

import json

import pytest

from orchestrator.bundled import CONFIGS
from tests.configs import flags
from tests.soak.launching import measured_launch

pytestmark = pytest.mark.soak

SHORT = ("training.steps=4", "evaluation.instances=32", "compute.gpu_count=0")
LONG_REPLIES = (
    "rollout={prompts_per_step=2, max_new_tokens=192}",
    "training.steps=2",
    "environment.prompt={{ question }} Then tell a long story about it.",
    "environment.graders=[{kind='length', unit='characters', min=5000}]",
)
LARGE = "model.base=HuggingFaceTB/SmolLM2-360M-Instruct"
LORA = "model.lora.rank=16"
RUNS = {
    "135M-full": (),
    "135M-lora": (LORA,),
    "360M-full": (LARGE,),
    "360M-lora": (LARGE, LORA),
    "135M-full-kl-long": (*LONG_REPLIES, "algorithm.kl_coef=0.01"),
    "135M-lora-recomputed-long": (*LONG_REPLIES, LORA, "training.gradient_checkpointing=true"),
}


@pytest.mark.parametrize("name", RUNS)
def test_the_estimate_is_within_a_fifth_of_the_peak(name, tmp_path):
    overrides = flags((*SHORT, *RUNS[name]))
    run, peak = measured_launch(CONFIGS / "arithmetic.toml", tmp_path / "run", *overrides)
    planned = json.loads((run.path / "plan.json").read_text())["peak_memory_bytes"]
    print(f"{name}: planned {planned / 1e9:.2f} GB, {planned / peak - 1:+.0%}")
    assert planned == pytest.approx(peak, rel=0.2)
