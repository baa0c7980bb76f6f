"""A resume never deletes a checkpoint that it passes over."""

import shutil

from orchestrator.store import files

EVERY_STEP = "training.checkpoint_every=1"


def test_a_damaged_checkpoint_is_kept_however_often_its_step_is_made_again(project):
    run = project.run(EVERY_STEP, "training.keep_checkpoints=9")
    checkpoint = run.path / "checkpoints/rl/step-000002"
    for steps, name in ((3, "step-000002"), (4, "step-000002.2")):
        for later in sorted(checkpoint.parent.iterdir())[1:]:
            shutil.rmtree(later / "optimizer")
        left = files.checksums(checkpoint)
        said = run.resume("--set", f"training.steps={steps}").stderr
        kept = run.path / "superseded/checkpoints/rl" / name
        assert files.checksums(kept) == left
        assert str(kept) in said
        assert (len(run.metrics), (checkpoint / "optimizer").exists()) == (steps, True)


def test_a_stage_that_starts_again_keeps_the_weights_of_its_checkpoints(project):
    outage = project.folder / "outage"
    project.reward(f"""
        import os, signal
        score.calls = getattr(score, "calls", 0) + 1
        if score.calls == 25 and os.path.exists("{outage}"):
            os.kill(os.getpid(), signal.SIGINT)
        return sum(map(ord, completion)) % 7
    """)
    outage.touch()
    run = project.run(EVERY_STEP, "training.steps=4", expect=130)
    outage.unlink()
    for checkpoint in run.path.glob("checkpoints/rl/*"):
        shutil.rmtree(checkpoint / "optimizer")
    left = files.checksums(run.path / "checkpoints")
    assert "starts again" in run.resume().stderr
    assert left
    assert files.checksums(run.path / "superseded/checkpoints") == left
