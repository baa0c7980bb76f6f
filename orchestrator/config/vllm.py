"""What vLLM can serve, and which of its options a config may not set."""

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# It silently raises a lower temperature, and refuses a higher one.
MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 2.0
# Of a server that rlrun starts. vLLM's own limit is 4.
MAX_STOPS = 1024

_SET_BY = {
    "model.base": "model",
    "model.revision": "revision",
    "model.dtype": "dtype lora_dtype",
    "model.lora": "enable_lora max_lora_rank lora_modules lora_target_modules",
    "rollout.max_staleness": "max_loras max_cpu_loras",
    "rollout.max_total_tokens": "max_model_len",
    "topology.type": "enable_sleep_mode",
    "topology.tensor_parallel": "tensor_parallel_size pipeline_parallel_size",
    "topology.gpus_for_inference": "data_parallel_size api_server_count device_ids nnodes",
    "topology.api_key_env": "api_key",
}
_REASONS = {
    "would change how rlrun starts and reaches the server": """
        host port uds root_path served_model_name headless grpc config https ssl_keyfile
        ssl_certfile distributed_executor_backend runner convert""",
    "would make the sampler's model differ from the trainer's": """
        quantization quantization_config kv_cache_dtype load_format hf_overrides hf_config_path
        disable_sliding_window kv_sharing_fast_prefill kv_transfer_config""",
    "would change the samples, or the logprobs that are trained on": """
        logprobs_mode generation_config override_generation_config logits_processors
        masked_token_ids watermark_config speculative_config spec_method spec_model spec_tokens
        tokenizer tokenizer_revision skip_tokenizer_init tokens_only""",
}
REFUSED_OPTIONS = {
    **{
        option: f"is for rlrun to pass, so that it can be checked; set {key}"
        for key, options in _SET_BY.items()
        for option in options.split()
    },
    **{
        option: f"{reason}; remove it"
        for reason, options in _REASONS.items()
        for option in options.split()
    },
    "hf_token": "would show on the command line; export HF_TOKEN instead",
}
# An option of its own, though it reads like one of those cut short.
_NO_ABBREVIATION = "watermark"


def option_name(written: str) -> str:
    """What follows a dot is a key within the option's table."""
    head, dot, rest = written.lstrip("-").partition(".")
    return head.replace("-", "_") + dot + rest


def refusal(written: str) -> str | None:
    """vLLM also takes an option's name cut short, and `no_` before a switch."""
    name = option_name(written).partition(".")[0].removeprefix("no_")
    if not (name.isascii() and name.isidentifier()):
        return "is no option of `vllm serve`; write one like `max_num_seqs`"
    if name == _NO_ABBREVIATION:
        return None
    longer = (reason for option, reason in REFUSED_OPTIONS.items() if option.startswith(name))
    return REFUSED_OPTIONS.get(name) or next(longer, None)
