"""Checks that are on their way to the engines' own modules."""

from collections.abc import Iterator
from typing import Any

from orchestrator.config.checks import CheckContext
from orchestrator.config.issues import Issue
from orchestrator.config.keys import join_key
from orchestrator.config.vllm import LORA_RANKS, MAX_TEMPERATURE, MIN_TEMPERATURE, refusal
from orchestrator.inference.openai import OpenAIEngineKind
from orchestrator.inference.vllm.kind import VllmEngineKind

ENGINE = "topology.engine"
OTHER_ENGINE = 'or use engine = "builtin"'
EMBEDDINGS = {"embed_tokens", "lm_head", "wte", "embed_in", "embed_out", "word_embeddings"}


def check_endpoint(self: OpenAIEngineKind, context: CheckContext) -> Iterator[Issue]:
    settings, model = context.settings, context.settings.model
    if not settings.topology.url:
        message = 'is required by engine = "openai"; set it, as in "http://localhost:8000/v1"'
        yield context.error("topology.url", message, ENGINE)
    if context.trains:
        yield context.error(
            ENGINE,
            "an `openai` endpoint can be evaluated but not trained; choose `builtin` or `vllm`, "
            "or remove [training] and [algorithm] and use `rlrun eval`",
        )
    local_only = {
        "model.revision": model.revision,
        "model.dtype": model.dtype != "auto",
        "model.chat_template": model.chat_template,
        "rollout.max_prompt_tokens": settings.rollout.max_prompt_tokens,
    }
    for key in (key for key, is_set in local_only.items() if is_set):
        message = "has no effect on an endpoint, which has its own model and tokenizer; remove it"
        yield context.warning(key, message, ENGINE)


def check_options(self: VllmEngineKind, context: CheckContext) -> Iterator[Issue]:
    for option in context.settings.topology.vllm or ():
        if reason := refusal(option):
            yield context.error(join_key(("topology", "vllm", option)), reason)


def check_sampling(self: VllmEngineKind, context: CheckContext) -> Iterator[Issue]:
    rollout, evaluation = context.settings.rollout, context.settings.evaluation
    if context.stage.runs_rl and rollout.top_p < 1:
        yield context.error(
            "rollout.top_p",
            "vLLM reports logprobs after top-p truncation, and the trainer computes them before "
            f"it; set it to 1, {OTHER_ENGINE}",
            ENGINE,
        )
    temperatures = {"rollout": rollout.temperature} if context.stage.runs_rl else {}
    for table, each in evaluation.measurements():
        if each is evaluation or each.temperature != evaluation.temperature:
            temperatures[table] = each.temperature
    for table, temperature in temperatures.items():
        if temperature and not MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE:
            yield context.error(
                f"{table}.temperature",
                f"vLLM samples only from {MIN_TEMPERATURE:g} to {MAX_TEMPERATURE:g}; "
                f"choose a temperature in that range, {OTHER_ENGINE}",
                ENGINE,
            )


def check_lora(self: VllmEngineKind, context: CheckContext) -> Iterator[Issue]:
    model, compute = context.settings.model, context.settings.compute
    if not (lora := model.lora):
        return
    if lora.rank > LORA_RANKS[-1]:
        message = f"vLLM takes at most {LORA_RANKS[-1]}; lower it, {OTHER_ENGINE}"
        yield context.error("model.lora.rank", message, ENGINE)
    for target in lora.target_modules or ():
        if target.rpartition(".")[2] in EMBEDDINGS:
            message = f"vLLM is not given an adapter on `{target}`; remove that, {OTHER_ENGINE}"
            yield context.error("model.lora.target_modules", message, ENGINE)
    on_gpus = compute.gpu_count or (compute.gpu_type and compute.gpu_count is None)
    if model.dtype == "float32" and on_gpus:
        message = f'on a GPU, vLLM has no LoRA in float32; choose "bfloat16", {OTHER_ENGINE}'
        yield context.error("model.dtype", message, ENGINE, "model.lora")


PENDING: list[Any] = [
    (OpenAIEngineKind, check_endpoint),
    (VllmEngineKind, check_options),
    (VllmEngineKind, check_sampling),
    (VllmEngineKind, check_lora),
]
