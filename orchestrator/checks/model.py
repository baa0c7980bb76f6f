"""The config against the model's `config.json`."""

from collections.abc import Iterator
from pathlib import Path

from orchestrator.checks.model_files import (
    BrokenModelError,
    UnknownModelError,
    is_adapter,
    model_json,
)
from orchestrator.config.findings import Finding, Severity
from orchestrator.config.run import Config
from orchestrator.planning.shape import Architecture
from orchestrator.wording import either

BASE = "model.base"
PROMPT, TOTAL = "rollout.max_prompt_tokens", "rollout.max_total_tokens"


def inspect_model(
    config: Config, trains: bool, may_download: bool
) -> tuple[Architecture, list[Finding]]:
    architecture, findings = Architecture({}), []
    try:
        if config.topology.is_remote:
            raise UnknownModelError("the model is behind an endpoint")
        architecture = Architecture(model_json(config.model, may_download))
        if architecture.shape is None:
            findings.append(_skipped("the memory estimate", "config.json lacks the model's sizes"))
    except UnknownModelError as reason:
        findings.append(_skipped("the checks of context length, heads and memory", reason))
    except BrokenModelError as reason:
        # An endpoint's name for a model lacks only the endpoint.
        is_served = not trains and not Path(config.model.base).is_absolute()
        severity: Severity = "warning" if is_served else "error"
        findings.append(Finding(BASE, str(reason), severity, blocks_launch=True))
    if trains and is_adapter(config.model.base):
        message = (
            "is a LoRA adapter; to train on from it, merge it into its base model first, "
            "with a stage of kind `export`"
        )
        findings.append(Finding(BASE, message))
    findings += context_faults(config, architecture.context, trains)
    return architecture, findings


def _skipped(what: str, reason: object) -> Finding:
    return Finding(BASE, f"skipped {what}: {reason}", "note")


def context_faults(config: Config, context: int | None, trains: bool) -> Iterator[Finding]:
    prompt, total = config.rollout.max_prompt_tokens, config.rollout.max_total_tokens
    whole = f"the model's context ({context})"
    lengths = {TOTAL: total} | {
        f"{key}.max_tokens": sft.max_tokens for key, sft in config.sft_stages
    }
    for key, length in lengths.items():
        if length and context and length > context:
            message = f"{length} is more than {whole}; {context} or less would fit"
            yield Finding(key, message, related=(BASE,))
    limit = min(filter(None, (total, context)), default=None)
    budget = f"{TOTAL} ({total})" if limit == total else whole
    for key, reply in _reply_limits(config, trains).items():
        if limit is None or (prompt or 1) + reply <= limit:
            continue
        fixes = [f"max_new_tokens = {limit - prompt}"] if prompt and prompt < limit else []
        fixes += [f"max_prompt_tokens = {limit - reply}"] if reply < limit else []
        message = f"{reply} leaves no room for a prompt in {budget}; lower it"
        if prompt:
            message = f"max_prompt_tokens ({prompt}) plus max_new_tokens ({reply}) is more than "
            message += f"{budget}; " + (f"{either(fixes)} would fit" if fixes else "lower both")
        yield Finding(key, message, related=(PROMPT, TOTAL, BASE))


def _reply_limits(config: Config, trains: bool) -> dict[str, int]:
    """Each distinct limit, under the first key that has it."""
    keys: dict[int, str] = {}
    inherited = config.evaluation.max_new_tokens == config.rollout.max_new_tokens
    if (trains and config.runs_rl) or (inherited and config.set_names):
        keys[config.rollout.max_new_tokens] = "rollout"
    for key, each in config.evaluation.measurements() if config.set_names else ():
        keys.setdefault(each.max_new_tokens or config.rollout.max_new_tokens, key)
    return {f"{key}.max_new_tokens": limit for limit, key in keys.items()}
