"""`rlrun serve`: loads a model from a config, a run folder or the hub, and serves it."""

import asyncio
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.config.compute import ComputeConfig, TopologyConfig
from orchestrator.config.document import ConfigDocument
from orchestrator.config.files import ConfigFile
from orchestrator.config.issues import ConfigError, Diagnostic
from orchestrator.config.loading import ConfigDraft
from orchestrator.config.merging import merge_documents
from orchestrator.config.overrides import Override, is_variable
from orchestrator.config.registry import STAGES, load_kind
from orchestrator.config.rollout import RolloutConfig
from orchestrator.config.run import Config
from orchestrator.config.section import Product, Section
from orchestrator.config.toml_syntax import parse_toml
from orchestrator.errors import InputError, missing_extra
from orchestrator.rollout.chat_templates import load_renderer
from orchestrator.rollout.openai_model import remote_chat_model
from orchestrator.rollout.round_trip import check_round_trip
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.runtime.hardware import gc_paused
from orchestrator.serving.address import listen, read_server_key, url_of
from orchestrator.store.layout import RUN_FILE, RUNS
from orchestrator.store.run_folder import RunFolder

if TYPE_CHECKING:
    from orchestrator.serving.token_api import ServedModel


log = logging.getLogger(__name__)

SERVE_KEYS = (
    "model",
    "seed",
    "rollout.concurrency",
    "rollout.timeout_s",
    "compute.gpu_count",
    "compute.gpu_type",
    "topology.engine",
    "topology.url",
    "topology.api_key_env",
    "topology.extra_body",
)
_PARTLY_USED_SECTIONS: dict[str, type[Section]] = {
    "rollout": RolloutConfig,
    "compute": ComputeConfig,
    "topology": TopologyConfig,
}
_IGNORED_KEYS = {
    *(key for key in Config.model_fields if key not in _PARTLY_USED_SECTIONS),
    *(
        f"{name}.{key}"
        for name, section in _PARTLY_USED_SECTIONS.items()
        for key in section.model_fields
    ),
} - {*SERVE_KEYS}

ErrorFinder = Callable[[ConfigDraft], list[Diagnostic]]


@dataclass(frozen=True)
class ServeTarget:
    """What `rlrun serve` is asked to serve."""

    config: Config
    """Only the keys in `SERVE_KEYS` come from the user. The others have their defaults."""
    run: RunFolder | None = None
    """The run whose final model is served, if it is not `model.base` itself."""


def read_serve_target(
    source: str, overrides: Sequence[str], find_errors: ErrorFinder
) -> ServeTarget:
    """`source` is a config, a run folder, a model's folder or a hub id."""
    path, run = Path(source), None
    variables = [text for text in overrides if is_variable(text)]
    changes = [Override.read(text) for text in overrides if not is_variable(text)]
    for change in changes:
        if {change.parts[0], ".".join(change.parts[:2])} & _IGNORED_KEYS:
            raise InputError(f"--set {change.text}: a server reads only {', '.join(SERVE_KEYS)}")
    if os.path.isfile(path) or source.lower().endswith((".toml", ".j2")):  # noqa: PTH113
        document = ConfigDocument.read(path, variables)
    elif variables:
        raise InputError("--var needs a template; name one")
    elif _is_run(path):
        document = _document_of(run := RunFolder.open(path))
    else:
        document = ConfigDocument([ConfigFile(Path("the command line"), "", parse_toml(""))])
        changes.insert(0, Override.read(f"model.base={json.dumps(source, ensure_ascii=False)}"))
    document.data = _without_ignored_keys(document.data)
    document.overrides = [each.apply(document.data) for each in changes]
    return ServeTarget(_validated(document, find_errors), run)


def _is_run(path: Path) -> bool:
    folder = path if os.path.exists(path) else RUNS / path  # noqa: PTH110 (never raises)
    return any(os.path.exists(folder / name) for name in (RUN_FILE, "trials"))  # noqa: PTH110


def _document_of(run: RunFolder) -> ConfigDocument:
    """Returns the model's settings in the last stage that trains the policy, without the run's
    hardware."""
    products = {job.get("produces") for job in run.planned()["jobs"]} - {None}
    if products and Product.POLICY not in products:
        raise InputError(
            f"{run.path} has no model that can write replies, since none of its stages trains the "
            "policy; serve its config.toml for its base model"
        )
    if not run.model.is_dir():
        raise InputError(
            f"{run.path} has no final model, since it has not finished training; "
            "continue it with `rlrun resume`, or serve its config.toml for its base model"
        )
    document = ConfigDocument.read(run.config)
    untrained = [
        name for name, path in STAGES.items() if load_kind(path).produces != Product.POLICY
    ]
    trained = [s for s in document.data.get("stages", ()) if s.get("kind") not in untrained]
    data = merge_documents(
        document.data, {"model": trained[-1].get("model", {})} if trained else {}
    )
    document.data = {key: data[key] for key in data.keys() - {"compute", "topology"}}
    return document


