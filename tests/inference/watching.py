"""Ways to see what an engine computed, and whether it was right."""

import asyncio
import random

import pytest
import torch

from orchestrator.inference.engine import SamplingParams
from orchestrator.records import ModelInput
from tests import tiny


def tokens(count, seed=0):
    return random.Random(seed).choices(range(len(tiny.SPECIAL), len(tiny.VOCABULARY)), k=count)


def greedy(max_new_tokens):
    return SamplingParams(max_new_tokens, temperature=0)


def passes_of(model, argument="input_ids"):
    """A list that gains the shape of this argument at each forward pass. The fused path reads
    one flat row."""
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, args: shapes.append((1, len(args[0]))) if args[0].ndim == 1 else None
    )
    model.register_forward_pre_hook(
        lambda _, args, kwargs: shapes.append(tuple(kwargs[argument].shape)), with_kwargs=True
    )
    return shapes


@torch.no_grad()
def assert_exact(model, prompt, reply):
    plain = tiny.plain_logprobs(model, prompt, reply.token_ids)
    assert reply.logprobs == pytest.approx(plain.tolist(), abs=1e-4)


async def started(engine, prompt, params, cache=None):
    """A request's task, once it has its first token."""
    heard = asyncio.Event()
    task = asyncio.create_task(
        engine.sample(ModelInput.from_tokens(prompt), params, "", cache, lambda _: heard.set())
    )
    await heard.wait()
    return task
