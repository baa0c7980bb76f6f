"""verl's scripts, lists of overrides and YAML through `rlrun import`."""

import pytest

from tests.configs import faults, only_fault, write
from tests.dialects.imported import imported
from tests.project import write_lines

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
BASE = f"""\
algorithm.adv_estimator=grpo
data.train_files=train.jsonl
actor_rollout_ref.model.path=org/model
{ROLLOUT}.n=4
custom_reward_function.path=reward.py
"""


@pytest.fixture(autouse=True)
def _files(tmp_path):
    write(tmp_path / "reward.py", "def compute_score(data_source, solution_str, ground_truth): ...")
    for name in ("train", "more", "test"):
        rows = (
            {
                "data_source": "sums",
                "prompt": [{"role": "user", "content": f"{name} {n}"}],
                "reward_model": {"ground_truth": str(n)},
            }
            for n in range(10)
        )
        write_lines(tmp_path / f"{name}.jsonl", rows)


@pytest.fixture
def verl(tmp_path):
    return lambda more="", **checks: imported(tmp_path / "overrides.txt", BASE + more, **checks)


def test_verls_defaults_are_written_where_they_differ(verl):
    native = verl()
    assert faults(native.path) == [] == native.said("warning")
    native.has(
        {
            "algorithm.aggregation": "token_mean",
            "algorithm.dual_clip": 3,
            "algorithm.kl_coef": None,
            "algorithm.importance_cap": False,
            "rollout.prompts_per_step": 1024,
            "rollout.max_prompt_tokens": 512,
            "rollout.max_new_tokens": 512,
            "training.updates_per_step": 4,
            "training.epochs": 30,
            "training.schedule": "constant",
            "training.learning_rate": 1e-6,
            "training.weight_decay": 0.01,
            "training.adam_beta2": 0.999,
            "environment.graders.0.function": "./reward.py:compute_score",
        }
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"{ACTOR}.use_kl_loss=True",
            {"algorithm.kl_coef": 0.001, "algorithm.kl_bias_correction": False},
        ),
        (
            f"{ACTOR}.use_kl_loss=true {ACTOR}.kl_loss_type=k3+",
            {"algorithm.kl_bias_correction": True},
        ),
        (f"{ACTOR}.kl_loss_coef=0.1", {"algorithm.kl_coef": None}),
        (
            "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=2e-2",
            {"algorithm.kl_coef": 0.02, "algorithm.kl_in": "reward"},
        ),
        (
            f"algorithm.norm_adv_by_std_in_grpo=False {ACTOR}.loss_agg_mode=seq-mean-token-sum-norm",
            {"algorithm.advantage": "centered", "algorithm.aggregation": "fixed"},
        ),
        (
            "algorithm.adv_estimator=rloo",
            {"algorithm.advantage": "leave_one_out", "algorithm.name": "grpo"},
        ),
        (
            f"{ACTOR}.policy_loss.loss_mode=gspo {ACTOR}.loss_agg_mode=token-mean",
            {"algorithm.aggregation": None, "algorithm.clip_low": 0.2, "algorithm.dual_clip": None},
        ),
        (
            f"{ACTOR}.policy_loss.loss_mode=cispo {ACTOR}.clip_ratio_high=4",
            {"algorithm.ratio_cap": 5},
        ),
        (
            f"{ACTOR}.clip_ratio=0.3 {ACTOR}.clip_ratio_high=null",
            {"algorithm.clip_low": 0.2, "algorithm.clip_high": 0.3},
        ),
        ("algorithm.rollout_correction.rollout_is=token", {"algorithm.importance_cap": 2}),
        (
            "+algorithm.filter_groups={enable:true,max_num_gen_batches:5} data.gen_batch_size=2048",
            {"algorithm.dynamic_sampling": True, "algorithm.max_sampling_rounds": 10},
        ),
        (
            "+reward_model.overlong_buffer={enable: True, len: 64, penalty_factor: 1.0}",
            {"algorithm.overlong_penalty": {"buffer_tokens": 64, "factor": 1}},
        ),
        (
            f"trainer.total_training_steps=25 {ACTOR}.optim.lr_warmup_steps_ratio=0.1",
            {"training.steps": 25, "training.epochs": None, "training.warmup_steps": 2},
        ),
        (
            f"{ACTOR}.optim.betas=[0.8, 0.95] {ACTOR}.grad_clip=0.5",
            {"training.adam_beta2": 0.95, "training.max_grad_norm": 0.5},
        ),
        ("actor_rollout_ref.model.lora_rank=64", {"model.lora": {"rank": 64, "alpha": 16}}),
        (
            "data.train_files=[train.jsonl,more.jsonl] data.val_files=test.jsonl",
            {"environment.0.eval": "./test.jsonl", "environment.1.weight": "size"},
        ),
        ("data.val_files=[test.jsonl,more.jsonl]", {"evaluation.sets.0.data": "./more.jsonl"}),
        (
            "+custom_reward_function.reward_kwargs.bonus=1e-1 reward_model.reward_manager=batch",
            {
                "environment.graders.0.kwargs": {"bonus": 0.1},
                "environment.graders.0.convention": "verl_batch",
            },
        ),
        ("~custom_reward_function.path ~data.seed\n++data.seed=7", {"seed": 7}),
        ("custom_reward_function.path=null", {"environment.graders.0.kind": "math"}),
        (
            f"trainer.n_gpus_per_node=4 {ROLLOUT}.name=sglang {ROLLOUT}.tensor_model_parallel_size=2",
            {"compute": {"gpu_count": 4}, "topology": {"engine": "vllm", "tensor_parallel": 2}},
        ),
        ("trainer.nnodes=3", {"compute.nodes": 3, "topology.gpus_for_training": 12}),
        (
            "data.max_response_length=${data.train_batch_size} trainer.experiment_name=n${data.seed}"
            " data.seed=3",
            {"rollout.max_new_tokens": 1024, "name": "n3"},
        ),
        (f"{ACTOR}.entropy_coeff=0.001", {"algorithm.entropy_coef": 0.001}),
        (
            "custom_reward_function.path=null reward_model.enable=True "
            "reward_model.model.path=org/judge",
            {"environment.graders": [{"kind": "reward_model", "model": "org/judge"}]},
        ),
        (
            f"algorithm.adv_estimator=gae {ROLLOUT}.n=1 critic.model.path=org/model "
            "critic.optim.lr=2e-5 trainer.critic_warmup=5",
            {
                "algorithm.name": "ppo",
                "algorithm.critic": {
                    "gamma": 1,
                    "gae_lambda": 1,
                    "learning_rate": 2e-5,
                    "value_clip": 0.5,
                    "warmup_steps": 4,
                },
                "algorithm.kl_coef": None,
            },
        ),
    ],
)
def test_a_setting_becomes_its_equal(verl, text, expected):
    verl(text).has(expected)


