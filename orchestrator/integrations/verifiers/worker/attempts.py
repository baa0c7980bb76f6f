"""Makes a group of rollouts out of the attempts that an env of verifiers 0.4 compares.

Such an env runs its agent several times at once on a task, and compares the traces in `finalize`.
A rollout of rlrun is one conversation, so each episode makes only one of those attempts, and
`finalize` waits for the traces of the whole group."""

import asyncio
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Attempts:
    """The runs of the policy that one episode has asked for."""

    task: Any
    count: int = 0
    """How many of them the first one stands for."""
    first: "asyncio.Future[Any] | None" = None
    rewards: dict[str, Any] = field(default_factory=dict)
    """Those that the first run ended with."""


current: ContextVar[Attempts] = ContextVar("attempts")


def run_one_attempt(env: Any, policy: str) -> Any:
    """Changes the env for episodes that set `current`. Returns its own `finalize`."""
    setup, finalize = env.setup, env.finalize

    async def setting_up(agents: Any) -> None:
        await setup(agents)
        agent = getattr(agents, policy)
        agent.run = _sharing(agent.run, current.get())

    async def finalizing(task: Any, episode: Any) -> None:
        if current.get().count < 2:
            await finalize(task, episode)

    env.setup, env.finalize = setting_up, finalizing
    return finalize


def _sharing(run: Any, attempts: Attempts) -> Any:
    """A run that starts before the first has ended cannot depend on it, so it is a sibling."""

    async def running(task: Any, **keywords: Any) -> Any:
        first = attempts.first
        if task is not attempts.task or (first and first.done()):
            return await run(task, **keywords)
        attempts.count += 1
        if first:
            return await asyncio.shield(first)
        attempts.first = first = asyncio.get_running_loop().create_future()
        try:
            trace = await run(task, **keywords)
        except BaseException:
            first.cancel()
            raise
        attempts.rewards = dict(trace.rewards)
        first.set_result(trace)
        return trace

    return running
