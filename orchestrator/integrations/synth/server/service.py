"""Answers each of the service's requests."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from orchestrator.errors import did_you_mean
from orchestrator.inference.engine import ContextLimitError, SamplingParams
from orchestrator.integrations.synth.protocol import Call, find_environment
from orchestrator.integrations.synth.server import bodies, games
from orchestrator.integrations.synth.server.environment import EpisodeStart, ServedEnvironment
from orchestrator.integrations.synth.server.episode import EpisodeSnapshot, ServedEpisode
from orchestrator.integrations.synth.server.policy import (
    Policy,
    PolicySettings,
    as_calls,
    whole_call,
)
from orchestrator.integrations.synth.server.registry import Entry, Registry
from orchestrator.records import rounded_sum
from orchestrator.runtime.concurrency import race
from orchestrator.serving.http_server import ApiError, Json, invalid_value, validate_body

MAX_SNAPSHOTS, MAX_SNAPSHOT_BYTES = 10_000, 256 * 2**20
MAX_RUNS = 10_000


def _now() -> str:
    return datetime.now(UTC).isoformat()


@dataclass
class Run:
    """The environments and policies that were created under one id."""

    started_at: str = field(default_factory=_now)
    finished_at: str | None = None
    aborted: asyncio.Future[None] = field(default_factory=asyncio.Future)


@dataclass(frozen=True)
class PolicySnapshot:
    settings: PolicySettings
    defaults: SamplingParams
    move_parameter: str


@dataclass(frozen=True)
class Snapshot:
    content: EpisodeSnapshot | PolicySnapshot
    size: int


class EnvironmentService:
    def __init__(self, served: Sequence[ServedEnvironment], max_episodes: int) -> None:
        self._served = {each.config.label: each for each in served}
        self._max_episodes = max_episodes
        self._episodes = Registry[ServedEpisode](
            "environment", max_episodes, lambda each: each.is_over, ServedEpisode.close
        )
        self._policies = Registry[Policy]("policy", max_episodes, lambda _: False, Policy.close)
        self._snapshots = Registry[Snapshot]("snapshot", MAX_SNAPSHOTS, lambda _: True)
        self._runs = Registry[Run](
            "run", MAX_RUNS + 2 * max_episodes, lambda r: bool(r.finished_at)
        )

    def descriptions(self) -> Json:
        served = self._served.items()
        return {name: each.description(self._max_episodes).model_dump() for name, each in served}

    async def expire(self, idle_s: float) -> None:
        await self._episodes.expire(idle_s)
        await self._policies.expire(idle_s)
        await self._snapshots.expire(idle_s)
        self._finish_runs(self._runs.entries)

    async def close(self) -> None:
        for run in self._runs.entries.values():
            _abort(run.value)
        await self._episodes.remove(self._episodes.entries.values())
        await self._policies.remove(self._policies.entries.values())

    # Environments

    async def create_env(self, body: bodies.CreateEnv) -> Json:
        start = self._named(body.env_name).start(body.seed, body.config)
        entry = await self._open(body.rl_run_id, ServedEpisode(start))
        return {"env_id": entry.id} | entry.value.state()

    async def reset_env(self, body: bodies.ResetEnv) -> Json:
        async with self._episodes.using(body.env_id) as entry:
            start = entry.value.start
            start = start if body.seed is None else start.with_seed(body.seed)
            await entry.value.close()
            self._episodes.get(entry.id)  # or one that was terminated meanwhile would stay open
            entry.value = ServedEpisode(start)
            await self._begin(entry)
            return entry.value.state()

    async def step_env(self, body: bodies.StepEnv) -> Json:
        async with self._episodes.using(body.env_id) as entry:
            reward = await _step(episode := entry.value, body.tool_calls)
            if not body.failure_in_info:
                episode.raise_failure()
            return episode.state() | _outcome(episode, reward)

    async def snapshot_env(self, body: bodies.NamesEnv) -> Json:
        async with self._episodes.using(body.env_id) as entry:
            content = await entry.value.snapshot()
            return await self._keep(entry.run_id, Snapshot(content, content.size))

    async def restore_env(self, body: bodies.NamesSnapshot) -> Json:
        kept = self._snapshots.get(body.snapshot_id)
        if not isinstance(snapshot := kept.value.content, EpisodeSnapshot):
            raise invalid_value("snapshot_id", "is of a policy, not of an environment")
        entry = None
        if snapshot.saved:
            with suppress(ApiError):  # a class may have `snapshot` and no `restore`
                episode = ServedEpisode(snapshot.start, snapshot.saved)
                entry = await self._open(kept.run_id, episode, snapshot)
        entry = entry or await self._open(kept.run_id, ServedEpisode(snapshot.start), snapshot)
        return {"env_id": entry.id} | entry.value.state()

    async def terminate_env(self, body: bodies.NamesEnv) -> Json:
        await self._episodes.remove([entry := self._episodes.get(body.env_id)])
        self._finish_runs([entry.run_id])
        return {"ok": True}

    def _named(self, name: str | None) -> ServedEnvironment:
        kinds = {label: each.config.kind for label, each in self._served.items()}
        if not (found := find_environment(name, kinds)):
            problem = f"there is no environment `{name}`" if name else "is required"
            raise invalid_value("env_name", problem + did_you_mean(name or "", kinds))
        return self._served[found]

    async def _open(
        self, run_id: str, episode: ServedEpisode, snapshot: EpisodeSnapshot | None = None
    ) -> Entry[ServedEpisode]:
        entry = await self._episodes.add(run_id, episode)
        async with entry.lock:
            await self._begin(entry, snapshot)
        return entry

    async def _begin(
        self, entry: Entry[ServedEpisode], snapshot: EpisodeSnapshot | None = None
    ) -> None:
        """Removes the entry if it fails."""
        try:
            self._require_capacity(entry.value.start)
            await self._start_run(entry.run_id)
            self._episodes.get(entry.id)  # its run may have been aborted meanwhile
            await entry.value.open()
            if snapshot:
                await entry.value.catch_up(snapshot)
        except BaseException:
            await self._episodes.remove([entry])
            self._finish_runs([entry.run_id])
            raise

    def _require_capacity(self, start: EpisodeStart) -> None:
        if capacity := start.served.environment.capacity:
            episodes = (each.value for each in self._episodes.entries.values())
            if sum(e.start.served is start.served and not e.is_over for e in episodes) > capacity:
                message = f"`{start.served.config.label}` has room for {capacity} at once"
                raise ApiError(429, f"{message}; terminate one, or raise its `max_episodes`")

    # Policies

    async def create_policy(self, body: bodies.CreatePolicy) -> Json:
        """There is one kind of policy, whatever its name, since the environment has the prompt."""
        if body.bound_env_id:
            served = self._episodes.get(body.bound_env_id).value.start.served
        else:
            kinds = {label: each.config.kind for label, each in self._served.items()}
            name = find_environment(body.policy_name.removesuffix("-react"), kinds)
            served = self._served[name or next(iter(kinds))]
        return await self._add_policy(body.rl_run_id, _policy(body.config, served))

    async def step_policy(self, body: bodies.StepPolicy) -> Json:
        async with self._policies.using(body.policy_id) as entry:
            request = (policy := entry.value).request(body.observation)
            meta: Json = {"inference_request": policy.request_body(request)}
            if body.dry_run:
                return {"tool_calls": [], "meta": meta}
            reply = await policy.reply(request)
            return {"tool_calls": as_calls(reply), "meta": meta | {"message": reply.message}}

    async def snapshot_policy(self, body: bodies.NamesPolicy) -> Json:
        policy = (entry := self._policies.get(body.policy_id)).value
        content = PolicySnapshot(policy.settings, policy.defaults, policy.move_parameter)
        size = len(policy.settings.model_dump_json())
        return await self._keep(entry.run_id, Snapshot(content, size))

    async def restore_policy(self, body: bodies.NamesSnapshot) -> Json:
        kept = self._snapshots.get(body.snapshot_id)
        if not isinstance(saved := kept.value.content, PolicySnapshot):
            raise invalid_value("snapshot_id", "is of an environment, not of a policy")
        policy = Policy(saved.settings, saved.defaults, saved.move_parameter)
        return await self._add_policy(kept.run_id, policy)

    async def terminate_policy(self, body: bodies.NamesPolicy) -> Json:
        await self._policies.remove([entry := self._policies.get(body.policy_id)])
        self._finish_runs([entry.run_id])
        return {"ok": True}

    async def _add_policy(self, run_id: str, policy: Policy) -> Json:
        entry = await self._policies.add(run_id, policy)
        await self._start_run(run_id)
        return {"policy_id": entry.id}

    async def _keep(self, run_id: str, snapshot: Snapshot) -> Json:
        if (room := MAX_SNAPSHOT_BYTES - snapshot.size) < 0:
            raise ApiError(413, f"the state is larger than {MAX_SNAPSHOT_BYTES:,} bytes")
        latest_first, beyond = reversed(self._snapshots.entries.values()), []
        for each in latest_first:
            if (room := room - each.value.size) < 0:
                beyond.append(each)
        if beyond:
            await self._snapshots.remove(beyond)
        name = (await self._snapshots.add(run_id, snapshot)).id
        path = f"memory://{name}"
        return {"snapshot_id": name, "path": path, "rl_run_id": run_id, "size": snapshot.size}

    # Runs

    async def rollout(self, body: bodies.Rollout) -> Json:
        """Plays one episode, of at most as many turns as there are pairs of `ops`."""
        served, turns = self._named(body.env.env_name), len(body.ops) // 2
        if not turns or body.ops != ["agent", "env"] * turns:
            raise invalid_value("ops", 'must be "agent", "env" once for each turn')
        policy = _policy(body.policy.config, served)
        episode = ServedEpisode(served.start(body.env.seed, body.env.config))
        entry, steps = await self._open(body.run_id, episode), list[Json]()
        aborted = self._runs.get(body.run_id).value.aborted
        try:
            async with entry.lock:
                playing = _play(episode, policy, turns, steps)
                await race(playing, aborted, lambda: ApiError(409, "the run has been aborted"))
        except ApiError:
            if not aborted.done():
                raise
        finally:
            await self._episodes.remove([entry])
            await policy.close()
            self._finish_runs([body.run_id])
        reward = episode.total_reward
        trajectory = {
            "env_id": entry.id,
            "policy_id": entry.id,
            "inference_url": policy.settings.inference_url,
            "steps": steps,
            "length": len(steps),
            "final": None if aborted.done() else episode.state(),
        }
        metrics = {"episode_returns": [reward], "mean_return": reward, "num_episodes": 1}
        return {
            "run_id": body.run_id,
            "trajectories": [trajectory],
            "branches": {},
            "metrics": metrics | {"num_steps": len(steps)},
            "aborted": aborted.done(),
            "ops_executed": 2 * len(steps),
        }

    async def abort_run(self, body: bodies.NamesRun) -> Json:
        _abort(self._runs.get(body.run_id).value)
        await asyncio.gather(
            self._episodes.remove(self._episodes.of_run(body.run_id)),
            self._policies.remove(self._policies.of_run(body.run_id)),
        )
        return {"ok": True, "run_id": body.run_id}

    def run_status(self, run_id: str) -> Json:
        self._finish_runs([run_id])
        run = self._runs.get(run_id).value
        status = "aborted" if run.aborted.done() else "completed" if run.finished_at else "running"
        times = {"started_at": run.started_at, "finished_at": run.finished_at}
        return {"run_id": run_id, "status": status} | times

    async def _start_run(self, run_id: str) -> None:
        """An id that has been aborted starts anew, and one that has completed continues."""
        if not (entry := self._runs.entries.get(run_id)):
            await self._runs.add(run_id, Run(), name=run_id)
        elif entry.value.aborted.done():
            entry.value = Run()
        else:
            entry.value.finished_at = None

    def _finish_runs(self, run_ids: Iterable[str]) -> None:
        """A run has completed once nothing of it is open."""
        entries: list[Entry[Any]] = [*self._episodes.entries.values()]
        in_use = {each.run_id for each in (*entries, *self._policies.entries.values())}
        for run_id in set(run_ids) - in_use:
            if (run := self._runs.entries.get(run_id)) and not run.value.finished_at:
                run.value.finished_at = _now()


def _abort(run: Run) -> None:
    if not run.finished_at:
        run.finished_at = _now()
        run.aborted.set_result(None)


def _policy(config: Json, served: ServedEnvironment) -> Policy:
    settings = validate_body(PolicySettings, config)
    return Policy(settings, served.limits.sampling, games.move_parameter(served.config))


async def _step(episode: ServedEpisode, calls: list[Call]) -> float:
    """Returns what the step has earned. The last one includes the grade."""
    before = episode.total_reward
    await episode.play(episode.start.served.replies(calls, episode.tools))
    return rounded_sum([episode.total_reward, -before])


def _outcome(episode: ServedEpisode, reward: float) -> Json:
    return {
        "reward": None if episode.failure else reward,
        "done": episode.is_over,
        "truncated": episode.is_truncated,
    }


async def _play(episode: ServedEpisode, policy: Policy, turns: int, steps: list[Json]) -> None:
    """Appends to `steps`. Raises `ApiError` unless the episode gets a reward."""
    while not episode.is_over and len(steps) < turns:
        observation = episode.state()["observation"]
        try:
            reply = await policy.reply(policy.request(observation))
        except ContextLimitError:
            break
        # The conversation keeps the reply as it was sampled, unless its calls stand for moves.
        calls = as_calls(reply)
        reward = await _step(episode, [whole_call(reply)] if episode.tools else calls)
        steps.append({"obs": observation, "tool_calls": calls} | _outcome(episode, reward))
    before = episode.total_reward
    await episode.play([None])
    episode.raise_failure()
    steps[-1] |= _outcome(episode, steps[-1]["reward"] + episode.total_reward - before)
