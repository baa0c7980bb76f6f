"""What becomes of a user's files in a folder of weights that is saved again."""

import shutil

from orchestrator.store import files
from tests.staged_runs import staged


def mode(path):
    return path.stat().st_mode & 0o777


def test_edited_files_are_set_aside_and_private_ones_stay_private(project):
    run = project.run(staged(project, "kind='rl'", "kind='export'"))
    edited = ("model/chat_template.jinja", "model/mine.safetensors", "exports/export/README.md")
    for name in (*edited, "model/notes.txt"):
        (run.path / name).write_text(f"my {name}")
        (run.path / name).chmod(0o600)
    (run.path / "model").chmod(0o700)

    said = run.resume("--set", "training.steps=3").stderr
    aside = run.path / "superseded"
    assert set(files.checksums(aside)) == set(edited)
    for name in edited:
        assert ((aside / name).read_text(), mode(aside / name)) == (f"my {name}", 0o600)
        assert str(aside / name) in said
    assert (run.path / "model/notes.txt").read_text() == "my model/notes.txt"
    assert mode(run.path / "model/notes.txt") == mode(run.path / edited[0]) == 0o600
    assert mode(run.path / "model") == mode(aside / "model") == 0o700
    assert not (run.path / edited[1]).exists()


def test_a_finished_stage_without_a_whole_checkpoint_is_not_trained_anew(project):
    run = project.run("training.checkpoint_every=1")
    for checkpoint in run.path.glob("checkpoints/rl/*"):
        shutil.rmtree(checkpoint / "optimizer")
    before = files.checksums(run.path, "*.safetensors"), run.metrics, run.summary
    said = run.resume("--set", "training.steps=3", expect=2).stderr
    assert "optimizer/state.safetensors is missing" in said
    assert (files.checksums(run.path, "*.safetensors"), run.metrics, run.summary) == before
