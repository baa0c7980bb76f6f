"""Finds the model's `config.json` without `transformers`, and checks the config against it."""

import json
import logging
import os
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.issues import Issue, Severity
from orchestrator.config.model import ModelConfig
from orchestrator.config.section import HUB_ID
from orchestrator.config.settings import Settings
from orchestrator.errors import InputError
from orchestrator.models.families import usable_context
from orchestrator.models.shape import Architecture
from orchestrator.models.support import NEEDED, language_models, sees_images, why_unsupported
from orchestrator.wording import either

if TYPE_CHECKING:
    from orchestrator.models.vision.processor_settings import ProcessorSettings

BASE, LORA, MAX_PIXELS = "model.base", "model.lora", "model.max_pixels"
MAX_PROMPT, MAX_TOTAL = "rollout.max_prompt_tokens", "rollout.max_total_tokens"

MAX_JSON_BYTES = 10_000_000
HUB_DEADLINE_S = 5
HUB_ERRORS = {
    "GatedRepoError": "the model is gated; accept its terms on the hub, and set HF_TOKEN",
    "RepositoryNotFoundError": "there is no such model; check the name, or set HF_TOKEN",
    "RevisionNotFoundError": "there is no such revision; check model.revision",
    "RemoteEntryNotFoundError": "the model has none; name a model in the transformers format",
}
HUB_UNREACHABLE = (
    "the hub can't be reached. Without it, pass --set model.base=FOLDER: a plan needs only the "
    "config.json in that folder, and a launch needs the whole model"
)


@requires(Access.FILES)
def check_architecture(context: CheckContext) -> Iterator[Issue]:
    config = context.model_json
    if reason := why_unsupported(config):
        yield context.error(BASE, reason)
    elif config.get("auto_map") and not language_models():
        yield context.note(
            BASE,
            "comes with its own code, which rlrun never runs; transformers is not installed, so "
            "only a launch can tell whether it supports this model itself",
        )


@requires(Access.FILES)
def check_continued_adapter(context: CheckContext) -> Iterator[Issue]:
    """If `model.base` is an adapter, the LoRA of a stage that starts from it continues it."""
    base, lora = context.settings.model.base, context.settings.model.lora
    earlier = context.run.resolved_stages[: context.stage.number or 0]
    is_first = not any(each.trains_policy for each in earlier)
    if not (context.trains and is_first and lora and is_adapter(base)):
        return
    try:
        saved = _read_json(Path(base, "adapter_config.json"))
    except _BrokenModelError:
        return  # it is reported with the model
    merge = "merge it into its base model with a stage of kind `export`"
    if saved.get("peft_type") != "LORA" or saved.get("bias", "none") != "none":
        yield context.error(
            BASE, f"is not a standard LoRA adapter; to train on, first {merge}", LORA
        )
        return
    own = {
        "rank": saved.get("r"),
        "alpha": saved.get("lora_alpha"),
        "modules_to_save": _layer_names(saved.get("modules_to_save")),
    }
    is_same = [lora.rank, lora.alpha, _layer_names(lora.modules_to_save)] == list(own.values())
    targets = _layer_names(lora.target_modules)
    if not is_same or targets not in (None, _layer_names(saved.get("target_modules"))):
        table = ", ".join(f"{key} = {json.dumps(value)}" for key, value in own.items() if value)
        yield context.error(
            LORA,
            f"differs from the adapter that {BASE} names. To continue that one, set it to "
            f"{{ {table:.300} }}; to train a new one, first {merge}",
            BASE,
        )


def _layer_names(paths: object) -> list[str] | None:
    """An adapter may record each layer's whole path, where a config gives its last part."""
    listed = paths if isinstance(paths, list) else []
    return sorted({str(path).rpartition(".")[2] for path in listed}) or None


@requires(Access.FILES)
def check_context_length(context: CheckContext) -> Iterator[Issue]:
    length = Architecture(context.model_json).context
    is_original = length == usable_context(context.model_json, stated=None)
    note = ", beyond which its long RoPE cannot be trained consistently" * is_original
    return context_length_issues(context, length, note)