@pytest.mark.parametrize(
    "override",
    [
        f"{ACTOR}.ppo_epochs=2",
        f"{ROLLOUT}.top_k=20",
        "data.zebra=1",
    ],
)
def test_a_setting_without_an_equal_is_named_at_its_line(verl, override):
    native, key = verl(override), override.partition("=")[0]
    (warning,) = native.said("warning")
    assert f"overrides.txt:6: warning: {key}: " in warning
    assert native.outcome(key).startswith("unsupported")


@pytest.mark.parametrize(
    "override",
    [
        "critic.enable=True",
        "algorithm.adv_estimator=remax",
        f"{ACTOR}.policy_loss.loss_mode=geo_mean",
        f"{ACTOR}.ppo_mini_batch_size=100",
        f"{ROLLOUT}.multi_turn.enable=True",
        "reward_model.enable=True",
        "data.max_response_length=$LENGTH",
    ],
)
def test_another_method_cannot_be_launched_by_mistake(verl, override):
    native = verl(override, expect=2)
    (error,) = native.said("error")
    assert f"overrides.txt:6: error: {override.partition('=')[0]}: " in error
    assert "could not carry these settings over" in only_fault(native.path)


def test_a_script_is_read_with_its_yaml_and_the_commands_options(tmp_path):
    write(tmp_path / "config/base.yaml", "defaults: [ppo_trainer]\ndata: {train_batch_size: 512}")
    write(
        tmp_path / "config/mine.yaml",
        """
        defaults: [base, _self_]
        algorithm: {adv_estimator: grpo}
        actor_rollout_ref:
          actor: {optim: {lr: 2e-6, weight_decay: 0.5}, ppo_mini_batch_size: "${data.train_batch_size}"}
          rollout: {n: 2, response_length: "${oc.select:data.max_response_length,64}"}
        """,
    )
    script = f"""
        #!/usr/bin/env bash
        set -xeuo pipefail
        MODEL=${{MODEL:-org/small}}
        DATA=(
            data.train_files="['$HOME/rows.parquet']"  # made beforehand
            data.max_response_length=$((1024 * 2))
        )
        ray job submit --no-wait -- python3 -m verl.trainer.main_ppo \\
            --config-path=config --config-name 'mine.yaml' "${{DATA[@]}}" \\
            actor_rollout_ref.model.path="$MODEL" {ACTOR}.optim.weight_decay=0.1 \\
            trainer.experiment_name="${{MODEL##*/}}_$(date +%F)" \\
            trainer.default_local_dir=$UNSET/checkpoints \\
            trainer.logger='["console","tensorboard"]' $EXTRA "$@" 2>&1 | tee log
    """
    options = ("--var", "MODEL=org/large", "--set", f"{ROLLOUT}.n=16")
    imported(tmp_path / "run.sh", script, *options).has(
        {
            "name": "large",
            "model.base": "org/large",
            "environment.train": "~/rows.parquet",
            "rollout.prompts_per_step": 512,
            "rollout.group_size": 16,
            "rollout.max_new_tokens": 2048,
            "training.updates_per_step": 1,
            "training.learning_rate": 2e-6,
            "training.weight_decay": 0.1,
            "tracking": {"tensorboard": True},
        }
    )


