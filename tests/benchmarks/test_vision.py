"""That `make bench-vision` runs and judges rightly. No time is judged here."""

import re
import sys

import pytest

from tests import tiny_vision
from tests.benchmarks.speed.isolation import MeasurementError
from tests.benchmarks.speed.training import Steps
from tests.benchmarks.vision import __main__ as bench


def steps(seconds, prompt=(1,), tokens=10):
    return Steps([99, seconds], [[(prompt, [2] * tokens)]] * 2, 10**9)


def test_the_floor_is_judged_only_on_the_same_work():
    assert bench.is_met(steps(1), steps(3))
    assert not bench.is_met(steps(1), steps(2.9))
    with pytest.raises(MeasurementError, match="different prompts"):
        bench.is_met(steps(1), steps(9, prompt=(1, 1)))
    with pytest.raises(MeasurementError, match="different numbers of tokens"):
        bench.is_met(steps(1), steps(9, tokens=20))


@pytest.mark.soak
def test_both_sides_run_on_a_tiny_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bench, "call", lambda function, *given: (function(*given), 10**9))
    sizes = ["--group-size", "4", "--new-tokens", "4", "--steps", "2"]
    monkeypatch.setattr(sys, "argv", ["bench", "--model", str(tiny_vision.save(tmp_path)), *sizes])
    assert bench.main() in (0, 1)
    output = capsys.readouterr().out
    assert re.search(r"TRL \(.* 16 tiles encoded in a step\)", output)
    assert re.search(r"speed: .*: (met|MISSED)", output)
