"""That the checks notice what they are for. A soak test runs all of them."""

import pkgutil
from dataclasses import replace

import pytest
import torch

from orchestrator.inference.engine import Sample, SamplingParams
from orchestrator.models import self_check
from tests import tiny
from tests.gpu.check.__main__ import CHECKS, MACHINE, TUNING
from tests.gpu.check.agreement import TEMPERATURE, compare_turns, plain_logprobs
from tests.gpu.check.context import Context
from tests.gpu.check.setup import Setup


@pytest.fixture
def context(tmp_path):
    context = Context("check", str(tmp_path), rehearsal=True)
    context.folder.mkdir()
    return context


def test_every_check_can_be_imported():
    assert all(
        callable(pkgutil.resolve_name(check.function)) for check in (MACHINE, *CHECKS, *TUNING)
    )


def test_a_fast_path_that_steps_aside_fails_the_check(context, monkeypatch):
    monkeypatch.setattr(self_check, "outcomes", {})
    with Setup(context):
        one = torch.ones(1)
        self_check.passes_self_check("a kernel", lambda: [-one], lambda: [one], torch.float32)
    (failure,) = context.failures
    assert failure.startswith("a kernel is turned off")
    assert "differ" in context.figures["self_checks"]["a kernel"]


@torch.no_grad()
def test_one_wrong_logprob_or_a_wrong_distribution_fails_the_comparison(context):
    setup, model, prompt = Setup(context), tiny.model("qwen3"), tiny.PROMPTS[0]

    def sampled(temperature):
        requests = [(prompt, SamplingParams(20, temperature, seed=row)) for row in range(8)]
        return tiny.sample_together(setup.engine(model), requests)

    def failures(replies):
        context.failures.clear()
        compare_turns(setup, "case", [(prompt, reply) for reply in replies], model, model)
        return " ".join(context.failures)

    def with_right_logprobs(ids):
        return Sample(ids, plain_logprobs(model, prompt, ids, TEMPERATURE)[0].tolist(), "length", 0)

    first, *others = sampled(TEMPERATURE)
    assert failures([first, *others]) == ""
    wrong = replace(first, logprobs=[first.logprobs[0] + 0.01, *first.logprobs[1:]])
    assert "the logprobs' max has an error of 0.01" in failures([wrong, *others])
    assert "z-score" in failures(with_right_logprobs(reply.token_ids) for reply in sampled(100))
