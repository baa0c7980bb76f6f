"""One environment as clients see it: its tasks by seed, and its moves as tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ConfigDict, NonNegativeInt

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.data.tasks import SeedList
from orchestrator.environments.base import Environment
from orchestrator.errors import did_you_mean
from orchestrator.integrations.games.base import GameConfig
from orchestrator.integrations.synth.protocol import (
    END_TOOL,
    HELD_OUT_SPLIT,
    REPLY_TOOL,
    TRAIN_SPLIT,
    Call,
    Description,
    WholeReply,
)
from orchestrator.integrations.synth.server import games
from orchestrator.openai_api.types import WireModel
from orchestrator.plain_data import to_text
from orchestrator.records import Task, ToolCall
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.tool_calls.parser import HERMES
from orchestrator.rollout.tool_calls.values import read_call
from orchestrator.serving.http_server import invalid_value, validate_body

INTERACT = "interact"
MOVE_TOOLS = (INTERACT, "interact_many")
MOVE_PARAMETERS = ("guess", "word", "action", "actions", "answer", "text")
SPLIT_ALIASES = dict.fromkeys(("eval", "validation"), HELD_OUT_SPLIT)


class EpisodeSettings(WireModel):
    """The `config` of an environment, besides a game's fixed settings."""

    model_config = ConfigDict(extra="allow")

    split: str | None = None
    group_seed: NonNegativeInt | None = None
    episode_seed: NonNegativeInt | None = None


class _ReplyArguments(WireModel):
    reply: WholeReply


@dataclass(frozen=True)
class EpisodeStart:
    """All that decides how an episode begins."""

    served: "ServedEnvironment"
    split: str
    seed: int
    group_seed: int
    episode_seed: int

    @property
    def task(self) -> Task:
        tasks = self.served.splits[self.split]
        return tasks[self.seed % len(tasks)]

    def with_seed(self, seed: int) -> "EpisodeStart":
        return replace(self, seed=seed, group_seed=seed, episode_seed=seed)


@dataclass(frozen=True, eq=False)
class ServedEnvironment:
    config: EnvironmentConfig
    environment: Environment
    limits: EpisodeLimits

    @property
    def splits(self) -> dict[str, Sequence[Task]]:
        """Those that have tasks. The first is the default."""
        own = self.environment
        sides = {TRAIN_SPLIT: own.train_tasks, HELD_OUT_SPLIT: own.eval_tasks}
        return {name: tasks for name, tasks in sides.items() if tasks}

    def description(self, max_episodes: int) -> Description:
        turns = self.limits.max_turns
        if isinstance(self.config, GameConfig):
            turns = min(turns, self.config.default_max_turns)
        return Description(
            kind=self.config.kind,
            sizes={name: len(tasks) for name, tasks in self.splits.items()},
            id_prefixes={
                name: tasks.prefix
                for name, tasks in self.splits.items()
                if isinstance(tasks, SeedList) and tasks.seeds == range(len(tasks))
            },
            max_turns=turns,
            max_episodes=min(max_episodes, self.environment.capacity or max_episodes),
        )

    def start(self, seed: int, config: dict[str, Any]) -> EpisodeStart:
        """Raises `ApiError` for a setting that it would otherwise have to ignore."""
        settings, fixed = validate_body(EpisodeSettings, config), games.fixed_settings(self.config)
        for key, value in (settings.model_extra or {}).items():
            if key not in fixed:
                hint = did_you_mean(key, [*fixed, *EpisodeSettings.model_fields])
                raise invalid_value("config", f"`{key:.80}` is not a setting{hint}")
            if value != fixed[key]:
                message = f"can only be {fixed[key]!r}, since the server's config sets up the game"
                raise invalid_value(f"config.{key}", message)
        split = settings.split or next(iter(self.splits))
        if (split := SPLIT_ALIASES.get(split, split)) not in self.splits:
            message = f"there are no `{split:.80}` tasks{did_you_mean(split, self.splits)}"
            raise invalid_value("config.split", message)
        group_seed = seed if settings.group_seed is None else settings.group_seed
        episode_seed = group_seed if settings.episode_seed is None else settings.episode_seed
        return EpisodeStart(self, split, seed, group_seed, episode_seed)

    def replies(self, given: list[Call], tools: list[dict[str, Any]]) -> list[WholeReply | None]:
        """The turns that a step's calls stand for. None ends the episode.

        Calls of the environment's `tools` are one turn together, and each move is one by itself."""
        own = {tool["function"]["name"] for tool in tools}
        calls = list(map(_read_call, given))
        replies: list[WholeReply | None] = []
        for call in calls:
            if call.name == END_TOOL:
                replies.append(None)
            elif call.name == REPLY_TOOL:
                replies.append(validate_body(_ReplyArguments, {"reply": call.arguments}).reply)
            elif not own or (call.name in MOVE_TOOLS and call.name not in own):
                replies += [WholeReply(content=move) for move in self._moves(call)]
            else:
                last = replies[-1] if replies else None
                earlier = last.tool_calls if last and not last.content else []
                replies[len(replies) - bool(earlier) :] = [_calling([*earlier, call])]
        return replies or [WholeReply(content="")]

    def _moves(self, call: ToolCall) -> list[str]:
        """A call that names no move is still a turn, to which the environment answers."""
        arguments = call.arguments
        names = [name for name in MOVE_PARAMETERS if name in arguments] or list(arguments)
        move = arguments[names[0]] if names else ""
        moves = move if isinstance(move, list) and names[0] == "actions" else [move]
        return [to_text(games.named_move(self.config, each)) for each in moves]


def _read_call(given: Call) -> ToolCall:
    """synth-ai's clients name a call's parts in several ways."""
    name = given.get("tool") or given.get("tool_name") or given.get("name")
    if not isinstance(name, str):
        raise invalid_value("tool_calls", "each needs a `tool` or `tool_name` that is text")
    call = read_call(name, given.get("args") or given.get("arguments") or {})
    return replace(call, id=given["id"]) if isinstance(given.get("id"), str) else call


def _calling(calls: list[ToolCall]) -> WholeReply:
    text = "\n".join(HERMES.write(call.name, call.arguments) for call in calls)
    return WholeReply(content="", tool_calls=calls, text=text)
