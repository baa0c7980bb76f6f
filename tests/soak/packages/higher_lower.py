"""A game of several turns, for verifiers 0.4."""

import itertools
import os
import re

import verifiers.v1 as vf

__all__ = ["GameEnv", "GameTaskset"]


class GameData(vf.TaskData):
    secret: int


class GameTask(vf.Task[GameData]):
    @vf.reward(weight=0.5)
    async def brevity(self, trace: vf.Trace) -> float:
        if self.data.secret < 0:
            raise ValueError("the scorer is broken")
        return 1 / (1 + len(trace.last_reply))


class GameConfig(vf.TasksetConfig):
    first: int = 1


class GameTaskset(vf.Taskset[GameTask, GameConfig]):
    INFINITE = True

    def load(self):
        for secret in itertools.count(self.config.first):
            prompt = f"Guess my number, which is below {abs(secret) + 5}. Reply with a number."
            yield GameTask(GameData(prompt=prompt, secret=secret), self.config.task)


class GameEnvConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class GameEnv(vf.Env[GameEnvConfig]):
    async def run(self, task, agents):
        guess = None
        async with agents.player.interaction(task) as interaction:
            segment = await interaction.turn()
            while not segment.terminated:
                guess = int(next(iter(re.findall("[0-9]+", segment.last_reply)), 0))
                if guess == task.data.secret:
                    break
                segment = await interaction.turn(
                    "Higher." if guess < task.data.secret else "Lower."
                )
        interaction.trace.record_reward("found", float(guess == task.data.secret))
        interaction.trace.record_reward("open_files", len(os.listdir("/proc/self/fd")), weight=0)  # noqa: PTH208
