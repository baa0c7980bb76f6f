"""Scores scripted replies by running them as episodes, so they are graded as a model's would be."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice, product

from orchestrator.config.settings import Settings
from orchestrator.data.messages import whole_text
from orchestrator.environments.base import Environment
from orchestrator.images.messages import text_without_images
from orchestrator.records import Message, Rollout, Segment, Task, TrainerState, Turn
from orchestrator.rollout.chat_model import (
    ChatModel,
    ChatRequest,
    OnText,
    Reply,
    TextChatModel,
    cut_at_stop,
    estimate_tokens,
)
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.episode import EpisodeLimits, EpisodeRequest
from orchestrator.rollout.failure_review import NoReview
from orchestrator.rollout.fixed_seats import Players
from orchestrator.rollout.harness import Recorder
from orchestrator.rollout.overlong_penalty import penalize_overlong
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.seeding import derive_seed

Writer = Callable[[Task, str], str | None]
"""Writes each reply of an episode from its task and the latest message, or None if it has none."""

WORD = re.compile(r"\s*\S+|\s+")
"""Words stand in for tokens where there is no tokenizer."""


class OutOfCallsError(Exception):
    """More replies were asked for than the scorer may grade."""


def _text(message: Message) -> str:
    """A reply that echoes the prompt can repeat only its words."""
    return whole_text(message | {"content": text_without_images(message)})


@dataclass(frozen=True, slots=True)
class Score:
    reward: float | None
    """None if there was no reply to give, or if it got no score."""
    rollout: Rollout

    @property
    def reply(self) -> str:
        return self.rollout.turns[0].text if self.rollout.turns else ""

    @property
    def prompt(self) -> list[str]:
        """The text of each message before the first reply."""
        messages = self.rollout.messages
        replies = [n for n, each in enumerate(messages) if each["role"] == "assistant"]
        start = min(replies[-len(self.rollout.turns) :], default=len(messages))
        return [_text(each) for each in messages[:start]] or [""]


@dataclass
class _Script(TextChatModel):
    """Plays one episode. It never calls a tool, whatever its text looks like."""

    writer: Writer
    task: Task
    renderer: Renderer | None
    has_no_reply: bool = False
    _segments: list[Segment] = field(default_factory=list)
    name = "script"
    thinks = True

    @property
    def segments(self) -> list[Segment]:
        return self._segments

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        messages, sampling = request.messages, request.sampling
        seen = (each for each in reversed(messages) if each["role"] != "assistant")
        written = self.writer(self.task, _text(next(seen, {"content": ""})))
        self.has_no_reply |= written is None and not any(m["role"] == "assistant" for m in messages)
        start = whole_text(messages[-1]) if request.continue_final_message else ""
        text = cut_at_stop(written or "", sampling.stop, sampling.kept_stop, start)
        own = text.removeprefix(start)
        if self.renderer:
            ids = [*self.renderer.encode(own), *sorted(self.renderer.eos_ids)[:1]]
            self._segments.append(Segment([], ids, [1] * len(ids), [0.0] * len(ids)))
            texts = self.renderer.token_texts(ids) if request.wants_token_texts else None
            turn = Turn(text, len(ids), "stop", 0, token_texts=texts)
        else:
            words = [*WORD.findall(own), ""]
            turn = Turn(text, len(words), "stop", 0, token_texts=words)
        return Reply(turn, text, estimate_tokens(request), thinks=True)


@dataclass(frozen=True, slots=True)
class _ScriptedEpisode(EpisodeRequest):
    script: _Script | None = None


@dataclass(frozen=True, slots=True)
class _ScriptedGroup(GroupRequest):
    scripts: Sequence[_Script] = ()

    def episodes(self, samples: int) -> list[EpisodeRequest]:
        return [
            _ScriptedEpisode(self.environment, self.task, self.seed, number, None, script)
            for number, script in enumerate(self.scripts)
        ]


def _script_of(request: EpisodeRequest) -> ChatModel:
    assert isinstance(request, _ScriptedEpisode)
    assert request.script
    return request.script


@dataclass
class Scorer:
    """Scores each writer once on each task, and remembers the result."""

    environment: Environment
    settings: Settings
    limits: EpisodeLimits
    renderer: Renderer | None = None
    recorder: Recorder | None = None
    players: Players | None = None
    max_replies: int = 0
    """How many replies it may grade in all. The rest of a reply's group is not counted."""
    peers: Sequence[Writer] = ()
    """The rest of each reply's group, if a grader compares replies. Since every reply meets the
    same peers, its score can be compared with the others'."""
    graded: int = 0
    lowest: float = 0.0
    """The lower of 0 and the lowest reward so far."""
    _scores: dict[tuple[Writer, str], Score] = field(default_factory=dict)

    @property
    def compares_replies(self) -> bool:
        graders = self.environment.graders
        return self.environment.has_group_rewards or bool(graders and graders.has_relative)

    @property
    def seen(self) -> Iterable[Score]:
        return self._scores.values()

    def count_tokens(self, text: str) -> int:
        return len(self.renderer.encode(text) if self.renderer else WORD.findall(text))

    def change_peers(self, peers: Sequence[Writer]) -> None:
        self.peers = peers
        if self.compares_replies:
            self._scores.clear()

    async def score(self, writers: Sequence[Writer], tasks: Sequence[Task]) -> list[list[Score]]:
        """Returns each writer's score on each task."""
        pairs = {(writer, task.id): task for writer, task in product(writers, tasks)}
        new = {key: task for key, task in pairs.items() if key not in self._scores}
        if self.graded + len(new) > self.max_replies:
            raise OutOfCallsError
        self.graded += len(new)
        requests = [self._group(writer, task) for (writer, _), task in new.items()]
        runner = RolloutRunner(
            _Script(lambda *_: "", Task("", {}), self.renderer),
            self.settings.concurrency(False),
            in_lockstep=False,
            recorder=self.recorder,
            reviewer=NoReview(),
            players=self.players,
            model_of=_script_of,
        )
        groups = await runner.run(requests, 1, self.limits) if requests else []
        for key, request, group in zip(new, requests, groups, strict=True):
            own = [each for each in group.rollouts if each.sample == 0]
            reward = None if request.scripts[0].has_no_reply else self._mean_reward(own)
            self._scores[key] = Score(reward, own[0])
            self.lowest = min(self.lowest, reward or 0.0)
        return [[self._scores[writer, task.id] for task in tasks] for writer in writers]

    def reward_of(self, rollout: Rollout) -> float | None:
        """With the penalty that training adds. The rollout itself is left as it is."""
        if penalty := self.settings.algorithm.overlong_penalty:
            rollout = replace(rollout)
            penalize_overlong(rollout, penalty, self.limits.sampling.max_new_tokens)
        return rollout.grade.reward

    def _mean_reward(self, seats: Sequence[Rollout]) -> float | None:
        if any(each.grade.status != "ok" or each.grade.is_skipped for each in seats):
            return None
        return sum(self.reward_of(each) or 0.0 for each in seats) / len(seats)

    def _group(self, writer: Writer, task: Task) -> _ScriptedGroup:
        others = self.settings.rollout.group_size - 1 if self.compares_replies else 0
        writers = [writer, *islice(cycle(self.peers), others)]
        return _ScriptedGroup(
            self.environment,
            task,
            derive_seed("gaming", self.environment.name, task.id),
            TrainerState(0, self.settings.training.steps),
            scripts=[_Script(each, task, self.renderer) for each in writers],
        )
