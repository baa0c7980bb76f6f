"""That `make bench` runs and counts rightly. No time is judged here."""

import operator
import re
import signal
import sys
from contextlib import contextmanager

import pytest

from orchestrator.runtime.hardware import usable_cpu_count
from tests import tiny
from tests.benchmarks.speed import __main__ as bench
from tests.benchmarks.speed import arithmetic, isolation, rows, training
from tests.benchmarks.speed.arithmetic import Costs
from tests.benchmarks.speed.contention import busy_processes
from tests.benchmarks.speed.workload import Workload, conversations, token_ids

WORKLOAD = Workload("tiny", "cpu", prompts=4, group_size=8, new_tokens=32, steps=2, prompt_tokens=(310, 320))  # fmt: skip


def test_prompts_have_their_lengths_and_share_only_the_templates_opening():
    tokenizer = tiny.tokenizer()
    prompts = [token_ids(tokenizer, each) for each in conversations(WORKLOAD, tokenizer)]
    assert [len(each) for each in prompts] == [310, 313, 317, 320]
    assert [len({tuple(each[:n]) for each in prompts}) for n in (2, 3)] == [1, 4]


@pytest.mark.parametrize(
    ("costs", "count"),
    [(Costs(1, 0, 0), 5), (Costs(0, 1, 0), 1 + 2 + 3 + 3 + 2), (Costs(0, 0, 1), 4)],
)
def test_useful_arithmetic_counts_each_prefix_once(costs, count):
    rollouts = [([1, 2], [3, 4]), ([1, 2], [3, 5]), ([1, 2], [6, 7]), ([1, 8], [9])]
    assert costs.of_step(rollouts) == 4 * count


def test_a_measurement_has_its_own_process_and_its_failure_is_told():
    result, peak_bytes = isolation.call(operator.attrgetter("rollouts"), WORKLOAD)
    assert result == 32
    assert peak_bytes > 10**6
    with pytest.raises(isolation.MeasurementError, match="has no attribute 'nothing'"):
        isolation.call(operator.attrgetter("nothing"), WORKLOAD)


def test_the_busy_row_compares_the_right_runs_and_ends_its_processes(monkeypatch, capsys):
    started = []

    @contextmanager
    def noted(count):
        with busy_processes(count) as processes:
            started.extend(processes)
            yield

    def steps(workload):
        is_busy = any(each.poll() is None for each in started)
        seconds = 26 if is_busy else 20 if workload.long_spin else 10
        return training.Steps([99, seconds], [[([1], [2])]] * 2, 10**9)

    answers = iter([Costs(1, 1, 1), ("a CPU", {"torch.mm": 1.0})])
    monkeypatch.setattr(rows, "call", lambda *_: (next(answers), 0))
    monkeypatch.setattr(rows, "busy_processes", noted)
    monkeypatch.setattr(training, "rlrun_steps", steps)
    monkeypatch.setattr(sys, "argv", ["bench", "--rows", "busy"])
    assert bench.main() == 1
    assert re.findall(r"(\d+)%, at most \d+%: (\w+)", capsys.readouterr().out) == [
        ("260", "MISSED"),
        ("50", "met"),
    ]
    assert [each.returncode for each in started] == [-signal.SIGKILL] * usable_cpu_count()


@pytest.mark.soak
def test_every_row_runs_on_a_tiny_model(tmp_path, monkeypatch, capsys):
    for module in (rows, training):  # spares a dozen imports of torch; the launches stay real
        monkeypatch.setattr(module, "call", lambda function, *given: (function(*given), 10**9))
    monkeypatch.setattr(arithmetic, "PEAK_SIZES", {"cpu": [64]})
    model = tiny.save(tmp_path, max_position_embeddings=1024)
    sizes = "--prompts 2 --group-size 2 --new-tokens 4 --steps 2 --lengths short --tune --rows"
    chosen = [row for row in bench.ROWS if row != "busy"]  # which would slow the tests beside it
    monkeypatch.setattr(sys, "argv", ["bench", "--model", str(model), *sizes.split(), *chosen])
    assert bench.main() in (0, 1)
    output = capsys.readouterr().out
    assert len(re.findall(r": (met|MISSED)\n", output)) == 2 + 1 + 1 + 5
    assert len(re.findall(r"TRL \(.*of the peak", output)) == 3 + 2
