"""Held out means never trained on: through launches, resumes and later evaluations."""

import json
import shutil

import pytest

from tests.project import ROOT, Run, read_lines, rlrun, write_lines

# One step that meets every row, so that the saved rollouts show the whole training side.
EVERY_ROW = ("rollout.prompts_per_step=40", "rollout.group_size=2", "rollout.max_new_tokens=1")


def rows(*span):
    return [{"prompt": f"{n} x", "answer": "x"} for n in range(*span)]


def prompts(run, split):
    return {rollout["messages"][-2]["content"] for rollout in run.rollouts(split)}


def demonstration(prompt):
    return {
        "messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": "x"}]
    }


def evaluate(config, model, path, *flags, expect=0):
    result = rlrun("eval", config, "--model", model, "--run-dir", path, *flags)
    assert result.exit_code == expect, result.output
    return Run(path, result)


@pytest.fixture
def data(project):
    return write_lines(project.folder / "train.jsonl", rows(100, 130))


@pytest.fixture
def trained(project, data):
    return project.run(*EVERY_ROW, "training.steps=1", "evaluation.instances=6")


@pytest.fixture
def old(tmp_path):
    """A run that split its rows by position. It held out `4 x` and `2 x`."""
    return Run(shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old") / "run")


@pytest.mark.parametrize(
    "change",
    [
        lambda old: old + rows(200, 260),
        lambda old: old[::-1],
        lambda old: [row | {"answer": "y", "level": 1} for row in old],
    ],
    ids=["appended", "reversed", "corrected"],
)
def test_a_later_evaluation_has_the_runs_own_tasks(project, data, trained, change):
    write_lines(data, change(read_lines(data)))
    later = evaluate(trained.path / "config.toml", trained.path / "model", project.folder / "later")
    assert prompts(later, "eval") == prompts(trained, "eval")
    assert not later.record["overlap"]


def test_asking_for_more_held_out_tasks_reaches_only_new_rows(project, data, trained):
    write_lines(data, read_lines(data) + rows(200, 203))
    more = ("--set", "evaluation.instances=15")
    later = evaluate(project.config, trained.path / "model", project.folder / "later", *more)
    assert prompts(later, "eval") == prompts(trained, "eval") | {"200 x", "201 x", "202 x"}
    assert "15 tasks are asked for" in later.result.stderr


def test_a_forced_resume_keeps_the_split_and_the_ids(data, trained):
    held_out = prompts(trained, "eval")
    write_lines(data, rows(200, 210) + read_lines(data)[::-1])
    trained.resume("--force", "--set", "training.steps=3")
    assert prompts(trained, "eval") == held_out
    assert prompts(trained, "train") == {row["prompt"] for row in read_lines(data)} - held_out
    saved = trained.rollouts("train") + trained.rollouts("eval")
    assert len({(r["task_id"], r["messages"][0]["content"]) for r in saved}) == 40
    assert len({r["task_id"] for r in saved}) == 40
    regraded = rlrun("regrade", trained.path, "--json").stdout.splitlines()
    assert [json.loads(line)["skipped"] for line in regraded] == [None] * len(regraded)


def test_deleting_a_held_out_row_brings_in_no_trained_one(data, trained):
    gone, *rest = sorted(prompts(trained, "eval"))
    write_lines(data, [row for row in read_lines(data) if row["prompt"] != gone])
    trained.resume("--force")
    assert prompts(trained, "eval") == set(rest)


def test_a_run_that_has_lost_its_record_is_refused(trained):
    (trained.path / "splits.json").unlink()
    assert "splits.json is missing" in trained.resume("--set", "training.steps=2", expect=2).stderr


@pytest.mark.extras
def test_an_old_run_keeps_its_split_and_ids_when_its_rows_change(old, tmp_path):
    tasks = {(r["task_id"], r["messages"][0]["content"]) for r in old.rollouts("eval")}
    data = old.path.parent / "train.jsonl"
    write_lines(data, [{"prompt": f"{n} x"} for n in range(20, -1, -1)])
    moved = [
        f"environment.train={data}",
        "stages=",
        f"environment.graders.0.function={data.parent}/rewards.py:score",
    ]
    flags = [part for each in moved for part in ("--set", each)]
    later = evaluate(old.path / "config.toml", old.path / "model", tmp_path / "later", *flags)
    old.resume("--force", "--set", "stages.1.training.steps=22")
    for run in (later, old):
        assert {(r["task_id"], r["messages"][0]["content"]) for r in run.rollouts("eval")} == tasks
    assert len(prompts(old, "train")) > 10
    assert not prompts(old, "train") & prompts(old, "eval")
    regraded = rlrun("regrade", old.path, "--json").stdout.splitlines()
    assert [json.loads(line)["skipped"] for line in regraded] == [None] * len(regraded)


def test_an_evaluation_names_the_tasks_that_its_model_was_trained_on(project, data, trained):
    seen = sorted(prompts(trained, "train"))[:2]
    exam = [{"id": n, "question": text} for n, text in enumerate([*seen, "7 y", "8 y"])]
    file = write_lines(project.folder / "exam.jsonl", exam)
    named = f'evaluation.sets=[{{name="exam", data="{file}", prompt="Q: {{{{ question }}}}"}}]'
    data.unlink()
    other = ("--set", named, "--set", f"environment.train={write_lines(data, rows(300, 320))}")
    later = evaluate(project.config, trained.path / "model", project.folder / "later", *other)
    assert later.record["overlap"] == {"exam": ["0", "1"]}
    assert "2 of 4 evaluation prompts are also trained on" in later.result.stderr


def test_demonstrations_of_held_out_tasks_are_recorded_whatever_the_system_prompt(project):
    exam = write_lines(project.folder / "exam.jsonl", [r | {"id": r["prompt"]} for r in rows(4)])
    demos = write_lines(project.folder / "demos.jsonl", map(demonstration, ["1 x", "3 x", "9 x"]))
    stages = f"stages=[{{kind='sft', data='{demos}'}}]"
    run = project.run(stages, f"environment.eval={exam}", "environment.system=Be brief.")
    assert run.record["overlap"] == {"dataset": ["1 x", "3 x"]}
    assert run.summary["improvement"]["n"] == 2
    for said in (run.result.stdout, (run.path / "report.md").read_text()):
        assert "on the 2 tasks never trained on" in said


def test_a_set_that_was_wholly_trained_on_shows_no_gain(project, data):
    demos = write_lines(
        data.with_name("demos.jsonl"), (demonstration(r["prompt"]) for r in rows(100, 130))
    )
    stages = f"stages=[{{kind='sft', data='{demos}', validation_rows=0}}]"
    learning = ("training={steps=40, learning_rate=2e-2}", "environment.graders=[{kind='exact'}]")
    run = project.run(stages, *learning, "rollout.max_new_tokens=1")
    assert [each["mean_reward"] for each in run.summary["evaluations"]] == [0, 1]
    assert run.summary["verdict"] == "unclear"
    assert "was also trained on" in run.result.stdout


def test_two_environments_that_share_a_file_train_on_neither_ones_held_out_rows(project, data):
    shared = f"kind='dataset', train='{data}', graders=[{{kind='length', max=9}}]"
    both = f"environment=[{{{shared}, name='a', held_out=3}}, {{{shared}, name='b', held_out=9}}]"
    run = project.run(both, *EVERY_ROW, "training.steps=2", "evaluation.instances=")
    assert (len(prompts(run, "eval")), len(prompts(run, "train"))) == (9, 21)
    assert not run.record["overlap"]
    assert rlrun("validate", project.config, "--strict", "--set", both).exit_code == 2


def seeded_game(project, prompt):
    (project.folder / "game.py").write_text(
        "class Game:\n"
        f"    def __init__(self, seed): self.prompt = f'{prompt}'\n"
        "    def prepare(self): return self.prompt\n"
        "    def grade(self, messages): return len(messages[-1]['content'])\n"
    )
    return f"environment={{kind='python', factory='{project.folder}/game.py:Game'}}"


@pytest.mark.parametrize(("prompt", "seen"), [("{seed % 2} x", 8), ("{seed} x", 0), ("x", 0)])
def test_held_out_seeds_that_open_as_trained_ones_did_are_recorded(project, prompt, seen):
    run = project.run(seeded_game(project, prompt), *EVERY_ROW, "training.steps=1")
    assert len(run.record["overlap"].get("python", [])) == seen


def test_held_out_seeds_that_an_earlier_run_met_are_recorded_for_its_models(project):
    game = seeded_game(project, "{seed % 2} x")
    first = project.run(game, *EVERY_ROW, "training.steps=1")
    second = project.run(f"model.base={first.path}/model", "training.steps=1")  # on other tasks
    arguments = "--set", game, "--set", f"model.base={second.path}/model"
    rlrun("eval", project.config, *arguments, "--run-dir", project.folder / "later")
    assert Run(project.folder / "later").record["overlap"] == first.record["overlap"] != {}


def test_held_out_seeds_whose_prompt_is_in_generated_rows_are_recorded(project):
    generate = "{kind='generate', tasks=8, samples=2, min_reward=0, keep_cut_off=true}"
    stages = f"stages=[{generate}, {{kind='sft', data='stage:generate', validation_rows=0}}]"
    game = seeded_game(project, "{seed if seed % 2 else 0} x")
    run = project.run(game, stages, "training.steps=1")
    seeds = [each["task_id"] for each in run.rollouts("eval")]
    assert set(run.record["overlap"]["python"]) == {s for s in seeds if int(s[-1]) % 2 == 0}


def test_an_example_that_held_out_seeds_share_with_trained_ones_is_no_overlap(project):
    (project.folder / "game.py").write_text(
        "class Game:\n"
        "    def __init__(self, seed):\n"
        "        self.turns = ('user', seed % 2), ('assistant', 'x'), ('user', seed)\n"
        "    def prepare(self): return [{'role': r, 'content': str(c)} for r, c in self.turns]\n"
        "    def grade(self, messages): return len(messages[-1]['content'])\n"
    )
    game = f"environment={{kind='python', factory='{project.folder}/game.py:Game'}}"
    assert not project.run(game, "rollout.prompts_per_step=4", "training.steps=1").record["overlap"]


def test_a_users_environment_keeps_its_split_when_its_rows_gain_a_column(project, data):
    (project.folder / "game.py").write_text(
        "class Game:\n"
        "    def __init__(self, task): self.prompt = task['prompt']\n"
        "    def prepare(self): return self.prompt\n"
        "    def grade(self, messages): return len(messages[-1]['content'])\n"
    )
    run = project.run(
        f"environment={{kind='python', factory='{project.folder}/game.py:Game', train='{data}'}}"
    )
    held_out = prompts(run, "eval")
    write_lines(data, [row | {"level": 1} for row in read_lines(data)])
    run.resume("--force")
    assert (prompts(run, "eval"), run.record["overlap"]) == (held_out, {})


def test_a_model_whose_run_has_lost_its_record_is_evaluated_with_a_warning(project, trained):
    (trained.path / "splits.json").unlink()
    later = evaluate(project.config, trained.path / "model", project.folder / "later")
    assert "overlap with the evaluation is not checked" in later.result.stderr


def test_regrade_refuses_rows_on_the_hub_whose_golds_have_changed(project, monkeypatch):
    on_hub = rows(100, 120)
    monkeypatch.setattr(
        "orchestrator.data.readers.read_hub", lambda _: enumerate(map(json.dumps, on_hub), start=1)
    )
    run = project.run("environment.train={hub='org/rows', split='train'}")
    assert rlrun("regrade", run.path).exit_code == 0
    on_hub[3]["answer"] = "y"
    assert "on the hub have changed" in rlrun("regrade", run.path).stderr
