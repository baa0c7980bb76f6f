"""A request for a sample, and its reply.

vLLM ignores fields that it doesn't know and answers 200 to much that went wrong, so a reply is
checked against what was asked.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from orchestrator.errors import RunError
from orchestrator.inference.protocol import Sample, SamplingParams
from orchestrator.records import FinishReason

LOGPROB_FLOOR = -9999.0
LOGPROB_ROUNDING = 1e-3
# A seed is a signed 64-bit number, and -1 stands for none.
SEEDS = 2**63


@dataclass(frozen=True, slots=True)
class ServedVersion:
    """One version of the weights, as the server knows it."""

    model: str
    """The base model's name, or an adapter's."""
    label: str | None
    """The server's label for its full weights, if we gave it one."""
    version: int


class _Logprobs(BaseModel, strict=True):
    token_logprobs: list[float]


class _Span(BaseModel, strict=True):
    version: str


class _Choice(BaseModel, strict=True):
    prompt_token_ids: list[int]
    token_ids: list[NonNegativeInt]
    logprobs: _Logprobs
    finish_reason: str
    weight_versions: list[_Span] | None = None


class _Completion(BaseModel, strict=True):
    model: str
    choices: list[_Choice] = Field(min_length=1, max_length=1)


def completion_request(model: str, prompt: Sequence[int], params: SamplingParams) -> dict[str, Any]:
    return {
        "model": model,
        "prompt": list(prompt),
        "max_tokens": params.max_new_tokens,
        "temperature": params.temperature,
        "top_p": params.top_p,
        "seed": params.seed % SEEDS,
        "stop": list(params.stop),
        "stop_token_ids": sorted(params.stop_token_ids),
        "ignore_eos": True,  # only the ids above end a reply
        "skip_special_tokens": False,  # a stop string may be one
        "spaces_between_special_tokens": False,
        "logprobs": 0,
        "return_token_ids": True,
        "return_weight_versions": True,
        # Left out, each would come from the server's defaults.
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
    }


def was_aborted(reply: Any) -> bool:
    match reply:
        case {"choices": [{"finish_reason": "abort"}]}:
            return True
    return False


def read_sample(
    reply: Any, served: ServedVersion, prompt: Sequence[int], params: SamplingParams
) -> Sample:
    try:
        completion = _Completion.model_validate(reply)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"])) or "body"
        raise _unusable(f"has no valid `{field}`; is the server a supported vLLM?") from None
    (choice,) = completion.choices
    ids, logprobs = choice.token_ids, choice.logprobs.token_logprobs
    labels = {span.version for span in choice.weight_versions or ()}
    if completion.model != served.model or (served.label and labels - {served.label}):
        raise _unusable(f"is not from version {served.version}; does something else update it?")
    if choice.prompt_token_ids != list(prompt):
        raise _unusable("is to other token ids than were sent")
    if len(ids) != len(logprobs) or not 0 < len(ids) <= params.max_new_tokens:
        counts = f"{len(ids)} ids and {len(logprobs)} logprobs"
        raise _unusable(f"has {counts}, where 1 to {params.max_new_tokens} were asked for")
    if not all(math.isfinite(each) and each > LOGPROB_FLOOR for each in logprobs):
        raise RunError("the model's output is not finite; lower training.learning_rate")
    if max(logprobs) > LOGPROB_ROUNDING:
        raise _unusable("has logits for logprobs; use --logprobs-mode processed_logprobs")
    return Sample(ids, logprobs, _finish_reason(choice, params), served.version)


def _finish_reason(choice: _Choice, params: SamplingParams) -> FinishReason:
    ids, reason = choice.token_ids, choice.finish_reason
    if not params.stop_token_ids.isdisjoint(ids[:-1]):
        raise _unusable("goes on after a stop token")
    if reason not in ("stop", "length"):
        raise _unusable("ended for another reason than a stop or its length")
    if ids[-1] in params.stop_token_ids or (reason == "stop" and params.stop):
        return "stop"
    if reason == "stop":
        raise _unusable(f"stopped at id {ids[-1]}, which is no stop token of this model")
    if len(ids) < params.max_new_tokens:
        raise _unusable(
            f"was cut off after {len(ids)} of {params.max_new_tokens} tokens; "
            "lift the server's own limit, or lower rollout.max_new_tokens"
        )
    return "length"


def _unusable(fault: str) -> RunError:
    return RunError(f"the sampling server's reply {fault}")
