"""A package that exports a `Taskset`, for verifiers 0.4."""

import copy
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from typing import Any

from verifiers.v1.clients import ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.configs.client import EvalClientConfig
from verifiers.v1.harnesses.null import NullHarnessConfig
from verifiers.v1.runtimes import SubprocessConfig, runtime_is_local
from verifiers.v1.utils import loaders

from orchestrator.environments.base import ChatEndpointInfo
from orchestrator.errors import InputError
from orchestrator.integrations.verifiers.worker import attempts, chat_loop
from orchestrator.integrations.verifiers.worker.package import (
    DISABLED_URL,
    LoadRequest,
    Outcome,
    Package,
)
from orchestrator.records import Grade

CHAT_LOOP = "rlrun_chat_loop"
ENDLESS_TASKS = 10_000
RECORDED = ("rewards", "metrics", "info")
"""The parts of a trace that `finalize` writes to."""


class TasksetPackage(Package):
    def __init__(self, request: LoadRequest) -> None:
        sys.modules[CHAT_LOOP] = chat_loop  # verifiers finds a harness by importing its id
        config = _config(request, request.arguments)
        for name, agent in agent_config_fields(config).items():
            setattr(config, name, _on_this_machine(name, agent, request))
        _reject_hosted(config)
        self._policy, self._has_graders = _policy_agent(config), request.has_graders
        self._env = loaders.load_environment(config)
        self._finalize = attempts.run_one_attempt(self._env, self._policy)
        self.tasks = {"train": _tasks(self._env.taskset, request), "eval": []}
        if request.eval_arguments:
            held_out = _config(request, request.arguments | request.eval_arguments).taskset
            _reject_hosted(held_out)
            self.tasks["eval"] = _tasks(loaders.load_taskset(held_out), request)
            if not self.tasks["eval"]:
                raise InputError("`eval_arguments` give no tasks")

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        async with self._env.serving():
            # Its shared proxy would keep a client for every URL, and each rollout has its own.
            self._env._interception = None
            yield

    def content(self, task: Any) -> dict[str, Any]:
        return dict(task.data.model_dump(mode="json"))

    async def run_episode(self, task: Any, chat: ChatEndpointInfo) -> Outcome:
        attempts.current.set(asked := attempts.Attempts(task))
        client = EvalClientConfig(base_url=f"{chat.url}/v1", api_key_var="RLRUN_NO_KEY")
        # Not `run_slot`, whose retries would add a second try to the turns of the first.
        episode = await self._env.run_episode(task, ModelContext(chat.model, client))
        if isinstance(trace := self._policy_trace(episode), Grade):
            return Outcome(trace)
        is_compared = asked.count > 1
        if is_compared and (trace.rewards != asked.rewards or len(episode.traces) > 1):
            return Outcome(Grade.error("the package compares its attempts outside `finalize`"))
        if None in trace.rewards.values() or not (
            trace.rewards or is_compared or self._has_graders
        ):
            return Outcome(Grade.error("the package left it without a reward"))
        components = {name: float(reward.score) for name, reward in trace.rewards.items()}
        grade = Grade(float(trace.reward), components=components, is_skipped=not components)
        return Outcome(grade, (task, episode) if is_compared else None)

    async def score_group(self, states: list[Any]) -> list[Grade]:
        originals = [episode.traces[0] for _, episode in states]
        traces = [
            each.model_copy(update={key: copy.copy(getattr(each, key)) for key in RECORDED})
            for each in originals
        ]
        task, episode = states[0]
        await self._finalize(task, episode.model_copy(update={"traces": list(traces)}))
        return [
            Grade(
                float(after.reward - before.reward),
                components={
                    name: float(reward.score)
                    for name, reward in after.rewards.items()
                    if reward != before.rewards.get(name)
                },
            )
            for before, after in zip(originals, traces, strict=True)
        ]

    def _policy_trace(self, episode: Any) -> Any:
        """Returns an error's grade if the episode has no trace to train on."""
        errors = [*(error for trace in episode.traces for error in trace.errors), *episode.errors]
        if errors:
            cause = f"{errors[0].type}: {errors[0].message}"
            return Grade.error(cause, errors[0].traceback or "")
        if not episode.ok or any(trace.is_timeout for trace in episode.traces):
            ends = ", ".join(str(trace.stop_condition) for trace in episode.traces)
            return Grade.error(f"the package stopped it: {ends}")
        traces = [trace for trace in episode.traces if trace.agent.name == self._policy]
        if len(traces) != 1:
            return Grade.error(f"the package ran the model {len(traces)} times in one episode")
        return traces[0]


def _config(request: LoadRequest, arguments: dict[str, Any]) -> Any:
    return loaders.resolve_env_config(request.env | {"taskset": arguments | {"id": request.module}})


def _tasks(taskset: Any, request: LoadRequest) -> list[Any]:
    return request.take(
        taskset if taskset.bounded else taskset.take(request.max_tasks or ENDLESS_TASKS)
    )


def _on_this_machine(name: str, agent: Any, request: LoadRequest) -> Any:
    """Runs the agent locally. By default verifiers gives it a shell in a hosted sandbox."""
    harness, runtime = agent.harness, agent.runtime
    own = harness.id if harness else loaders.default_harness_id(request.module)
    if own == "null" or (own == "bash" and not harness):
        harness = (harness or NullHarnessConfig()).model_copy(update={"id": CHAT_LOOP})
        own = CHAT_LOOP
    if "runtime" not in request.env.get(name, {}):
        runtime = runtime if runtime_is_local(runtime) else SubprocessConfig()
        if runtime.type == "subprocess" and loaders.harness_class(own).EXECUTES_CODE:
            raise InputError(
                f"its harness `{own}` runs the model's commands; say where, with "
                f'env.{name}.runtime.type = "docker", or "subprocess" for no isolation'
            )
    return agent.model_copy(update={"harness": harness, "runtime": runtime})


def _policy_agent(config: Any) -> str:
    """The one agent that uses the rollout's URL, and so is trained."""
    policies = [name for name, agent in agent_config_fields(config).items() if not agent.client]
    if len(policies) != 1:
        raise InputError(
            f"{len(policies)} of its agents ({', '.join(policies)}) would be the policy, "
            "and exactly one must be; give each other one an `env.NAME.client` and `model`"
        )
    return str(policies[0])


def _reject_hosted(config: Any) -> None:
    for key, value in _settings(config):
        if key.endswith("runtime") and hasattr(value, "type") and not runtime_is_local(value):
            raise InputError(f"`{key}` is the hosted `{value.type}`; choose docker or subprocess")
        if getattr(value, "base_url", None) == DISABLED_URL:
            raise InputError(f"`{key}` would call hosted inference; give it a `base_url`")


def _settings(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    yield key, value
    is_table = hasattr(type(value), "model_fields")
    for name, inner in value if is_table else enumerate(value) if isinstance(value, list) else ():
        yield from _settings(inner, f"{key}.{name}".removeprefix("."))
