"""The example configs of synth-ai 0.2.17, which are read from outside the repository."""

import tomllib

import pytest

from orchestrator.dialects.synth.detection import detect_synth_file
from orchestrator.dialects.synth.translation import translate_synth_file
from orchestrator.dialects.writing import native_text
from tests.configs import faults, plan
from tests.project import ROOT, rlrun

SAMPLES = ROOT.parent / "shared/data/synth-toml"
NAMES = sorted(path.stem for path in SAMPLES.glob("*.toml"))

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not NAMES, reason="the samples are not beside the repository"),
]

UNDEFINED = "algorithm.variety rollout.env_name training.batch_size training.group_size training.learning_rate"
ERRORS = {
    "rl_from_base_qwen": "rollout.episodes_per_batch data.episodes_per_iteration",
    "rl_from_ft_qwen": "model.source algorithm.variety rollout.env_name data.episodes_per_iteration",
    "rl_crafter_outcome": "rollout.max_turns",
    "rl_crafter_from_ft": f"model.base {UNDEFINED}",
    "rl_pokemon_from_sft": f"model.source topology.gpus_for_ref {UNDEFINED}",
    "rl_pallet_town": "policy.model rollout.env_name training.group_size",
    "sft_crafter_gpt4o": "job.model",
    "eval_verilog_qwen32b": "eval.policy_config.model",
}
WARNINGS = {
    "rl_from_base_qwen": "evaluation.instances",
    "rl_from_base_qwen17": "evaluation.instances",
    "rl_crafter_outcome": "evaluation.instances rollout.episodes_per_batch",
    "rl_crafter_hosted_judge": "rollout.episodes_per_batch rubric.enabled lora.dropout",
    "rl_crafter_shaped": "rollout.episodes_per_batch training.step_rewards_weights.collect_food",
    "rl_crafter_new_format": "rollout.episodes_per_batch",
    "sft_crafter_qwen30b_lora": "training.use_qlora",
    "sft_crafter_vlm": "training.use_qlora hyperparameters.parallelism.eval_steps",
    "eval_crafter_ft_qwen4b": "eval.policy_config.use_vision",
    "eval_crafter_thinking_qwen4b": "type",
    "eval_crafter_stepwise_complex": "rollout.env_config.step_rewards.weights.craft_wood_pickaxe",
}


@pytest.mark.parametrize("name", NAMES)
def test_sample(name):
    document = tomllib.loads((SAMPLES / f"{name}.toml").read_text(encoding="utf-8"))
    kind = detect_synth_file(document)
    assert kind == name.partition("_")[0]
    translation = translate_synth_file(document, kind)

    def keys(severity):
        return {finding.key for finding in translation.issues if finding.severity == severity}

    assert keys("error") == set(ERRORS.get(name, "").split())
    assert keys("warning") >= set(WARNINGS.get(name, "").split())
    assert not [each for each in translation.issues if "unknown key" in each.message]
    written = tomllib.loads(native_text(translation))
    assert written == translation.native
    assert detect_synth_file(written) is None


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("name", NAMES)
def test_sample_ends_in_a_plan_or_in_diagnostics(name, tmp_path):
    path, native = SAMPLES / f"{name}.toml", tmp_path / "native.toml"
    found = faults(path)
    assert all(fault["line"] for fault in found)
    errors = {fault["key"] for fault in found if fault["severity"] == "error"}
    assert errors >= set(ERRORS.get(name, "").split())
    assert ("policy.temperature" in errors) == (name in ("rl_from_base_qwen", "rl_from_ft_qwen"))
    assert rlrun("import", path, "-o", native).exit_code == 0
    for config in (path, native):
        assert rlrun("plan", config).exit_code in ((0, 2) if errors else (0,))


@pytest.mark.usefixtures("offline")
def test_the_small_math_example_plans_with_warnings():
    path = SAMPLES / "rl_from_base_qwen17.toml"
    assert {fault["severity"] for fault in faults(path)} == {"warning"}
    assert plan(path)["jobs"]


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        ("eval_crafter_image_only", {"use_vision": True, "image_only_mode": True}),
        ("eval_crafter_seed_range", {"use_vision": True, "image_only_mode": False}),
        ("rl_pokemon_from_sft", {}),
        ("sft_crafter_gpt4o", {}),
    ],
)
def test_the_settings_for_images_are_carried_over(name, policy):
    document = tomllib.loads((SAMPLES / f"{name}.toml").read_text(encoding="utf-8"))
    translation = translate_synth_file(document, detect_synth_file(document))
    written = translation.native.get("environment", {}).get("policy_config", {})
    assert policy.items() <= written.items()
    words = ("vision", "image", "modalities")
    assert not [each for each in translation.issues if any(word in each.key for word in words)]
