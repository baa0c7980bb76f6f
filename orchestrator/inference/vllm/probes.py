"""Small requests that expose a server which would sample wrongly without saying so."""

import asyncio
import math
import secrets
import shutil
from dataclasses import replace
from pathlib import Path

from orchestrator.errors import RunError
from orchestrator.inference.engine import SamplingParams
from orchestrator.inference.vllm.api import ServedVersion, VllmApi, completion_request, read_sample
from orchestrator.inference.vllm.command import MIN_TEMPERATURE

# Ids that every model has, in an order that leaves it unsure of the next.
PROMPT = (7, 3, 9)
SAME_LOGPROB = 1e-6


async def check_logprobs(api: VllmApi, served: ServedVersion) -> None:
    """By default, vLLM's logprobs are from before the temperature. If they are from after it, the
    likeliest token is all but certain near temperature 0."""
    _, plain = await _next_token(api, served)
    _, sharpened = await _next_token(api, served, MIN_TEMPERATURE)
    if plain < math.log(0.99) and math.isclose(plain, sharpened, rel_tol=0.05):
        raise RunError(
            f"{api.url} gives logprobs from before the temperature; restart it with "
            "--logprobs-mode processed_logprobs"
        )


async def check_adapter(api: VllmApi, served: ServedVersion, adapter: Path, scratch: Path) -> None:
    """vLLM loads an adapter whose layers it knows by other names, and then samples without it. A
    new adapter is zero and would not show that, so this tries two random ones with the same layers.
    They are compared with each other, because the base model may round differently."""
    results = []
    for seed in range(2):
        name = f"probe-{secrets.token_hex(4)}"
        try:
            await asyncio.to_thread(_write_random_adapter, adapter, scratch / name, seed)
            await api.load_adapter(name, scratch / name)
            results.append(await _next_token(api, replace(served, model=name)))
        finally:
            await api.unload_adapter(name)
            shutil.rmtree(scratch / name, ignore_errors=True)
    (token, logprob), (other_token, other_logprob) = results
    if token == other_token and abs(logprob - other_logprob) < SAME_LOGPROB:
        raise RunError(
            f"{api.url} ignores this model's LoRA adapters, and would sample from the base model: "
            "two random adapters gave the same logprob. vLLM 0.32 does that with a multimodal "
            'checkpoint such as Qwen3.5; install a later vLLM, or use engine = "builtin"'
        )


async def _next_token(
    api: VllmApi, served: ServedVersion, temperature: float = 0.0
) -> tuple[int, float]:
    params = SamplingParams(max_new_tokens=1, temperature=temperature)
    reply = await api.complete(completion_request(served, PROMPT, params))
    sample = read_sample(reply, served, PROMPT, params)
    return sample.token_ids[0], sample.logprobs[0]


def _write_random_adapter(adapter: Path, target: Path, seed: int) -> None:
    import torch
    from peft.utils import load_peft_weights
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(seed)
    tensors = load_peft_weights(str(adapter), device="cpu")
    for name, tensor in tensors.items():
        if ".lora_B" in name or ".lora_embedding_B" in name:
            # This changes a layer's output by a fraction of its input, whatever the rank.
            noise = torch.randn(tensor.shape, generator=generator) / (2 * tensor.shape[-1] ** 0.5)
            tensors[name] = noise.to(tensor.dtype)
    target.mkdir(parents=True)
    shutil.copyfile(adapter / "adapter_config.json", target / "adapter_config.json")
    save_file(tensors, target / "adapter_model.safetensors")
