"""Runs whose rows name image files."""

import json
import sys

import pytest

from orchestrator.data.splits import SplitRecord
from orchestrator.environments.history import SplitHistory
from orchestrator.reporting.evaluations import read_evaluations
from orchestrator.store.run_folder import RunFolder
from tests import tiny_vision
from tests.project import Project, Run, rlrun, write_lines

pytestmark = pytest.mark.slow


def with_images(project):
    for number in range(12):
        tiny_vision.picture(number).save(project.folder / f"{number}.png")
    rows = [{"prompt": "x", "image": f"{number}.png"} for number in range(12)]
    write_lines(project.folder / "train.jsonl", rows)
    return project


@pytest.fixture
def seeing(project, vision_model):
    return with_images(Project(project.folder, vision_model("idefics3")))


SHORT = "training.steps=1", "evaluation.instances=2"


def test_a_resume_names_an_image_that_has_changed(seeing):
    run = seeing.run(*SHORT)
    assert all(len(each["messages"][0]["images"]) == 1 for each in run.rollouts("train"))
    tiny_vision.picture(99).save(seeing.folder / "3.png")
    assert "3.png has changed" in run.resume("--set", "training.steps=2", expect=2).output
    assert "3.png has changed" in rlrun("regrade", run.path).output
    run.resume("--set", "training.steps=2", "--force")
    run.resume()


def test_only_new_images_make_clusters_also_after_a_resume(seeing):
    tiny_vision.picture(99).save(seeing.folder / "new.png")
    rows = [{"id": f"{name}-{n}", "prompt": n, "image": f"{name}.png"} for name in ("0", "new") for n in "ab"]  # fmt: skip
    run = seeing.run("training.steps=1", "evaluation.instances=4", f"environment.eval={write_lines(seeing.folder / 'eval.jsonl', rows)}")  # fmt: skip
    run.resume("--set", "training.steps=2")
    clusters = [sorted(each["clusters"]) for each in read_evaluations(RunFolder.open(run.path))]
    assert clusters[0] == clusters[-1] == ["new-a", "new-b"]


REPLIES = {"sft": {"completion": "a"}, "dpo": {"chosen": "a", "rejected": "b"}}


