"""Times the alternatives to rlrun's defaults. These checks run only when they are named."""

import asyncio
from contextlib import nullcontext
from unittest.mock import patch

from orchestrator.inference.builtin import compilation, gpu_memory
from orchestrator.models.fused import transformer
from orchestrator.models.pass_memory import HEAD_CHUNK_ELEMENTS
from tests.gpu.check.setup import Setup, update
from tests.gpu.check.speed import decoding_times, sample_groups


def trainer(context):
    """On a quarter of the timed step's rollouts."""
    with Setup(context) as setup:
        prompts, group_size, reply = setup.sizes.step
        data = setup.groups([50] * max(1, prompts // 4), [reply] * group_size)
        sizes = [setup.sizes.long_sequence // share for share in (8, 4, 2, 1)]
        cases = {
            "default": ({}, nullcontext()),
            **{f"passes of {n}": ({"micro_batch_tokens": n}, nullcontext()) for n in (*sizes, 2 * sizes[-1])},
            **{f"2**{n} logits at a time": ({}, patch.dict(HEAD_CHUNK_ELEMENTS, gpu=2**n)) for n in (25, 27, 28)},
            "masked attention": ({}, patch.object(transformer, "has_varlen_attention", lambda *_: False)),
            "offloaded optimizer": ({"offload_optimizer": True}, nullcontext()),
        }  # fmt: skip
        for name, (training, change) in cases.items():
            with context.part(name), change:
                setup.free()
                _time_update(setup, name, setup.spec("qwen3", training=training), data)


def _time_update(setup, name, spec, data):
    trained = setup.trainer(spec)
    _, seconds = (setup.seconds(lambda: update(trained, data)) for _ in range(2))
    tokens = sum(datum.token_count for datum in data)
    setup.context.record(name, {"trained_tokens_per_second": tokens / seconds})


def decoding(context):
    with Setup(context) as setup:
        model = setup.model(setup.spec("qwen3"))
        for rows in setup.sizes.decoding_rows:
            cases = {
                "default": ({}, nullcontext()),
                "top_p 0.9": ({"top_p": 0.9}, nullcontext()),
                "no CUDA graphs": ({}, patch.object(compilation, "GRAPHED_ON", ())),
                "not compiled": ({}, patch.object(compilation, "COMPILED_ON", ())),
                "2**26 logits at a time": ({}, patch.object(gpu_memory, "SAMPLED_LOGITS", 2**26)),
            }
            for case, (params, change) in cases.items():
                with context.part(name := f"{rows} rows, {case}"), change:
                    _time_decoding(setup, name, setup.engine(model, rows), rows, params)


def _time_decoding(setup, name, engine, rows, params):
    figures = decoding_times(setup, engine, rows, **params)
    asyncio.run(engine.sleep())
    asyncio.run(engine.wake())
    # This allocates the cache and captures a graph, as the start of every step does.
    figures["waking_seconds"] = setup.seconds(lambda: sample_groups(setup, engine, rows, 8, 4))
    asyncio.run(engine.sleep())
    setup.context.record(name, figures)
