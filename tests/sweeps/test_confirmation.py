"""What the objective measures, and the winner's second evaluation."""

import shutil

import pytest

from orchestrator.config.sweep import Objective
from orchestrator.reporting.comparison import ComparedRun
from orchestrator.reporting.history import objective_curve
from orchestrator.store.run_folder import RunFolder
from orchestrator.sweeps.runner import plan_confirmation
from tests.project import Project


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    """Its reward is 0.5. A further set, `other`, always gives 1."""
    project = Project(tmp_path_factory.mktemp("trial"), tiny_model)
    other = f"name='other', data='{project.folder}/train.jsonl', graders=[{{kind='length', max=9}}]"
    project.reward("return 0.5")
    settings = "training.steps=1", "environment.held_out=16", f"evaluation.sets=[{{{other}}}]"
    return RunFolder(project.run(*settings).path)


@pytest.mark.parametrize(
    ("settings", "value"), [({}, 0.5), ({"set": "other"}, 1), ({"metric": "improvement"}, 0)]
)
def test_the_objective_is_a_metric_on_a_set(run, settings, value):
    assert objective_curve(run, Objective(**settings))[1] == value


@pytest.mark.parametrize("confirm", [True, False])
def test_the_winner_is_measured_again_only_if_wanted(run, confirm):
    winner = ComparedRun("0.5", run, Objective(confirm=confirm))
    assert (plan_confirmation(winner, used=8) is not None) == confirm


def test_the_winner_of_a_copied_project_is_measured_by_the_copys_reward(run, tmp_path):
    copy = shutil.copytree(run.path.parent, tmp_path / "copy")
    config, _ = plan_confirmation(
        ComparedRun("a", RunFolder(copy / run.path.name), Objective()), used=8
    )
    assert config.environment[0].graders[0].function == f"{copy}/rewards.py:score"
