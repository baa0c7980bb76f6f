"""Whole runs of a tiny model, through the command line."""

import json
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import tiny
from tests.project import rlrun, write_lines

METRICS = {
    "stage",
    "step",
    "reward_mean",
    "loss",
    "grad_norm",
    "clip_fraction",
    "step_seconds",
    "completion_tokens",
    "logprob_gap_max",
    "error_rate",
    "truncated_rate",
    "no_signal_rate",
    "staleness_max",
}
ROLLOUT = {
    "task_id",
    "seed",
    "messages",
    "segments",
    "turns",
    "grade",
    "advantage",
    "stop_reason",
    "weights_version",
}
LEARNING = (
    "environment.graders=[{kind='exact'}]",
    "rollout={prompts_per_step=8, group_size=16, max_new_tokens=1, concurrency=128}",
    "training.steps=60",
    "evaluation.instances=64",
)


def weights(run):
    return (run.path / "model" / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "variant",
    [
        (),
        pytest.param(("model.lora.rank=8", "training.learning_rate=5e-3"), marks=pytest.mark.soak),
        pytest.param(("model.dtype=bfloat16",), marks=pytest.mark.soak),
    ],
    ids=["full", "lora", "bfloat16"],
)
def test_a_tiny_model_learns_and_the_saved_one_scores_what_the_summary_says(project, variant):
    """Half of the answers are x and half are y, so a model that ignores the prompt gets 0.5."""
    run = project.run(*LEARNING, *variant)
    first, last = run.summary["evaluations"]
    assert first["mean_reward"] < 0.2
    assert last["mean_reward"] > 0.9
    assert run.summary["improvement"]["ci95"][0] > 0.6

    model = AutoModelForCausalLM.from_pretrained(run.path / "model")
    tokenizer = AutoTokenizer.from_pretrained(run.path / "model")
    rewards = []
    for rollout in run.rollouts("eval")[:64]:
        question = rollout["messages"][:1]
        inputs = tokenizer.apply_chat_template(
            question, add_generation_prompt=True, return_tensors="pt"
        )
        reply = tokenizer.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1])
        rewards.append(reply == question[0]["content"][-1])
    assert fmean(rewards) == last["mean_reward"]

    again = project.run(*LEARNING, *variant, command=("eval", "--model", run.path / "model"))
    assert again.summary["evaluations"][0]["mean_reward"] == last["mean_reward"]


def test_the_run_folder_keeps_the_contract(project):
    run = project.run("training.steps=4", "training.checkpoint_every=1", "evaluation.every=2")
    assert [line["step"] for line in run.metrics] == [1, 2, 3, 4]
    for line in run.metrics:
        assert line.keys() >= METRICS
        assert line["logprob_gap_max"] < 1e-3
        own = [r for r in run.rollouts("train") if r["step"] == line["step"]]
        assert line["reward_mean"] == pytest.approx(fmean(r["grade"]["reward"] for r in own))
        assert line["completion_tokens"] == sum(sum(r["segments"][0]["loss_mask"]) for r in own)
        assert {r["weights_version"] for r in own} == {line["step"] - 1}
    assert all(r.keys() >= ROLLOUT for r in run.rollouts("train") + run.rollouts("eval"))
    assert len({r["seed"] for r in run.rollouts("train")}) == 32

    assert run.summary["status"] == "succeeded"
    assert [(e["step"], e["n"]) for e in run.summary["evaluations"]] == [(0, 8), (2, 8), (4, 8)]
    record = json.loads((run.path / "run.json").read_text())
    assert (record["format"], record["status"], len(record["data_hashes"])) == (1, "succeeded", 2)
    checkpoints = sorted(path.parent for path in run.path.glob("checkpoints/rl/*/index.json"))
    assert [path.name for path in checkpoints[-2:]] == ["step-000003", "step-000004"]
    assert (checkpoints[-1] / "model.safetensors").read_bytes() == weights(run)
    assert "95% interval" in (run.path / "report.md").read_text()
    assert "step 4/4" in run.result.stderr
    assert "step 4/4" not in run.result.stdout
    assert "\x1b" not in run.result.stderr


