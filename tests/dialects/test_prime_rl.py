"""prime-rl's TOML through `rlrun import`."""

import pytest

from tests.configs import faults
from tests.dialects.imported import imported

BASE = """
    max_steps = 50
    [model]
    name = "org/model"
    [orchestrator]
    group_size = 16
    [[orchestrator.train.source]]
    env.taskset = { id = "sums", digits = 2 }
    env.agent.harness = { id = "null", forward_env = ["SEARCH_KEY"] }
"""


@pytest.fixture
def prime(tmp_path):
    return lambda more="", **checks: imported(tmp_path / "rl.toml", BASE + more, **checks)


def test_prime_rls_defaults_are_written_and_its_loss_is_said_to_differ(prime):
    native = prime()
    assert faults(native.path) == []
    (warning,) = native.said("warning")
    assert "trainer.loss.type: its default" in warning
    native.has(
        {
            "algorithm": {"advantage": "centered", "aggregation": "token_mean"},
            "rollout.prompts_per_step": 8,
            "rollout.max_total_tokens": 2048,
            "rollout.max_staleness": 1,
            "training.steps": 50,
            "training.schedule": "constant",
            "training.learning_rate": 1e-6,
            "training.weight_decay": 0.01,
            "training.adam_beta2": 0.999,
            "topology.type": "single_node_split",
            "environment.kind": "verifiers",
            "environment.package": "sums",
            "environment.arguments": {"digits": 2},
            "environment.env.agent.harness.id": "null",
            "environment.pass_env": ["SEARCH_KEY"],
        }
    )
    key = "orchestrator.train.source.0.env.taskset.digits"
    assert native.outcome(key) == "-> environment.arguments.digits"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[trainer.model.lora]\nrank = 8", {"model.lora": {"rank": 8, "alpha": 32}}),
        ('[trainer.optim]\nmax_norm = "None"', {"training.max_grad_norm": 0}),
        (
            '[trainer.scheduler]\ntype = "linear"\ndecay_steps = 40',
            {"training.schedule": "linear", "training.warmup_steps": 10},
        ),
        ('[trainer.scheduler]\ntype = "linear"', {"training.schedule": "constant"}),
        (
            '[[orchestrator.train.source]]\nratio = 3\nenv.taskset.id = "words"',
            {"environment.1.name": "words", "environment.1.weight": 3},
        ),
        (
            '[[orchestrator.eval.source]]\ngroup_size = 4\nenv.taskset = {id="sums", digits=3}',
            {"environment.eval_arguments": {"digits": 3}, "evaluation.samples": 4},
        ),
        (
            '[deployment]\ntype = "multi_node"\nnum_train_nodes = 2\nnum_infer_nodes = 1\n'
            '[slurm]\npartition = "gpu"',
            {
                "compute": {
                    "gpu_count": 8,
                    "nodes": 3,
                    "executor": "slurm",
                    "slurm": {"partition": "gpu"},
                },
                "topology.gpus_for_training": 16,
            },
        ),
    ],
)
def test_a_setting_becomes_its_equal(prime, text, expected):
    prime(text).has(expected)


@pytest.mark.parametrize("table", ["trainer.optim", "orchestrator.algo", "trainer.loss"])
def test_another_method_is_an_error_at_its_line(prime, table):
    (error,) = prime(f'[{table}]\ntype = "other"', expect=2).said("error")
    assert f"rl.toml:10: error: {table}.type: " in error


def test_an_earlier_form_is_read(tmp_path):
    text = """
        max_steps = 5
        inference_gpu_ids = [0, 1, 2]
        trainer_gpu_ids = [3]
        [wandb]
        project = "old"
        [orchestrator]
        rollouts_per_example = 4
        sampling.max_tokens = 64
        env = [{ id = "owner/sums", args = { digits = 2 } }]
    """
    native = imported(tmp_path / "rl.toml", text)
    assert len(native.said("warning")) == 1
    native.has(
        {
            "rollout.group_size": 4,
            "rollout.max_new_tokens": 64,
            "environment.package": "owner/sums",
            "environment.arguments": {"digits": 2},
            "topology.gpus_for_inference": 3,
            "tracking.wandb.project": "old",
        }
    )


def test_difficulty_pools_become_the_curriculum_with_a_warning(prime):
    native = prime('curriculum.sampler = { type = "difficulty_pool", pools.easy.weight = 0 }')
    assert native["rollout.curriculum"] is True
    assert any("goes by signal" in line for line in native.said("warning"))


def test_on_policy_distillation_becomes_a_stage_that_ignores_the_rewards(prime):
    native = prime("""
    [orchestrator.algo]
    type = "opd"
    teacher = { name = "org/large", base_url = "http://127.0.0.1:8001/v1" }
    """)
    teacher = {"url": "http://127.0.0.1:8001/v1", "model": "org/large"}
    assert native["stages"] == [{"kind": "distill", "use_rewards": False, "teacher": teacher}]
    assert faults(native.path) == []


@pytest.mark.parametrize(
    ("frozen", "trained"), [("", None), ("freeze_vision_encoder = false", True)]
)
def test_a_vision_language_models_tower_is_frozen_unless_it_says_otherwise(prime, frozen, trained):
    native = prime(f'[model.vlm]\nvision_encoder_attr = "model.visual"\n{frozen}')
    assert native["model.train_vision"] == trained
    assert not [line for line in native.said("warning") if "vlm" in line]
