"""Serves a model over OpenAI's chat API and vLLM's token protocol until it is stopped."""

import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from importlib.util import find_spec

from orchestrator.errors import InputError, missing_extra
from orchestrator.http import read_key
from orchestrator.jobs.policies import load_chat, remote_policy, served_context, vocabulary_size
from orchestrator.jobs.serve_source import ServeSource
from orchestrator.rollout.endpoint.address import is_loopback, listen, url_of
from orchestrator.rollout.endpoint.served import Served
from orchestrator.rollout.token_policy import TokenPolicy

log = logging.getLogger(__name__)


async def serve(
    source: ServeSource,
    host: str,
    port: int,
    key_env: str | None,
    allows_updates: bool,
    on_ready: Callable[[str], None],
) -> None:
    if key_env is not None and not (key_env.isascii() and key_env.isidentifier()):
        raise InputError("--api-key-env takes a variable's name, such as API_KEY, not the secret")
    config, key = source.config, read_key(key_env)
    if not key and not is_loopback(host):
        raise InputError(
            f"--host {host} lets other machines in, so it needs a token; put one in a variable, "
            "and name that with --api-key-env"
        )
    if allows_updates and config.topology.is_remote:
        raise InputError('--allow-updates needs weights here, and engine = "openai" has none')
    if config.topology.engine == "vllm":
        log.info("the built-in engine serves this model; for vLLM's speed, use `vllm serve`")
    local = () if config.topology.is_remote else ("torch", "transformers", "peft")
    for module in ("starlette", "uvicorn", *local):
        if find_spec(module) is None:
            raise missing_extra(module)
    from orchestrator.rollout.endpoint.serving import ServedPolicy, serving
    from orchestrator.rollout.endpoint.tokens import TokenApi

    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(host, port, "--host", "--port"))
        if config.topology.is_remote:
            remote = remote_policy(config)
            stack.push_async_callback(remote.close)
            await remote.client.start()
            served, tokens = ServedPolicy(remote, sys.maxsize, config.seed), None
        else:
            own = _load(source, allows_updates)
            policy = TokenPolicy(own.engine, own.chat, own.name, own.vocabulary_size)
            served = ServedPolicy(policy, own.context_length, config.seed)
            tokens = TokenApi(own, allows_updates)
        await stack.enter_async_context(serving(served, listener, key, tokens))
        log.info("serving %s; Ctrl-C stops it", served.policy.name)
        on_ready(f"{url_of(listener)}/v1")
        await asyncio.Event().wait()


def _load(source: ServeSource, allows_updates: bool) -> Served:
    from orchestrator.inference.builtin.served import ServedEngine
    from orchestrator.models.device import choose_device, choose_dtype, set_up_libraries
    from orchestrator.models.loading import load_model
    from orchestrator.models.source import ModelSource

    set_up_libraries()
    config = source.config
    weights, name = ModelSource(config.model.base, config.model.revision), config.model.base
    if source.run:
        weights, name = ModelSource(str(source.run.model), adapted=weights), source.run.path.name
    if allows_updates and weights.is_adapter:
        raise InputError(
            f"--allow-updates needs a whole model, and {weights.location} is an adapter; "
            f"serve {weights.base.location}"
        )
    device, chat = choose_device(config.compute), load_chat(weights, config.model)
    log.info("loading %s on %s", weights.location, device)
    model = load_model(weights, device, choose_dtype(config.model, device))
    engine = ServedEngine(model, chat.decode, config.rollout.concurrency)
    return Served(
        name, engine, chat, vocabulary_size(weights), served_context(weights), config.seed
    )