def test_a_seed_names_the_run_and_the_resolved_config_repeats_it(project):
    project.reward("time.sleep(random.random() / 100); return sum(map(ord, completion)) % 7")
    first = project.run("algorithm.name=gspo", "environment.graders.0.concurrency=8")
    project.config = first.path / "config.toml"
    repeat, other = project.run(), project.run("seed=1")
    assert repeat.rollouts("train") == first.rollouts("train")
    assert weights(repeat) == weights(first) != weights(other)


def test_outages_are_counted_and_left_out(project):
    project.reward("""
        if (code := sum(map(ord, completion))) % 8 < 2:
            raise ConnectionRefusedError(111, "Connection refused")
        return code % 3
    """)
    run = project.run("algorithm.name=dr_grpo", "rollout.group_size=16")
    for line in run.metrics:
        own = [r for r in run.rollouts("train") if r["step"] == line["step"]]
        failed = [r for r in own if r["grade"]["status"] == "error"]
        assert {(r["grade"]["reward"], r["advantage"]) for r in failed} == {(None, None)}
        assert line["error_rate"] == len(failed) / 32
        scored = [r for r in own if r not in failed and r["group"] == 0]
        baseline = fmean(r["grade"]["reward"] for r in scored)
        assert all(r["advantage"] == pytest.approx(r["grade"]["reward"] - baseline) for r in scored)
    assert "warning: Grader errors. In step 1 of rl" in run.result.stderr


@pytest.mark.parametrize(("healthy_calls", "steps"), [(0, 0), (16, 4)])
def test_persistent_errors_stop_the_run_with_the_cause(project, healthy_calls, steps):
    project.reward(f"""
        score.calls = getattr(score, "calls", 0) + 1
        if score.calls > {healthy_calls}:
            raise ConnectionError("the judge is down")
        return 1
    """)
    run = project.run("training.steps=50", expect=1)
    assert (run.summary["status"], run.summary["steps"]) == ("failed", steps)
    assert "the judge is down" in run.summary["error"]
    assert "the judge is down" in run.result.stderr
    assert "the judge is down" in (run.path / "report.md").read_text()
    assert "the judge is down" in (run.path / "report.html").read_text()
    assert not (run.path / "model").exists()
    assert (run.path / "checkpoints/rl/step-000001/model.safetensors").exists() == bool(steps)


def test_a_failed_evaluation_midway_does_not_end_the_run(project):
    project.reward(f"""
        import pathlib
        run = pathlib.Path({str(project.folder)!r}, "run-1")
        steps, evaluations = (len(list(run.glob(f"rollouts/{{kind}}/*/*"))) for kind in ("train", "eval"))
        return None if steps == evaluations == 1 else 1
    """)
    run = project.run("evaluation.every=1")
    assert [e["mean_reward"] for e in run.summary["evaluations"]] == [1, None, 1]


def test_a_gradient_that_stays_not_finite_fails_the_run(project):
    (project.folder / "mine.py").write_text("def f(lp, ratio, *_): return lp / 0, ratio > 9")
    run = project.run(f"algorithm.loss={project.folder}/mine.py:f", expect=1)
    assert "not finite for 2 steps" in run.summary["error"]
    assert [line["grad_norm"] for line in run.metrics] == [None, None]


def test_evaluating_more_instances_later_cannot_reach_rows_that_were_trained_on(project):
    first = project.run("evaluation={}")
    project.config = first.path / "config.toml"
    later = project.run("evaluation.instances=90", command=("eval",))
    assert {r["task_id"] for r in later.rollouts("eval")} == {
        r["task_id"] for r in first.rollouts("eval")
    }


def test_evaluating_on_training_prompts_and_idle_settings_get_warnings(project):
    run = project.run(f"environment.eval={project.folder}/train.jsonl", "algorithm.kl_in=reward")
    assert run.result.stderr.count("also trained on") == 1
    assert "kl_in: has no effect" in run.result.stderr


