"""Encodes a written conversation as if the model had sampled each reply."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from orchestrator.data.prompts import RowError
from orchestrator.data.sft import is_trained_on, sampled_token_ids, sft_messages, sft_tools
from orchestrator.errors import InputError, describe_error
from orchestrator.images.messages import images_in
from orchestrator.inference.engine import Sample
from orchestrator.records import Message, Segment, Task
from orchestrator.redaction import redact_data
from orchestrator.rollout.chat_templates import CANNOT_SEE, Renderer
from orchestrator.rollout.history import History
from orchestrator.rollout.reply_writing import reply_ids, write_reply
from orchestrator.rollout.tape import Tape
from orchestrator.rollout.template_messages import REASONING, with_parts


@dataclass(frozen=True, slots=True)
class Demonstration:
    segments: list[Segment]

    @property
    def token_count(self) -> int:
        """The number of tokens that are trained on."""
        return sum(sum(segment.loss_mask) for segment in self.segments)


def encode_demonstration(renderer: Renderer, row: Task) -> Demonstration:
    """Each reply is trained on up to its end of turn, after the prompt that it would be sampled
    from."""
    messages, tools = redact_data(sft_messages(row)), redact_data(sft_tools(row))
    sampled = sampled_token_ids(row)
    with blaming_row(row):
        segments = record_replies(renderer, list(messages), tools, is_trained_on, sampled)
    return Demonstration(segments)


@contextmanager
def blaming_row(row: Task) -> Iterator[None]:
    """Turns whatever a template or a tokenizer raises into a `RowError`."""
    try:
        yield
    except InputError as error:
        raise RowError(row, str(error)) from error
    except Exception as error:
        reason = f"the chat template or the tokenizer fails: {describe_error(error)}"
        raise RowError(row, reason) from error


def record_replies(
    renderer: Renderer,
    messages: list[Message],
    tools: list[Any],
    is_trained: Callable[[Message], bool],
    sampled: Sequence[list[int]] = (),
) -> list[Segment]:
    """`sampled` may have the tokens of each reply that is trained on. A model can spell the same
    reply in many ways, so those are used where this tokenizer reads the reply from them."""
    tape, history = Tape(renderer), History(renderer)
    if images_in(messages) and not renderer.processor:  # also one that no reply follows
        raise InputError(CANNOT_SEE)
    if any(message.get("tool_calls") for message in messages):
        messages = renderer.tool_support.split_parallel_calls(messages)
    replies = [index for index, message in enumerate(messages) if is_trained(message)]
    as_sampled = dict(zip(replies, sampled, strict=True)) if len(sampled) == len(replies) else {}
    for index in replies:
        has_calls = bool(messages[index].get("tool_calls"))
        prompt = history.prompt(messages[:index], tools)
        ids = list(as_sampled.get(index, ()))
        if (text := _text_of(renderer, ids, prompt, messages[index], tools)) is None:
            # Some templates refuse an empty reply, which a pair may have as the rejected one.
            is_empty = not any(map(messages[index].get, ("content", "tool_calls", REASONING)))
            text = "" if is_empty else write_reply(renderer, messages[: index + 1], tools)
            ids = reply_ids(renderer, prompt, text, has_calls)
        if not (context := tape.context_for(prompt, images_in(messages[:index]))) or not ids:
            raise ValueError("a prompt or a reply comes out empty")
        if index == replies[-1] and ids[-1] not in renderer.eos_ids:
            ids += renderer.default_ending  # other programs stop only at a token
        tape.record(prompt, context, Sample(ids, [0.0] * len(ids), "stop", 0))
        # Later prompts hold the reply as they would in an episode.
        opened = renderer.format.thinking.opened_by(prompt)
        read = renderer.read(opened + text, tools if has_calls else None)
        messages[index] = with_parts(messages[index], "", read.content)
        history.add(messages[: index + 1], tools, prompt, text)
    return tape.segments


def _text_of(
    renderer: Renderer, ids: list[int], prompt: str, reply: Message, tools: list[Any]
) -> str | None:
    """The text that the tokens put after the prompt, if they are this whole reply and its end."""
    if not ids or reply.get(REASONING) or None in renderer.tokenizer.convert_ids_to_tokens(ids):
        return None
    if renderer.processor and not renderer.processor.token_ids.isdisjoint(ids):
        return None
    if ids[-1] not in renderer.eos_ids and not renderer.decode(ids).endswith(renderer.stop_strings):
        return None
    text = renderer.reply_text(ids, prompt, renderer.stop_strings)
    read = renderer.read(text, tools or None)
    calls = [{"name": call.name, "arguments": call.arguments} for call in read.calls]
    if read.content != reply["content"] or calls != [
        call["function"] for call in reply.get("tool_calls") or ()
    ]:
        return None
    return text.removeprefix(renderer.format.thinking.opened_by(prompt))
