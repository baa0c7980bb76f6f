"""The probe's trial update: its learning rate, its memory and its time."""

import asyncio
import math
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from orchestrator.config.training import TrainingConfig
from orchestrator.probe.learning_rate import (
    RateSearch,
    Shift,
    check_learning_rate,
    schedule_factors,
)
from orchestrator.probe.run import probe
from orchestrator.progress import Progress
from orchestrator.training.worker import Worker
from tests import tiny
from tests.marks import soak
from tests.project import write_lines
from tests.staged_runs import LORA, staged
from tests.teachers import save_teacher

RATE = "training.learning_rate"
OWN_KINDS = ("rate_too_high", "rate_too_low", "out_of_memory", "low_memory")


def probed(project, *overrides):
    result = probe(project.config, overrides, Progress())
    return SimpleNamespace(
        findings={f["kind"]: f for f in result["findings"] if f["kind"] in OWN_KINDS},
        trials=[stage["trial"] for stage in result["stages"] if "trial" in stage],
        left_out=" ".join(result["not_probed"]),
        suggested=result["suggested"],
    )


def pairs(project):
    rows = [{"prompt": f"{n} x", "chosen": "x", "rejected": f"y{n}"} for n in range(40)]
    return write_lines(project.folder / "pairs.jsonl", rows)


@pytest.mark.parametrize("overrides", [(f"{RATE}=3e-4",), LORA], ids=["full", "lora"])
@pytest.mark.soak
def test_a_real_step_moves_the_policy_by_the_kl_of_the_trial(project, overrides):
    from peft import PeftModel

    overrides = (*overrides, "training.steps=1", "rollout.prompts_per_step=6")
    (trial,) = probed(project, *overrides).trials
    run = project.run(*overrides)
    before, folder = tiny.model(), run.path / "model"
    is_adapter = (folder / "adapter_config.json").exists()
    after = (
        PeftModel.from_pretrained(tiny.model(), folder)
        if is_adapter
        else type(before).from_pretrained(folder)
    )
    kls = []
    for rollout in run.rollouts("eval"):
        prompt = rollout["segments"][0]["prompt_token_ids"]
        with torch.no_grad():
            p, q = (m(torch.tensor([prompt])).logits[0, -1].log_softmax(0) for m in (before, after))
        kls.append(float(p.exp() @ (p - q)))
    assert trial["kl"] / 3 < sum(kls) / len(kls) < 3 * trial["kl"]


@pytest.mark.parametrize(
    ("rate", "kind", "stops"),
    [
        (3.0, "rate_too_high", True),
        soak(1e30, "rate_too_high", True),
        (1e-9, "rate_too_low", True),
        soak(0, "rate_too_low", True),
        soak(1e-6, "rate_too_low", False),
    ],
)
def test_a_rate_that_is_far_off_is_a_finding(project, rate, kind, stops):
    result = probed(project, f"{RATE}={rate}")
    assert {name: each["stops"] for name, each in result.findings.items()} == {kind: stops}
    assert RATE not in result.suggested


@pytest.mark.parametrize(
    ("sweep", "stops"), [("seeds=[0, 1]", True), (f"grid={{'{RATE}'=[3.0, 1e-3]}}", False)]
)
@pytest.mark.soak
def test_one_rate_does_not_stop_a_sweep_over_rates(project, sweep, stops):
    rate = [f"{RATE}=3"] * stops
    assert probed(project, *rate, f"sweep={{{sweep}}}").findings["rate_too_high"]["stops"] is stops


@pytest.mark.soak
def test_small_steps_add_up_in_a_long_run(project):
    assert "rate_too_low" in probed(project, f"{RATE}=5e-6").findings
    result = probed(project, f"{RATE}=5e-6", "training.steps=4000")
    assert not result.findings
    (long,) = result.trials
    assert long["stage_seconds"] == pytest.approx(4000 * long["step_seconds"])
    assert long["step_seconds"] == long["sampling_seconds"] + long["update_seconds"]
    assert 0 < long["peak_memory_bytes"] < long["memory_bytes"]


def test_after_a_warm_up_no_step_is_as_large_as_a_first_one():
    constant = schedule_factors(TrainingConfig(steps=9, schedule="constant"))
    assert constant == pytest.approx((9, 9, 1))
    warmed_up = schedule_factors(TrainingConfig(steps=300_000, warmup_steps=100))
    assert warmed_up == pytest.approx((150_000, 100_000, math.sqrt(0.1 / 1.9)), rel=0.01)