def context_length_issues(
    context: CheckContext, length: int | None, note: str = ""
) -> Iterator[Issue]:
    """Checks the limits on tokens against each other, and against the model's if that is known."""
    rollout = context.settings.rollout
    prompt, total = rollout.max_prompt_tokens, rollout.max_total_tokens
    whole = f"the model's context ({length}){note}"
    row_limit = context.stage.spec.row_batch().max_tokens
    for key, tokens in {MAX_TOTAL: total, "stages.0.max_tokens": row_limit}.items():
        if tokens and length and tokens > length:
            message = f"{tokens} is more than {whole}; {length} or less would fit"
            yield context.error(key, message, BASE)
    limit = min(filter(None, (total, length)), default=None)
    budget = f"{MAX_TOTAL} ({total})" if limit == total else whole
    for key, reply in _reply_limits(context).items():
        if limit is None or (prompt or 1) + reply <= limit:
            continue
        fixes = [f"max_new_tokens = {limit - prompt}"] if prompt and prompt < limit else []
        fixes += [f"max_prompt_tokens = {limit - reply}"] if reply < limit else []
        message = f"{reply} leaves no room for a prompt in {budget}; lower it"
        if prompt:
            message = f"max_prompt_tokens ({prompt}) plus max_new_tokens ({reply}) is more than "
            message += f"{budget}; " + (f"{either(fixes)} would fit" if fixes else "lower both")
        yield context.error(key, message, MAX_PROMPT, MAX_TOTAL, BASE)


def _reply_limits(context: CheckContext) -> dict[str, int]:
    """Returns each distinct `max_new_tokens` that is used, under the first key that sets it."""
    settings, tables = context.settings, dict[int, str]()
    rollout_limit = settings.rollout.max_new_tokens
    is_inherited = settings.evaluation.max_new_tokens == rollout_limit
    if context.samples_tasks or (is_inherited and settings.set_names):
        tables[rollout_limit] = "rollout"
    for table, each in settings.evaluation.measurements() if settings.set_names else ():
        tables.setdefault(each.max_new_tokens or rollout_limit, table)
    return {f"{table}.max_new_tokens": limit for limit, table in tables.items()}


@requires(Access.FILES)
def check_chat_template(context: CheckContext) -> Iterator[Issue]:
    template = context.settings.model.chat_template
    if template and (error := _jinja_syntax_error(template)):
        yield context.error("model.chat_template", f"is not valid Jinja: {error}")


@lru_cache(maxsize=8)
def _jinja_syntax_error(source: str) -> str | None:
    from jinja2 import Environment, TemplateSyntaxError

    # transformers adds a tag that marks the assistant's tokens.
    for tag, substitute in (("endgeneration", "endwith"), ("generation", "with")):
        source = re.sub(rf"(\{{%[-+]?\s*){tag}\b", rf"\1{substitute}", source)
    try:
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
    except TemplateSyntaxError as error:
        return f"{error.message} (line {error.lineno} of the template)"
    except RecursionError:
        return "it nests too deeply"
    return None


STAGE_CHECKS = (
    check_architecture,
    check_continued_adapter,
    check_context_length,
    check_chat_template,
)


class ModelJson(NamedTuple):
    values: dict[str, Any]
    """The content of `config.json`, or nothing if it could not be read."""
    issues: tuple[Issue, ...] = ()
    processor: "ProcessorSettings | None" = None
    """With the pixel budget, if the model sees and its processor's files are at hand."""


class _UnavailableError(Exception):
    """`config.json` is not at hand, though the model may be fine."""


class _BrokenModelError(Exception):
    """The model cannot be loaded."""


def read_model_json(settings: Settings, trains: bool, may_download: bool) -> ModelJson:
    try:
        if settings.topology.is_remote:
            raise _UnavailableError("the model is behind an endpoint")
        file = _find_config_json(settings.model.base, settings.model.revision, may_download)
        values = _read_json(file)
    except _UnavailableError as reason:
        message = f"skipped the checks of context length, heads and memory: {reason}"
        return ModelJson({}, (Issue(BASE, message, "note"),))
    except _BrokenModelError as reason:
        # It may be an endpoint's name for its model, in a config that does not name the URL yet.
        may_be_served = not trains and not Path(settings.model.base).is_absolute()
        severity: Severity = "warning" if may_be_served else "error"
        return ModelJson({}, (Issue(BASE, str(reason), severity, blocks_launch=True),))
    if Architecture(values).shape is None and not why_unsupported(values):
        message = "skipped the memory estimate: config.json lacks the model's sizes"
        return ModelJson(values, (Issue(BASE, message, "note"),))
    if not sees_images(values):
        return ModelJson(values)
    return _with_processor(values, settings.model, file.parent, may_download)


