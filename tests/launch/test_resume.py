"""`rlrun resume`, on runs that were stopped, damaged, changed or moved."""

import json
import shutil
from unittest.mock import Mock

import pytest

from orchestrator.store import files
from orchestrator.training import checkpointer
from tests import tiny
from tests.project import Project, Run, rlrun, write_lines
from tests.staged_runs import LORA, outcome, staged, stopped, two_stages

SIX_STEPS = ("training.steps=6", "training.checkpoint_every=2")


def copy_of(run, name):
    return Run(shutil.copytree(run.path, run.path.with_name(name)))


def contents(run):
    found = (f for f in run.path.rglob("*") if f.is_file() and f.name != "run.lock")
    return {file: file.read_bytes() for file in found}


def flip(file, offset):
    content = bytearray(file.read_bytes())
    content[offset] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("stage", "step", "architecture", "variant"),
    [
        ("sft", 1, "llama", ()),
        ("sft", 4, "gpt2", ("model.dtype=bfloat16",)),
        ("rl", 4, "mixtral", ("algorithm.name=gspo",)),
        ("rl", 5, "gpt2", (*LORA, "model.dtype=bfloat16")),
        ("rl", 3, "llama", ("stages.1.model.lora.rank=2",)),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(project, stage, step, architecture, variant):
    base = tiny.save(project.folder / "base", architecture)
    overrides = (*two_stages(project), f"model.base={base}", *variant)
    run = stopped(project, stage, step, *overrides)
    assert run.summary["status"] == "interrupted"
    for name in ("metrics.jsonl", "evaluations.jsonl", "snapshots/index.jsonl"):
        with (run.path / name).open("a") as file:
            file.write('{"stage": "rl", "st')
    assert "evaluate-before: already done" in run.resume().stderr
    assert outcome(run) == outcome(project.run(*overrides))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(project):
    unbroken, original = outcome(project.run(*SIX_STEPS)), stopped(project, "rl", 5, *SIX_STEPS)
    damages = {
        "model.safetensors": lambda file: flip(file, -1),
        "optimizer/state.safetensors": lambda file: file.write_bytes(file.read_bytes()[:-4]),
        "index.json": lambda file: flip(file, file.read_text().index('"tasks_drawn": 8') + 15),
        "config.json": lambda file: file.unlink(),
    }
    for number, (name, damage) in enumerate(damages.items()):
        run = copy_of(original, f"copy-{number}")
        damage(run.path / "checkpoints/rl/step-000004" / name)
        said = run.resume().stderr
        assert f"step-000004 is damaged ({name}" in said
        assert f"resuming from {run.path}/checkpoints/rl/step-000002" in said
        assert outcome(run) == unbroken
    for index in original.path.glob("checkpoints/rl/*/index.json"):
        index.write_text("")
    assert "starts again" in original.resume().stderr
    assert outcome(original) == unbroken


def test_damaged_weights_of_a_finished_stage_are_saved_again_and_later_work_is_kept(project):
    overrides = two_stages(project)
    run = stopped(project, "rl", 3, *overrides)
    lost = copy_of(run, "lost")
    flip(run.path / "stages/sft/model.safetensors", -1)
    assert "checkpoints/rl/step-000002" in run.resume().stderr
    assert outcome(run) == outcome(project.run(*overrides))

    shutil.rmtree(lost.path / "stages")
    shutil.rmtree(lost.path / "checkpoints/sft")
    assert "checkpoints/sft has none" in lost.resume(expect=2).stderr
    assert len(lost.metrics) == 8


def test_a_change_is_shown_and_refused_unless_it_is_forced(project):
    run = stopped(project, "rl", 3, *SIX_STEPS)
    before, data = contents(run), project.folder / "train.jsonl"
    said = run.resume("--set", "training.learning_rate=0.5", expect=2).stderr
    assert "training.learning_rate: 0.003 -> 0.5" in said
    assert "training.steps: 6 -> 5" in run.resume("--set", "training.steps=5", expect=2).stderr
    data.write_text(data.read_text().replace("102 x", "102 z"))
    project.reward("return 0")
    said = run.resume(expect=2).stderr
    assert f"{data}: line 3:" in said
    assert "102 z" in said
    assert "rewards.py: line 3:" in said
    assert contents(run) == before

    config = run.path / "config.toml"
    config.write_text(config.read_text().replace("seed = 0", "seed = 7"))
    assert "seed: 0 -> 7" in run.resume(expect=2).stderr
    run.resume("--force")
    assert len(run.summary["changes"]) == 3
    assert "Changed at a resume: seed" in (run.path / "report.md").read_text()
    assert "already finished" in run.resume().stderr


def test_what_training_could_not_survive_is_refused_even_by_force(project):
    base = tiny.save(project.folder / "base")
    run = stopped(project, "rl", 3, *two_stages(project), f"model.base={base}")
    refusals = {
        "model.lora.rank=4": "its model.lora cannot change",
        "stages.0.batch_size=2": "its batch_size cannot change",
        "environment.held_out=5": "would hold out other rows",
        "stages.0.name=other": "they must stay",
        "stages.1.training.steps=2": "it has done 3 steps",
        "training.steps=9": "--set stages.1.training.steps=N",
    }
    for override, message in refusals.items():
        assert message in run.resume("--force", "--set", override, expect=2).stderr
    flip(base / "model.safetensors", -1)
    assert "cannot continue from another model" in run.resume("--force", expect=2).stderr


@pytest.mark.parametrize("by_editing", [False, True])
def test_a_finished_run_is_left_alone_unless_it_is_extended(project, by_editing):
    stages = staged(project, "kind='sft', DEMOS, training={steps=2}", "kind='rl'", "kind='export'")
    settings = (stages, "training.schedule=constant", "evaluation.every=2")
    run = project.run(*settings)
    before = contents(run)
    assert "already finished" in run.resume().stderr
    assert contents(run) == before

    config = run.path / "config.toml"
    if by_editing:
        config.write_text(config.read_text().replace("\nsteps = 2", "\nsteps = 5", 1))
    said = run.resume(*(() if by_editing else ("--set", "training.steps=5"))).stderr
    assert "sft: already done" in said
    assert "step 2/5" not in said
    assert outcome(run) == outcome(project.run(*settings, "training.steps=5"))


def test_an_edit_of_the_launched_file_is_pointed_out(project):
    run = project.run()
    project.config.write_text(project.config.read_text().replace("steps = 2", "steps = 3"))
    assert f"a resume uses {run.path}/config.toml" in run.resume().stderr


@pytest.mark.parametrize("what", ["run", "project"])
def test_a_moved_run_finds_its_files_beside_it_or_in_its_snapshots(tmp_path, tiny_model, what):
    (home := tmp_path / "home").mkdir()
    base = shutil.copytree(tiny_model, home / "base") if what == "project" else tiny_model
    project = Project(home, base)
    overrides = (*two_stages(project), *LORA)
    unbroken, run = outcome(project.run(*overrides)), stopped(project, "rl", 3, *overrides)
    if what == "project":
        moved = Run(home.rename(tmp_path / 'a "new" höme') / run.path.name)
    else:
        moved = Run(run.path.rename(tmp_path / "elsewhere"))
        shutil.rmtree(home)
    assert "is gone; using" in moved.resume().stderr
    assert outcome(moved) == unbroken
    assert (moved.path / "inputs").exists() == (what == "run")
    if what == "run":
        Run(moved.path.rename(tmp_path / "again")).resume("--set", "stages.1.training.steps=6")


def test_the_steps_that_an_outage_wasted_are_done_again(project):
    outage = project.folder / "outage"
    project.reward(f"""
        import os
        score.calls = getattr(score, "calls", 0) + 1
        if score.calls > 16 and os.path.exists("{outage}"):
            raise ConnectionError("the judge is down")
        return sum(map(ord, completion)) % 7
    """)
    outage.touch()
    run = project.run("training.steps=4", expect=1)
    assert f"rlrun resume {run.path}" in run.result.stderr
    run.resume(expect=1)
    outage.unlink()
    run.resume()
    assert outcome(run) == outcome(project.run("training.steps=4"))


def test_an_evaluation_that_failed_is_replaced(project):
    outage = project.folder / "outage"
    project.reward(f"import os; return None if os.path.exists('{outage}') else 1")
    outage.touch()
    run = project.run(command=("eval",), expect=1)
    outage.unlink()
    run.resume()
    assert [each["mean_reward"] for each in run.summary["evaluations"]] == [1]
    assert not (run.path / "model").exists()


def test_a_refusal_at_preflight_does_not_cost_the_run(project):
    run = stopped(project, "rl", 3, *SIX_STEPS)
    run.resume("--force", "--set", "rollout.max_prompt_tokens=2", expect=2)
    run.resume()
    assert run.summary["changes"] == []
    assert outcome(run) == outcome(project.run(*SIX_STEPS))


def test_a_resume_hashes_finished_weights_and_input_files_once(project, monkeypatch):
    run = stopped(project, "rl", 1, *two_stages(project))
    monkeypatch.setattr(files, "sha256", sha256 := Mock(wraps=files.sha256))
    run.resume()
    hashed = [call.args[0] for call in sha256.call_args_list]
    assert hashed.count(run.path / "stages/sft/model.safetensors") == 1
    assert hashed.count(project.folder / "train.jsonl") == 1


def test_the_newest_checkpoints_and_the_best_are_kept(project):
    """Each step and each evaluation grades 8 replies. The sixth batch is step 3's evaluation."""
    project.reward("""
        score.calls = getattr(score, "calls", -1) + 1
        return len(completion) + 100 * (score.calls // 8 == 6)
    """)
    run = project.run("training.steps=8", "training.checkpoint_every=2", "evaluation.every=1")
    assert run.summary["stages"][0]["best_step"] == 3
    assert sorted(int(path.name[5:]) for path in run.path.glob("checkpoints/rl/*")) == [3, 6, 8]
    suffixes = {file.suffix for file in (run.path / "checkpoints").rglob("*.*")}
    assert suffixes == {".safetensors", ".json", ".jinja"}


def test_without_a_setting_the_clock_brings_checkpoints(project, monkeypatch):
    assert [path.name for path in project.run().path.glob("checkpoints/rl/*")] == ["step-000002"]
    monkeypatch.setattr(checkpointer, "DEFAULT_INTERVAL_S", 0)
    assert len(list(project.run().path.glob("checkpoints/rl/*"))) == 2


def test_changed_rows_on_the_hub_are_refused(project, monkeypatch):
    rows = [{"prompt": str(number)} for number in range(20)]
    monkeypatch.setattr(
        "orchestrator.data.readers.read_hub", lambda _: enumerate(map(json.dumps, rows), start=1)
    )
    run = stopped(project, "rl", 1, "environment.train={hub='org/rows', split='train'}")
    rows[3] = {"prompt": "other"}
    assert "org/rows/train on the hub have changed" in run.resume(expect=2).stderr
    run.resume("--force")


@pytest.mark.parametrize("command", ["resume", "status", "logs", "stop", "export-rollouts"])
def test_what_is_no_run_folder_of_a_known_format_is_refused_untouched(tmp_path, command):
    assert "no such folder" in rlrun(command, tmp_path / "absent").stderr
    assert ("no runs" if command == "status" else "it has no run.json") in rlrun(
        command, tmp_path
    ).stderr
    for text, message in (
        ('{"format": 2}', "a newer rlrun"),
        ("{", "is damaged"),
        ("{}", "no `format`"),
        ('{"format": 1}', "no `name`"),
    ):
        (tmp_path / "run.json").write_text(text)
        result = rlrun(command, tmp_path)
        assert (result.exit_code, message in result.stderr) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]


