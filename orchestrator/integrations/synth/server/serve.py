"""Builds a config's environments, and serves them until it is cancelled."""

import asyncio
import logging
import sys
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.run import Config
from orchestrator.config.settings import Settings
from orchestrator.environments.base import Harness
from orchestrator.environments.grading import open_environment
from orchestrator.environments.history import SplitHistory
from orchestrator.errors import InputError, did_you_mean
from orchestrator.graders.local_models import LocalModels, device_without_policy
from orchestrator.inference.engine import SamplingParams
from orchestrator.integrations.synth.server.environment import ServedEnvironment
from orchestrator.integrations.synth.server.routes import Routes, error_body
from orchestrator.integrations.synth.server.service import EnvironmentService
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.serving.address import listen, read_server_key, url_of
from orchestrator.serving.http_server import HttpServer
from orchestrator.store.inputs import input_files

log = logging.getLogger(__name__)

MAX_EXPIRY_DELAY_S = 10.0
CALLS_THE_MODEL = "calls the model itself, so a client cannot step through it"


@dataclass(frozen=True)
class ServerOptions:
    host: str
    port: int
    api_key_env: str | None
    environments: list[str]
    """The names of those to serve. If it is empty, all are served."""
    max_episodes: int
    idle_timeout_s: float


async def serve_environments(
    config: Config, config_file: Path, options: ServerOptions, on_ready: Callable[[str], None]
) -> None:
    key, chosen = read_server_key(options.host, options.api_key_env), _chosen(config, options)
    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen(options.host, options.port, "--host", "--port"))
        await stack.enter_async_context(LocalModels(device_without_policy(config.compute)).shared())
        history = SplitHistory.of(config_file, config.model.base)
        served = [await _start(*each, config, history, stack) for each in chosen]
        service = EnvironmentService(served, options.max_episodes)
        stack.push_async_callback(service.close)
        server = HttpServer(listener, Routes(service, key).handle, error_body)
        stack.push_async_callback(server.close)
        await server.start()
        log.info("serving %s; Ctrl-C stops it", ", ".join(each.config.label for each in served))
        on_ready(url_of(listener))
        while True:
            await asyncio.sleep(min(options.idle_timeout_s / 4, MAX_EXPIRY_DELAY_S))
            await service.expire(options.idle_timeout_s)


def _chosen(config: Config, options: ServerOptions) -> list[tuple[EnvironmentConfig, Settings]]:
    """Of several environments with one name, the first stage's is served."""
    found: dict[str, tuple[EnvironmentConfig, Settings]] = {}
    for view in config.views:
        for each in view.settings.environment:
            found.setdefault(each.label, (each, view.settings))
    if not found:
        raise InputError("the config has no environment to serve; add [environment]")
    for name in options.environments:
        if name not in found:
            hint = did_you_mean(name, found)
            raise InputError(f"--environment: the config has no `{name}`{hint}")
    return [found[name] for name in dict.fromkeys(options.environments or found)]


async def _start(
    own: EnvironmentConfig,
    settings: Settings,
    config: Config,
    history: SplitHistory,
    stack: AsyncExitStack,
) -> ServedEnvironment:
    def refusal(reason: str) -> InputError:
        advice = "name the environments to serve with --environment"
        return InputError(f"`{own.label}` cannot be served, since it {reason}; {advice}")

    if own.writes_own_prompts:
        raise refusal(CALLS_THE_MODEL)
    if not (own.has_tasks and own.has_rewards):
        raise refusal(f"has no {'graders' if own.has_tasks else 'tasks'}")
    if any(each.is_relative for each in own.graders):
        raise refusal("has a grader that compares a group's rollouts, which only a trainer sees")
    sandboxes = SandboxPool(settings.sandbox, input_files(config))
    environment = await open_environment(own, sandboxes, history, stack)
    if environment.seating:
        raise refusal("has several seats, and the protocol has one player")
    task = (environment.train_tasks or environment.eval_tasks)[0]
    if isinstance(environment.open(task, group_seed=0, seed=0), Harness):
        raise refusal(CALLS_THE_MODEL)
    environment.check_task(task)
    await environment.self_test(task)
    if environment.graders:
        environment.graders.check_task(task)
    rollout = settings.rollout
    limits = EpisodeLimits(
        SamplingParams(
            rollout.max_new_tokens, temperature=rollout.temperature, top_p=rollout.top_p
        ),
        rollout.max_turns,
        sys.maxsize,
        rollout.timeout_s,
        tool_timeout_s=rollout.tool_timeout_s,
    )
    return ServedEnvironment(own, environment, limits)