@pytest.mark.parametrize(
    ("rate", "steps", "is_sampled", "warns"),
    [
        (1e-6, 12, True, True),
        (1e-5, 12, True, False),
        (1e-6, 200, True, False),
        (1e-6, 12, False, False),
    ],
)
def test_a_run_that_is_too_short_for_its_rate_gets_a_warning(rate, steps, is_sampled, warns):
    class SmolLm(RateSearch):
        async def shift(self, rate):
            return Shift(2e-4 * (rate / 1e-6) ** 2, 0)

    stage = Mock()
    stage.resources.stage.samples_rollouts = is_sampled
    training = TrainingConfig(learning_rate=rate, steps=steps)
    asyncio.run(check_learning_rate(stage, SmolLm(None, [], 1, 1), training))
    assert stage.report.called is warns
    if warns:
        kind, _, evidence, advice = stage.report.call_args.args
        assert (kind, stage.report.call_args.kwargs.get("stops", False)) == ("rate_too_low", False)
        assert "12 steps would move it by only 0.008" in evidence
        assert f"raise {RATE} tenfold" in advice


@pytest.mark.parametrize(
    ("kl_at", "expected"),
    [
        (lambda rate: (rate / 1e-3) ** 2, 1e-4),
        (lambda rate: min((rate / 1e-7) ** 2, 50), 1e-8),
        (lambda rate: 1e-9 if rate < 2e-4 else math.inf, 2e-4),
        (lambda rate: 0.0, None),
    ],
    ids=["square", "saturated", "cliff", "unmoved"],
)
def test_the_search_finds_the_rate_on_any_curve(kl_at, expected):
    class Curve(RateSearch):
        async def shift(self, rate):
            return Shift(kl_at(rate), 0)

    found = asyncio.run(Curve(None, [], 1, 1).rate_for(0.01, 1e-5))
    assert found == (expected and pytest.approx(expected, rel=0.5))


@pytest.mark.soak
def test_a_batch_without_signal_says_nothing(project):
    project.reward("return 0.0")
    result = probed(project, f"{RATE}=3", "algorithm.kl_coef=0.1")
    assert not result.trials
    assert not result.findings
    assert "no group gave signal" in result.left_out


@pytest.mark.parametrize(
    "override",
    [
        soak("algorithm={name='ppo', critic={warmup_steps=1}}"),
        soak("algorithm={name='gspo', kl_coef=0.1}"),
        soak("algorithm.name='dapo'"),
        soak("stages=[{kind='distill', teacher='TEACHER'}]"),
        "stages=[{kind='dpo', data='PAIRS'}]",
    ],
)
def test_each_method_takes_its_own_step(project, override):
    override = override.replace("TEACHER", str(save_teacher(project.folder / "teacher")))
    result = probed(project, override.replace("PAIRS", str(pairs(project))), f"{RATE}=3")
    assert result.findings["rate_too_high"]["stops"]
    assert result.trials[0]["kl"] > 2


@pytest.mark.soak
def test_only_a_stage_with_its_own_weights_has_its_rate_judged(project):
    sft = "kind='sft', DEMOS, training={learning_rate=3}"
    result = probed(project, staged(project, sft, "kind='rl', training={learning_rate=3}"))
    assert result.findings["rate_too_high"]["stage"] == "sft"
    assert ["kl" in each for each in result.trials] == [True, False]
    assert "weights that an earlier one will train" in result.left_out


@pytest.mark.soak
def test_a_reward_model_gets_its_time_and_no_rate(project):
    result = probed(project, f"stages=[{{kind='reward_model', data='{pairs(project)}'}}]")
    assert result.trials[0]["step_seconds"] > 0
    assert "kl" not in result.trials[0]
    assert "gives scores, and no probabilities" in result.left_out


def test_running_out_of_memory_stops_the_run(project, monkeypatch):
    def update(*_):
        raise MemoryError

    monkeypatch.setattr(Worker, "update", update)
    finding = probed(project).findings["out_of_memory"]
    assert finding["stops"]
    assert "while training" in finding["evidence"]


@pytest.mark.soak
@pytest.mark.parametrize("overrides", [(), LORA], ids=["sharded", "lora"])
def test_two_ranks_find_what_one_process_does(project, overrides):
    (alone,) = probed(project, *overrides).trials
    split = "topology={type='single_node_split', cpu_trainers=2}"
    (ranks,) = probed(project, *overrides, split).trials
    assert ranks["kl"] == pytest.approx(alone["kl"], rel=0.01)
    assert ranks["peak_memory_bytes"] > alone["peak_memory_bytes"]
