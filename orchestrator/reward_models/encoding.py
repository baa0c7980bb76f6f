"""Turns a conversation into a reward model's tokens, for its training and its scoring alike."""

import json
from bisect import bisect_left
from typing import Literal, NamedTuple

from orchestrator.records import Message
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.template_messages import with_parts
from orchestrator.thinking import assistant_parts

InputForm = Literal["conversation", "text", "pair", "reply"]
SHORTEST_REPLY = [{"role": "assistant", "content": "a"}]
"""Some templates refuse an empty one."""
MARKER = "Qz7"
"""Text that no template writes or changes."""


class Encoded(NamedTuple):
    token_ids: tuple[int, ...]
    type_ids: tuple[int, ...] = ()
    """In a pair, the text that each token is from, if the tokenizer says so."""


class RewardEncoder:
    def __init__(self, renderer: Renderer, form: InputForm | None = None) -> None:
        self._renderer = renderer
        self.form = form or ("conversation" if renderer.tokenizer.chat_template else "text")

    def encode(self, prompt: list[Message], reply: list[Message], is_chat: bool) -> Encoded:
        """`reply` has all the messages after the prompt. `is_chat` says whether the prompt was
        given as messages, and not as a text to continue."""
        prompt = [_without_thinking(each) for each in prompt]
        reply = [self._as_plain_text(_without_thinking(each)) for each in reply]
        if self.form == "conversation":
            text = self._renderer.render([*prompt, *reply], [], add_generation_prompt=False)
            return Encoded(tuple(self._renderer.encode(text)))
        first, second, tokenizer = _joined(prompt), _joined(reply), self._renderer.tokenizer
        if self.form == "pair":
            # In lists, since the tokenizer takes a lone empty reply to mean that there is no pair.
            pair = tokenizer([first], [second], verbose=False)
            (token_ids,), (type_ids,) = pair["input_ids"], pair.get("token_type_ids", [()])
            return Encoded(tuple(token_ids), tuple(type_ids))
        if self.form == "text":
            is_spaced = not (first[-1:].strip() and second[:1].strip())
            second = first + "\n\n" * (is_chat and not is_spaced) + second
        return Encoded(tuple(tokenizer.encode(second, verbose=False)))

    def encode_after_template(self, prompt: str, reply: str) -> Encoded:
        """For a prompt that has been through the chat template already."""
        turns = [{"role": role, "content": MARKER} for role in ("user", "assistant")]
        rendered = self._renderer.render(turns, [], add_generation_prompt=False)
        said = self._as_plain_text(_without_thinking({"role": "assistant", "content": reply}))
        text = prompt + said["content"] + rendered.rpartition(MARKER)[2]
        return Encoded(tuple(self._renderer.encode(text)))

    def encode_within(
        self, limit: int, prompt: list[Message], reply: list[Message], is_chat: bool
    ) -> tuple[Encoded, int]:
        """Leaves out the start of a long prompt to make room, and also returns how many characters
        that took. The result is still over the limit if the reply is too long.

        A reply is never cut, since it could say anything in the part that goes unread. Nor may it
        push out its prompt, which keeps up to half of the limit."""

        def encoded(cut: int, messages: list[Message]) -> Encoded:
            return self.encode(_without_start(prompt, cut), messages, is_chat)

        def least_cut(messages: list[Message], room: int, most: int) -> int:
            return bisect_left(
                range(most), True, key=lambda cut: len(encoded(cut, messages).token_ids) <= room
            )

        if len((whole := encoded(0, reply)).token_ids) <= limit:
            return whole, 0
        characters = sum(len(each["content"] or "") for each in prompt)
        most = least_cut(SHORTEST_REPLY, limit // 2, characters)
        if len((shortest := encoded(most, reply)).token_ids) > limit:
            return shortest, most
        cut = least_cut(reply, limit, most)
        return encoded(cut, reply), cut

    def _as_plain_text(self, message: Message) -> Message:
        """Breaks up special tokens, with which a reply could end its turn and write another."""

        def broken(text: str) -> str:
            return str(self._renderer.prepare_observation({"content": text}, None)["content"])

        plain = message | {"content": broken(message["content"] or "")}
        if calls := message.get("tool_calls"):
            plain["tool_calls"] = json.loads(broken(json.dumps(calls, ensure_ascii=False)))
        return plain


def _without_thinking(message: Message) -> Message:
    if message["role"] != "assistant":
        return message
    answer = assistant_parts(message).answer
    return with_parts(message, "", answer if answer == message["content"] else answer.lstrip())


def _joined(messages: list[Message]) -> str:
    return "\n\n".join(each["content"] for each in messages if each["content"])


def _without_start(messages: list[Message], characters: int) -> list[Message]:
    """Emptied messages stay, since a template may need the roles to alternate."""
    kept = []
    for message in messages:
        content = message["content"] or ""
        kept.append(message | {"content": content[characters:]})
        characters = max(0, characters - len(content))
    return kept
