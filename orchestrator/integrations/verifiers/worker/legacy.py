"""A package with a `load_environment` function, for verifiers 0.1."""

import copy
import functools
import inspect
import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import openai
import verifiers

from orchestrator.environments.base import ChatEndpointInfo
from orchestrator.errors import InputError, describe_error, user_traceback
from orchestrator.integrations.verifiers.worker.package import LoadRequest, Outcome, Package
from orchestrator.records import Grade

_failures: ContextVar[list[Grade]] = ContextVar("failures")
_deferred: ContextVar[dict[Any, Any]] = ContextVar("deferred")
"""The episode's state, by each rubric that has rewards for whole groups."""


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
        # A component is read as better when higher, so a penalty is stored with its sign.
        pairs = zip(functions, weights, strict=True)
        self._rewards = {f.__name__: math.copysign(1, weight) for f, weight in pairs if weight}
        self._openai = openai.AsyncOpenAI(api_key="none", max_retries=0, timeout=None)
        _note_failing_rewards({f.__name__ for f in functions} - set(self._rewards))
        _defer_group_rewards()

    def content(self, task: Any) -> dict[str, Any]:
        return dict(task)

    async def run_episode(self, task: Any, chat: ChatEndpointInfo) -> Outcome:
        deferred: dict[Any, Any] = {}
        _deferred.set(deferred)
        grade = await self._grade_episode(task, chat)
        if deferred and not (grade.reward or grade.components):
            grade = replace(grade, is_skipped=grade.reward is not None)
        return Outcome(grade, deferred or None)

    async def score_group(self, states: list[Any]) -> list[Grade]:
        grades = [Grade(0.0)] * len(states)
        for rubric in states[0]:
            own = [copy.copy(each[rubric]) for each in states]
            for func, weight in _functions(rubric, for_groups=True):
                _failures.set(failures := list[Grade]())
                scores = await rubric._call_group_reward_func(_watched(func, list), own)
                if failures or len(scores) != len(own):
                    cause = f"{func.__name__} gave {len(scores)} scores to {len(own)} rollouts"
                    return [next(iter(failures), Grade.error(cause))] * len(states)
                sign = math.copysign(1, weight)
                grades = [
                    grade.joined(Grade(weight * score, components={func.__name__: sign * score}))
                    for grade, score in zip(grades, map(float, scores), strict=True)
                ]
        return grades

    async def _grade_episode(self, task: Any, chat: ChatEndpointInfo) -> Grade:
        failures: list[Grade] = []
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
            return failures[0]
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
        is_watched = func.__name__ not in unweighted
        return await call(rubric, _watched(func, float) if is_watched else func, state)

    verifiers.Rubric._call_individual_reward_func = calling


def _watched(func: Callable[..., Any], convert: Callable[[Any], Any]) -> Callable[..., Any]:
    @functools.wraps(func)
    async def watched(**keywords: Any) -> Any:
        try:
            result = func(**keywords)
            return convert(await result if inspect.isawaitable(result) else result)
        except Exception as error:
            cause = f"{func.__name__}: {describe_error(error)}"
            _failures.get().append(Grade.error(cause, user_traceback(error)))
            raise

    return watched


def _defer_group_rewards() -> None:
    """verifiers refuses to score one rollout by a rubric that has a function over groups. Such a
    rubric now runs only its other functions, and leaves the state for `score_group`."""
    score = verifiers.Rubric.score_rollout

    async def scoring(rubric: Any, state: Any) -> None:
        if not any(map(rubric._is_group_func, rubric.funcs)):
            await score(rubric, state)
            return
        if _functions(rubric, for_groups=True):
            _deferred.get()[rubric] = state
        if not (pairs := _functions(rubric, for_groups=False)):
            await rubric.dummy_score_rollout(state)
            return
        alone = copy.copy(rubric)
        alone.funcs, alone.weights = map(list, zip(*pairs, strict=True))
        await score(alone, state)

    verifiers.Rubric.score_rollout = scoring


def _functions(rubric: Any, for_groups: bool) -> list[tuple[Callable[..., Any], float]]:
    """With their weights. A function over groups that has no weight is never needed."""
    pairs = zip(rubric.funcs, rubric.weights, strict=True)
    own = [(func, weight) for func, weight in pairs if rubric._is_group_func(func) == for_groups]
    return [(func, weight) for func, weight in own if weight or not for_groups]
