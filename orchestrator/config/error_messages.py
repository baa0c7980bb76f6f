"""Rewrites Pydantic's errors in terms of the config file's keys, each with a suggested fix."""

import json
import re
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from orchestrator.config.fields import Schema, all_keys, sections_at
from orchestrator.config.keys import Parts, descend, join_key, without_indices
from orchestrator.config.kind import PluginLoader, kind_of
from orchestrator.errors import closest_match, did_you_mean

# What other tools call the same thing.
SYNONYMS = {
    "eval": "evaluation", "train": "training", "env": "environment", "kl": "kl_coef",
    "stop_token": "stop", "stop_strings": "stop",
    "lr": "learning_rate", "max_steps": "steps", "num_steps": "steps",
    "save_steps": "checkpoint_every", "eval_steps": "every", "beta": "kl_coef",
    "r": "rank", "lora_alpha": "alpha",
    "num_generations": "group_size", "rollouts_per_example": "group_size",
    "batch_size": "prompts_per_step", "max_tokens": "max_new_tokens",
    "max_completion_length": "max_new_tokens", "max_prompt_length": "max_prompt_tokens",
    "model_name": "base", "model_name_or_path": "base", "gpus_for_vllm": "gpus_for_inference",
    "gpus_for_ref": "gpus_for_reference", "api_key": "api_key_env",
    "load_in_4bit": "quantization", "optimizer_offload": "offload_optimizer",
}  # fmt: skip
UNSUPPORTED_KEYS = {
    "top_k": "the sampler does not support it; use `top_p` or a lower `temperature`",
    "min_p": "the sampler does not support it; use `top_p` or a lower `temperature`",
    "dropout": "dropout is always off, so that sampler and trainer agree; remove it",
    "unresolved": "`rlrun import` could not carry these settings over; see to them, then remove it",
    "orchestrator": "this looks like a config of prime-rl; convert it with `rlrun import`",
}
EXAMPLES = {
    "model": 'add a [model] table with base = "HuggingFaceTB/SmolLM2-135M-Instruct"',
    "base": 'name a hub id or a folder, as in base = "HuggingFaceTB/SmolLM2-135M-Instruct"',
}
NUMBERS = r"(?=.{,80}$)[\d.e-]+(, ?[\d.e-]+)+"


class SchemaError(NamedTuple):
    """A key that the schema rejects, with what is needed to repair it."""

    parts: Parts
    message: str
    is_missing: bool = False
    meant_key: Parts | None = None
    """For an unknown key, the one that was probably meant."""
    meant_kind: str | None = None
    """For an unknown kind, the one that was probably meant."""


def explain_errors(
    error: ValidationError, document: dict[str, Any], load_plugin: PluginLoader | None = None
) -> list[SchemaError]:
    errors: dict[Parts, SchemaError] = {}
    details = error.errors()
    for detail in (each for each in details if not _is_inherited(each, details)):
        found = _explain(detail, _parts(detail, document), load_plugin)
        errors.setdefault(found.parts, found)  # a union reports once per member
    return list(errors.values())


def _is_inherited(detail: ErrorDetails, details: list[ErrorDetails]) -> bool:
    """Whether a stage has the error only because the run has it."""
    return detail["loc"][:1] == ("stages",) and any(
        other["loc"] == detail["loc"][3:]
        and other["type"] == detail["type"]
        and (other["input"] == detail["input"] or detail["type"] == "missing")
        for other in details
    )


def _parts(detail: ErrorDetails, document: dict[str, Any]) -> Parts:
    """The error's key: its location without what Pydantic adds, such as a union's tag."""
    parts: list[str] = []
    node: Any = document
    location = detail["loc"]
    for index, part in enumerate(location):
        follows_item = index > 0 and isinstance(location[index - 1], int)
        is_tag = follows_item and isinstance(node, dict) and node.get("kind") == part
        is_implied = isinstance(part, int) and not isinstance(node, list)
        if not is_tag and not is_implied and (inner := descend(node, str(part))) is not None:
            parts.append(str(part))
            node = inner
    if detail["type"] == "missing":
        parts.append(str(location[-1]))
    elif detail["type"].startswith("union_tag") and isinstance(node, dict):
        parts.append("kind")
    return tuple(parts)


