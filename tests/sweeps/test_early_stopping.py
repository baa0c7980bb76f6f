"""The median stopping rule, and the curves that it reads."""

from orchestrator.config.sweep import EarlyStopping, Objective
from orchestrator.store.run_folder import RunFolder
from orchestrator.sweeps import early_stopping
from orchestrator.sweeps.early_stopping import losing_step


def test_a_trial_is_losing_when_it_is_behind_the_median_of_enough_others():
    rule, others = (
        EarlyStopping(min_trials=2, after_steps=2),
        [{0: 9, 1: 9, 2: 5}, {0: 9, 1: 9, 2: 7}],
    )
    assert losing_step({0: 0, 1: 0}, others, rule) is None
    assert losing_step({2: 5.9, 3: 9}, others, rule) == 2
    assert losing_step({2: 6}, others, rule) is None
    assert losing_step({2: 0}, others[:1], rule) is None


def test_a_poll_reads_a_run_only_when_its_results_have_changed(tmp_path, monkeypatch):
    reads = []
    monkeypatch.setattr(
        early_stopping, "objective_curve", lambda *_: reads.append(1) or {1: len(reads)}
    )
    reader, folder = early_stopping.CurveReader(Objective()), RunFolder(tmp_path)
    assert reader.poll(folder) == reader.poll(folder) == {1: 1}
    for count, step in enumerate((1, 2), start=2):
        folder.results.add_evaluation({"set": "a", "stage": "rl", "step": step}, [])
        assert reader.poll(folder) == reader.poll(folder) == {1: count}
    folder.results.add_step({"stage": "sft", "step": 1, "validation_loss": 1.0})
    assert reader.poll(folder) == {1: 4}