def test_dynamic_sampling_fills_the_batch_with_groups_that_have_signal(project):
    project.reward("return sum(map(ord, completion)) if task['answer'] == 'x' else 0")
    run = project.run(
        "algorithm={dynamic_sampling=true, max_sampling_rounds=9}", "training.steps=4"
    )
    trained = [r for r in run.rollouts("train") if r["advantage"] is not None]
    assert len(run.rollouts("train")) > len(trained) == 4 * 8
    assert all(r["messages"][0]["content"].endswith("x") for r in trained)


def test_without_signal_resampling_is_capped_and_the_run_says_so(project):
    project.reward("return 1")
    run = project.run("algorithm.dynamic_sampling=true")
    assert {r["advantage"] for r in run.rollouts("train")} == {None}
    assert [(line["rollouts"], line["no_signal_rate"]) for line in run.metrics] == [(32, 1)] * 2
    assert all(line["logprob_gap_max"] < 1e-3 for line in run.metrics)
    assert "In steps 1 to 2 of rl, 100% of the groups gave no signal" in run.result.stderr
    assert "no signal" in (run.path / "report.md").read_text()


def test_the_overlong_penalty_applies_in_training_only(project):
    project.reward("return 1")
    run = project.run("algorithm.overlong_penalty={buffer_tokens=2, factor=0.5}")
    for rollout in run.rollouts("train"):
        assert rollout["grade"]["reward"] == {3: 0.75, 4: 0.5}.get(
            rollout["turns"][0]["token_count"], 1
        )
    assert {r["grade"]["reward"] for r in run.rollouts("eval")} == {1}


def test_the_overlong_penalty_alone_keeps_no_group_in_dynamic_sampling(project):
    project.reward("return 0")
    settings = "dynamic_sampling=true, overlong_penalty={buffer_tokens=20}"
    rollouts = project.run(f"algorithm={{{settings}}}", "rollout.max_new_tokens=20").rollouts(
        "train"
    )
    assert len({r["grade"]["reward"] for r in rollouts}) > 1
    assert {r["advantage"] for r in rollouts} == {None}