def test_the_asynchronous_trainer_becomes_a_split_that_samples_ahead(tmp_path):
    script = f"""
        python -m verl.experimental.fully_async_policy.fully_async_main {" ".join(BASE.split())} \\
            data.train_batch_size=0 {ACTOR}.ppo_mini_batch_size=8 rollout.total_rollout_steps=320 \\
            trainer.n_gpus_per_node=6 rollout.n_gpus_per_node=2
    """
    imported(tmp_path / "run.sh", script).has(
        {
            "rollout.prompts_per_step": 32,
            "rollout.max_staleness": 1,
            "training.steps": 10,
            "training.updates_per_step": 4,
            "algorithm.importance_cap": None,
            "topology.gpus_for_inference": 2,
            "compute": {"gpu_count": 8},
        }
    )


def test_hydras_saved_list_of_overrides_is_read(tmp_path):
    text = "".join(f"- {line}\n" for line in BASE.splitlines())
    assert imported(tmp_path / "overrides.yaml", text)["rollout.group_size"] == 4


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("python -m recipe.other.main", "its code is not imported"),
        ("python -m verl.trainer.main_ppo --config-name lost", "lost.yaml was not found"),
    ],
)
def test_settings_that_are_out_of_sight_are_an_error(tmp_path, command, words):
    native = imported(tmp_path / "run.sh", f"{command} {' '.join(BASE.split())}", expect=2)
    assert words in native.said("error")[0]
    assert words in native["unresolved"]["line 1"]


def test_overrides_that_a_comment_cut_off_from_their_command_are_pointed_out(tmp_path):
    script = f"python -m verl.trainer.main_ppo {' '.join(BASE.split())} \\\n# a \\\ndata.seed=5"
    (warning,) = imported(tmp_path / "run.sh", script).said("warning")
    assert "run.sh:3: warning: the command ends before this line" in warning


@pytest.mark.extras
def test_an_imported_script_trains_on_verls_parquet_files(project):
    import pyarrow.json
    import pyarrow.parquet

    folder = project.folder
    for name in ("more", "test"):
        rows = pyarrow.json.read_json(folder / f"{name}.jsonl")
        pyarrow.parquet.write_table(rows, folder / f"{name}.parquet")
    write(
        folder / "reward.py",
        """
        def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
            return {"score": bonus + sum(map(ord, solution_str + ground_truth)) % 7}
        """,
    )
    script = f"""
        python3 -m verl.trainer.main_ppo {" ".join(BASE.split())} trainer.total_epochs=1 \\
            data.train_files=more.parquet data.val_files=test.parquet data.train_batch_size=4 \\
            data.max_prompt_length=60 data.max_response_length=4 {ACTOR}.ppo_mini_batch_size=2 \\
            {ACTOR}.use_kl_loss=True actor_rollout_ref.model.path={project.model} \\
            +custom_reward_function.reward_kwargs.bonus=100
    """
    project.config = imported(folder / "run.sh", script).path
    run = project.run()
    assert len(run.metrics) == 3
    assert all(line["grad_norm"] > 0 for line in run.metrics)
    assert min(each["grade"]["reward"] for each in run.rollouts("train")) >= 100


@pytest.mark.parametrize(
    ("more", "images", "train_vision"),
    [
        ("data.image_key=images", "images", True),
        (f"data.image_key=photos\n{ACTOR}.freeze_vision_tower=True", "photos", False),
        ("data.image_key=images\ndata.video_key=videos", None, None),
        ("data.image_key=images\ndata.train_files=[train.jsonl,more.jsonl]", None, True),
        ("actor_rollout_ref.model.path=Qwen/Qwen2.5-VL-7B-Instruct", None, True),
        ("data.image_key=images\nactor_rollout_ref.model.lora_rank=8\nactor_rollout_ref.model.exclude_modules=.*visual.*", "images", None),
    ],
)  # fmt: skip
def test_the_images_column_and_the_tower_keep_their_meaning(verl, more, images, train_vision):
    native = verl(f"{more}\n{ROLLOUT}.limit_images=4\n+data.mm_processor_kwargs.max_pixels=65536")
    native.has({"environment.images": images, "model.train_vision": train_vision})
    assert native["model.max_pixels"] == 65536
    assert "unsupported" not in native.result.output
