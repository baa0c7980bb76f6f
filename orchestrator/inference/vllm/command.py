"""The `vllm serve` command of one replica, and the options that a config may add to it."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

from pydantic import JsonValue

from orchestrator.config.settings import Settings
from orchestrator.errors import InputError
from orchestrator.inference.server import ServerCommand, ServerSettings

OLDEST_VLLM, NEWEST_VLLM = (0, 32), (0, 35)
REQUIREMENT = "vllm>=0.32,<0.33"
"""What the `vllm` extra installs, which is the only release that has run. Later ones need a torch
that has not, and 0.35 serves Llama and Qwen2 through other code."""

_INSTALL = (
    "Install it with `pip install 'rlrun[train,vllm]'`, or put the `vllm` of another environment "
    f"on PATH. It must be {OLDEST_VLLM[0]}.{OLDEST_VLLM[1]} to {NEWEST_VLLM[0]}.{NEWEST_VLLM[1]}"
)

SERVED_NAME = "policy"
# Given a number, vLLM refuses to start unless its KV cache can hold one request of that length.
LONGEST_THAT_FITS = -1
# Below vLLM's own 0.92, since a reload needs room for a layer.
OWN_GPU_SHARE = 0.85
UNPLANNED_GPU_SHARE = 0.4
# Left to itself, each replica takes nearly all of the machine's memory.
CPU_CACHE_BYTES = 2 * 2**30
MEMORY_OPTIONS = {"gpu_memory_utilization", "device_memory_utilization", "kv_cache_memory_bytes"}
# These have no `--no-` form.
PLAIN_SWITCHES = {"disable_log_stats", "aggregate_engine_logging"}
# vLLM's environment may lack rlrun, so this folder, which holds nothing else, goes on its path.
MIDDLEWARE_FOLDER, MIDDLEWARE = Path(__file__).with_name("middleware"), "rlrun_vllm_auth.RequireKey"

# vLLM silently raises a lower temperature, and refuses a higher one.
MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 2.0
LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
# The most stop strings for a server that rlrun starts. vLLM's default is 4.
MAX_STOPS = 1024

_SET_BY = {
    "model.base": "model",
    "model.revision": "revision",
    "model.dtype": "dtype lora_dtype",
    "model.lora": "enable_lora max_lora_rank lora_modules lora_target_modules",
    "model.max_pixels": "mm_processor_kwargs",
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
        disable_sliding_window kv_sharing_fast_prefill kv_transfer_config mm_encoder_attn_dtype""",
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
# This is an option of its own, though it looks like an abbreviation of a refused one.
_NO_ABBREVIATION = "watermark"


def vllm_command(settings: Settings, server: ServerSettings) -> ServerCommand:
    program = find_vllm()
    flags = (flag for option in server_options(settings, server).items() for flag in _flag(*option))
    # vLLM builds kernels with tools from its own environment, which need not be active.
    path = os.pathsep.join([str(program.resolve().parent), *os.get_exec_path()])
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    modules = os.pathsep.join(map(os.path.abspath, [str(MIDDLEWARE_FOLDER), *inherited]))
    variables = server_variables(server) | {"PATH": path, "PYTHONPATH": modules}
    # The flag may be repeated, so this one adds to any of the config's.
    command = [str(program), "serve", server.model, *flags, f"--middleware={MIDDLEWARE}"]
    return ServerCommand(command, variables)


def server_options(settings: Settings, server: ServerSettings) -> dict[str, JsonValue]:
    given = {option_name(name): value for name, value in (settings.topology.vllm or {}).items()}
    defaults: dict[str, JsonValue] = {"disable_uvicorn_access_log": True}
    if MEMORY_OPTIONS.isdisjoint(given):
        defaults |= _memory(server)
    dtype, parallel = settings.model.dtype, settings.topology.tensor_parallel
    own: dict[str, JsonValue] = {
        "host": server.host,
        "port": server.port,
        "served_model_name": SERVED_NAME,
        "dtype": dtype if dtype != "auto" else "bfloat16" if server.gpu_count else "float32",
        "max_model_len": server.context_length or LONGEST_THAT_FITS,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "tensor_parallel_size": parallel,
    }
    if server.revision:
        own["revision"] = server.revision
    if parallel > 1:  # otherwise, within a Ray cluster, it would ask Ray for more GPUs
        own["distributed_executor_backend"] = "mp"
    if server.gpu_count and server.shares_gpus:
        own["enable_sleep_mode"] = True
    if server.processor:
        own["enable_scale_out"] = True  # the route that takes token ids with images
        if not any(name.startswith("limit_mm") for name in given):
            defaults["limit_mm_per_prompt"] = {"video": 0}  # it would keep memory for the largest
        if budget := server.processor.changed_settings:
            own["mm_processor_kwargs"] = budget
    return defaults | given | own | _lora(settings, server)