def _without_ignored_keys(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Unknown keys stay, so that a misspelt one is reported."""
    return {
        key: _without_ignored_keys(value, f"{key}.")
        if not prefix and isinstance(value, dict)
        else value
        for key, value in table.items()
        if prefix + key not in _IGNORED_KEYS
    }


def _validated(document: ConfigDocument, find_errors: ErrorFinder) -> Config:
    draft = ConfigDraft(document, Config)
    errors = [each for each in find_errors(draft) if each.key != "environment"]
    if errors or not draft.config:
        raise ConfigError(errors)
    return draft.config


async def serve(
    target: ServeTarget,
    host: str,
    port: int,
    key_env: str | None,
    allows_updates: bool,
    on_ready: Callable[[str], None],
) -> None:
    config, key = target.config, read_server_key(host, key_env)
    if allows_updates and config.topology.is_remote:
        raise InputError(
            f'--allow-updates needs weights here, and engine = "{config.topology.engine}" has none'
        )
    if not (config.topology.is_remote or config.topology.engine_kind.runs_in_driver):
        log.info(
            "the built-in engine serves this model; for the speed of `%s`, start its own server",
            config.topology.engine,
        )
    local = () if config.topology.is_remote else ("torch", "transformers", "peft")
    for module in ("starlette", "uvicorn", *local):
        if find_spec(module) is None:
            raise missing_extra(module, "train" if local else "eval")
    # These need the extras, so they are imported only once those are known to be there.
    from orchestrator.serving.model_server import ChatService, run_model_server
    from orchestrator.serving.token_api import TokenApi

    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(host, port, "--host", "--port"))
        if config.topology.is_remote:
            remote = remote_chat_model(config)
            stack.push_async_callback(remote.close)
            await remote.check()
            served, tokens = ChatService(remote, sys.maxsize, config.seed), None
        else:
            own = await _load_served_model(target, allows_updates)
            chat_model = TokenChatModel(own.engine, own.renderer, own.name, own.vocabulary_size)
            served = ChatService(chat_model, own.context_length, config.seed)
            tokens = TokenApi(own, allows_updates)
        await stack.enter_async_context(run_model_server(served, listener, key, tokens))
        log.info("serving %s; Ctrl-C stops it", served.model.name)
        on_ready(f"{url_of(listener)}/v1")
        await asyncio.Event().wait()


async def _load_served_model(target: ServeTarget, allows_updates: bool) -> "ServedModel":
    with gc_paused():  # this imports torch, which is slow
        from orchestrator.inference.builtin.served import ServedEngine
    from orchestrator.inference.builtin.device_check import samples_as_on_cpu
    from orchestrator.models.device import apple_gpu, choose_device, choose_dtype, set_up_libraries
    from orchestrator.models.loading import load_model
    from orchestrator.models.source import ModelSource
    from orchestrator.serving.token_api import ServedModel

    set_up_libraries()
    config = target.config
    weights, name = ModelSource.of(config.model), config.model.base
    if target.run:
        weights, name = weights.trained_into(target.run.model), target.run.path.name
    if allows_updates and weights.is_adapter:
        raise InputError(
            f"--allow-updates needs a whole model, and {weights.location} is an adapter; "
            f"serve {weights.base.location}"
        )
    device, renderer = choose_device(config.compute), load_renderer(weights, config.model)
    check_round_trip(renderer, with_tools=False)
    log.info("chat format: %s", renderer.describe(with_tools=True))
    try:
        check_round_trip(renderer, with_tools=True)
    except InputError as error:  # only the clients know whether they will send tools
        log.warning("%s", error)
    dtype = choose_dtype(config.model, device)
    load = partial(load_model, weights, dtype=dtype, quantization=config.model.quantization)
    if (gpu := apple_gpu(config.compute)) and await samples_as_on_cpu(load, gpu, dtype):
        device = gpu
    log.info("loading %s on %s", weights.location, device)
    model = load(device)
    max_batch = config.concurrency(on_gpu=device.type != "cpu")
    engine = ServedEngine(model, renderer.decode, max_batch)
    return ServedModel(
        name,
        engine,
        renderer,
        weights.vocabulary_size(),
        weights.served_context_length(),
        config.seed,
    )
