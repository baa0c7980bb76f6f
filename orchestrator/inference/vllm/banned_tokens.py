"""Keeps a model's vision tokens out of the replies that vLLM samples.

vLLM normalises its logprobs after a bias, while the trainer's are over the whole vocabulary. So a
banned token ends the request instead, and is drawn again. That gives the same distribution as a
mask, and leaves the logprobs as they are."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any

from orchestrator.errors import RunError
from orchestrator.inference.engine import Sample, SamplingParams
from orchestrator.records import ModelInput
from orchestrator.seeding import derive_seed

LOWEST_BIAS = -100.0
MAX_DRAWS_OF_A_TOKEN = 100

Sampler = Callable[[ModelInput, SamplingParams, Mapping[str, Any]], Awaitable[Sample]]
"""It adds the fields to its request."""


async def sample_without(
    banned: frozenset[int], sample: Sampler, prompt: ModelInput, params: SamplingParams
) -> Sample:
    fields = {}
    if params.temperature == 0 or params.top_p < 1:
        # Every draw might give a banned token, and such replies' logprobs are never trained on.
        fields["logit_bias"] = dict.fromkeys(map(str, sorted(banned)), LOWEST_BIAS)
    rest = replace(params, stop_token_ids=params.stop_token_ids | banned)
    ids, logprobs, versions, draws = list[int](), list[float](), list[int](), 0
    while draws < MAX_DRAWS_OF_A_TOKEN:
        part = await sample(replace(prompt, token_ids=(*prompt.token_ids, *ids)), rest, fields)
        versions.append(part.weights_version)
        if part.token_ids[-1] not in banned:
            whole = ids + part.token_ids, logprobs + part.logprobs
            return Sample(*whole, part.finish_reason, versions[0])
        ids += part.token_ids[:-1]
        logprobs += part.logprobs[:-1]
        draws = 1 if len(part.token_ids) > 1 else draws + 1
        seed = derive_seed(params.seed, len(versions))
        rest = replace(rest, max_new_tokens=params.max_new_tokens - len(ids), seed=seed)
    raise RunError(
        f"the model drew a token that stands for an image {MAX_DRAWS_OF_A_TOKEN} times in a row; "
        'if it has been trained, lower training.learning_rate, and otherwise use engine = "builtin"'
    )