def server_variables(server: ServerSettings) -> dict[str, str]:
    variables = {
        "VLLM_API_KEY": server.key,
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": "0",
        "VLLM_MAX_STOP_STRINGS": str(MAX_STOPS),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",  # for its own workers, which are all on its node
    }
    # Otherwise every replica pins its threads to the same cores.
    return variables if server.gpu_count else variables | {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def _memory(server: ServerSettings) -> dict[str, JsonValue]:
    if not server.gpu_count:
        return {"kv_cache_memory_bytes": CPU_CACHE_BYTES}
    shared = server.memory_share or UNPLANNED_GPU_SHARE
    share = min(shared, OWN_GPU_SHARE) if server.shares_gpus else OWN_GPU_SHARE
    return {"gpu_memory_utilization": share}


def _lora(settings: Settings, server: ServerSettings) -> dict[str, JsonValue]:
    rank = max(settings.model.lora.rank if settings.model.lora else 0, server.adapter_rank or 0)
    if not rank:
        return {}
    if rank > LORA_RANKS[-1]:
        raise InputError(f"the adapter's rank is {rank}, and vLLM takes at most {LORA_RANKS[-1]}")
    versions = settings.rollout.max_staleness + 1
    return {
        "enable_lora": True,
        "max_lora_rank": min(size for size in LORA_RANKS if size >= rank),
        "max_loras": versions,
        # One that is evicted while in use is read again, from a folder that may be gone.
        "max_cpu_loras": 2 * versions + 1,
    }


def find_vllm() -> Path:
    """Looks beside this Python, and then on PATH. Raises `InputError` if vLLM is missing, or its
    version is not supported."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if not (found := shutil.which("vllm", path=folders)):
        raise InputError(f"topology.engine: vLLM is not installed. {_INSTALL}")
    program = Path(found).absolute()
    if (release := release_of(program)) and not OLDEST_VLLM <= release <= NEWEST_VLLM:
        raise InputError(
            f"topology.engine: {program} is vLLM {release[0]}.{release[1]}, which is not "
            f"supported. {_INSTALL}"
        )
    return program


def release_of(program: Path) -> tuple[int, int] | None:
    """Reads the version from the installed files, since `vllm --version` would import torch and may
    need a GPU. Returns None for a wrapper script."""
    for record in program.resolve().parent.parent.glob("lib/python*/*-packages/vllm-*.dist-info"):
        if match := re.match(r"vllm-(\d+)\.(\d+)", record.name):
            return int(match[1]), int(match[2])
    return None


def option_name(written: str) -> str:
    """Normalizes an option's name. What follows a dot is a key within the option's table."""
    head, dot, rest = written.lstrip("-").partition(".")
    return head.replace("-", "_") + dot + rest


def why_refused(written: str) -> str | None:
    """Returns why a config may not set this option, or None if it may. vLLM also accepts an
    abbreviated name, and `no_` before a switch."""
    name = option_name(written).partition(".")[0].removeprefix("no_")
    if not (name.isascii() and name.isidentifier()):
        return "is not an option of `vllm serve`; write one like `max_num_seqs`"
    if name == _NO_ABBREVIATION:
        return None
    longer = (reason for option, reason in REFUSED_OPTIONS.items() if option.startswith(name))
    return REFUSED_OPTIONS.get(name) or next(longer, None)


def _flag(name: str, value: JsonValue) -> list[str]:
    head, dot, rest = name.partition(".")
    dashed = head.replace("_", "-")
    if isinstance(value, bool) and not dot:
        return [f"--{dashed}"] if value else [] if name in PLAIN_SWITCHES else [f"--no-{dashed}"]
    if isinstance(value, list) and not dot:
        return [f"--{dashed}", *map(_text, value)]
    return [f"--{dashed}{dot}{rest}={_text(value)}"]


def _text(value: JsonValue) -> str:
    return value if isinstance(value, str) else json.dumps(value)