def _with_processor(
    values: dict[str, Any], model: ModelConfig, folder: Path, may_download: bool
) -> ModelJson:
    """`folder` is that of `config.json`. An adapter's own files come before its base's."""
    from orchestrator.models.vision.processor_settings import read_settings

    is_on_hub = not Path(model.base).is_absolute()

    def find_file(name: str) -> Path | None:
        places = [folder / name] if is_on_hub else [Path(model.base, name), folder / name]
        found = next(filter(os.path.isfile, places), None)
        if found or not (is_on_hub and may_download):
            return found
        downloaded = _download(model.base, model.revision, name)
        return downloaded if isinstance(downloaded, Path) else None

    try:
        processor = read_settings(find_file)
    except (InputError, OSError) as error:
        return ModelJson(values, (Issue(BASE, f"cannot load the processor: {error}"),))
    try:
        return ModelJson(values, (), processor and processor.with_budget(model.max_pixels))
    except InputError as error:
        message = str(error).removeprefix(MAX_PIXELS).lstrip(": ")
        return ModelJson(values, (Issue(MAX_PIXELS, message, related=(BASE,)),))


def read_other_json(location: str, revision: str | None, may_download: bool) -> dict[str, Any]:
    """The `config.json` of a model other than the policy, or nothing if it is not at hand. Whatever
    names that model reports a broken one."""
    try:
        return _read_json(_find_config_json(location, revision, may_download))
    except (_UnavailableError, _BrokenModelError):
        return {}


def is_adapter(folder: str) -> bool:
    return os.path.isfile(Path(folder, "adapter_config.json"))  # noqa: PTH113 (never raises)


def _find_config_json(location: str, revision: str | None, may_download: bool) -> Path:
    """Looks in the model's folder, then in the hub's cache, then on the hub."""
    if Path(location).is_absolute() and is_adapter(location):
        adapter = _read_json(Path(location, "adapter_config.json"))
        location, revision = str(adapter.get("base_model_name_or_path")), adapter.get("revision")
    if (folder := Path(location)).is_absolute():
        if not os.path.isdir(folder):  # noqa: PTH112 (never raises)
            raise _BrokenModelError(f"no such folder: {folder}; name a folder or a hub id")
        if os.path.isfile(folder / "run.json"):  # noqa: PTH113
            raise _BrokenModelError(f"{folder} is a run folder; its weights are in model/")
        if os.path.isfile(folder / "model_index.json"):  # noqa: PTH113
            raise _BrokenModelError(f"{folder} is a diffusion model, and {NEEDED}")
        return folder / "config.json"
    if not HUB_ID.fullmatch(location):
        raise _BrokenModelError(f"`{location}` is neither a folder nor a hub id such as org/name")
    if cached := _find_in_hub_cache(location, str(revision or "main")):
        return cached
    if not may_download:
        raise _UnavailableError(f"{location} is not in the local cache (`rlrun plan` fetches it)")
    if isinstance(downloaded := _download(location, revision, "config.json"), _UnavailableError):
        raise downloaded
    return downloaded


def _find_in_hub_cache(hub_id: str, revision: str) -> Path | None:
    """Follows the cache's documented layout, since importing huggingface_hub takes longer than
    all the rest of a validation."""
    get = os.environ.get
    home = get("HF_HOME") or f"{get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = get("HF_HUB_CACHE") or get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    try:
        repository = Path(cache).expanduser() / f"models--{hub_id.replace('/', '--')}"
        if (ref := repository / "refs" / revision).is_file():
            revision = ref.read_text().strip()
        file = repository / "snapshots" / revision / "config.json"
        return file if file.is_file() else None
    except (OSError, ValueError, RuntimeError):
        return None


@cache
def _download(hub_id: str, revision: str | None, name: str) -> Path | _UnavailableError:
    """Returns a failure so that it is cached too, or each trial of a sweep would wait for it."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils.logging import set_verbosity
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    set_verbosity(logging.ERROR)
    try:
        return Path(hf_hub_download(hub_id, name, revision=revision, etag_timeout=HUB_DEADLINE_S))
    except Exception as error:
        kinds = (kind.__name__ for kind in type(error).__mro__)
        reason = next(filter(None, map(HUB_ERRORS.get, kinds)), HUB_UNREACHABLE)
        return _UnavailableError(f"the {name} of {hub_id} was not downloaded: {reason}")


def _read_json(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as content:
            values = json.loads(content.read(MAX_JSON_BYTES))
    except OSError as error:
        raise _BrokenModelError(f"cannot load the model: {file}: {error.strerror}") from None
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise _BrokenModelError(f"cannot load the model: {file} is not a JSON object")
    return values