def test_a_task_drawn_twice_in_a_step_gets_new_samples(project):
    write_lines(project.folder / "train.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    run = project.run()
    assert len({r["seed"] for r in run.rollouts("train")}) == 16
    assert "warning: evaluation.instances: 8 tasks" in run.result.stderr


def test_a_users_own_advantage_and_loss_are_used(project):
    (project.folder / "mine.py").write_text(
        "def best(rewards): return [float(r == max(rewards)) for r in rewards]\n"
        "def flat(logprobs, ratio, advantages, config): return logprobs * 0 + 3, ratio > 9\n"
    )
    mine = project.folder / "mine.py"
    run = project.run(f"algorithm.advantage={mine}:best", f"algorithm.loss={mine}:flat")
    advantages = [r["advantage"] for r in run.rollouts("train") if r["step"] == 1]
    assert set(advantages) == {0, 1}
    assert run.metrics[0]["loss"] == pytest.approx(3 * fmean(advantages))


def test_what_a_model_ships_with_is_honoured_and_kept(project):
    """Several EOS ids, sampling defaults that transformers refuses to save, and no template."""
    folder = tiny.save(project.folder / "base", "gpt2", template=None)
    shipped = {"eos_token_id": list(range(1, 25)), "temperature": 0.1, "do_sample": False}
    (folder / "generation_config.json").write_text(json.dumps(shipped))
    run = project.run(f"model.base={folder}", "algorithm.kl_coef=0.1")
    for rollout in run.rollouts("train"):
        *body, last = rollout["segments"][0]["response_token_ids"]
        assert not any(1 <= token < 25 for token in body)
        assert rollout["stop_reason"] == ("done" if 1 <= last < 25 else "length")
    assert run.metrics[0]["kl"] == pytest.approx(0, abs=1e-8)
    saved = AutoModelForCausalLM.from_pretrained(run.path / "model")
    assert saved.generation_config.eos_token_id == shipped["eos_token_id"]


def test_the_chat_template_and_its_arguments_are_used_alike_everywhere(project):
    template = "{{ messages[0].content }}{{ suffix }}"
    run = project.run(f"model.chat_template='{template}'", "model.chat_template_kwargs.suffix=z")
    rollouts = run.rollouts("train") + run.rollouts("eval")
    assert {r["segments"][0]["prompt_token_ids"][-1] for r in rollouts} == {
        tiny.VOCABULARY.index("z")
    }
    assert AutoTokenizer.from_pretrained(run.path / "model").chat_template == template


def test_running_out_of_memory_names_the_job_and_the_remedy(project, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "backward", lambda _: torch.empty(2**60, dtype=torch.uint8))
    run = project.run(expect=1)
    assert (
        "out of memory in rl while training; lower training.micro_batch_tokens"
        in run.summary["error"]
    )


@pytest.mark.parametrize(("opening", "reward"), [("", 1), ("<think>", 0)])
def test_an_answer_in_thinking_that_the_template_opened_earns_nothing(project, opening, reward):
    folder = tiny.save_agent(project.folder / "agent", tiny.TEMPLATE + opening, [r"\boxed{48}"])
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.bias.data[-1] = 99  # it says nothing else
    model.save_pretrained(folder)
    rows = [{"prompt": str(n), "answer": 48} for n in range(20)]
    write_lines(project.folder / "train.jsonl", rows)
    settings = "environment.graders=[{kind='math'}]", "rollout.max_new_tokens=1"
    run = project.run(f"model.base={folder}", *settings, command=("eval",))
    assert {r["messages"][-1]["content"] for r in run.rollouts("eval")} == {opening + r"\boxed{48}"}
    assert run.summary["evaluations"][0]["mean_reward"] == reward


def test_a_run_stops_at_its_own_rate_of_errors(project):
    project.reward("""
        if sum(map(ord, completion)) % 2:
            raise ConnectionRefusedError(111, "Connection refused")
        return 1
    """)
    assert project.run().summary["status"] == "succeeded"
    run = project.run("rollout.max_error_rate=0.1", expect=1)
    assert "errors persist" in run.summary["error"]


def test_a_narrow_top_p_leaves_one_reply_in_training_and_in_evaluation(project):
    evaluation = "evaluation={temperature=2.0, top_p=1e-9, samples=2, instances=1}"
    run = project.run("rollout.top_p=1e-9", evaluation, "training.steps=1")
    for split, samples in (("train", 4), ("eval", 2)):
        replies = [rollout["messages"][-1]["content"] for rollout in run.rollouts(split)]
        assert len(set(replies[:samples])) == 1


def test_a_stop_string_ends_replies_in_training_and_in_evaluation(project):
    run = project.run(f"rollout.stop={json.dumps(tiny.VOCABULARY)}", "training.steps=1")
    rollouts = run.rollouts("train") + run.rollouts("eval")
    assert {rollout["turns"][0]["token_count"] for rollout in rollouts} == {1}


def test_the_name_and_the_tags_label_the_run(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    labels = "--set=name=mine", "--set=tags.team=blue", "--set=training.steps=1"
    assert rlrun("launch", project.config, *labels).exit_code == 0
    (summary,) = project.folder.glob("runs/*mine*/summary.json")
    assert json.loads(summary.read_text())["tags"] == {"team": "blue"}


@pytest.mark.parametrize("begins_on_gpu", [False, True])
def test_a_stage_keeps_the_importance_weights_that_it_began_with(
    project, monkeypatch, begins_on_gpu
):
    monkeypatch.setattr("orchestrator.training.trainer.Trainer.is_on_gpu", begins_on_gpu)
    run = project.run("training.steps=1")
    monkeypatch.setattr("orchestrator.training.trainer.Trainer.is_on_gpu", True)
    run.resume("--set", "training.steps=2")
    assert ["importance_weight_mean" in line for line in run.metrics] == [begins_on_gpu] * 2
