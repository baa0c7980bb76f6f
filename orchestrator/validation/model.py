"""Checks the config against the model's `config.json`."""

import json
import logging
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from orchestrator.config.issues import Issue, Severity
from orchestrator.config.model import ModelConfig
from orchestrator.config.run import Config
from orchestrator.config.section import HUB_ID
from orchestrator.planning.model_shape import Architecture
from orchestrator.wording import either

MAX_BYTES = 10_000_000
HUB_DEADLINE_S = 5
HUB_FAULTS = {
    "GatedRepoError": "it is gated; accept its terms there, and set HF_TOKEN",
    "RepositoryNotFoundError": "it has no such model; check the name, or set HF_TOKEN",
    "RevisionNotFoundError": "it has no such revision; check model.revision",
    "RemoteEntryNotFoundError": "the model has none; name one in the format of transformers",
}
UNREACHABLE = (
    "it can't be reached. Without it, pass --set model.base=FOLDER: a plan needs only the "
    "config.json there, and a launch the whole model"
)


class UnknownModelError(Exception):
    """The file is not at hand, though the model may be fine."""


class BrokenModelError(Exception):
    """The model can't be loaded."""


def model_json(model: ModelConfig, may_download: bool) -> dict[str, Any]:
    location, revision = model.base, model.revision
    if Path(location).is_absolute() and is_adapter(location):
        adapter = _read(Path(location, "adapter_config.json"))
        location, revision = str(adapter.get("base_model_name_or_path")), adapter.get("revision")
    if Path(location).is_absolute():
        return _read(_in_folder(Path(location)))
    if not HUB_ID.fullmatch(location):
        raise BrokenModelError(f"`{location}` is neither a folder nor a hub id such as org/name")
    file = _in_cache(location, str(revision or "main"))
    if file is None and may_download:
        if isinstance(fetched := _download(location, revision), UnknownModelError):
            raise fetched
        file = fetched
    if file is None:
        raise UnknownModelError(f"{location} is not in the local cache (`rlrun plan` fetches it)")
    return _read(file)


def is_adapter(folder: str) -> bool:
    return os.path.isfile(Path(folder, "adapter_config.json"))  # noqa: PTH113 (never raises)


def _in_folder(folder: Path) -> Path:
    if not os.path.isdir(folder):  # noqa: PTH112 (never raises)
        raise BrokenModelError(f"no such folder: {folder}; name a folder or a hub id")
    if os.path.isfile(folder / "run.json"):  # noqa: PTH113
        raise BrokenModelError(f"{folder} is a run folder; its weights are in model/")
    return folder / "config.json"


def _in_cache(hub_id: str, revision: str) -> Path | None:
    """Follows the cache's documented layout, since importing huggingface_hub takes longer than
    all the rest of a validation."""
    get = os.environ.get
    home = get("HF_HOME") or f"{get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = get("HF_HUB_CACHE") or get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    try:
        repository = Path(cache).expanduser() / f"models--{hub_id.replace('/', '--')}"
        if (reference := repository / "refs" / revision).is_file():
            revision = reference.read_text().strip()
        file = repository / "snapshots" / revision / "config.json"
        return file if file.is_file() else None
    except (OSError, ValueError, RuntimeError):
        return None


@cache
def _download(hub_id: str, revision: str | None) -> Path | UnknownModelError:
    """A failure is remembered too, or each trial of a sweep would wait for it."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.logging import set_verbosity
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    set_verbosity(logging.ERROR)
    try:
        return Path(
            hf_hub_download(hub_id, "config.json", revision=revision, etag_timeout=HUB_DEADLINE_S)
        )
    except Exception as error:
        kinds = (kind.__name__ for kind in type(error).__mro__)
        reason = next(filter(None, map(HUB_FAULTS.get, kinds)), UNREACHABLE)
        return UnknownModelError(f"the hub did not give the config.json of {hub_id}: {reason}")


def _read(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as content:
            config = json.loads(content.read(MAX_BYTES))
    except OSError as error:
        raise BrokenModelError(f"can't load the model: {file}: {error.strerror}") from None
    except (ValueError, RecursionError):
        config = None
    if not isinstance(config, dict):
        raise BrokenModelError(f"can't load the model: {file} is not a JSON object")
    return config


BASE = "model.base"
PROMPT, TOTAL = "rollout.max_prompt_tokens", "rollout.max_total_tokens"


def inspect_model(
    config: Config, trains: bool, may_download: bool
) -> tuple[Architecture, list[Issue]]:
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
        findings.append(Issue(BASE, str(reason), severity, blocks_launch=True))
    if trains and is_adapter(config.model.base):
        message = (
            "is a LoRA adapter; to train on from it, merge it into its base model first, "
            "with a stage of kind `export`"
        )
        findings.append(Issue(BASE, message))
    findings += context_faults(config, architecture.context, trains)
    return architecture, findings


def _skipped(what: str, reason: object) -> Issue:
    return Issue(BASE, f"skipped {what}: {reason}", "note")


def context_faults(config: Config, context: int | None, trains: bool) -> Iterator[Issue]:
    prompt, total = config.rollout.max_prompt_tokens, config.rollout.max_total_tokens
    whole = f"the model's context ({context})"
    lengths = {TOTAL: total} | {
        f"{key}.max_tokens": sft.max_tokens for key, sft in config.sft_stages
    }
    for key, length in lengths.items():
        if length and context and length > context:
            message = f"{length} is more than {whole}; {context} or less would fit"
            yield Issue(key, message, related=(BASE,))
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
        yield Issue(key, message, related=(PROMPT, TOTAL, BASE))


def _reply_limits(config: Config, trains: bool) -> dict[str, int]:
    """Each distinct limit, under the first key that has it."""
    keys: dict[int, str] = {}
    inherited = config.evaluation.max_new_tokens == config.rollout.max_new_tokens
    if (trains and config.runs_rl) or (inherited and config.set_names):
        keys[config.rollout.max_new_tokens] = "rollout"
    for key, each in config.evaluation.measurements() if config.set_names else ():
        keys.setdefault(each.max_new_tokens or config.rollout.max_new_tokens, key)
    return {f"{key}.max_new_tokens": limit for limit, key in keys.items()}