def on_one_folder(seeing, kind, prompt):
    """The settings of an environment that asks `x`, and of a stage, on one folder of classes."""
    for number in range(12):
        (own := seeing.folder / "photos" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        (seeing.folder / f"{number}.png").rename(own / f"{number}.png")
    row = {"prompt": prompt} | REPLIES[kind]
    (seeing.folder / "labels.py").write_text(f"def row(row): return {row}")
    stage = f"kind='{kind}', data='photos', map='./labels.py:row', validation_rows=0, batch_size=99"
    environment = "environment.train=photos", "environment.prompt=x", "evaluation.instances=3"
    return f"stages=[{{{stage}}}]", "training.steps=1", *environment


@pytest.mark.parametrize(
    ("kind", "prompt"), [("dpo", "y"), pytest.param("sft", "x", marks=pytest.mark.soak)]
)
def test_a_stage_leaves_out_the_pictures_that_are_held_out(seeing, monkeypatch, kind, prompt):
    monkeypatch.chdir(seeing.folder)
    run = seeing.run(*on_one_folder(seeing, kind, prompt))
    assert "not training on 3 rows whose images are held out" in run.result.output
    assert "trained on" not in run.result.stderr
    run.resume("--set", "training.steps=2")
    (trained,) = SplitRecord.load(RunFolder.open(run.path)).trained.values()
    assert len(trained) == len(trained.images) == 9
    assert (run.record["overlap"], run.summary["improvement"]["n"]) == ({}, 3)


@pytest.mark.soak
def test_trained_pictures_show_no_gain_under_other_text_nor_in_a_later_run(seeing, monkeypatch):
    monkeypatch.chdir(seeing.folder)
    rows = [{"prompt": "y", "image": f"{n}.png", "completion": "a"} for n in range(4)]
    write_lines(seeing.folder / "demos.jsonl", rows)
    for name, numbers in (("exam", (3, 4, 5)), ("later", (0, 1, 9))):
        rows = [{"id": n, "prompt": "x", "image": f"{n}.png"} for n in numbers]
        write_lines(seeing.folder / f"{name}.jsonl", rows)
    stages = "stages=[{kind='sft', data='demos.jsonl'}]"
    run = seeing.run(stages, "training.steps=1", "environment.eval=exam.jsonl")
    assert (run.record["overlap"], run.summary["improvement"]["n"]) == ({"dataset": ["3"]}, 2)
    model = f"model.base={run.path / 'model'}"
    later = seeing.run(model, "environment.eval=later.jsonl", command=("eval",))
    assert later.record["overlap"] == {"dataset": ["0", "1"]}


@pytest.mark.soak
def test_an_older_run_keeps_the_pictures_that_it_began_with(seeing, monkeypatch):
    monkeypatch.chdir(seeing.folder)
    with monkeypatch.context() as older:
        older.setattr(SplitHistory, "rows_with_held_out_images", lambda *_: set())
        run = seeing.run(*on_one_folder(seeing, "sft", "y"))
    splits = json.loads((run.path / "splits.json").read_text())
    del splits["images"]
    (run.path / "splits.json").write_text(json.dumps(splits))
    RunFolder.open(run.path).update_run(overlap={})
    run.resume("--set", "training.steps=2")
    assert [each["rows"] for each in run.metrics] == [12, 12]
    assert (len(run.record["overlap"]["dataset"]), run.summary["verdict"]) == (3, "unclear")


def test_a_run_from_before_images_were_shown_keeps_its_tasks(seeing):
    write_lines(seeing.folder / "train.jsonl", [{"prompt": f"{n}", "image": "gone.png"} for n in range(9)])  # fmt: skip
    run = seeing.run(*SHORT, "environment.images=false")
    folder, splits = RunFolder.open(run.path), (run.path / "splits.json").read_text()
    folder.save_config(folder.saved_config().replace("images = false\n", ""))
    assert "the run began without them" in run.resume("--set", "training.steps=2").output
    assert (run.path / "splits.json").read_text() == splits


def test_a_text_model_is_refused_only_the_images_that_are_asked_for(project):
    with_images(project)
    (project.folder / "same.py").write_text("def row(row): return row")
    for more in ((), (f"environment.map={project.folder}/same.py:row",)):
        refusal = project.run(*SHORT, "environment.images=image", *more, expect=2).result.output
        assert "train.jsonl:" in refusal
        assert "cannot read images" in refusal
    write_lines(project.folder / "train.jsonl", [{"prompt": f"{n}", "image": "gone.png"} for n in range(9)])  # fmt: skip
    assert "are not shown, since the model cannot" in project.run(*SHORT).result.output


def test_without_pillow_files_are_still_checked_and_the_extra_is_named(seeing, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert (result := rlrun("validate", seeing.config)).exit_code == 0
    assert "`vision` extra" in result.output
    assert "`vision` extra" in seeing.run(expect=2).result.output
    (seeing.folder / "3.png").write_text("<html>")
    assert "train.jsonl:4" in rlrun("validate", seeing.config).output


LOSSES = [
    pytest.param(each, marks=pytest.mark.soak)
    for each in ("the working folder", "a folder of classes")
]


@pytest.mark.parametrize("loss", ["the rows", *LOSSES])
def test_images_are_found_after_their_project_has_moved(seeing, monkeypatch, loss):
    (project := seeing.folder / "project").mkdir()
    rows = []
    for number in range(12):
        name = f"photos/{'ab'[number % 2]}/{number}.png"
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (seeing.folder / f"{number}.png").rename(project / name)
        rows.append({"image": name})
    file = project / ("rows.jsonl" if loss == "the rows" else "photos/rows.txt")
    write_lines(file, rows)
    train = project / "photos" if loss == "a folder of classes" else file
    monkeypatch.chdir(project if loss == "the working folder" else seeing.folder)
    seeing.folder = project
    run = seeing.run(*SHORT, f"environment.train={train}", "environment.prompt=x")
    monkeypatch.chdir(project.parent)
    if loss != "the working folder":
        file.unlink()
    moved = project.rename(project.with_name("moved"))
    run.path = moved / run.path.name
    assert rlrun("regrade", run.path).exit_code == 0
    run.resume("--set", "training.steps=2")
    tiny_vision.picture(99).save(moved / "photos/b/3.png")
    assert "3.png has changed" in run.resume("--set", "training.steps=3", expect=2).output


@pytest.mark.soak
def test_a_fork_keeps_showing_the_images(seeing):
    run, fork = seeing.run(*SHORT), Run(seeing.folder / "fork")
    assert rlrun("fork", run.path, "--step", 0, "--run-dir", fork.path).exit_code == 0
    assert (fork.path / "image_files.json").read_text() == (
        run.path / "image_files.json"
    ).read_text()
    assert all(each["messages"][0]["images"] for each in fork.rollouts("train"))
