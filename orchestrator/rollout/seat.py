"""One party to an episode, with its own conversation and tokens."""

import math
from collections.abc import Iterable
from typing import Any

from orchestrator.environments.image_finder import MediaError
from orchestrator.errors import RunError
from orchestrator.images.files import has_pillow
from orchestrator.images.messages import pieces_of, with_pieces
from orchestrator.records import Grade, Message, Turn, rounded_sum
from orchestrator.redaction import redact_data
from orchestrator.rollout.chat_model import ChatModel, Conversation, Reply
from orchestrator.wording import counted

SeatName = str | None
"""None names the only seat of an environment that declares none."""


class Seat:
    def __init__(
        self,
        name: SeatName,
        model: ChatModel,
        conversation: Conversation,
        is_fixed: bool,
        max_observation_tokens: int | None,
    ) -> None:
        self.name, self.model, self.conversation = name, model, conversation
        self.is_fixed = is_fixed
        """Whether something other than the policy plays it. It then has no rollout."""
        self.sees_images = model.sees_images and has_pillow()
        """It holds for the whole episode, even if an endpoint meanwhile turns out not to see."""
        self.messages: list[Message] = []
        self.context_start = 0
        self.tools: list[dict[str, Any]] = []
        self.turns: list[Turn] = []
        self.replies: list[Reply] = []
        self._max_observation_tokens = max_observation_tokens
        self._early_reward = 0.0
        """What the other seats' moves have earned it before its own first."""

    @property
    def context(self) -> list[Message]:
        return self.messages[self.context_start :]

    @property
    def earned(self) -> float:
        return self._early_reward + sum(turn.reward for turn in self.turns)

    @property
    def ends_in_thinking(self) -> bool:
        return bool(self.turns) and self.turns[-1].has_unfinished_thinking

    def prepare_observation(self, message: Message) -> Message:
        return self.conversation.prepare_observation(
            redact_data(message), self._max_observation_tokens
        )

    def begin(self, messages: list[Message], tools: list[dict[str, Any]]) -> None:
        self.messages += map(self._readable, redact_data(messages))
        self.tools = redact_data(tools)

    def observe(self, messages: Iterable[Message], resets: bool) -> None:
        """A named seat may be told several things between two of its turns. Those become one
        message, since many chat templates insist that the roles alternate."""
        if resets:
            self.context_start = len(self.messages)
        for message in map(self.prepare_observation, map(self._readable, messages)):
            last = self.messages[-1] if len(self.messages) > self.context_start else {}
            if self.name is not None and last.get("role") == message["role"] == "user":
                self.messages[-1] = with_pieces(
                    last, [*pieces_of(last), "\n\n", *pieces_of(message)]
                )
            else:
                self.messages.append(message)

    def _readable(self, message: Message) -> Message:
        if message.get("images") and not self.sees_images:
            raise MediaError.of_image()
        return message

    def add(self, reply: Reply) -> Turn:
        turn = reply.turn
        turn.context_start, turn.message, turn.seat = self.context_start, reply.message, self.name
        if turn.has_unfinished_thinking:
            turn.tool_calls = []
        self.turns.append(turn)
        self.replies.append(reply)
        self.messages.append(reply.message)
        return turn

    def reward(self, reward: float | list[float]) -> None:
        """Adds a reward to the seat's latest turn, whichever seat's move brought it."""
        is_by_token = isinstance(reward, list)
        parts = [float(each) for each in reward] if isinstance(reward, list) else [float(reward)]
        # This ends the run. As an episode's error, it would be blamed on the replies that show it.
        if is_by_token and len(parts) != self.turns[-1].token_count:
            raise RunError(
                f"the environment returned {counted(len(parts), 'reward')} for a reply of "
                f"{counted(self.turns[-1].token_count, 'token')}; return one number, or one for "
                "each of `turn.tokens`, which include the token that ends the reply"
            )
        if not math.isfinite(sum(parts)):
            raise ValueError(f"the reward is {sum(parts)}")
        if not self.turns:
            self._early_reward += sum(parts)
            return
        turn = self.turns[-1]
        if (gain := sum(max(each, 0.0) for each in parts)) and turn.has_unfinished_thinking:
            parts = [min(each, 0.0) for each in parts]
            turn.info = turn.info | {"withheld_reward": gain + turn.info.get("withheld_reward", 0)}
        turn.reward = rounded_sum([turn.reward, *parts])
        if is_by_token:
            turn.token_rewards = parts
        elif turn.token_rewards:
            turn.token_rewards[-1] += parts[0]


def with_turn_rewards(grade: Grade, earned: float) -> Grade:
    return grade.plus("turns", earned) if earned else grade
