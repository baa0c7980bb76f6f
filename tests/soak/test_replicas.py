"""Split runs whose replicas, or whose driver, are killed."""

import signal

import psutil
import pytest

from tests import tiny
from tests.configs import flags
from tests.killing import finish, start, wait_until
from tests.project import Run
from tests.runtime.running import await_end
from tests.staged_runs import LORA, outcome, staged

pytestmark = pytest.mark.soak

SPLIT = "topology={type='single_node_split', cpu_replicas=2}"


def launched(project, *overrides):
    """Its process, its folder and its replicas, once it has taken a step."""
    run = Run(project.folder / "launched")
    process = start(project, "launch", project.config, "--run-dir", run.path, *flags(overrides))
    metrics = run.path / "metrics.jsonl"
    wait_until(lambda: not process.is_alive() or (metrics.exists() and metrics.stat().st_size))
    children = psutil.Process(process.pid).children(recursive=True)
    return process, run, [each for each in children if "serve" in each.cmdline()]


def test_after_kill_9_of_the_driver_nothing_is_left_and_a_resume_has_the_same_bits(project):
    project.reward("time.sleep(0.05); return sum(map(ord, completion)) % 7")
    (project.folder / "tools.py").write_text("def ping() -> str:\n    return 'pong'\n")
    call = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'
    settings = (
        SPLIT,
        f"model.base={tiny.save_agent(project.folder / 'agent', words=[call])}",
        f"environment.tools=['{project.folder}/tools.py:ping']",
        "rollout={prompts_per_step=5, group_size=4, max_new_tokens=6, max_turns=3, concurrency=12}",
        "training={steps=8, learning_rate=1e-3, checkpoint_every=1}",
        "evaluation.every=2",
    )
    process, run, replicas = launched(project, *settings)
    wait_until(lambda: any(run.path.glob("checkpoints/rl/step-00000[3-8]")))
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    await_end(family)
    assert (len(replicas), finish(process)) == (2, -9)
    run.resume()
    assert any(len(rollout["turns"]) > 1 for rollout in run.rollouts("train"))
    assert outcome(run) == outcome(project.run(*settings))


@pytest.mark.parametrize(
    ("number", "more"), [(signal.SIGKILL, ("rollout.max_staleness=1",)), (signal.SIGSTOP, LORA)]
)
def test_a_run_outlives_a_replica(project, number, more):
    project.reward("time.sleep(0.05); return sum(map(ord, completion)) % 7")
    settings = "training.steps=10", "compute.stall_timeout_s=20", *more
    process, run, replicas = launched(project, SPLIT, *settings)
    replicas[0].send_signal(number)
    assert finish(process) == 0, (project.folder / "output.txt").read_text()
    await_end(replicas)
    assert "restart 1 of 3" in (run.path / "logs/run.log").read_text()
    assert [line["error_rate"] for line in run.metrics] == [0] * 10
    if number == signal.SIGSTOP:
        assert max(line["logprob_gap_max"] for line in run.metrics) < 1e-3


def test_an_adapter_on_an_earlier_stages_weights_gets_replicas_of_its_own(project):
    stages = "kind='sft', DEMOS, batch_size=8", "kind='rl', model={lora={rank=2}}"
    run = project.run(SPLIT, staged(project, *stages))
    assert max(m["logprob_gap_max"] for m in run.metrics if m["stage"] == "rl") < 1e-3
    assert f"serving {run.path}/stages/sft" in (run.path / "logs/replica-1.log").read_text()


def test_qlora_with_replicas_and_ranks_samples_from_the_model_that_it_exports(project):
    run = project.run(
        *LORA,
        "model.quantization=nf4",
        "topology={type='single_node_split', cpu_trainers=2}",
        staged(project, "kind='rl'", "kind='export'"),
        "algorithm.kl_coef=0.1",
        "evaluation={instances=4, temperature=1}",
    )
    assert max(line["logprob_gap_max"] for line in run.metrics) < 1e-4
    assert run.metrics[0]["kl"] < 1e-8 < run.metrics[1]["kl"]
    assert (run.path / "model/quantization_config.json").exists()
    after = [each for each in run.rollouts("eval") if each["step"] == 2]
    tiny.assert_logprobs_reproduce(run.path / "exports/export", after)
