from orchestrator.config.sweep import Objective
from orchestrator.store.run_folder import RunFolder
from orchestrator.sweeps import early_stopping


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