def test_the_table_lists_a_run_that_cannot_be_read(project):
    project.run()
    (project.folder / "newer").mkdir()
    write_lines(project.folder / "newer/run.json", [{"format": 9}])
    rows = json.loads(rlrun("status", project.folder, "--json").stdout)
    assert [(row["status"], row.get("step")) for row in rows] == [
        ("unreadable", None),
        ("succeeded", 2),
    ]
    assert "unreadable" in rlrun("status", project.folder).stdout


def test_an_adapter_is_merged_after_all_if_the_next_stage_no_longer_takes_it(project):
    stages = staged(project, "kind='sft', DEMOS", "kind='rl'")
    run = stopped(project, "sft", 2, stages, *LORA)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("orchestrator.algorithms.policy_gradient.PolicyLoss", None)
        run.resume(expect=1)
    run.resume("--force", "--set", "stages.1.model.lora=false")
    unbroken, weights = (
        project.run(stages, *LORA, "stages.1.model.lora=false"),
        "model/model.safetensors",
    )
    assert outcome(run)[weights] == outcome(unbroken)[weights]


def test_lost_metrics_come_back_from_the_checkpoint_and_snapshots_are_not_needed(project):
    overrides = two_stages(project)
    run = stopped(project, "rl", 3, *overrides)
    write_lines(run.path / "metrics.jsonl", run.metrics[:1] + run.metrics[2:6])
    shutil.rmtree(run.path / "snapshots")
    assert "checkpoints/rl/step-000002" in run.resume().stderr
    assert outcome(run) == outcome(project.run(*overrides))


