"""Counts how often the host really waits for the GPU, by the line that makes it wait."""

import asyncio
import warnings
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import torch

from orchestrator.inference.engine import SamplingParams
from tests import tiny
from tests.gpu.check.setup import LORA, Setup, update

WAIT = "called a synchronizing CUDA operation"
MOST_IN_AN_UPDATE = MOST_FOR_A_TOKEN = 1


def count(context):
    with Setup(context) as setup:
        if setup.is_gpu:
            seen = _waits(setup, lambda: torch.ones(1, device=setup.device).item()).total()
            context.require(seen == 1, f"one read of a number counted as {seen} waits")
        passes = {"micro_batch_tokens": max(setup.sizes.prompt_tokens)}
        cases = {
            "all weights": setup.spec("qwen3-shallow", {}, passes),
            "all weights, offloaded": setup.spec("qwen3-shallow", {}, passes | {"offload_optimizer": True}),
            "LoRA": setup.spec("qwen3-shallow", {"lora": LORA}, passes | {"gradient_checkpointing": True}),
        }  # fmt: skip
        for name, spec in cases.items():
            with context.part(name):
                _in_an_update(setup, name, setup.trainer(spec))
        with context.part("decoding"):
            _in_decoding(setup, setup.engine(setup.model(cases["all weights"])))


def _in_an_update(setup, name, trainer):
    data = setup.groups(setup.sizes.prompt_tokens, setup.sizes.reply_tokens)
    update(trainer, data)  # the first one has the self-checks
    for call, work in {
        f"{name}, updating": lambda: update(trainer, data),
        f"{name}, scoring": lambda: asyncio.run(trainer.forward(data)),
    }.items():
        waits = _waits(setup, work)
        setup.context.record(call, {"waits": waits.total(), "lines": waits})
        setup.context.require(waits.total() <= MOST_IN_AN_UPDATE, f"{call}: {waits.total()} waits")


def _in_decoding(setup, engine):
    """Two lengths are compared, so that the waits at a batch's start and end do not count."""

    def waits_for(tokens):
        requests = [(setup.tokens(10), SamplingParams(tokens, seed=row)) for row in range(8)]
        return _waits(setup, lambda: tiny.sample_together(engine, requests))

    tokens = setup.sizes.decoding_tokens // 4
    _, short, long = map(waits_for, (2 * tokens, tokens, 2 * tokens))
    each = (long.total() - short.total()) / tokens
    setup.context.record("decoding", {"waits_per_token": each, "lines": long})
    setup.context.require(each <= MOST_FOR_A_TOKEN, f"decoding has {each:.2f} waits for each token")


def _waits(setup, work):
    with warnings.catch_warnings(record=True) as caught, ExitStack() as stack:
        warnings.simplefilter("always")
        # The debug mode misses a wait for the whole device, or for an event.
        for owner in (torch.cuda, torch.cuda.Event):
            stack.enter_context(patch.object(owner, "synchronize", _warning(owner.synchronize)))
        if setup.is_gpu:
            torch.cuda.set_sync_debug_mode("warn")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        work()
    waits = (each for each in caught if WAIT in str(each.message))
    return Counter(f"{Path(*Path(each.filename).parts[-2:])}:{each.lineno}" for each in waits)


def _warning(synchronize):
    def counted(*arguments, **keywords):
        warnings.warn(WAIT, stacklevel=2)
        return synchronize(*arguments, **keywords)

    return counted
