"""Runs of several stages."""

import json
import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator.inference.builtin.fused_decoder import Kernels
from orchestrator.training.trainer import Trainer
from tests import tiny
from tests.configs import write
from tests.project import read_lines, rlrun, write_lines
from tests.staged_runs import LORA, demonstrations, outcome, staged

SFT = "kind='sft', DEMOS"


def logits(folder):
    return AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([[0, 2, 30, 3]])).logits


@pytest.mark.parametrize("variant", [(), ("model.lora.rank=8",)], ids=["full", "lora"])
def test_sft_learns_and_hands_its_weights_to_rl_and_to_the_export(project, variant):
    sft = f"{SFT}, batch_size=16, training={{steps=80, learning_rate=2e-2}}"
    stages = staged(project, sft, "kind='rl', algorithm={kl_coef=0.1}", "kind='export'")
    settings = (
        "environment.graders=[{kind='exact'}]",
        "rollout.temperature=3",
        "rollout.max_new_tokens=1",
        "rollout.group_size=16",
    )
    run = project.run(stages, *settings, *variant)

    first, second, export = run.summary["stages"]
    assert [(s["name"], s["steps"]) for s in (first, second, export)] == [
        ("sft", 80),
        ("rl", 2),
        ("export", 0),
    ]
    assert first["validation_loss"]["after"] < first["validation_loss"]["before"] / 1.5
    assert first["improvement"]["delta"] > 0.8
    assert second["improvement"]["before"] == first["improvement"]["after"]
    assert [(e["stage"], e["step"]) for e in run.summary["evaluations"]] == [
        (None, 0),
        ("sft", 80),
        ("rl", 82),
    ]
    assert run.metrics[80]["kl"] == pytest.approx(0, abs=1e-9)
    assert run.metrics[81]["kl"] > 1e-7
    report = (run.path / "report.md").read_text()
    assert f"| sft | 80 | dataset | {first['improvement']['before']:.3f} |" in report
    assert "| rl | 2 | dataset |" in report

    exported = run.path / "exports/export"
    assert (run.path / "model/adapter_config.json").exists() == bool(variant)
    assert not (exported / "adapter_config.json").exists()
    assert torch.allclose(logits(exported), logits(run.path / "model"), atol=1e-4)
    assert AutoTokenizer.from_pretrained(exported).chat_template == tiny.TEMPLATE
    card = (exported / "README.md").read_text()
    assert "Better on dataset" in card
    assert str(project.model.parent) not in card


@pytest.mark.parametrize(
    ("first", "second"), [("{rank=2}", "false"), ("false", "{rank=2}"), ("{rank=2}", "{rank=4}")]
)
def test_an_adapter_that_cannot_be_handed_on_is_merged(project, first, second):
    idle = "kind='rl', training={learning_rate=0.0}"
    run = project.run(staged(project, f"{SFT}, model.lora={first}", f"{idle}, model.lora={second}"))
    assert not list(run.path.glob("model/adapter*"))
    assert torch.allclose(
        logits(run.path / "model"), logits(run.path / "checkpoints/sft/step-000002"), atol=1e-4
    )
    assert not torch.allclose(logits(run.path / "model"), logits(project.model), atol=1e-2)


def test_an_export_alone_merges_an_adapter_even_on_tied_weights(project):
    base = tiny.save(project.folder / "base", tie_word_embeddings=True)
    lora = "model.lora={rank=2, target_modules=['lm_head', 'q_proj']}"
    adapter = project.run(f"model.base={base}", lora, "training.learning_rate=0.1").path / "model"
    run = project.run(f"model.base={adapter}", "stages=[{kind='export'}]", "environment=")
    assert torch.allclose(logits(run.path / "exports/export"), logits(adapter), atol=1e-4)


def test_sft_needs_no_environment_and_an_epoch_has_each_row_once(project):
    stage = f"{SFT}, epochs=2, batch_size=25, validation_rows=3, warmup_ratio=0.5"
    run = project.run(staged(project, stage), "environment=", "evaluation={every=4}")
    assert [line["rows"] for line in run.metrics] == [25, 25, 7] * 2
    assert [line["learning_rate"] for line in run.metrics[:3]] == pytest.approx([1e-3, 2e-3, 3e-3])
    assert [line["step"] for line in run.metrics if line["validation_loss"]] == [4, 6]
    assert "Stage sft: Validation loss" in run.result.stdout


def test_validation_rows_can_be_named_or_done_without(project):
    other = write_lines(project.folder / "other.jsonl", read_lines(demonstrations(project))[:8])
    named = project.run(staged(project, f"kind='sft', data='{other}', validation_data='{other}'"))
    assert named.metrics[0]["validation_loss_before"] == pytest.approx(named.metrics[0]["loss"])
    none = project.run(staged(project, f"{SFT}, validation_rows=0, batch_size=99"))
    assert (none.metrics[0]["rows"], none.summary["stages"][0]["validation_loss"]) == (60, None)


def test_a_row_that_is_too_long_is_refused_before_weights_load(project):
    run = project.run(staged(project, "kind='rl'", f"{SFT}, max_tokens=9"), expect=2)
    assert "the row has 11 tokens, more than the stage's max_tokens (9)" in run.result.stderr
    assert "demos.jsonl:" in run.result.stderr
    assert not run.path.exists()


