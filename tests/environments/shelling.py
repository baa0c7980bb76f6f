"""Plays shell tasks with scripted replies, through the real episode loop."""

import json
from dataclasses import dataclass

from orchestrator.environments.shell.config import ShellConfig
from orchestrator.inference.engine import SamplingParams
from orchestrator.records import ToolCall, Turn
from orchestrator.rollout.chat_model import Reply
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from tests.project import write_lines

SOLVE = "cat in/number > out"
THINK_FOREVER = "<think>It may be 42"
ROW = {
    "prompt": "copy the number",
    "task_files": {"in/number": "42\n"},
    "outputs": ["out"],
    "verifier_files": {"expected": "42\n"},
    "verify": 'test "$(cat out)" = "$(cat expected)"',
}


@dataclass
class Script:
    """A policy that runs its commands, one a turn, and then says that it is done."""

    steps: tuple
    name = "script"
    sees_images = False
    segments = ()

    def start_conversation(self, *_, **__):
        return self

    def prepare_observation(self, message, max_tokens):
        return message

    async def reply(self, request, on_text=None):
        done = sum(message["role"] == "assistant" for message in request.messages)
        if self.steps[done : done + 1] == (THINK_FOREVER,):
            return Reply(Turn(THINK_FOREVER, 1, "length", 0), THINK_FOREVER, 0)
        calls = [
            step if isinstance(step, ToolCall) else ToolCall("shell", {"command": step})
            for step in self.steps[done : done + 1]
        ]
        return Reply(Turn("", 1, "stop", 0, tool_calls=calls), "" if calls else "done", 0)


def environment_of(pool, folder, *rows, **settings):
    path = write_lines(folder / "tasks.jsonl", [ROW | row for row in rows or [{}]])
    return ShellConfig(kind="shell", eval=str(path), **settings).build(pool)


async def play(environment, *steps, group_size=1, timeout_s=120):
    draws = [GroupRequest(environment, task, 0) for task in environment.eval_tasks]
    rules = EpisodeLimits(SamplingParams(1, 1.0), len(steps) + 1, 10**6, timeout_s)
    groups = await RolloutRunner(Script(steps), 64).run(draws, group_size, rules)
    return [rollout for group in groups for rollout in group.rollouts]


def results(rollout):
    said = [message["content"] for message in rollout.messages if message["role"] == "tool"]
    return [text if text.startswith("Error: ") else json.loads(text) for text in said]
