"""Which model is trained, and whether in full or through an adapter."""

import re
from typing import Any

from orchestrator.config.synth.ledger import Ledger, show, within
from orchestrator.errors import did_you_mean

HOSTED = re.compile(r"(?:ft|fft|rl|peft):")
OPENAI_ONLY = re.compile(r"(?i)(?:openai/)?(?:gpt-[3-9]|chatgpt-|o[1-9](?:-|$))")
API_ONLY = re.compile(rf"{OPENAI_ONLY.pattern}|(?:anthropic/)?claude-|(?:google/)?gemini-")
ADAPTER_TABLES = ("training.lora", "lora")
RANK = [*within(ADAPTER_TABLES, "r rank"), "hyperparameters.lora_rank"]
ALPHA, DROPOUT, TARGETS = (
    [*within(ADAPTER_TABLES, name), f"hyperparameters.lora_{name}"]
    for name in ("alpha", "dropout", "target_modules")
)

Modes = dict[str, dict[str, str | None]]
"""For each key that names a way to train: its values, as full, lora, qlora or no statement."""


def matches(pattern: re.Pattern[str], value: Any) -> bool:
    return isinstance(value, str) and bool(pattern.match(value))


def trained_model(ledger: Ledger, *keys: str) -> None:
    name = ledger.require("model.base", *keys, fix="name the model to train")
    for pattern, what in (
        (HOSTED, "a checkpoint that only a hosted service holds"),
        (API_ONLY, "a model that is only served through an API"),
    ):
        if matches(pattern, name):
            message = f"{show(name)} is {what}, so it can't be trained; name a hub id or a folder"
            ledger.report(ledger.sources["model.base"], message, settled_by=["model.base"])
            ledger.doubt("model.base")


def adapter(ledger: Ledger, modes: Modes) -> None:
    stated = _stated_modes(ledger, modes)
    settings = ledger.given(*RANK, *ALPHA, *DROPOUT, *TARGETS)
    adapting = [key for key, mode in stated.items() if mode != "full"]
    full = [key for key in stated if key not in adapting]
    if full and adapting:
        ledger.report(
            full[0],
            f"{show(ledger.get(full[0]))} trains all weights, but `{adapting[0]}` is "
            f"{show(ledger.get(adapting[0]))}, which trains an adapter; choose one",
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


def _stated_modes(ledger: Ledger, modes: Modes) -> dict[str, str]:
    stated = {}
    for key, value in ledger.given(*modes).items():
        if not isinstance(value, str) or value not in modes[key]:
            ledger.dismiss(key, "its value is not known")
            hint = did_you_mean(str(value), modes[key])
            ledger.report(key, f"{show(value)} is not known{hint}", settled_by=["model.lora"])
        elif mode := modes[key][value]:
            stated[key] = mode
        else:
            ledger.dismiss(key, "it names the kind of job")
    if ledger.switch("training.use_qlora"):
        stated["training.use_qlora"] = "qlora"
    else:
        ledger.dismiss("training.use_qlora", "the base weights are never quantised")
    return stated


def _lora(ledger: Ledger, stated: dict[str, str]) -> None:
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
