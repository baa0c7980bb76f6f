"""What episodes cost when the engine costs nothing:

python -m tests.benchmarks.episode_load [--episodes 3000] [--turns 4] [--connections 32]
"""

import argparse
import asyncio
import itertools
import json
import os
import time

import httpx

from orchestrator.data.tasks import SeedList
from orchestrator.environments.base import Environment, InitialObservation, Session, StepResult
from orchestrator.inference.engine import Sample, SamplingParams
from orchestrator.integrations.synth.config import SynthEnvConfig
from orchestrator.models.source import ModelSource
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.rollout.tape import TokenChatModel
from tests.benchmarks.instant_server import instant_server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL = {"name": "walk", "parameters": {"type": "object", "properties": {"to": {"type": "string"}}}}
REPLY = '<tool_call>\n{"name": "walk", "arguments": {"to": "north"}}\n</tool_call>'
SCENE = "You are in room {} of a long corridor. Doors lead north and south, and a lamp is lit."
GROUP_SIZE = 4


def service():
    ids, worlds, counts = itertools.count(), set(), {"requests": 0, "most_open": 0}

    def answer(path, body):
        counts["requests"] += 1
        if path == b"/env/create":
            worlds.add(env_id := str(next(ids)))
            counts["most_open"] = max(counts["most_open"], len(worlds))
            return {"env_id": env_id, "observation": {"text": SCENE.format(env_id)}, "step_idx": 0}
        if path == b"/env/step":
            observation = {"text": SCENE.format(counts["requests"])}
            return {"observation": observation, "step_idx": 1, "reward": 1.0, "done": False}
        worlds.discard(body.get("env_id"))
        return counts | {"open": len(worlds)}

    return instant_server(lambda *request: json.dumps(answer(*request)))


class InstantEngine:
    def __init__(self, chat):
        self._ids = chat.encode(REPLY) + chat.default_ending

    async def sample(self, *_):
        return Sample(list(self._ids), [-0.5] * len(self._ids), "stop", 0)


class Corridor(Environment, Session):
    name, train_tasks, rooms = "corridor", SeedList(range(10**6)), itertools.count()

    def open(self, *_):
        return self

    async def prepare(self):
        messages = [{"role": "user", "content": SCENE.format(next(self.rooms))}]
        return InitialObservation(messages, [{"type": "function", "function": TOOL}])

    async def advance(self, turn):
        return StepResult(
            [turn.tool_calls[0].result(SCENE.format(next(self.rooms)))], 1.0, done=False
        )


async def play(chat, environment, episodes, turns, concurrency, deterministic=False):
    """How many episodes earned what they should."""
    player = RolloutRunner(TokenChatModel(InstantEngine(chat), chat), concurrency, deterministic)
    tasks = environment.train_tasks[: episodes // GROUP_SIZE]
    draws = [GroupRequest(environment, task, seed) for seed, task in enumerate(tasks)]
    await environment.start()
    groups = await player.run(
        draws, GROUP_SIZE, EpisodeLimits(SamplingParams(64), turns, 8192, 600)
    )
    await environment.close()
    return sum(reward == turns for group in groups for reward in group.rewards)


async def bare_client(url, requests, connections):
    pending, tls = iter(range(requests)), httpx.create_ssl_context()

    async def ask():
        async with httpx.AsyncClient(verify=tls, timeout=60) as client:
            for _ in pending:
                (await client.post(f"{url}/env/step", json={"env_id": "0"})).json()

    await asyncio.gather(*(ask() for _ in range(connections)))


def timed(work):
    wall, cpu = time.perf_counter(), time.process_time()
    return asyncio.run(work), time.perf_counter() - wall, time.process_time() - cpu


def remote(chat, url, episodes, turns, connections):
    os.environ["BENCHMARK_KEY"] = "not-a-secret"
    keys = {"url": url, "api_key_env": "BENCHMARK_KEY", "connections": connections}
    config = SynthEnvConfig(kind="synth_env", env_name="corridor", tools=[TOOL], **keys)
    whole, wall, cpu = timed(play(chat, config.build(None), episodes, turns, episodes))
    counts, requests = httpx.get(f"{url}/counts").json(), episodes * (turns + 2)
    _, bare_wall, bare_cpu = timed(bare_client(url, requests, connections))
    print(
        f"{episodes} episodes of {turns} turns: {counts['most_open']} open at once, "
        f"{episodes - whole} lost, {counts['open']} left open"
    )
    for clock, ours, bare in (("wall", wall, bare_wall), ("CPU", cpu, bare_cpu)):
        print(
            f"{clock}: {requests / ours:.0f} requests/s, {bare / ours:.2f}x a bare httpx client's "
            f"{requests / bare:.0f}"
        )


def main(episodes, turns, connections):
    episodes -= episodes % GROUP_SIZE
    with service() as url:
        chat = Renderer(ModelSource(MODEL).tokenizer(), {})
        asyncio.run(play(chat, Corridor(), GROUP_SIZE, turns, GROUP_SIZE))  # compiles the template
        remote(chat, url, episodes, turns, connections)
    for deterministic in (True, False):
        whole, _, cpu = timed(play(chat, Corridor(), episodes, turns, 64, deterministic))
        assert whole == episodes
        print(f"in process, {deterministic=}: {1000 * cpu / episodes / turns:.2f} ms of CPU a turn")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for option, default in (("--episodes", 3000), ("--turns", 4), ("--connections", 32)):
        parser.add_argument(option, type=int, default=default)
    main(**vars(parser.parse_args()))
