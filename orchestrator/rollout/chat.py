"""Messages to tokens and back. Training, evaluation and preflight all go through here."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from orchestrator.grading.thinking import OPEN
from orchestrator.records import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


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

    def render(self, messages: list[Message], tools: list[Any], is_open: bool = True) -> str:
        """If open, the text that the model's next reply continues."""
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

    def shorten(self, message: Message, max_tokens: int | None) -> Message:
        if max_tokens is None or len(ids := self.encode(message["content"])) <= max_tokens:
            return message
        return message | {"content": self.decode(ids[:max_tokens])}

    def reply_text(self, ids: Sequence[int], prompt: str, stop: Sequence[str]) -> str:
        text = self.decode(ids[:-1] if ids[-1] in self.eos_ids else ids)
        text = text[: min((text.find(string) for string in stop if string in text), default=None)]
        # Where the template opened the thinking, graders must see that it was opened.
        return prompt[prompt.rindex(OPEN) :] + text if prompt.rstrip().endswith(OPEN) else text