def test_what_a_user_did_to_a_finished_run_is_not_undone(project):
    run = project.run()
    (run.path / "model/generation_config.json").write_text("{}")
    (run.path / "model/notes.txt").write_text("mine")
    (run.path / "plan.json").write_text("")
    assert "already finished" in run.resume().stderr
    run.resume("--set", "training.steps=3", "--set", "training.checkpoint_every=1")
    assert (run.path / "model/notes.txt").read_text() == "mine"
    shutil.rmtree(run.path / "checkpoints")
    assert "has none" in run.resume("--set", "training.steps=4", expect=2).stderr
    assert (len(run.metrics), run.summary["status"]) == (3, "succeeded")


def test_scores_under_a_changed_grader_are_never_compared_with_the_old(project):
    project.reward("return 1")
    run = stopped(project, "rl", 1, "evaluation.gate.min_improvement=0.1")
    project.reward("return 2")
    assert "all evaluations run again" in run.resume("--force", expect=3).stderr
    assert run.summary["improvement"]["delta"] == 0
    assert (run.path / "superseded/1/evaluations.jsonl").exists()
    assert "failed its gate" in rlrun("status", project.folder).stdout

    other = f"evaluation.sets=[{{name='other', data='{project.folder}/train.jsonl', instances=2}}]"
    run.resume("--force", "--set", other, expect=3)
    assert [each["set"] for each in run.summary["improvements"]] == ["dataset", "other"]


