"""The renderer, which turns messages into a model's tokens, and its tokens back into a reply."""

import copy
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.config.model import ModelConfig
from orchestrator.errors import InputError
from orchestrator.images.messages import images_in, pieces_of, with_pieces
from orchestrator.models.families import VISION_FAMILIES
from orchestrator.models.hub_files import PROCESSOR_TEMPLATE_FILE
from orchestrator.models.vision.processor import Processor, load_processor
from orchestrator.records import Image, ImageSpan, Message, ModelInput, ToolCall
from orchestrator.rollout.chat_format import ChatFormat
from orchestrator.rollout.chat_model import cut_at_stop
from orchestrator.rollout.format_probes import TAG, Marks, learn_format
from orchestrator.rollout.image_text import ImageText, with_inline_images
from orchestrator.rollout.template_messages import in_template_shape, with_template_thinking
from orchestrator.rollout.tool_calls.parser import HERMES
from orchestrator.rollout.tool_calls.support import ToolSupport, probe_tool_support
from orchestrator.thinking import split_thinking

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from orchestrator.models.source import ModelSource

MAX_TOKEN_CHARACTERS = 64
"""An upper bound, so that a huge observation can be shortened before it is encoded."""
MAX_KEPT_VARIANTS = 64
MAX_JOINED_TOKENS = 64
"""How many tokens are tried together for a whole character, before they count as invalid."""
INVALID = "\N{REPLACEMENT CHARACTER}"
CANNOT_SEE = (
    "the model cannot read images, and this conversation has one; use a checkpoint that has its "
    f"processor's files, of one of these types: {', '.join(sorted(VISION_FAMILIES))}"
)

# transformers gives a template only plain data, so the time is a table that a macro reads.
_FIXED_CLOCK = """{% macro strftime_now(format) %}{% set time = namespace(text=format) %}
{%- for code, value in fixed_clock.items() %}{% set time.text = time.text.replace(code, value) %}
{%- endfor %}{{ time.text }}{% endmacro %}
"""
_TIME_CODES = [f"%{flag}{code}" for flag in ("", "-") for code in "aAbBcdDeFHIjmMpRSTuwxXyYzZ"]


@dataclass(frozen=True, slots=True)
class ReadReply:
    """A reply without the model's own marks. Its thinking is between `<think>` tags."""

    text: str
    """Includes the calls."""
    content: str
    """Leaves out the calls that could be parsed."""
    calls: list[ToolCall]


