"""Whole runs whose trainer is two ranks."""

import signal

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests import killing, ranks
from tests.configs import flags
from tests.project import Run
from tests.runtime.running import await_end
from tests.staged_runs import staged

SPLIT = "topology={type='single_node_split', cpu_trainers=2}"
LEARNING = "training={steps=4, learning_rate=1e-3, checkpoint_every=2}", "algorithm.kl_coef=0.1"


def gate(project):
    """The third step's grading waits while the file that this returns is there."""
    closed, run = project.folder / "closed", project.folder / "run"
    closed.touch()
    project.reward(f"""
        import pathlib
        closed, lines = pathlib.Path({str(closed)!r}), pathlib.Path({str(run / "metrics.jsonl")!r})
        while closed.exists() and lines.exists() and len(lines.read_text().splitlines()) >= 2:
            closed.with_name("reached").touch()
            time.sleep(0.05)
        return sum(map(ord, completion)) % 7 / 6
    """)
    return closed


def launch_until_the_third_step(project, *overrides):
    closed, run = gate(project), Run(project.folder / "run")
    arguments = "launch", project.config, "--run-dir", run.path, *flags([*LEARNING, *overrides])
    driver = killing.start(project, *arguments)
    killing.wait_until(lambda: closed.with_name("reached").exists() or not driver.is_alive())
    assert driver.is_alive(), output(project)
    return run, driver, psutil.Process(driver.pid).children(recursive=True), closed


def output(project):
    return " ".join((project.folder / "output.txt").read_text().split())


def assert_learned_alike(run, alone):
    for key in ("step", "reward_mean", "grad_norm", "kl"):
        expected = [line.get(key) for line in alone.metrics]
        assert [line.get(key) for line in run.metrics] == pytest.approx(expected, abs=1e-3)
    own, expected = (
        [load_file(f) for f in r.path.glob("model/*.safetensors")] for r in (run, alone)
    )
    # AdamW makes part of a step out of rounding, where the true gradient is 0.
    torch.testing.assert_close(own, expected, rtol=0, atol=5e-4)


@pytest.mark.soak
def test_a_killed_rank_fails_the_run_and_it_resumes_in_one_process(project):
    run, driver, children, closed = launch_until_the_third_step(project, SPLIT)
    psutil.Process(ranks.pid_of(run.path / "logs/trainer-rank-1.log")).kill()
    closed.unlink()
    assert killing.finish(driver) == 1
    assert "error: trainer rank 1 on" in output(project)
    assert "ChildFailedError" not in output(project)
    await_end(children)
    run.resume("--set", "topology={type='colocated', cpu_trainers=1}")
    assert_learned_alike(run, project.run(*LEARNING))


@pytest.mark.soak
@pytest.mark.parametrize("to_all", [False, True], ids=["ctrl-c", "sigterm to all"])
def test_a_signal_saves_through_the_ranks(project, to_all):
    overrides = SPLIT, "training.checkpoint_every=100"
    run, driver, children, closed = launch_until_the_third_step(project, *overrides)
    number = signal.SIGTERM if to_all else signal.SIGINT
    for process in [*children * to_all, psutil.Process(driver.pid)]:
        process.send_signal(number)
    assert killing.finish(driver) == 128 + number, output(project)
    assert [each.name for each in run.path.glob("checkpoints/rl/step-*")] == ["step-000002"]
    await_end(children)
    closed.unlink()
    run.resume()
    assert_learned_alike(run, project.run(*LEARNING))


@pytest.mark.soak
def test_nothing_outlives_a_killed_driver(project):
    _, driver, children, _ = launch_until_the_third_step(project, SPLIT)
    driver.kill()
    await_end(children)


@pytest.mark.soak
@pytest.mark.parametrize("model", [(), ("model.lora.rank=4",)], ids=["full", "lora"])
def test_two_stages_with_a_reference_apart_and_a_profile(project, model):
    both = *LEARNING, *model, staged(project, "kind='sft', DEMOS", "kind='rl'")
    run = project.run(*both, SPLIT, "topology.cpu_reference=true", "training.profile_step=2")
    assert_learned_alike(run, project.run(*both))
    assert (run.path / "logs/reference-rank-0.log").read_text().count("Worker.forward") == 4
    for stage in ("sft", "rl"):
        assert "FSDP" in (run.path / f"logs/profile-{stage}-2/operators.txt").read_text()
