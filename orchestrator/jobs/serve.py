"""Serves a model over OpenAI's chat API until it is stopped."""

import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from importlib.util import find_spec

from orchestrator.errors import InputError, missing_extra
from orchestrator.http import read_key
from orchestrator.jobs.policies import context_length, load_chat, remote_policy, vocabulary_size
from orchestrator.jobs.serve_source import ServeSource
from orchestrator.rollout.endpoint.address import is_loopback, listen, url_of
from orchestrator.rollout.policy import Policy
from orchestrator.rollout.token_policy import TokenPolicy

log = logging.getLogger(__name__)

UNSTATED_CONTEXT = 32_768
"""For a model that states none, whose replies might otherwise never end."""


async def serve(
    source: ServeSource, host: str, port: int, key_env: str | None, on_ready: Callable[[str], None]
) -> None:
    if key_env is not None and not (key_env.isascii() and key_env.isidentifier()):
        raise InputError("--api-key-env takes a variable's name, such as API_KEY, not the secret")
    config, key = source.config, read_key(key_env)
    if not key and not is_loopback(host):
        raise InputError(
            f"--host {host} lets other machines in, so it needs a token; put one in a variable, "
            "and name that with --api-key-env"
        )
    local = () if config.topology.is_remote else ("torch", "transformers", "peft")
    for module in ("starlette", "uvicorn", *local):
        if find_spec(module) is None:
            raise missing_extra(module)
    from orchestrator.rollout.endpoint.serving import ServedPolicy, serving

    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(host, port, "--host", "--port"))
        if config.topology.is_remote:
            remote = remote_policy(config)
            stack.push_async_callback(remote.close)
            await remote.client.start()
            served = ServedPolicy(remote, sys.maxsize, config.seed)
        else:
            served = ServedPolicy(*_load(source), config.seed)
        await stack.enter_async_context(serving(served, listener, key))
        log.info("serving %s; Ctrl-C stops it", served.policy.name)
        on_ready(f"{url_of(listener)}/v1")
        await asyncio.Event().wait()


def _load(source: ServeSource) -> tuple[Policy, int]:
    """With its context length."""
    import transformers

    from orchestrator.inference.builtin.engine import BuiltinEngine
    from orchestrator.models.device import choose_device, choose_dtype
    from orchestrator.models.loading import load_model
    from orchestrator.models.source import ModelSource

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = source.config
    weights, name = ModelSource(config.model.base, config.model.revision), config.model.base
    if source.run:
        weights, name = ModelSource(str(source.run.model), adapted=weights), source.run.path.name
    device, chat = choose_device(config.compute), load_chat(weights, config.model)
    log.info("loading %s on %s", weights.location, device)
    model = load_model(weights, device, choose_dtype(config.model, device))
    engine = BuiltinEngine(model, chat.decode, max_batch=config.rollout.concurrency)
    context = context_length(weights)
    policy = TokenPolicy(engine, chat, name, vocabulary_size(weights))
    return policy, context if context < sys.maxsize else UNSTATED_CONTEXT
