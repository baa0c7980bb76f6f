import pytest

from orchestrator.probe.detectable_gain import smallest_gain
from orchestrator.reporting.confidence_intervals import paired_interval
from tests.probe.probing import probe
from tests.project import write_lines


@pytest.mark.parametrize("tasks", [16, 128, 1000])
@pytest.mark.parametrize("share", [0, 0.05])
def test_the_gain_is_the_least_whose_interval_is_above_zero(tasks, share):
    lost = int(share * tasks)

    def is_clear(gained):
        before = [1] * lost + [0] * (tasks - lost)
        after = [0] * lost + [1] * (lost + gained) + [0] * (tasks - 2 * lost - gained)
        return paired_interval(before, after)[0] > 0

    gained = round(smallest_gain(tasks, lost=share) * tasks)
    assert is_clear(gained)
    assert not is_clear(gained - 1)


def test_more_samples_help_and_more_sets_hinder():
    assert smallest_gain(64, samples=4) < smallest_gain(64) < smallest_gain(64, goals=8)
    assert smallest_gain(1) is None


def test_a_small_evaluation_warns_and_is_mended(project):
    found = probe(project.config, "environment.held_out=4", "evaluation.instances=4")
    assert "small_evaluation" in found.kinds - found.faults
    suggested = found.finding("small_evaluation")["suggested"]
    mended = probe(project.config, *(f"{key}={value}" for key, value in suggested.items()))
    assert mended["evaluations"][0]["tasks"] == 50
    assert "small_evaluation" not in mended.kinds


@pytest.mark.soak
def test_tasks_that_are_trained_on_cannot_show_a_gain(project):
    copy = project.folder / "copy.jsonl"
    copy.write_text((project.folder / "train.jsonl").read_text())
    (figures,) = probe(project.config, f"environment.eval='{copy}'")["evaluations"]
    assert (figures["tasks"], figures["smallest_gain"]) == (0, None)


@pytest.mark.soak
def test_dpo_is_judged_by_its_held_out_pairs(project):
    pairs = ({"prompt": str(n), "chosen": "x", "rejected": "y"} for n in range(200))
    data = write_lines(project.folder / "pairs.jsonl", pairs)
    stages = f"stages=[{{kind='dpo', data='{data}', validation_rows=6}}]"
    found = probe(project.config, "environment=", "rollout=", "evaluation=", stages)
    assert (found.samples, found["evaluations"][0]["tasks"]) == ([], 6)
    assert found.finding("small_evaluation")["suggested"] == {"stages.0.validation_rows": 50}
