"""The YAML of TRL's other trainers through `rlrun import`."""

import pytest

from tests.configs import faults
from tests.dialects.imported import imported

BASE = "model_name_or_path: org/model\ndataset_name: org/rows\nnum_processes: 1\n"
TEACHER = "teacher_model_name_or_path: org/large\n"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "dpo",
            "gradient_accumulation_steps: 4\neval_strategy: steps\neval_steps: 50",
            {
                "stages.0.kind": "dpo",
                "stages.0.loss": "sigmoid",
                "stages.0.beta": 0.1,
                "stages.0.batch_size": 32,
                "stages.0.max_tokens": 1024,
                "stages.0.validation_data": {"hub": "org/rows", "split": "test"},
                "training.epochs": 3,
                "evaluation": {"every": 50},
                "environment": None,
            },
        ),
        ("a", "trainer: dpo\nloss_type: [ipo]\nmax_steps: 9", {"stages.0.loss": "ipo"}),
        (
            "a",
            "loss_type: simpo\ncpo_alpha: 0",
            {"stages.0.loss": "simpo", "stages.0.beta": 0.1, "stages.0.simpo_gamma": 0.5},
        ),
        (
            "a",
            "output_dir: Qwen-Reward\nuse_peft: true",
            {"stages.0.kind": "reward_model", "training.learning_rate": 1e-4},
        ),
        ("a", "center_rewards_coefficient: 0.01", {"stages.0.center_coef": 0.01}),
        (
            "a",
            TEACHER,
            {
                "stages": [{"kind": "distill", "teacher": {"model": "org/large"}}],
                "rollout.prompts_per_step": 8,
                "rollout.group_size": 1,
                "environment.graders": None,
            },
        ),
        (
            "a",
            TEACHER + "lmbda: 1\nbeta: 1\nmax_new_tokens: 64",
            {"rollout.max_new_tokens": 64, "rollout.temperature": 0.9},
        ),
        (
            "a",
            "reward_model_path: org/judge\ntotal_episodes: 800\nnum_mini_batches: 2",
            {
                "algorithm.name": "ppo",
                "algorithm.kl_coef": 0.05,
                "algorithm.critic": {
                    "model": "org/judge",
                    "gamma": 1,
                    "gae_lambda": 0.95,
                    "value_clip": 0.2,
                    "learning_rate": 3e-6,
                },
                "environment.graders": [{"kind": "reward_model", "model": "org/judge"}],
                "rollout.max_new_tokens": 53,
                "training.steps": 100,
                "training.updates_per_step": 2,
            },
        ),
    ],
    ids=["dpo", "ipo", "simpo", "reward", "centered", "distillation", "gkd", "ppo"],
)
def test_a_trainer_becomes_a_valid_stage(tmp_path, name, text, expected):
    native = imported(tmp_path / f"{name}.yaml", BASE + text)
    native.has(expected)
    assert faults(native.path) == []
    assert not any("unknown key" in line for line in native.said("warning"))


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("trainer: dpo\nloss_type: hinge", "loss_type"),
        ("trainer: dpo\nloss_type: [sigmoid, sft]", "loss_type"),
        ("trainer: dpo\nlabel_smoothing: 0.1", "label_smoothing"),
        ("cpo_alpha: 1", "loss_type"),
        ("loss_type: simpo", "cpo_alpha"),
        (TEACHER + "beta: 0.5", "beta"),
        (TEACHER + "beta: 1\nseq_kd: true", "lmbda"),
    ],
)
def test_another_loss_is_an_error(tmp_path, text, key):
    (error,) = imported(tmp_path / "a.yaml", BASE + text, expect=2).said("error")
    assert f"error: {key}: " in error


def test_a_file_that_does_not_tell_its_trainer_is_not_taken_for_dpo(tmp_path):
    text = BASE + "beta: 0.1\nmax_length: 512\noutput_dir: zephyr-dpo-then-kto"
    assert "--set trainer=dpo" in imported(tmp_path / "a.yaml", text, expect=2).result.stderr
    assert imported(tmp_path / "a.yaml", text, "--set", "trainer=dpo")["stages.0.max_tokens"] == 512
