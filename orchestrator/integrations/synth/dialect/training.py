"""The settings that RL and SFT files share: the model, its adapter and the GPUs."""

import re
from typing import Any

from orchestrator.errors import did_you_mean
from orchestrator.integrations.synth.dialect.key_map import KeyMap, is_count, keys_in, show_value

HOSTED = re.compile(r"(?:ft|fft|rl|peft):")
OPENAI_ONLY = re.compile(r"(?i)(?:openai/)?(?:gpt-[3-9]|chatgpt-|o[1-9](?:-|$))")
API_ONLY = re.compile(rf"{OPENAI_ONLY.pattern}|(?:anthropic/)?claude-|(?:google/)?gemini-")
ADAPTER_TABLES = ("training.lora", "lora")
RANK = [*keys_in(ADAPTER_TABLES, "r rank"), "hyperparameters.lora_rank"]
ALPHA, DROPOUT, TARGETS = (
    [*keys_in(ADAPTER_TABLES, name), f"hyperparameters.lora_{name}"]
    for name in ("alpha", "dropout", "target_modules")
)

Modes = dict[str, dict[str, str | None]]
"""For each key that names a way to train: its values, as full, lora, qlora or no statement."""


def matches(pattern: re.Pattern[str], value: Any) -> bool:
    return isinstance(value, str) and bool(pattern.match(value))


def translate_model(ledger: KeyMap, *keys: str) -> None:
    name = ledger.require("model.base", *keys, fix="name the model to train")
    for pattern, what in (
        (HOSTED, "a checkpoint that only a hosted service holds"),
        (API_ONLY, "a model that is only served through an API"),
    ):
        if matches(pattern, name):
            message = (
                f"{show_value(name)} is {what}, so it can't be trained; name a hub id or a folder"
            )
            ledger.report(ledger.sources["model.base"], message, settled_by=["model.base"])
            ledger.doubt("model.base")


def translate_adapter(ledger: KeyMap, modes: Modes) -> None:
    stated = _stated_modes(ledger, modes)
    settings = ledger.given(*RANK, *ALPHA, *DROPOUT, *TARGETS)
    adapting = [key for key, mode in stated.items() if mode != "full"]
    full = [key for key in stated if key not in adapting]
    if full and adapting:
        ledger.report(
            full[0],
            f"{show_value(ledger.get(full[0]))} trains all weights, but `{adapting[0]}` is "
            f"{show_value(ledger.get(adapting[0]))}, which trains an adapter; choose one",
            related=adapting,
            settled_by=["model.lora"],
        )
        ledger.dismiss(full, f"`{adapting[0]}` is used instead")
    elif full:
        ledger.dismiss(full, "all weights are trained where there is no `model.lora`")
        ledger.forgo(settings, f"`{full[0]}` trains all weights", "remove it, or ask for LoRA")
        return
    if adapting or settings:
        _lora(ledger, stated)


def _stated_modes(ledger: KeyMap, modes: Modes) -> dict[str, str]:
    stated = {}
    for key, value in ledger.given(*modes).items():
        if not isinstance(value, str) or value not in modes[key]:
            ledger.dismiss(key, "its value is not known")
            hint = did_you_mean(str(value), modes[key])
            ledger.report(key, f"{show_value(value)} is not known{hint}", settled_by=["model.lora"])
        elif mode := modes[key][value]:
            stated[key] = mode
        else:
            ledger.dismiss(key, "it names the kind of job")
    if ledger.switch("training.use_qlora"):
        stated["training.use_qlora"] = "qlora"
    else:
        ledger.dismiss("training.use_qlora", "the base weights are never quantised")
    return stated


