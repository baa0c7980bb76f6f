"""Episodes with a perfect pupil: an engine that says exactly what SFT would train a model to."""

import asyncio
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from orchestrator.environments.dataset import DatasetConfig
from orchestrator.environments.prompted import PromptedEnvironment
from orchestrator.graders.environment import EnvironmentGraders
from orchestrator.inference.engine import Sample, SamplingParams
from orchestrator.records import Task
from orchestrator.rollout.demonstrations import encode_demonstration
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.rollout.tape import TokenChatModel
from tests.conformance import lessons

GRADERS = [
    {"kind": "exact"},
    {"kind": "regex", "pattern": lessons.ANSWER},
    {"kind": "length", "unit": "characters", "min": 1},
    {"kind": "python", "function": f"{lessons.__file__}:mentions_answer"},
]
FULL_REWARD = len(GRADERS)
LIMITS = EpisodeLimits(SamplingParams(1000), max_turns=4, max_total_tokens=20_000, timeout_s=600)


@dataclass(frozen=True)
class Exchange:
    prompt: list[int] | None
    """None stands for any prompt."""
    reply: list[int]


@cache
def environment(*tools):
    functions = [f"{lessons.__file__}:{name}" for name in tools]
    config = DatasetConfig(kind="dataset", train="unread.jsonl", graders=GRADERS, tools=functions)
    built = PromptedEnvironment(config, [], [])
    built.graders = EnvironmentGraders(config, built, sandboxes=None)
    return built


def environment_of(messages):
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    return environment(*sorted({call["function"]["name"] for call in calls}))


def tools_of(messages):
    return environment_of(messages).toolbox.schemas


def taught(renderer, messages, tools=None):
    """Each reply that SFT trains on, with the prompt that it follows."""
    row = {"messages": messages, "tools": tools_of(messages) if tools is None else tools}
    exchanges = []
    for segment in encode_demonstration(renderer, Task("lesson", row, "lesson:1")).segments:
        start, ids = len(segment.prompt_token_ids), segment.token_ids
        for is_trained, run in groupby(segment.loss_mask):
            end = start + len(list(run))
            if is_trained:
                exchanges.append(Exchange(ids[:start], ids[start:end]))
            start = end
    return exchanges


class Pupil:
    """Stops as an engine does: at a stop token or string, or else when it runs out of tokens."""

    def __init__(self, checkpoint, exchanges):
        self._decode, self._exchanges = checkpoint.decode, list(exchanges)
        self._eos = checkpoint.tokenizer.eos_token_id
        self.heard, self.said = [], []

    async def sample(self, prompt, params, *_):
        self.heard.append(list(prompt.token_ids))
        reply = self._exchanges[min(len(self.said), len(self._exchanges) - 1)].reply
        stops = (end for end in range(1, len(reply) + 1) if self._stops(reply[:end], params))
        end = next(stops, None)
        self.said.append(reply[:end])
        return Sample(reply[:end], [0.0] * len(reply[:end]), "stop" if end else "length", 0)

    def _stops(self, ids, params):
        has_stop = params.stop and any(each in self._decode(ids) for each in params.stop)
        return has_stop or ids[-1] in params.stop_token_ids

    def assert_followed_the_lesson(self):
        """RL's prompts are SFT's, token for token, and each reply stopped at its last token."""
        for exchange, heard, said in zip(self._exchanges, self.heard, self.said, strict=False):
            # After an end of turn of several tokens, SFT adds the EOS that plain `generate` needs.
            unsaid = exchange.reply[len(said) :]
            assert unsaid in ([], [self._eos]), f"it is stopped before {self._decode(unsaid)!r}"
            assert self._decode(heard) == self._decode(exchange.prompt)
            assert heard == exchange.prompt, "RL's prompt has the same text in other tokens"


def run_episode(renderer, pupil, messages):
    """Starts from the lesson's messages before its first reply."""
    first_reply = [message["role"] for message in messages].index("assistant")
    task = Task("task", {"messages": messages[:first_reply], "answer": lessons.ANSWER}, "task:1")
    runner = RolloutRunner(TokenChatModel(pupil, renderer), concurrency=1)
    request = GroupRequest(environment_of(messages), task, seed=0)
    (group,) = asyncio.run(runner.run([request], 1, LIMITS))
    return group.rollouts[0]
