"""Messages to tokens and back. Training, evaluation and preflight all go through here."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from orchestrator.grading.thinking import OPEN
from orchestrator.records import Message
from orchestrator.rollout.stops import cut_at_stop
from orchestrator.rollout.tool_formats import HERMES, ToolFormat
from orchestrator.rollout.tool_support import ToolSupport, calls_in_words, probe, without_tools

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

MAX_TOKEN_CHARACTERS = 64
"""Spares encoding all of a flood that is to be cut."""


class Chat:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        template_kwargs: Mapping[str, Any],
        declared_eos_ids: Iterable[int] = (),
    ) -> None:
        self.tokenizer = tokenizer
        self._template_kwargs = template_kwargs
        own_eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.eos_ids = frozenset([*declared_eos_ids, *own_eos])
        self.ending = own_eos or sorted(self.eos_ids)[:1]
        """What ends a reply where the template doesn't say."""

    @cached_property
    def tool_support(self) -> ToolSupport:
        support = probe(self.render_as_given, [self.decode([token]) for token in self.eos_ids])
        if support.own_format:
            log.info("tool calls are read in the %s format", support.own_format.name)
        else:
            log.info(
                "the chat template has no tool calls that can be read, so the fallback is used"
            )
        return support

    @property
    def tool_format(self) -> ToolFormat:
        return self.tool_support.own_format or HERMES

    def render(self, messages: list[Message], tools: list[Any], is_open: bool = True) -> str:
        """If open, the text that the model's next reply continues."""
        has_tools = tools or any(message.get("tool_calls") for message in messages)
        if has_tools and not self.tool_support.own_format:
            messages, tools = without_tools(messages, tools, self.tool_support.takes_system), []
        elif has_tools and not self.tool_support.writes_calls:
            messages = calls_in_words(messages)
        return self.render_as_given(messages, tools, is_open)

    def render_as_given(self, messages: list[Message], tools: list[Any], is_open: bool) -> str:
        if not self.tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        return str(
            self.tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                add_generation_prompt=is_open,
                tokenize=False,
                **self._template_kwargs,
            )
        )

    def encode_prompt(self, text: str) -> list[int]:
        """A template writes its own BOS. Without one, the tokenizer adds it."""
        if self.tokenizer.chat_template:
            return self.encode(text)
        ids: list[int] = self.tokenizer.encode(text, verbose=False)
        return ids[:-1] if len(ids) > 1 and ids[-1] in self.eos_ids else ids

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens stay, since some models mark thinking and tool calls with them."""
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def observed(self, message: Message, max_tokens: int | None) -> Message:
        """Cut to the limit, and with no special token: its text must not end a message."""
        content = message["content"]
        if max_tokens is not None:
            content = content[: MAX_TOKEN_CHARACTERS * max_tokens]
        content = self._special_tokens.sub("\\g<0>\N{ZERO WIDTH SPACE}", content)
        if max_tokens is not None and len(ids := self.encode(content)) > max_tokens:
            content = self.decode(ids[:max_tokens])
        return message | {"content": content}

    @cached_property
    def _special_tokens(self) -> re.Pattern[str]:
        """Matches the first character of any."""
        added = self.tokenizer.added_tokens_decoder.values()
        texts = [each.content for each in added if each.special and len(each.content) > 1]
        return re.compile(f"(?={'|'.join(map(re.escape, texts)) or '(?!)'}).", re.DOTALL)

    def reply_text(
        self,
        ids: Sequence[int],
        prompt: str,
        stop: Sequence[str],
        kept_stop: Sequence[str] = (),
        opening: str = "",
    ) -> str:
        """`opening` is the start of the reply, where the prompt ends with it."""
        text = self.decode(ids[:-1] if ids[-1] in self.eos_ids else ids)
        if prompt.rstrip().endswith(OPEN):  # graders must see that the thinking was opened
            opening += prompt[prompt.rindex(OPEN) :]
        return cut_at_stop(text, stop, kept_stop, opening)