def _explain(detail: ErrorDetails, parts: Parts, load_plugin: PluginLoader | None) -> SchemaError:
    context = detail.get("ctx", {})
    match detail["type"]:
        case "extra_forbidden":
            return _unknown_key(sections_at(detail["loc"][:-1], load_plugin), parts)
        case "union_tag_not_found" if not isinstance(detail["input"], dict):
            return SchemaError(parts, _not_a_table(detail["input"], parts))
        case "missing" | "union_tag_not_found":
            fix = "add it" if "graders" in parts[:-1] else EXAMPLES.get(parts[-1], "add it")
            if parts[-1] == "kind":
                kinds = sorted(filter(None, map(kind_of, sections_at(parts[:-1]))))
                fix = f"choose from {', '.join(kinds)}"
            return SchemaError(parts, f"is required; {fix}", is_missing=True)
        case "literal_error" | "union_tag_invalid":
            given = str(context.get("tag", detail["input"]))
            choices = re.findall(r"'(\w+)'", context.get("expected") or context["expected_tags"])
            meant = closest_match(given, choices, cutoff=0.8) if parts[-1] == "kind" else None
            message = f"`{given:.80}` is not known{did_you_mean(given, choices)}"
            return SchemaError(parts, message, meant_kind=meant)
        case "value_error" | "union_tag_plugin":
            return SchemaError(parts, str(context["error"]))
    return SchemaError(parts, _bad_value(detail, parts))


def _bad_value(detail: ErrorDetails, parts: Parts) -> str:
    given, context = detail["input"], detail.get("ctx", {})
    match detail["type"]:
        case "model_type" | "model_attributes_type" | "dict_type":
            return _not_a_table(given, parts)
        case "list_type" if isinstance(given, dict):
            return (
                f"should be a list, not one table; write [[{_header(parts)}]], with double brackets"
            )
        case "list_type" if isinstance(given, str) and re.fullmatch(NUMBERS, given):
            return f"should be a list; write [{given}]"
        case "list_type":
            return f"should be a list; write [{_shown(given)}]"
        case "string_pattern_mismatch":
            return "may hold only letters, digits and _ . + -"
        case "too_long":
            return f"has {context['actual_length']} items; the limit is {context['max_length']}"
        case "too_short" | "string_too_short":
            return "is empty; fill it in or leave it out"
    reason = f"{re.sub('^(Input|String) ', '', detail['msg'])}, not {_shown(given)}"
    if bound := next((context[key] for key in ("ge", "le") if key in context), None):
        return f"{reason}; the nearest that works is {bound:g}"
    return reason + _retyping(detail["type"], given)


def _not_a_table(given: Any, parts: Parts) -> str:
    if parts == ("model",) and isinstance(given, str):
        return f"should be a table; write [model] with base = {_shown(given)} under it"
    header = f"[{_header(parts)}]" if parts[-1].isdecimal() else _header(parts)
    return f"should be a table, not {_shown(given)}; write [{header}] with keys under it"


def _header(parts: Parts) -> str:
    return join_key(without_indices(parts))


def _retyping(error_type: str, given: Any) -> str:
    """How to write the value so that it has the right type, if that is obvious."""
    if error_type == "string_type" and isinstance(given, int | float):
        return "; put it in quotes"
    if error_type == "int_type" and isinstance(given, float) and given.is_integer():
        return f"; write {given:.0f}"
    if error_type == "bool_type":
        return "; write true or false, without quotes"
    is_number = isinstance(given, str) and re.fullmatch(r"-?\d[\d_]*(\.\d+)?([eE][+-]?\d+)?", given)
    return "; remove the quotes" if is_number and error_type in ("int_type", "float_type") else ""


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a table" if isinstance(value, dict) else "a list"
    return (
        f"{json.dumps(value, ensure_ascii=False) if isinstance(value, str | bool) else value!s:.80}"
    )


def _unknown_key(sections: list[Schema], parts: Parts) -> SchemaError:
    *outer, key = parts
    if key in UNSUPPORTED_KEYS:
        return SchemaError(parts, f"unknown key: {UNSUPPORTED_KEYS[key]}")
    own = [name for section in sections for name in section.model_fields]
    if not outer:
        own.append("extends")
    name = SYNONYMS.get(key, key)
    if name not in own and any(home[-1] == key for home in all_keys()):
        name = key
    meant = name if name in own else closest_match(name, own, cutoff=0.8)
    table = without_indices(outer)
    homes = [home for home in all_keys() if home[-1] == name and home[:-1] != table]
    if homes and not meant:
        # A key below a table's header belongs to that table, which is easy to overlook.
        home = min(homes, key=lambda home: (len(home), home[0] != "rollout"))
        where = " (above the first table)" if len(home) == 1 else ""
        message = f"unknown key here; did you mean `{join_key(home)}`{where}?"
        return SchemaError(parts, message, meant_key=home)
    if not meant:
        return SchemaError(parts, f"unknown key{did_you_mean(key, own)}")
    return SchemaError(parts, f"unknown key; did you mean `{meant}`?", meant_key=(*outer, meant))
