"""Tells whether a server's logprobs are from after the temperature. By default vLLM's are not."""

import math

from orchestrator.config.vllm import MIN_TEMPERATURE
from orchestrator.errors import RunError
from orchestrator.inference.protocol import SamplingParams
from orchestrator.inference.vllm.completions import ServedVersion, completion_request, read_sample
from orchestrator.inference.vllm.server import Server

# Ids that every model has, in an order that leaves it unsure of the next.
PROMPT = (7, 3, 9)


async def check_logprobs(server: Server, served: ServedVersion) -> None:
    """Near temperature 0 the likeliest token is all but certain."""

    async def logprob(temperature: float) -> float:
        params = SamplingParams(max_new_tokens=1, temperature=temperature)
        reply = await server.complete(completion_request(served.model, PROMPT, params))
        return read_sample(reply, served, PROMPT, params).logprobs[0]

    plain, sharpened = await logprob(0.0), await logprob(MIN_TEMPERATURE)
    if plain < math.log(0.99) and math.isclose(plain, sharpened, rel_tol=0.05):
        raise RunError(
            f"{server.url} gives logprobs from before the temperature; restart it with "
            "--logprobs-mode processed_logprobs"
        )