class Renderer:
    """Owns a model's chat format, for training, evaluation, serving and preflight alike."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        template_kwargs: Mapping[str, Any],
        declared_eos_ids: Iterable[int] = (),
        now: datetime | None = None,
        processor: Processor | None = None,
        processor_template: str | None = None,
    ) -> None:
        """`now` is the time that the template sees. By default, it reads the clock. Without a
        `processor`, images are refused. `processor_template` is its chat template, where that
        differs from the tokenizer's."""
        self.processor, self._processor_template = processor, processor_template
        self._image_text = ImageText(processor, self._apply) if processor else None
        self.tokenizer, self._template_kwargs, self._now = tokenizer, template_kwargs, now
        own_eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._token_texts: dict[int, str] = {}
        self._declared_eos_ids = list(dict.fromkeys([*own_eos, *sorted(declared_eos_ids)]))
        self._variants: dict[str, Renderer] = {}

    def with_template_kwargs(self, kwargs: Mapping[str, Any]) -> "Renderer":
        """A renderer that also gives the template these. Each learns its own format, so some are
        kept."""
        if not kwargs:
            return self
        if (key := repr(kwargs)) in self._variants:
            return self._variants[key]
        merged = {**self._template_kwargs, **kwargs}
        vision = self.processor, self._processor_template
        variant = Renderer(self.tokenizer, merged, self._declared_eos_ids, self._now, *vision)
        if len(self._variants) < MAX_KEPT_VARIANTS:
            self._variants[key] = variant
        return variant

    def for_reward_model(self) -> "Renderer":
        """A renderer that leaves the template its defaults, and reads no images."""
        if not self._template_kwargs and not self.processor:
            return self
        return Renderer(self.tokenizer, {}, self._declared_eos_ids, self._now)

    @cached_property
    def _with_processor_template(self) -> "Renderer":
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.chat_template = self._processor_template
        kwargs, eos_ids = self._template_kwargs, self._declared_eos_ids
        return Renderer(tokenizer, kwargs, eos_ids, self._now, self.processor)

    # What is learned

    @cached_property
    def marks(self) -> Marks:
        return Marks(self._added_tokens)

    @cached_property
    def format(self) -> ChatFormat:
        if not (template := self.tokenizer.chat_template):
            return ChatFormat()
        eos_texts = [self.decode([token]) for token in self._declared_eos_ids]
        response_template = getattr(self.tokenizer, "response_template", None)
        return learn_format(self._apply, str(template), self.marks, eos_texts, response_template)

    @cached_property
    def tool_support(self) -> ToolSupport:
        thinking = self.format.thinking
        # Some templates write empty thinking before a call alone, and it is no part of the call.
        empty = "" if thinking.has_think_tags else thinking.opening + thinking.closing

        def render(messages: list[Message], tools: list[Any], is_prompt: bool) -> str:
            return self._render_in_shape(messages, tools, is_prompt).replace(empty, "")

        return probe_tool_support(render, self.end_texts)

    @property
    def thinks(self) -> bool:
        """Whether the model has marks of its own for thinking."""
        return self.format.thinking.is_native

    @cached_property
    def eos_ids(self) -> frozenset[int]:
        """The tokens that end a reply. A declared one that the template writes within a turn does
        not."""
        added, thinking = self._added_tokens, self.format.thinking
        inner = self.marks.within(thinking.closing + thinking.separator)
        declared = set(self._declared_eos_ids) - {added.get(mark) for mark in inner}
        return frozenset(declared.union(added[end] for end in self.format.ends if end in added))

    @cached_property
    def stop_strings(self) -> tuple[str, ...]:
        """The ends of a reply that are not one token."""
        return tuple(end for end in self.format.ends if end not in self._added_tokens)

    @cached_property
    def end_texts(self) -> list[str]:
        tokens = (self.decode([token]) for token in sorted(self.eos_ids))
        return list(filter(None, dict.fromkeys([*self.format.ends, *tokens])))

    @property
    def default_ending(self) -> list[int]:
        """The token that ends a reply, where the template writes none."""
        return [token for token in self._declared_eos_ids if token in self.eos_ids][:1]

    @cached_property
    def _added_tokens(self) -> dict[str, int]:
        return dict(self.tokenizer.get_added_vocab())

    def describe(self, with_tools: bool) -> str:
        """Says in one line what was learned."""
        thinking = self.format.thinking
        marks = f"{thinking.opening.strip()}...{thinking.closing.strip()}"
        ends = " or ".join(repr(end)[1:-1] for end in self.end_texts)
        facts = [f"a reply ends at {ends or 'its limit of tokens'}"]
        if thinking.is_native:
            facts.append(
                f"thinking is {marks}" + ", and the prompt opens it" * bool(thinking.prefill)
            )
        if not self.format.takes_system:
            facts.append("a system message goes at the start of the user's")
        if with_tools:
            support = self.tool_support
            own = "the template's own" if support.is_native else "described in the prompt"
            facts.append(f"tool calls are {own} ({support.parser.name})")
        return "; ".join(facts)

    # From messages to tokens

    def render(
        self, messages: list[Message], tools: list[Any], add_generation_prompt: bool = True
    ) -> str:
        """Renders a conversation, with tools described in plain text if the template lacks them.

        If it has images, only `encode_with_images` can encode the text."""
        if images_in(messages):
            if not self.processor:
                raise InputError(CANNOT_SEE)
            if self._processor_template:
                other = self._with_processor_template
                if not tools or other.tool_support.parser == self.tool_support.parser:
                    return other.render(messages, tools, add_generation_prompt)
            messages = list(map(with_inline_images, messages))
        messages = [with_template_thinking(message, self.format) for message in messages]
        if tools or any(each.get("tool_calls") or each["role"] == "tool" for each in messages):
            messages, tools = self.tool_support.adapt(messages, tools)
        return self._render_in_shape(messages, tools, add_generation_prompt)

    def _render_in_shape(
        self, messages: list[Message], tools: list[Any], add_generation_prompt: bool
    ) -> str:
        apply = self._image_text.render if self._image_text else self._apply
        return apply(in_template_shape(messages, self.format), tools, add_generation_prompt)

    def _apply(self, messages: list[Message], tools: list[Any], add_generation_prompt: bool) -> str:
        if not self.tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        template, clock = self.tokenizer.get_chat_template(tools=tools or None), {}
        if self._now and "strftime_now" in template:
            template = _FIXED_CLOCK + template
            clock = {"fixed_clock": {code: self._now.strftime(code) for code in _TIME_CODES}}
        apply = partial(
            self.tokenizer.apply_chat_template,
            messages,
            chat_template=template,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            **{**clock, **self._template_kwargs},
        )
        if not tools:
            with suppress(TypeError):  # a template for tools may loop over them regardless
                return str(apply(tools=None))
        return str(apply(tools=tools))

    def escape(self, text: str) -> str:
        """Returns a reply as `render` would hold it, in which a vision token's text stays text."""
        return str(self._image_text.escape(text)) if self._image_text else text

    def unescape(self, text: str) -> str:
        return "".join(self._between_escapes(text))

    def expand_images(self, text: str, images: Sequence[Image]) -> tuple[str, list[Image]]:
        """Gives a rendered text its images' placeholders. Returns those of `images` that it has."""
        return self._image_text.expand(text, images) if self._image_text else (text, [])

    def image_spans(
        self, ids: Sequence[int], images: Sequence[Image], offset: int = 0
    ) -> list[ImageSpan]:
        """Finds the images in the tokens of an expanded text that starts at `offset`."""
        return self._image_text.spans(ids, images, offset) if self._image_text and images else []

    def encode_with_images(self, text: str, images: Sequence[Image]) -> ModelInput:
        """Encodes a rendered prompt, given the images of its messages."""
        text, shown = self.expand_images(text, images)
        ids = self.encode_prompt(text)
        return ModelInput.from_tokens(ids, self.image_spans(ids, shown))

    def encode_prompt(self, text: str) -> list[int]:
        """A chat template writes its own BOS token. If there is no template, the tokenizer adds
        it."""
        return self.encode(text) if self.tokenizer.chat_template else self.encode_with_start(text)

    def encode_with_start(self, text: str) -> list[int]:
        """Encodes a text after the tokens that the tokenizer starts any text with."""
        first, *rest = self._between_escapes(text)
        ids: list[int] = self.tokenizer.encode(first, verbose=False)
        ids = ids[:-1] if len(ids) > 1 and ids[-1] in self.eos_ids else ids
        return ids + self._encode_apart(rest)

    def encode(self, text: str) -> list[int]:
        first, *rest = self._between_escapes(text)
        ids: list[int] = self.tokenizer.encode(first, add_special_tokens=False, verbose=False)
        return ids + self._encode_apart(rest)

    def _between_escapes(self, text: str) -> list[str]:
        return self._image_text.between_escapes(text) if self._image_text else [text]

    def _encode_apart(self, pieces: list[str]) -> list[int]:
        return [token for piece in pieces for token in self.encode_after("\n", piece)]

    def encode_after(self, before: str, text: str) -> list[int]:
        """Encodes a text that follows another. Some tokenizers add a space to a text on its own."""
        before = before[-2 * MAX_TOKEN_CHARACTERS :]
        start, whole = self.encode(before), self.encode(before + text)
        return whole[len(start) :] if whole[: len(start)] == start else self.encode(text)

    def prepare_observation(self, message: Message, max_tokens: int | None) -> Message:
        """Cuts a message to the limit, and breaks up marks so that its text cannot end a turn.
        The limit is on its text, and every image stays."""
        if not message.get("images"):
            return message | {"content": self._observed(message["content"], max_tokens)}
        pieces = pieces_of(message)
        for index, piece in enumerate(pieces):
            if isinstance(piece, str):
                pieces[index] = text = self._observed(piece, max_tokens)
                if max_tokens is not None:
                    max_tokens = max(0, max_tokens - len(self.encode(text)))
        return with_pieces(message, pieces)

    def _observed(self, content: str, max_tokens: int | None) -> str:
        if max_tokens is not None:
            content = content[: MAX_TOKEN_CHARACTERS * max_tokens]
        content = self._mark_starts.sub("\\g<0>\N{ZERO WIDTH SPACE}", content)
        if max_tokens is not None and len(ids := self.encode(content)) > max_tokens:
            content = self.decode(ids[:max_tokens])
        return content

    @cached_property
    def _mark_starts(self) -> re.Pattern[str]:
        """Matches the first character of any mark. An added token that is not special may be mere
        text, such as an HTML tag, so it counts only if the format uses it or it is like `<|x|>`."""
        added, thinking = self.tokenizer.added_tokens_decoder.values(), self.format.thinking
        source = str(self.tokenizer.chat_template or "")
        own = self.marks.within(thinking.opening + thinking.closing) if thinking.is_native else []
        texts = {each.content for each in added if each.special}
        texts |= {each for each in self.marks.tokens if each in source or _has_bars(each)}
        texts |= {*own, *self.format.header_marks, *self.format.ends}
        marks = [re.escape(each) for each in texts if len(each) > 1]
        return re.compile(f"(?={'|'.join(marks) or '(?!)'}).", re.DOTALL)

    # From tokens to a reply

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        added = self.tokenizer.added_tokens_decoder
        return {number: each.content for number, each in added.items() if each.special}

    def starts_with_special_token(self, text: str) -> bool:
        return text.startswith(tuple(filter(None, self._special_tokens.values())))

    def special_tokens_in(self, ids: Sequence[int]) -> list[str]:
        """The special tokens of a reply, other than the one that ends it."""
        found = self._special_tokens.keys() & (ids[:-1] if ids[-1] in self.eos_ids else ids)
        return sorted(self._special_tokens[number] for number in found)

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens stay, since some models mark thinking and tool calls with them."""
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def decode_within_text(self, ids: Sequence[int]) -> str:
        """Keeps the first space, which some tokenizers drop from a text on its own."""
        letter = self.encode("a")
        return self.decode([*letter, *ids]).removeprefix(self.decode(letter))

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """The text of each token. Where characters span several tokens, the last of those has the
        text, and the others have none."""
        texts: list[str] = []
        for is_partial, run in groupby(ids, lambda token: INVALID in self._token_text(token)):
            tokens = list(run)
            texts += self._joined_texts(tokens) if is_partial else map(self._token_text, tokens)
        return texts

    def _token_text(self, token: int) -> str:
        if token not in self._token_texts:
            self._token_texts[token] = self.decode_within_text([token])
        return self._token_texts[token]

    def _joined_texts(self, ids: list[int]) -> Iterator[str]:
        start = 0
        for end in range(1, len(ids) + 1):
            text = self.decode_within_text(ids[start:end])
            if text.endswith(INVALID) and end < min(len(ids), start + MAX_JOINED_TOKENS):
                yield ""
            else:
                yield text
                start = end

    def reply_text(
        self,
        ids: Sequence[int],
        prompt: str,
        stop: Sequence[str],
        kept_stop: Sequence[str] = (),
        start: str = "",
    ) -> str:
        """Decodes a reply, in the model's own marks and from any thinking that the prompt opened.

        `start` is the part of the reply that was written for the model, after the prompt."""
        decode = self.decode_within_text if start else self.decode
        text = decode(ids[:-1] if ids[-1] in self.eos_ids else ids)
        written = self.format.thinking.opened_by(prompt) + self.unescape(start)
        return cut_at_stop(text, stop, kept_stop, written)

    def read(self, text: str, tools: list[Any] | None = None, call_opening: str = "") -> ReadReply:
        """Reads a reply's text. It has calls only if `tools` is given, and none in thinking.

        `call_opening` is the start of a call, if the model was made to continue one."""
        thinking, answer = self._divide(text)
        whole = thinking + self.format.without_answer_marks(answer)
        if tools is None:
            return ReadReply(whole, whole, [])
        forced = answer.find(call_opening) if call_opening in answer else 0
        opening = call_opening if call_opening in answer else ""
        rest, calls = self.tool_support.parser.parse(answer[forced:], tools, opening)
        if all(call.fault for call in calls):
            return ReadReply(whole, whole, calls)
        content = (thinking + self.format.without_answer_marks(answer[:forced] + rest)).rstrip()
        if self.format.thinking.separator:  # the calls were messages, with their channels' marks
            valid = (call for call in calls if not call.fault)
            whole = content + "".join(HERMES.write(call.name, call.arguments) for call in valid)
        return ReadReply(whole, content, calls)

    def read_so_far(self, text: str, stop: Sequence[str], may_call: bool) -> str:
        """Returns the `content` of an unfinished reply, without what may yet become a character, a
        stop string, a mark or a call."""
        text = self.format.without_partial_mark(text.rstrip(INVALID), stop)
        thinking, answer = self._divide(self.format.before_possible_mention(text))
        if may_call:
            answer = self.format.without_partial_mark(self.tool_support.parser.before_calls(answer))
        content = thinking + self.format.without_answer_marks(answer, is_streamed=True)
        return content.rstrip() if may_call else content

    def _divide(self, text: str) -> tuple[str, str]:
        """Returns a reply's thinking with its tags, and what follows as it was sampled."""
        text = self.format.with_think_tags(text)
        answer = split_thinking(text).answer
        return text[: len(text) - len(answer)], answer

    def save(self, folder: Path) -> None:
        """Saves the tokenizer beside a model, and has that model stop where its turns end."""
        self.tokenizer.save_pretrained(folder)
        if self._processor_template and isinstance(self.tokenizer.chat_template, str):
            own = json.dumps({"chat_template": self._processor_template})
            (folder / PROCESSOR_TEMPLATE_FILE).write_text(own + "\n", encoding="utf-8")
        if not (path := folder / "generation_config.json").exists():  # an adapter has none
            return
        config = json.loads(path.read_bytes())
        declared = config.get("eos_token_id")
        declared = [declared] if isinstance(declared, int) else declared or []
        if missing := sorted(self.eos_ids.difference(declared)):
            config["eos_token_id"] = [*declared, *missing]
            config.pop("_from_model_config", None)  # or config.json's ids would be taken instead
            path.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _has_bars(token: str) -> bool:
    return bool(re.fullmatch(TAG, token)) and any(bar in token for bar in "|\uff5c")


def load_renderer(
    source: "ModelSource", config: ModelConfig, now: datetime | None = None
) -> Renderer:
    tokenizer = source.tokenizer()
    tokenizer.chat_template = config.chat_template or tokenizer.chat_template
    processor, template = load_processor(source, tokenizer), None
    if processor and not config.chat_template:
        template = source.processor_template()
    return Renderer(
        tokenizer,
        config.chat_template_kwargs,
        source.declared_eos_ids(),
        now,
        processor,
        None if template == tokenizer.chat_template else template,
    )
