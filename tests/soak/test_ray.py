"""Whole runs and sweeps on a real Ray cluster of two nodes, and on a private one."""

import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.configs import flags
from tests.project import Run
from tests.sandbox.driving import eventually
from tests.soak.ray_nodes import bearing, two_nodes
from tests.staged_runs import staged
from tests.stages.test_code_runs import UNIT_TESTS, rows

pytestmark = pytest.mark.soak

DEADLINE_S = 600
RAY = ("compute.executor=ray", "compute.gpu_count=0")
TWO_NODES = ("compute.nodes=2", "topology.type=multi_node", "topology.cpu_trainers=2")
# It blocks the second step's grading for as long as a file says so.
HOLDING = """
import asyncio, pathlib
async def score(completion):
    here = pathlib.Path(__file__).parent
    while (here / "hold").exists() and any(f.stat().st_size for f in here.glob("run/metrics.jsonl")):
        (here / "held").touch()
        await asyncio.sleep(0.1)
    return sum(map(ord, completion)) % 7 / 6
"""


@pytest.fixture
def nodes():
    with two_nodes() as nodes:
        yield nodes


def on(nodes):
    return (*RAY, f"compute.ray.address={nodes.address}")


def started_by(project):
    """On any node, since variables of this name are handed on."""
    return bearing("RLRUN_TEST", str(project.folder))


def nodes_that_run(project, program):
    found = (each for each in started_by(project) if program in " ".join(each.info["cmdline"]))
    return {each.info["environ"].get("NODE") for each in found}


@contextmanager
def running(project, *arguments):
    """Afterwards nothing that it started may be left."""
    with (project.folder / "output.txt").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "orchestrator", *map(str, arguments)],
            env=os.environ | {"RLRUN_TEST": str(project.folder), "OMP_NUM_THREADS": "1"},
            stdout=output,
            stderr=output,
        )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print((project.folder / "output.txt").read_text())
    eventually(lambda: not started_by(project))


def launching(project, *overrides, command="launch"):
    folder = project.folder / "run"
    return running(project, command, project.config, "--run-dir", folder, *flags(overrides))


def watch(process, look):
    """Its exit code, once it has ended or `look` has seen enough."""
    for _ in range(4 * DEADLINE_S):
        try:
            return None if look() else process.wait(0.25)
        except subprocess.TimeoutExpired:
            pass
    raise TimeoutError


@contextmanager
def held_in_step_2(project, *overrides):
    (project.folder / "rewards.py").write_text(HOLDING)
    (project.folder / "hold").touch()
    with launching(
        project, "training.steps=3", "training.checkpoint_every=1", *overrides
    ) as process:
        assert watch(process, (project.folder / "held").exists) is None
        yield process


def test_a_run_on_two_nodes_has_ranks_and_sandboxes_on_both(project, nodes):
    rows(project)
    seen = set()

    def look():
        for name in ("head", "second"):
            with suppress(psutil.Error):
                children = (child for actor in nodes.actors(name) for child in actor.children())
                seen.update((name, "sandbox") for child in children if child.name() == "bwrap")
        seen.update((name, "rank") for name in nodes_that_run(project, "training.ranks"))

    with launching(
        project, *on(nodes), *TWO_NODES, UNIT_TESTS, "rollout.max_staleness=1"
    ) as process:
        assert watch(process, look) == 0
    assert seen == {(name, role) for name in ("head", "second") for role in ("rank", "sandbox")}
    run = Run(project.folder / "run")
    assert {rollout["grade"]["status"] for rollout in run.rollouts("train")} == {"ok"}
    assert max(line["logprob_gap_max"] for line in run.metrics) < 1e-3
    assert nodes.groups_held() == 0


def test_sft_on_one_node_comes_before_rl_on_two(project, nodes):
    wide = "kind='rl', compute.nodes=2, topology={type='multi_node', cpu_trainers=2}"
    with launching(project, *on(nodes), staged(project, "kind='sft', DEMOS", wide)) as process:
        assert process.wait(DEADLINE_S) == 0
    run = Run(project.folder / "run")
    assert {line["stage"] for line in run.metrics} == {"sft", "rl"}
    assert len(list(run.path.glob("logs/trainer-node-*.log"))) == 2


def test_a_colocated_run_on_a_private_cluster(project):
    with launching(project, *RAY) as process:
        assert process.wait(DEADLINE_S) == 0
    assert [line["step"] for line in Run(project.folder / "run").metrics] == [1, 2]


def test_a_private_cluster_goes_with_a_killed_run(project):
    with held_in_step_2(project, *RAY) as process:
        (scratch,) = {each.info["environ"].get("RAY_TMPDIR") for each in started_by(project)} - {
            None
        }
        process.kill()
    assert not Path(scratch).exists()


def test_sigterm_saves_the_run_and_ray_says_nothing(project, nodes):
    with held_in_step_2(project, *on(nodes), *TWO_NODES, "training.checkpoint_every=9") as process:
        process.terminate()
        assert process.wait(60) == 143
        assert nodes_that_run(project, "orchestrator") <= {None}  # the reaper ends just after
    assert list((project.folder / "run").glob("checkpoints/rl/step-*1"))
    assert not re.search(
        "Traceback|worker.py|was lost", (project.folder / "output.txt").read_text()
    )


def test_a_killed_run_frees_its_place(project, nodes):
    with held_in_step_2(project, *on(nodes), *TWO_NODES) as process:
        assert nodes.groups_held() == 1
        process.kill()
    eventually(lambda: nodes.groups_held() == 0)


def test_a_lost_node_fails_the_run_and_a_resume_goes_on(project, nodes):
    run = Run(project.folder / "run")
    with held_in_step_2(project, *on(nodes), *TWO_NODES) as process:
        nodes.raylet("second").kill()
        eventually(lambda: not nodes_that_run(project, "training.ranks") - {"head"})
        (project.folder / "hold").unlink()
        assert process.wait(60) == 1
    said = (project.folder / "output.txt").read_text()
    (lost,) = set(re.findall(r"(Ray node \d) \S+ was lost", said))
    assert re.search(f"error: .*{lost}", said)
    assert "Traceback" not in said
    nodes.add("third")
    with running(project, "resume", run.path) as process:
        assert process.wait(DEADLINE_S) == 0
    assert [line["step"] for line in run.metrics] == [1, 2, 3]


def test_a_sweeps_trials_land_on_both_nodes(project, nodes):
    seen, sweep = set(), ("sweep.seeds=[0, 1, 2]", "topology.type=single_node_split")
    with launching(project, *on(nodes), *sweep, "compute.ray.wait_s=0", command="sweep") as process:
        assert watch(process, lambda: seen.update(nodes_that_run(project, "training.ranks"))) == 0
    assert seen == {"head", "second"}
    summaries = (project.folder / "run").glob("trials/*/summary.json")
    assert [json.loads(each.read_text())["status"] for each in summaries] == ["succeeded"] * 3
