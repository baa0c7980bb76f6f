"""TRL's and open-r1's YAML through `rlrun import`."""

import dataclasses
import json

import pytest

from orchestrator.dialects.trl import DEFAULTS, TRL_REWARDS
from tests.configs import faults, only_fault, write
from tests.dialects.imported import imported
from tests.project import rlrun

BASE = """\
model_name_or_path: org/model
dataset_name: org/rows
reward_funcs: [rewards.score]
num_processes: 1
"""


@pytest.fixture
def trl(tmp_path):
    write(tmp_path / "rewards.py", "def score(completions, **columns): ...")
    return lambda more="", *options, **checks: imported(
        tmp_path / "grpo.yaml", BASE + more, *options, **checks
    )


def test_trls_defaults_are_written_where_they_differ(trl):
    native = trl()
    assert faults(native.path) == [] == native.said("warning")
    native.has(
        {
            "seed": 42,
            "algorithm.aggregation": "token_mean",
            "algorithm.clip_high": 0.2,
            "algorithm.importance_cap": False,
            "rollout.prompts_per_step": 1,
            "rollout.max_new_tokens": 512,
            "training.epochs": 3,
            "training.learning_rate": 1e-6,
            "training.adam_beta2": 0.999,
            "training.gradient_checkpointing": True,
            "environment.train": {"hub": "org/rows", "split": "train"},
            "environment.graders.0.function": "./rewards.py:score",
        }
    )
    assert native.outcome("adam_beta2 (its default)") == "-> training.adam_beta2"


BATCH = "per_device_train_batch_size: 4\ngradient_accumulation_steps: 2\nnum_processes: 2\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("learning_rate: 3e-6", {"training.learning_rate": 3e-6}),
        ("entropy_coef: 0.01", {"algorithm.entropy_coef": 0.01}),
        (
            "multi_objective_aggregation: normalize_then_sum\nscale_rewards: none",
            {"algorithm.normalize_graders": True, "algorithm.advantage": "standardized"},
        ),
        (
            "reward_model_name_or_path: org/judge\nreward_weights: [2, 3]",
            {
                "environment.graders.0": {
                    "kind": "reward_model",
                    "model": "org/judge",
                    "weight": 2,
                },
                "environment.graders.1.weight": 3,
            },
        ),
        ("learning_rate: '3e-6'", {"training.learning_rate": 3e-6}),
        (BATCH, {"rollout.prompts_per_step": 2, "compute.gpu_count": 2}),
        (
            BATCH + "steps_per_generation: 8\nmax_steps: 100\nwarmup_steps: 10\nsave_steps: 0.2",
            {
                "rollout.prompts_per_step": 8,
                "training.updates_per_step": 4,
                "training.steps": 25,
                "training.epochs": None,
                "training.warmup_steps": 3,
                "training.checkpoint_every": 5,
            },
        ),
        (
            BATCH + "generation_batch_size: 8",
            {"rollout.prompts_per_step": 2, "training.updates_per_step": 1},
        ),
        ("num_processes:\naccelerate_config: zero2", {"rollout.prompts_per_step": 8}),
        ("warmup_steps: 0.1", {"training.warmup_ratio": 0.1}),
        ("warmup_ratio: 0.1\nlr_scheduler_type: constant", {"training.warmup_ratio": None}),
        (
            "loss_type: dr_grpo",
            {"algorithm.aggregation": "fixed", "algorithm.advantage": "standardized"},
        ),
        ("scale_rewards: false", {"algorithm.advantage": "centered"}),
        ("epsilon: 0.1\ndelta: 4", {"algorithm.clip_high": 0.1, "algorithm.dual_clip": 4}),
        (
            "loss_type: cispo\nepsilon_high: 4",
            {"algorithm.ratio_cap": 4, "algorithm.clip_low": None},
        ),
        ("loss_type: cispo", {"algorithm.ratio_cap": 0.2}),
        ("importance_sampling_level: sequence", {"algorithm.ratio": "sequence_mean"}),
        ("beta: 0.04\nuse_bias_correction_kl: false", {"algorithm.kl_bias_correction": False}),
        (
            "use_vllm: true\nvllm_importance_sampling_mode: token_truncate",
            {"topology.engine": "vllm", "algorithm.importance_cap": 3},
        ),
        ("use_vllm: true\ntop_p: 0.9", {"topology.engine": None, "rollout.top_p": 0.9}),
        (
            "use_peft: true\nlora_r: 64",
            {"model.lora": {"rank": 64, "alpha": 32, "target_modules": ["q_proj", "v_proj"]}},
        ),
        (
            "use_peft: true\nuse_rslora: true\nlora_target_modules: all-linear",
            {"model.lora": {"rank": 16, "alpha": 128}},
        ),
        ("lora_r: 64\neval_strategy: no", {"model.lora": None, "environment.eval": None}),
        (
            "eval_strategy: steps\neval_steps: 5\ntemperature: 0.7",
            {
                "environment.eval.split": "test",
                "evaluation": {"samples": 8, "temperature": 0.7, "top_p": 1, "every": 5},
            },
        ),
        ("report_to: wandb\nenv: {WANDB_PROJECT: mine}", {"tracking.wandb.project": "mine"}),
        (
            "datasets:\n- path: a/rows\n- {path: b/rows, name: hard, split: dev}",
            {
                "environment.0.weight": "size",
                "environment.1.name": "rows-2",
                "environment.1.train": {"hub": "b/rows", "subset": "hard", "split": "dev"},
                "environment.1.graders.0.function": "./rewards.py:score",
            },
        ),
        (
            "reward_funcs: [accuracy_reward, cosine]\nreward_weights: [2, 5e-1]\ncosine_max_len: 9",
            {
                "environment.graders.0.function": "trl.rewards:accuracy_reward",
                "environment.graders.1.function": "open_r1.rewards:get_cosine_scaled_reward",
                "environment.graders.1.kwargs.max_len": 9,
                "environment.graders.1.weight": 0.5,
            },
        ),
    ],
)
def test_a_setting_becomes_its_equal(trl, text, expected):
    trl(text).has(expected)


