"""The phases of a step, on a clock that the test moves, and its profile."""

import gzip
import json

import pytest
import torch

from orchestrator.models import profiling
from orchestrator.models.profiling import Stopwatch
from tests.staged_runs import outcome, staged

TRAINING = ("scoring", "forward", "backward", "optimizer", "publishing")


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = queued = 0

        def perf_counter(self):
            return self.now

        def synchronize(self, _):
            self.now, self.queued = self.now + self.queued, 0

    monkeypatch.setattr(profiling, "time", own := Clock())
    monkeypatch.setattr(torch.cuda, "synchronize", own.synchronize)
    return own


def test_overlapping_requests_count_once_and_a_reset_forgets(clock):
    watch = Stopwatch(torch.device("cpu"))
    first, second = watch.phase("generating"), watch.phase("generating")
    for action in (
        first.__enter__,
        second.__enter__,
        lambda: first.__exit__(None, None, None),
        lambda: second.__exit__(None, None, None),
    ):
        clock.now += 1
        action()
    assert watch.metrics("generating", "scoring") == {
        "generating_seconds": 3,
        "scoring_seconds": 0,
        "step_seconds": 4,
    }
    watch.reset()
    assert not any(watch.metrics("generating").values())


@pytest.mark.parametrize(("device", "seconds"), [("cuda", 2), ("cpu", 0)])
def test_work_queued_on_a_gpu_counts_for_the_phase_that_queued_it(clock, device, seconds):
    watch = Stopwatch(torch.device(device))
    clock.queued = 5
    with watch.phase("forward"):
        clock.queued += 2
    assert watch.metrics("forward")["forward_seconds"] == seconds


def test_phases_lie_within_their_step_and_a_profile_changes_nothing(project):
    settings = staged(project, "kind='sft', DEMOS", "kind='rl'"), "algorithm.kl_coef=0.1"
    plain, run = project.run(*settings), project.run(*settings, "training.profile_step=2")
    assert outcome(run) == outcome(plain)
    assert run.record["threads"] == torch.get_num_threads()
    assert not list(plain.path.glob("logs/profile*"))

    sft, rl = ({k.removesuffix("_seconds"): v for k, v in run.metrics[n].items()} for n in (0, -1))
    assert 0 < sft["forward"] + sft["backward"] + sft["optimizer"] < sft["step"]
    assert all(rl[phase] > 0 for phase in TRAINING)
    assert sum(rl[phase] for phase in TRAINING) < rl["training"]
    assert 0 < rl["generating"] < rl["sampling"] < rl["step"] - rl["training"]
    page = (run.path / "report.html").read_text()
    assert all(each in page for each in ("sft: backward", "rl: environments and graders"))

    for stage, phases in (("sft", {"backward"}), ("rl", {"generating", *TRAINING})):
        folder = run.path / "logs" / f"profile-{stage}-2"
        assert "aten::" in (folder / "operators.txt").read_text()
        trace = json.loads(gzip.decompress((folder / "trace.json.gz").read_bytes()))
        assert phases <= {event.get("name") for event in trace["traceEvents"]}


def test_a_resume_may_ask_for_a_profile_and_outlives_its_failure(project, monkeypatch):
    def fail(*_):
        raise OSError("no room")

    run = project.run()
    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", fail)
    run.resume("--set", "training.steps=3", "--set", "training.profile_step=3")
    assert "the profile of step 3 could not be written" in (run.path / "logs/run.log").read_text()
    assert len(run.metrics) == 3
