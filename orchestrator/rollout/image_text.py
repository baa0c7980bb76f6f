"""Images in the text that a chat template renders for a vision-language model.

There an image is the template's image token, followed by the image's hash. Two prompts thus have
the same text only if they have the same images. A vision token that a user or a model wrote is
escaped, so that it is encoded as the ordinary text that it is."""

import re
import uuid
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from orchestrator.errors import InputError
from orchestrator.images.messages import pieces_of, with_text_part
from orchestrator.records import Image, ImageSpan, Message
from orchestrator.rollout.format_probes import ASKING, CALL, TOOL, calling
from orchestrator.rollout.tool_calls.support import Render

if TYPE_CHECKING:
    from orchestrator.models.vision.processor import Processor

_ESCAPE = "\ufdd0"  # Unicode keeps it for a program's own use
_HASH = "([0-9a-f]{64})"
_KEY = uuid.uuid4().hex  # so that no text can pass for an image
_INLINE = re.compile(_KEY + _HASH)
_BEFORE, _AFTER = "see this", "and tell"


def with_inline_images(message: Message) -> Message:
    """Puts a message's images into its text, where they follow whatever joins or moves that."""
    if not message.get("images"):
        return message
    if message["role"] == "assistant":
        raise InputError("an assistant's message has an image, but a model writes only text")
    texts = (each if isinstance(each, str) else _KEY + each.sha256 for each in pieces_of(message))
    others = {key: value for key, value in message.items() if key != "images"}
    return others | {"content": "".join(texts)}


class ImageText:
    def __init__(self, processor: "Processor", render: Render) -> None:
        """`render` applies the template to messages as they are."""
        self._processor, self._render = processor, render
        halves = [(re.escape(each[0]), re.escape(each[1:])) for each in processor.tokens]
        self._within = re.compile("|".join(f"(?<={a})(?={b})" for a, b in halves))
        self._escapes = re.compile("|".join(f"(?<={a}){_ESCAPE}(?={b})" for a, b in halves))
        self._starts = re.compile("|".join(map(re.escape, processor.tokens)))
        self._takes_parts: dict[str, bool] = {}

    def escape(self, value: Any) -> Any:
        """Escapes the vision tokens in a text, or in all the texts of nested data."""
        if isinstance(value, str):
            return self._within.sub(_ESCAPE, value) if self._starts.search(value) else value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(each) for key, each in value.items()}
        return list(map(self.escape, value)) if isinstance(value, list) else value

    def between_escapes(self, text: str) -> list[str]:
        """The pieces that are encoded apart. Joined, they are the text as it was written."""
        return self._escapes.split(text) if _ESCAPE in text else [text]

    # From messages to text

    def render(self, messages: list[Message], tools: list[Any], is_prompt: bool) -> str:
        """The messages have their images inline."""
        hashes: list[str] = []
        messages = [self._for_template(self.escape(each), hashes) for each in messages]
        text = self._render(messages, self.escape(tools), is_prompt)
        if not hashes:
            return text
        first, *rest = text.split(token := self._processor.image_token)
        if len(rest) != len(hashes):
            raise InputError(
                f"the chat template writes `{token}` for {len(rest)} images, but the conversation "
                f"has {len(hashes)}"
            )
        return first + "".join(
            token + name + after for name, after in zip(hashes, rest, strict=True)
        )

    def _for_template(self, message: Message, hashes: list[str]) -> Message:
        """Gives the template content parts, or else writes the image's tokens for it."""
        given = with_text_part(message).get("content") or ()
        found = [name for part in given for name in _INLINE.findall(part.get("text", ""))]
        if not found:
            return message
        hashes += found
        text = "".join(part["text"] for part in given)
        if self._shows_image_parts(message["role"]):
            pieces = enumerate(_INLINE.split(text))
            parts = [
                {"type": "image"} if index % 2 else {"type": "text", "text": each}
                for index, each in pieces
                if each
            ]
            return message | {"content": parts}
        written = message | {"content": _INLINE.sub(lambda _: self._as_text, text)}
        return written if isinstance(message["content"], str) else with_text_part(written)

    def _shows_image_parts(self, role: str) -> bool:
        if role not in self._takes_parts:
            self._takes_parts[role] = bool(self._probe(role))
        return self._takes_parts[role]

    @cached_property
    def _as_text(self) -> str:
        """What the template writes for a user's image, or else what the family's templates do."""
        token, known = self._processor.image_token, self._processor.tokens
        if token in (own := self._probe("user").partition(_BEFORE)[2].partition(_AFTER)[0]):
            return own
        return f"<|vision_start|>{token}<|vision_end|>" if "<|vision_start|>" in known else token

    def _probe(self, role: str) -> str:
        """Renders an image between two texts in this role. Returns "" if any of them is lost."""
        parts = [{"type": "text", "text": _BEFORE}, {"type": "image"}]
        shown = {"role": role, "content": [*parts, {"type": "text", "text": _AFTER}]}
        messages, tools = [shown, ASKING] if role == "system" else [shown], []
        if role == "tool":
            messages, tools = [ASKING, calling(CALL), CALL.result("") | shown], [TOOL]
        try:
            text = self._render(messages, tools, True)
        except Exception:  # a template may raise anything
            return ""
        is_whole = _BEFORE in text and _AFTER in text
        return text if is_whole and text.count(self._processor.image_token) == 1 else ""

    # From text to tokens

    def expand(self, text: str, images: Sequence[Image]) -> tuple[str, list[Image]]:
        """Returns the text as the processor would tokenize it, and those of `images` that it has,
        in its own order."""
        if not images:
            return text, []
        by_hash = {image.sha256: image for image in images}
        pieces = re.split(re.escape(self._processor.image_token) + _HASH, text)
        shown = [by_hash[name] for name in pieces[1::2]]
        pieces[1::2] = map(self._processor.expansion, shown)
        return "".join(pieces), shown

    def spans(self, ids: Sequence[int], images: Iterable[Image], offset: int) -> list[ImageSpan]:
        """Finds the images in the tokens of an expanded text that starts at `offset`."""
        placeholder, spans, taken = self._processor.placeholder_id, [], 0
        places = [index for index, token in enumerate(ids, offset) if token == placeholder]
        counts = [(each, self._processor.expansion_ids(each).count(placeholder)) for each in images]
        if sum(count for _, count in counts) != len(places):
            raise InputError("the prompt's placeholder tokens do not match its images")
        for image, count in counts:
            spans.append(ImageSpan(image, places[taken], places[taken + count - 1] + 1))
            taken += count
        return spans
