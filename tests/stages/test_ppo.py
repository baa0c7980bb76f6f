"""Whole runs with a critic, through the command line."""

from statistics import fmean

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from orchestrator.validation.runner import load_config
from tests import tiny
from tests.configs import faults, only_fault, write
from tests.staged_runs import LORA, outcome, stopped

PPO = ("algorithm.name=ppo", "rollout.group_size=1", "rollout.prompts_per_step=8")


def head(run):
    (file,) = run.path.glob("checkpoints/rl/step-000002/critic/model.safetensors")
    return load_file(file)["score.weight"]


@pytest.mark.soak
def test_a_tiny_model_learns_from_one_reply_to_each_prompt(project):
    project.reward("return sum(letter in 'abcdefghijklm' for letter in completion[:2]) / 2")
    run = project.run(*PPO, "rollout.prompts_per_step=32", "training.steps=16")
    first, last = (
        {key: fmean(line[key] for line in lines) for key in ("reward_mean", "value_mean")}
        for lines in (run.metrics[:2], run.metrics[-4:])
    )
    assert last["reward_mean"] > first["reward_mean"] + 0.3
    assert last["value_mean"] == pytest.approx(last["reward_mean"], abs=0.2)


@pytest.mark.soak
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_critic_learns_a_value_that_the_prompt_decides(project, architecture):
    project.reward("return task['answer'] == 'x'")
    folder = tiny.save(project.folder / "small", architecture, initializer_range=0.02)
    training = ("training={steps=50, learning_rate=1e-5}", "algorithm.critic.learning_rate=3e-3")
    run = project.run(*PPO, f"model.base={folder}", "rollout.prompts_per_step=16", *training)
    explained = [line["explained_variance"] for line in run.metrics]
    assert explained[0] < 0.2
    assert fmean(explained[-5:]) > 0.8


@pytest.mark.parametrize("variant", [(), pytest.param(LORA, marks=pytest.mark.soak)])
def test_a_resumed_run_equals_an_unbroken_one(project, variant):
    critic = "algorithm.critic={warmup_steps=1, learning_rate=0.01, gae_lambda=0.9}"
    training = ("training.steps=3", "training.updates_per_step=2", "algorithm.kl_coef=0.1")
    overrides = (*PPO, critic, *training, *variant)
    run = stopped(project, "rl", 2, *overrides)
    refused = run.resume("--force", "--set", f"algorithm.critic.model={project.model}", expect=2)
    assert "its algorithm.critic.model cannot change" in refused.output
    run.resume()
    assert outcome(run) == outcome(project.run(*overrides))
    assert [line["grad_norm"] > 0 for line in run.metrics] == [False, True, True]
    assert all(line["no_signal_rate"] == 0 for line in run.metrics)
    for report in ("report.html", "report.md"):
        assert "value loss" in (run.path / report).read_text().lower()


def test_the_critic_starts_from_a_reward_model_and_has_its_own_learning_rate(project):
    folder = tiny.save(project.folder / "scorer", "gpt2")
    scorer = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    scorer.save_pretrained(folder)
    run = project.run(*PPO, f"algorithm.critic={{model='{folder}', learning_rate=1e-6}}")
    assert 0 < (head(run) - scorer.score.weight).abs().max() < 1e-5


def test_the_saved_config_pins_a_critic_from_the_hub(project, monkeypatch):
    repository, commit = project.folder / "hub/models--org--critic", "a" * 40
    tiny.save(repository / "snapshots" / commit)
    write(repository / "refs/main", commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    local = f"{{kind='rl', training.steps=1, algorithm.critic.model='{project.model}'}}"
    stages = f"stages=[{local}, {{kind='rl'}}]"
    run = project.run(*PPO, "algorithm.critic.model=org/critic", "training.steps=1", stages)
    saved = load_config(run.path / "config.toml")
    assert [s.settings.algorithm.critic.revision for s in saved.resolved_stages] == [None, commit]
    (repository / "refs/main").write_text("b" * 40)
    run.resume("--set", "training.steps=2")


def test_a_critic_with_another_vocabulary_is_refused_before_training(project):
    folder = tiny.save(project.folder / "other")
    file = folder / "tokenizer.json"
    file.write_text(file.read_text().replace('"z"', '"Z"'))
    run = project.run(*PPO, f"algorithm.critic.model={folder}", expect=2)
    assert "algorithm.critic.model: has another vocabulary, in which 'z'" in run.result.output


def test_a_constant_reward_is_no_signal(project):
    project.reward("return 1")
    run = project.run(*PPO, "training.steps=4", "rollout.max_no_signal_steps=2", expect=1)
    assert len(run.metrics) == 2


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (("algorithm.critic.gamma=0.9",), "algorithm.critic"),
        (("algorithm.advantage=gae",), "algorithm.advantage"),
        ((*PPO, "algorithm.advantage=centered"), "algorithm.advantage"),
        ((*PPO, "algorithm.discount=0.9"), "algorithm.discount"),
        ((*PPO, "algorithm.dynamic_sampling=true"), "algorithm.dynamic_sampling"),
        ((*PPO, "algorithm.critic.revision=main"), "algorithm.critic.revision"),
        ((*PPO, "algorithm.critic.warmup_steps=20"), "algorithm.critic.warmup_steps"),
    ],
)
def test_a_key_that_would_mean_nothing_is_refused(project, overrides, key):
    assert only_fault(project.config, *overrides).startswith(f"error: {key}: ")


@pytest.mark.soak
@pytest.mark.parametrize("variant", [(), LORA], ids=["full", "lora"])
def test_the_critic_starts_from_an_earlier_stage(project, variant):
    later = "{kind='rl', algorithm={critic={model='stage:first', gamma=0.9}}}"
    run = project.run(*PPO, *variant, f"stages=[{{kind='rl', name='first'}}, {later}]")
    assert all(line["critic_grad_norm"] > 0 for line in run.metrics)


def test_a_stage_with_another_preset_has_no_critic(project):
    stages = "stages=[{kind='rl'}, {kind='rl', algorithm={name='grpo'}, rollout={group_size=2}}]"
    run = project.run(*PPO, "algorithm.critic.gamma=0.9", "training.steps=1", stages)
    assert ["value_loss" in line for line in run.metrics] == [True, False]
    assert not faults(run.path / "config.toml")