def _lora(ledger: KeyMap, stated: dict[str, str]) -> None:
    plain = [key for key, mode in stated.items() if mode == "lora"]
    ledger.put("model.lora", {}, *plain)
    ledger.take("model.lora.rank", *RANK)
    ledger.take("model.lora.alpha", *ALPHA)
    targets = ledger.choose("model.lora.target_modules", ledger.given(*TARGETS))
    if targets not in (None, "all-linear", ["all-linear"]):  # which is the native default
        ledger.put("model.lora.target_modules", targets)
    ledger.forgo(DROPOUT, "adapters are trained without dropout", "set it to 0", idle=[0])
    quantised = [key for key, mode in stated.items() if mode == "qlora"]
    variety = ' (and `algorithm.variety` is "lora")' if "algorithm.variety" in plain else ""
    ledger.forgo(
        quantised,
        f"there is no QLoRA{variety}, so the adapter is trained on unquantised weights",
        "ask for plain LoRA, and check its memory with `rlrun plan`",
    )


# synth-ai's client reads the older spelling, so that comes first.
TOPOLOGIES = ("topology", "compute.topology")
SPLIT = {
    "topology.gpus_for_inference": "gpus_for_vllm",
    "topology.gpus_for_training": "gpus_for_training",
    "topology.gpus_for_reference": "gpus_for_ref",
}
PLACEMENTS = ("none", "shared", "dedicated")
PLACEMENT_KEYS = ("reference.placement", *keys_in(TOPOLOGIES, "reference_placement"))


def translate_compute(ledger: KeyMap) -> None:
    for key in keys_in(["compute"], "gpu_type gpu_count nodes"):
        ledger.take(key, key)


def translate_topology(ledger: KeyMap) -> None:
    counts = [ledger.take(native, *keys_in(TOPOLOGIES, name)) for native, name in SPLIT.items()]
    gpus, nodes = ledger.get("compute.gpu_count"), ledger.get("compute.nodes")
    # synth-ai never shares a GPU between server and trainer, so several GPUs imply a split.
    if is_count(nodes) and nodes > 1:
        implied = "multi_node"
    elif any(counts) or (is_count(gpus) and gpus > 1):
        implied = "single_node_split"
    else:
        implied = "colocated"
    layout = ledger.take("topology.type", *keys_in(TOPOLOGIES, "type"), default=implied)
    ledger.sources["topology"] = next(iter(ledger.given(*TOPOLOGIES, "compute.gpu_count")), "")
    parallel = [*keys_in(TOPOLOGIES, "tensor_parallel"), "vllm.tensor_parallel_size"]
    ledger.take("topology.tensor_parallel", *parallel)
    ledger.take("rollout.max_total_tokens", "vllm.max_model_len")
    if layout != "colocated" or ledger.given("vllm", *parallel):
        ledger.put("topology.engine", "vllm")
    _reference(ledger)


def _reference(ledger: KeyMap) -> None:
    native = "topology.gpus_for_reference"
    stated = ledger.given(*PLACEMENT_KEYS)
    ledger.compare(stated, "error", settled_by=[native])
    ledger.dismiss(stated, f"`{native}` says whether the reference model has its own GPUs")
    parallel = ledger.count("reference.tp")
    ledger.dismiss(
        keys_in(["reference"], "port tp health_max_wait_s health_interval_ms"),
        "the reference model is not a server here",
    )
    key, placement = next(iter(stated.items()), (PLACEMENT_KEYS[0], "none"))
    gpus, gpus_key = ledger.written(native) or 0, ledger.sources.get(native)
    if placement not in PLACEMENTS:
        ledger.report(
            key, f"{show_value(placement)} is not known{did_you_mean(str(placement), PLACEMENTS)}"
        )
    elif gpus_key and is_count(gpus) and placement != "dedicated":
        says = show_value(placement) if stated else 'missing, which means "none"'
        message = (
            f"keeps {gpus} of the GPUs for a reference model, but `{key}` is {says}; "
            'set that to "dedicated", or give the GPUs to training'
        )
        ledger.report(gpus_key, message, related=stated, settled_by=[native])
    elif placement == "dedicated" and type(gpus) is int and 0 <= gpus < (parallel or 1):
        message = (
            f'"dedicated" needs `gpus_for_ref` of {parallel or 1} or more, but it is {gpus}; '
            'raise that, or write "none"'
        )
        related = ledger.given(*keys_in(TOPOLOGIES, "gpus_for_ref"), "reference.tp")
        ledger.report(key, message, related=related, settled_by=[native])
