"""A run may go on elsewhere, and leaves no published weights behind."""

import pytest

from orchestrator.errors import InputError
from orchestrator.launch.resume_compatibility import check_resume_changes
from orchestrator.launch.run import new_run
from orchestrator.validation.runner import plan_or_raise, validate_config
from tests import killing

SPLIT = "topology.type=single_node_split"


def review(project, before, after):
    config, plan = plan_or_raise(validate_config(project.config, before, "launch"))
    moved, _ = plan_or_raise(validate_config(project.config, [*before, *after], "launch"))
    with new_run(config, project.config, plan, project.folder / "run") as run:
        return check_resume_changes(moved, run.folder, {}, force=False)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([], [SPLIT, "topology.cpu_trainers=3", "topology.cpu_replicas=2"]),
        (
            [],
            [
                "compute.executor=slurm",
                "compute.slurm.directives=['--qos=low']",
                "compute.gpu_count=2",
            ],
        ),
        (
            [SPLIT],
            [
                "compute.executor=ray",
                "compute.ray.address=auto",
                "compute.nodes=2",
                "topology.type=multi_node",
            ],
        ),
        (["stages=[{kind='rl'}]"], ["stages.0.compute.gpu_count=4"]),
    ],
)
def test_a_move_needs_no_force(project, before, after):
    assert review(project, before, after).lines


@pytest.mark.parametrize(
    "change", ["rollout.max_staleness=1", "topology.engine=vllm", "tags.nodes=2"]
)
def test_what_changes_the_samples_does(project, change):
    with pytest.raises(InputError, match="--force"):
        review(project, [SPLIT], [change])


@pytest.mark.parametrize(("end", "code"), [("pass", 0), ("os.kill(os.getpid(), 9)", -9)])
def test_published_weights_go_with_the_process(project, end, code):
    path = project.folder / "run"
    project.reward(f"import os\nos.makedirs('{path}/published/1', exist_ok=True)\n{end}\nreturn 0")
    assert (
        killing.finish(killing.start(project, "launch", project.config, "--run-dir", path)) == code
    )
    killing.wait_until(lambda: not (path / "published").exists())
