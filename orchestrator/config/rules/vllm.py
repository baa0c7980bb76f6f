"""Rules for what vLLM can't honour exactly."""

from collections.abc import Iterator

from orchestrator.config.issues import Issue
from orchestrator.config.keys import join_key
from orchestrator.config.run import Config
from orchestrator.config.vllm import LORA_RANKS, MAX_TEMPERATURE, MIN_TEMPERATURE, refusal

ENGINE = "topology.engine"
OTHER_ENGINE = 'or use engine = "builtin"'
EMBEDDINGS = {"embed_tokens", "lm_head", "wte", "embed_in", "embed_out", "word_embeddings"}


def _options_are_free(config: Config) -> Iterator[Issue]:
    for option in config.topology.vllm or ():
        if config.topology.engine == "vllm" and (reason := refusal(option)):
            yield Issue(join_key(("topology", "vllm", option)), reason)


def _sampling_is_exact(config: Config) -> Iterator[Issue]:
    if config.topology.engine != "vllm":
        return
    if config.runs_rl and config.rollout.top_p < 1:
        yield Issue(
            "rollout.top_p",
            "vLLM gives logprobs after this cut, and the trainer takes them before it; "
            f"set it to 1, {OTHER_ENGINE}",
            related=(ENGINE,),
        )
    temperatures = {"rollout": config.rollout.temperature} if config.runs_rl else {}
    for where, each in config.evaluation.measurements():
        if each is config.evaluation or each.temperature != config.evaluation.temperature:
            temperatures[where] = each.temperature
    for where, temperature in temperatures.items():
        if temperature and not MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE:
            yield Issue(
                f"{where}.temperature",
                f"vLLM samples only from {MIN_TEMPERATURE:g} to {MAX_TEMPERATURE:g}; "
                f"choose one of those, {OTHER_ENGINE}",
                related=(ENGINE,),
            )


def _adapter_can_be_served(config: Config) -> Iterator[Issue]:
    if config.topology.engine != "vllm" or not config.model or not (lora := config.model.lora):
        return
    if lora.rank > LORA_RANKS[-1]:
        message = f"vLLM takes at most {LORA_RANKS[-1]}; lower it, {OTHER_ENGINE}"
        yield Issue("model.lora.rank", message, related=(ENGINE,))
    for target in lora.target_modules or ():
        if target.rpartition(".")[2] in EMBEDDINGS:
            message = f"vLLM is not given an adapter on `{target}`; remove that, {OTHER_ENGINE}"
            yield Issue("model.lora.target_modules", message, related=(ENGINE,))
    compute = config.compute
    on_gpus = compute.gpu_count or (compute.gpu_type and compute.gpu_count is None)
    if config.model.dtype == "float32" and on_gpus:
        message = f'on a GPU, vLLM has no LoRA in float32; choose "bfloat16", {OTHER_ENGINE}'
        yield Issue("model.dtype", message, related=(ENGINE, "model.lora"))


RULES = (_options_are_free, _sampling_is_exact, _adapter_can_be_served)
