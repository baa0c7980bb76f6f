"""A package with a `load_environment` function, for verifiers 0.1."""

import functools
import inspect
import math
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import openai
import verifiers

from orchestrator.environments.base import ChatEndpointInfo
from orchestrator.errors import InputError, describe_error
from orchestrator.integrations.verifiers.worker.package import LoadRequest, Package
from orchestrator.records import Grade

_failures: ContextVar[list[str]] = ContextVar("failures")


class LegacyPackage(Package):
    def __init__(self, request: LoadRequest) -> None:
        if not hasattr(verifiers.types, "RolloutOutput"):
            raise InputError(f"verifiers {verifiers.__version__} is too old; install 0.1.10")
        if request.env or request.eval_arguments:
            key = "env" if request.env else "eval_arguments"
            raise InputError(f"`{key}` is only for a package with a `Taskset`; use `arguments`")
        self._env = env = verifiers.load_environment(request.module, **request.arguments)
        self.tasks = {
            "train": request.take(env.build_dataset() or ()),
            "eval": request.take(env.build_eval_dataset() or ()),
        }
        functions, weights = env.rubric._get_reward_funcs(), env.rubric._get_reward_weights()
        if any(map(env.rubric._is_group_func, functions)):
            raise InputError(
                "it has a reward for whole groups, and rlrun grades each rollout apart"
            )
        # A component is read as better when higher, so a penalty is stored with its sign.
        pairs = zip(functions, weights, strict=True)
        self._rewards = {f.__name__: math.copysign(1, weight) for f, weight in pairs if weight}
        self._openai = openai.AsyncOpenAI(api_key="none", max_retries=0, timeout=None)
        _note_failing_rewards({f.__name__ for f in functions} - set(self._rewards))

    def content(self, task: Any) -> dict[str, Any]:
        return dict(task)

    async def run_episode(self, task: Any, chat: ChatEndpointInfo) -> Grade:
        failures: list[str] = []
        _failures.set(failures)
        client = self._openai.copy(base_url=f"{chat.url}/v1")
        client.chat.completions.create = _ending_at_limits(client.chat.completions.create)
        if hasattr(verifiers, "OpenAIChatCompletionsClient"):  # after 0.1.10
            client = verifiers.OpenAIChatCompletionsClient(client)
        output = await self._env.run_rollout(task, client, chat.model, {})
        if error := output.get("error"):
            return Grade.error(str(error.get("error_chain_repr") or error))
        if output.get("stop_condition") == "timeout_reached":
            return Grade.error("it ran past the package's own time limit")
        if failures:
            return Grade.error(failures[0])
        metrics = output["metrics"]
        components = {
            name: sign * float(metrics[name])
            for name, sign in self._rewards.items()
            if name in metrics
        }
        return Grade(float(output["reward"]), components=components)


def _ending_at_limits(ask: Callable[..., Any]) -> Callable[..., Any]:
    """Makes verifiers grade an episode that runs out of turns or tokens, and not fail it."""

    async def asking(*arguments: Any, **keywords: Any) -> Any:
        try:
            return await ask(*arguments, **keywords)
        except openai.BadRequestError as error:
            if error.code == "context_length_exceeded":
                # verifiers goes by the wording alone.
                error.response = SimpleNamespace(text="This model's maximum context length is")
            raise

    return asking


def _note_failing_rewards(unweighted: set[str]) -> None:
    """verifiers scores a reward function that raises as 0, and only logs it."""
    call = verifiers.Rubric._call_individual_reward_func

    async def calling(rubric: Any, func: Callable[..., Any], state: Any) -> Any:
        @functools.wraps(func)
        async def watched(**keywords: Any) -> float:
            try:
                result = func(**keywords)
                return float(await result if inspect.isawaitable(result) else result)
            except Exception as error:
                _failures.get().append(f"{func.__name__}: {describe_error(error)}")
                raise

        return await call(rubric, func if func.__name__ in unweighted else watched, state)

    verifiers.Rubric._call_individual_reward_func = calling