def test_demonstrations_of_held_out_tasks_get_a_warning(project):
    rows = [
        {"prompt": row["messages"][0]["content"]} for row in read_lines(demonstrations(project))
    ]
    held_out = write_lines(project.folder / "eval.jsonl", rows)
    run = project.run(staged(project, SFT), f"environment.eval={held_out}")
    assert "also trained on in `stages.0.data`" in run.result.stderr.replace("\n", " ")


def test_a_stage_has_its_own_sets_and_gate(project):
    short = "kind='rl', environment.graders=[{kind='length', max=9}], rollout.max_new_tokens=2"
    gated = "kind='evaluate', name='exam', evaluation={instances=3, gate={min_reward=9.0}}"
    run = project.run(staged(project, short, gated), expect=3)
    assert {r["grade"]["reward"] for r in run.rollouts("train")} == {1}
    assert [(e["set"], e["step"], e["n"]) for e in run.summary["evaluations"]] == [
        ("dataset", 0, 8),
        ("dataset@rl", 0, 8),
        ("dataset", 2, 8),
        ("dataset@rl", 2, 8),
        ("dataset@exam", 2, 3),
    ]
    assert "The gate of stage exam on dataset@exam failed" in run.result.stdout
    assert run.resume(expect=3).stdout == run.result.stdout
    evaluated = project.run(staged(project, short, gated), command=("eval",))
    assert [e["set"] for e in evaluated.summary["evaluations"]] == [
        "dataset",
        "dataset@rl",
        "dataset@exam",
    ]


def test_one_seed_gives_one_run_whatever_order_graders_finish_in(project):
    project.reward("""
        time.sleep(random.SystemRandom().random() / 100)
        return sum(map(ord, completion)) % 7
    """)
    overrides = (staged(project, SFT, "kind='rl'"), "environment.graders.0.concurrency=8", *LORA)
    first, again, other = (outcome(project.run(*overrides, f"seed={n}")) for n in (0, 0, 1))
    assert first == again
    assert all(
        first[name] != other[name] for name in first if name.startswith(("model", "metrics"))
    )


def test_the_best_rollouts_become_data_for_sft(project):
    run = project.run("rollout={prompts_per_step=8, group_size=16, max_new_tokens=20}")
    finished = [
        r
        for r in run.rollouts("train")
        if r["stop_reason"] == "done" and r["turns"][0]["text"].strip()
    ]
    good = [r for r in finished if r["grade"]["reward"] >= 0.5]
    out = project.folder / "best.jsonl"
    assert rlrun("export-rollouts", run.path, "-o", out, "--min-reward", 0.5).exit_code == 0
    assert {row["task_id"]: row["reward"] for row in read_lines(out)} == {
        r["task_id"]: max(o["grade"]["reward"] for o in good if o["task_id"] == r["task_id"])
        for r in good
    }
    assert all(row["messages"] in [r["messages"] for r in good] for row in read_lines(out))
    more = rlrun("export-rollouts", run.path, "--min-reward", 0.5, "--per-task", 99).stdout
    assert len(more.splitlines()) == len(good) > len(read_lines(out))
    best = rlrun("export-rollouts", run.path).stdout
    assert {json.loads(line)["reward"] for line in best.splitlines()} == {1}
    project.run(staged(project, f"kind='sft', data='{out}'"))

    assert "already exists" in rlrun("export-rollouts", run.path, "-o", out).stderr
    assert "the best has 1" in rlrun("export-rollouts", run.path, "--min-reward", 2).stderr
    assert "no stage named" in rlrun("export-rollouts", run.path, "--stage", "sft").stderr


def test_a_gate_is_judged_whichever_stage_has_it(project):
    gated = "kind='evaluate', evaluation.gate.min_improvement=0.9"
    assert (
        "below min_improvement"
        in project.run(staged(project, "kind='rl'", gated), expect=3).result.stdout
    )
    unmeasured = project.run(
        staged(project, "kind='rl'", f"{gated}, evaluation.instances=3"), expect=2
    )
    assert "needs an earlier score" in unmeasured.result.stderr
    project.run("stages=[{kind='export'}]", "evaluation.gate.min_reward=9.0", expect=3)


def test_sft_frees_the_samplers_copy_of_the_weights_before_it_trains(project, monkeypatch):
    copies, held, make, step = [], [], Kernels.__init__, Trainer.update

    def making(self, model):
        copies.append(weakref.ref(self))
        make(self, model)

    def stepping(*given):
        held.append(sum(copy() is not None for copy in copies))
        return step(*given)

    monkeypatch.setattr(Kernels, "__init__", making)
    monkeypatch.setattr(Trainer, "update", stepping)
    project.run(staged(project, SFT), "evaluation.every=1")
    assert copies
    assert held == [0, 0]


def test_a_stage_grades_in_a_sandbox_of_its_own(project):
    script = "import resource; print(resource.getrlimit(resource.RLIMIT_FSIZE)[0] / 2**20)"
    grader = f"environment.graders=[{{kind='script', script='{write(project.folder / 's.py', script)}'}}]"
    small = (
        "rollout={prompts_per_step=1, group_size=2, max_new_tokens=1}",
        "evaluation.instances=1",
        "training.steps=1",
    )
    run = project.run(
        grader, *small, "sandbox.disk_mb=5", "stages=[{kind='rl', sandbox.disk_mb=7}]"
    )
    assert (run.summary["evaluations"][0]["mean_reward"], run.metrics[0]["reward_mean"]) == (5, 7)
