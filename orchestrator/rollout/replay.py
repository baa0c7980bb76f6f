"""A policy that repeats the replies of an episode that has been played."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.records import Message, Segment
from orchestrator.rollout.policy import (
    ChatRequest,
    Conversation,
    NoRoomError,
    OnText,
    Policy,
    Reply,
)


@dataclass(frozen=True)
class RecordedPolicy:
    original: Policy
    replies: Sequence[Reply]

    @property
    def name(self) -> str:
        return self.original.name

    def converse(
        self, max_tokens: int, affinity: str = "", has_turns: bool = False
    ) -> "RecordedConversation":
        return RecordedConversation(self.original.converse(max_tokens), self.replies)


class RecordedConversation:
    def __init__(self, original: Conversation, replies: Sequence[Reply]) -> None:
        self._original, self._replies = original, iter(replies)

    @property
    def segments(self) -> list[Segment]:
        return []

    def observed(self, message: Message, max_tokens: int | None) -> Message:
        return self._original.observed(message, max_tokens)

    async def reply(self, request: ChatRequest, on_text: OnText | None = None) -> Reply:
        if (reply := next(self._replies, None)) is None:
            raise NoRoomError("the recorded replies are used up")
        return replace(reply, turn=replace(reply.turn, reward=0.0, info={}, snapshot=None))