def test_a_system_prompt_stays_text(trl):
    from orchestrator.data.prompts import PromptBuilder
    from orchestrator.records import Task

    text = "Use \\boxed{{x}}, {% not %} {# this #}."
    native = trl(f"system_prompt: {json.dumps(text)}\ndataset_prompt_column: problem")
    builder = PromptBuilder(native["environment.prompt"], native["environment.system"])
    messages = builder.messages(Task("1", {"problem": "1 + 1"}, ""))
    assert [each["content"] for each in messages] == [text, "1 + 1"]


@pytest.mark.parametrize(
    "line",
    ["top_k: 50", "num_iterations: 2", "use_adaptive_entropy: true", "loss_type: bnpo", "zebra: 1"],
)
def test_a_setting_without_an_equal_is_named_at_its_line(trl, line):
    native, key = trl(line), line.partition(":")[0]
    (warning,) = native.said("warning")
    assert f"grpo.yaml:5: warning: {key}: " in warning
    assert native.outcome(key).startswith("unsupported")
    assert key in native.path.read_text().splitlines()[1]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("loss_type: sapo", "no such loss"),
        ("scale_rewards: batch", "no such scaling"),
        ("optim: adafactor", "no such optimizer"),
        ("learning_rate: fast", "write a number"),
        ("per_device_train_batch_size: 3", "no multiple of num_generations"),
        ("reward_weights: [1, 2]", "2 weights for 1"),
        ("max_completion_length: null", "needs a limit"),
    ],
)
def test_another_method_or_a_bad_value_cannot_be_launched_by_mistake(trl, line, words):
    native = trl(line, expect=2)
    (error,) = native.said("error")
    assert f"grpo.yaml:5: error: {line.partition(':')[0]}: " in error
    assert words in error
    assert "could not carry these settings over" in only_fault(native.path)