def test_a_change_in_a_file_that_the_reward_imports_counts(project):
    (package := project.folder / "marks_of_test").mkdir()
    (package / "__init__.py").write_text("from .levels import TOP")
    (package / "levels.py").write_text("TOP = 1")
    project.reward("from marks_of_test import TOP\nreturn TOP")
    run = stopped(project, "rl", 1)
    (package / "levels.py").write_text("TOP = 2")
    assert 'levels.py: line 1: "TOP = 1" -> "TOP = 2"' in run.resume(expect=2).stderr
    assert "all evaluations run again" in run.resume("--force").stderr


def test_a_file_that_is_back_is_used_in_place_of_its_snapshot(project):
    run, data = project.run(), project.folder / "train.jsonl"
    away = data.rename(project.folder / "away")
    run.resume("--set", "training.steps=3")
    away.rename(data)
    run.resume("--set", "training.steps=4")
    assert str(data) in run.record["data_hashes"]


def test_a_resume_between_two_epochs_begins_the_second(project):
    """An epoch is two steps."""
    rows = write_lines(project.folder / "four.jsonl", [{"prompt": each} for each in "abcd"])
    data = f"environment.train={rows}", f"environment.eval={project.folder}/train.jsonl"
    overrides = *data, "training.steps=4", "training.checkpoint_every=2"
    run = stopped(project, "rl", 3, *overrides)
    assert "step-000002" in run.resume().stderr
    prompts = [r["messages"][0]["content"] for r in run.rollouts("train") if r["sample"] == 0]
    assert sorted(prompts[:4]) == sorted(prompts[4:]) == list("abcd")
    assert outcome(run) == outcome(project.run(*overrides))
