"""What the probe advises when the trainer of a real model fills its GPU."""

import json
from types import SimpleNamespace

import pytest

from orchestrator.probe.memory import check_memory, report_out_of_memory
from orchestrator.probe.stage import StageProbe
from orchestrator.training.peak_memory import PeakMemory
from orchestrator.validation.runner import plan_or_raise, validate_config
from tests.configs import write
from tests.gpu.shapes import SHAPES

GB = 10**9
CONFIG = """
    model = { base = "./model" }
    environment = { kind = "arithmetic" }
    compute = { gpu_count = 1, gpu_type = "L4" }
    rollout = { max_new_tokens = 4096 }
"""


@pytest.fixture
def stage_with(tmp_path):
    write(tmp_path / "model" / "config.json", json.dumps(SHAPES["qwen3-0.6b"]))
    file = write(tmp_path / "config.toml", CONFIG)

    def make(settings=None, has_own_hardware=True):
        overrides = [f"{key}={json.dumps(value)}" for key, value in (settings or {}).items()]
        validated = validate_config(file, overrides, "plan")
        config, plan = plan_or_raise(validated)
        (job,) = plan.training_jobs
        resources = SimpleNamespace(resolved=config.stage_named(job.stage))
        inputs = validated.plan_inputs.for_stage(job.stage)
        return StageProbe(job, resources, True, has_own_hardware, inputs)

    return make


@pytest.mark.parametrize(("peak", "kinds"), [(20, []), (23, ["low_memory"])])
def test_memory_that_is_nearly_full_is_a_warning(stage_with, peak, kinds):
    stage = stage_with()
    check_memory(stage, PeakMemory(peak * GB, 24 * GB))
    assert [each.kind for each in stage.findings] == kinds
    assert not stage.stops


def test_the_remedy_lowers_the_trainers_memory(stage_with):
    def planned(settings=None):
        return check_memory(stage_with(settings), PeakMemory(GB, None))["planned_memory_bytes"]

    stage = stage_with()
    report_out_of_memory(stage, "training")
    (finding,) = stage.findings
    assert finding.suggested
    assert all(key.startswith("training.") for key in finding.suggested)
    assert planned(finding.suggested) < planned()


def test_a_machine_that_only_stands_in_gives_no_finding(stage_with):
    stage = stage_with(has_own_hardware=False)
    check_memory(stage, PeakMemory(24 * GB, 24 * GB))
    report_out_of_memory(stage, "training")
    assert not stage.findings
    assert stage.not_probed
