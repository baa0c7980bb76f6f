"""How many trials run at once, and with which threads and GPUs."""

import pytest

from orchestrator.sweeps import slots
from orchestrator.sweeps.preparation import prepare_sweep

RATES = '[sweep.grid]\n"training.learning_rate" = [1e-5, 2e-5]\n'


SEARCH = '[sweep.search.ranges]\n"algorithm.kl_coef" = { low = 0.1, high = 0.9 }'


@pytest.mark.parametrize(
    ("gpus", "memory", "parallel", "expected"),
    [
        ([], 10**12, None, [(2, None)] * 3),
        ([], 2 * 10**9, None, [(4, None)] * 2),
        ([], 10**12, 1, [(8, None)]),
        (["5", "7"], 10**12, 3, [(4, "5"), (4, "7")]),
    ],
)
def test_trials_share_the_machine(sweep_config, monkeypatch, gpus, memory, parallel, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in (("thread_budget", 8), ("gpu_ids", gpus), ("memory_bytes", memory)):
        monkeypatch.setattr(slots, name, lambda value=value: value)
    planned = list(prepare_sweep(sweep_config(RATES), (), "plan").planned.values())
    found = slots.trial_slots(planned, 3, parallel)
    assert found == expected
    assert found[-1].environment["OMP_NUM_THREADS"] == str(expected[-1][0])
    assert not gpus or found[-1].environment["CUDA_VISIBLE_DEVICES"] == "7"


@pytest.mark.parametrize("executor", ["local", "slurm"])
@pytest.mark.extras
def test_parallel_limits_the_trials_at_once(sweep_config, monkeypatch, executor):
    for name, value in (("thread_budget", 8), ("gpu_ids", []), ("memory_bytes", 10**12)):
        monkeypatch.setattr(slots, name, lambda value=value: value)
    prepared = prepare_sweep(
        sweep_config(SEARCH), [f"compute.executor={executor}", "sweep.parallel=2"], "plan"
    )
    assert prepared.budget()["at_once"] == 2
