"""What each setting of a search and of its objective does, without running a sweep."""

import shutil

import pytest

from orchestrator.config.sweep import Objective
from orchestrator.reporting.comparison import ComparedRun
from orchestrator.reporting.history import objective_curve
from orchestrator.store.run_folder import RunFolder
from orchestrator.sweeps import slots
from orchestrator.sweeps.preparation import prepare_sweep
from orchestrator.sweeps.runner import plan_confirmation
from tests.configs import MINIMAL, model_folder, write
from tests.project import Project

SEARCH = '[sweep.search.ranges]\n"algorithm.kl_coef" = { low = 0.1, high = 0.9 }'


@pytest.fixture
def path(tmp_path):
    model_folder(tmp_path / "model", hidden_size=56, vocab_size=100, intermediate_size=8)
    return write(tmp_path / "c.toml", MINIMAL.replace("org/model", "./model"), SEARCH)


@pytest.mark.extras
def test_a_search_has_its_own_seed_length_and_random_start(path):
    def known(*settings):
        prepared = prepare_sweep(path, [f"sweep.search.{each}" for each in settings], "plan")
        return [prepared.plan(trial)[0].algorithm.kl_coef for trial in prepared.known_trials()]

    drawn = known("method=random", "trials=3", "random_trials=1")  # that last one only warns
    assert (len(drawn), known("random_trials=2")) == (3, drawn[:2])
    assert not set(known("seed=1", "random_trials=2")) & set(drawn)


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


@pytest.mark.parametrize("executor", ["local", "slurm"])
@pytest.mark.extras
def test_parallel_limits_the_trials_at_once(path, monkeypatch, executor):
    for name, value in (("cores", 8), ("gpu_ids", []), ("memory_bytes", 10**12)):
        monkeypatch.setattr(slots, name, lambda value=value: value)
    prepared = prepare_sweep(path, [f"compute.executor={executor}", "sweep.parallel=2"], "plan")
    assert prepared.budget()["at_once"] == 2