def test_a_native_check_points_at_the_sources_line(trl):
    (error,) = trl("temperature: 0", expect=2).said("error")
    assert "grpo.yaml:5: error: rollout.temperature: must be above 0" in error


def test_the_number_of_processes_is_asked_for_and_can_be_given(trl):
    assert "--set num_processes=N" in trl("num_processes:").said("warning")[0]
    assert trl("num_processes:", "--set", "num_processes=4")["rollout.prompts_per_step"] == 4


def test_an_imported_config_trains(project):
    write(
        project.folder / "rewards.py",
        """
        def score(prompts, completions, answer, **columns):
            return [sum(map(ord, text)) % 7 / 6 for text in completions]
        """,
    )
    rows = (project.folder / "train.jsonl").read_text().splitlines()[:10]
    write(project.folder / "few.jsonl", "\n".join(rows))
    text = f"""
        model_name_or_path: {project.model}
        datasets: [{{path: json, data_files: few.jsonl}}]
        test_split_size: 2
        reward_funcs: [rewards.score]
        learning_rate: 1e-3
        num_train_epochs: 1
        warmup_steps: 0.5
        per_device_train_batch_size: 8
        num_generations: 4
        max_completion_length: 4
        use_peft: true
        use_cpu: true
    """
    project.config = imported(project.folder / "grpo.yaml", text).path
    run = project.run()
    assert [line["learning_rate"] for line in run.metrics] == [5e-4, 1e-3, 1e-3, 5e-4]
    assert all(line["grad_norm"] > 0 for line in run.metrics)
    assert len({each["task_id"] for each in run.rollouts("train")}) == 8


@pytest.mark.slow
def test_every_field_of_the_installed_trl_is_known_and_has_the_assumed_default(tmp_path):
    import trl.rewards
    from trl.scripts.grpo import GRPOScriptArguments

    arguments = trl.GRPOConfig(output_dir=str(tmp_path), use_cpu=True, bf16=False)
    others = (trl.ModelConfig(), GRPOScriptArguments(), trl.DatasetMixtureConfig())
    theirs = {
        field.name: getattr(each, field.name)
        for each in (arguments, *others)
        for field in dataclasses.fields(each)
        if field.init
    }
    assert {key: theirs[key] for key in DEFAULTS} == DEFAULTS
    assert all(hasattr(trl.rewards, function) for function, _ in TRL_REWARDS.values())

    # A null is let through whatever its key, so every key is given a value.
    source = write(tmp_path / "all.json", json.dumps(dict.fromkeys(theirs, 1)))
    result = rlrun("import", source)
    assert "no such key is known" not in result.stdout
    assert all(f"\n# {key}:" in result.stdout or f"\n# {key} ->" in result.stdout for key in theirs)

    plain = {k: v for k, v in theirs.items() if isinstance(v, str | int | float | list)}
    del plain["generation_batch_size"]  # TRL has worked it out from `steps_per_generation`
    plain |= {"model_name_or_path": "a/b", "dataset_name": "a/b"}
    native = imported(
        tmp_path / "usual.json", json.dumps(plain | {"reward_funcs": "accuracy_reward"})
    )
    assert native.said("warning") == []
    assert faults(native.path) == []


@pytest.mark.parametrize(
    ("model", "peft", "trained"),
    [("org/SmolVLM-256M", False, True), ("org/Qwen3-VL-2B", True, None), ("vlad/llm", False, None)],
)
def test_trl_trains_the_tower_of_a_model_without_an_adapter(tmp_path, trl, model, peft, trained):
    text = BASE.replace("org/model", model) + f"use_peft: {peft}\nlog_multimodal: false"
    assert imported(tmp_path / "vlm.yaml", text)["model.train_vision"] == trained
