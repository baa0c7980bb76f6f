"""Encodes the two replies of a preference pair, as if the model had sampled each."""

from os.path import commonprefix

from orchestrator.data.preferences import Pair, PairText, read_pair
from orchestrator.records import Message, Segment, Task
from orchestrator.redaction import redact, redact_data
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.demonstrations import blaming_row, record_replies


def encode_pair(
    renderer: Renderer, row: Task, apply_chat_template: bool = True
) -> tuple[list[Segment], list[Segment]]:
    """Returns the chosen reply and the rejected one. Only the assistant's tokens after the prompt
    are trained on, up to each end of turn."""
    pair = read_pair(row)
    with blaming_row(row):
        if pair.text and is_plain_text(renderer, pair, apply_chat_template):
            return _join(renderer, pair.text)
        own = renderer.with_template_kwargs(pair.template_kwargs)
        return _record(own, pair, pair.chosen), _record(own, pair, pair.rejected)


def is_plain_text(renderer: Renderer, pair: Pair, apply_chat_template: bool) -> bool:
    """Whether the pair's strings are joined as they are. A prompt that starts with a special token
    has already been through a template."""
    if not (text := pair.text):
        return False
    return not apply_chat_template or not text.is_chat or _is_formatted(renderer, text)


def _is_formatted(renderer: Renderer, text: PairText) -> bool:
    return renderer.starts_with_special_token(text.prompt.lstrip())


def _record(renderer: Renderer, pair: Pair, reply: list[Message]) -> list[Segment]:
    # The weights say which replies count, even after parallel calls are split into several.
    messages = [
        message | {"weight": weight} if message["role"] == "assistant" else message
        for weight, part in enumerate((pair.prompt, reply))
        for message in part
    ]
    messages, tools = redact_data(messages), redact_data(pair.tools)
    return record_replies(renderer, messages, tools, lambda each: each.get("weight") == 1)


def _join(renderer: Renderer, text: PairText) -> tuple[list[Segment], list[Segment]]:
    """As in TRL, a reply starts at the first token in which it may differ from the prompt alone."""
    encode = renderer.encode if _is_formatted(renderer, text) else renderer.encode_with_start
    prompt, wholes = encode(renderer.escape(redact(text.prompt))), []
    for reply in (text.chosen, text.rejected):
        has_end = reply.rstrip().endswith(tuple(renderer.end_texts))
        whole = redact(text.prompt + (reply.rstrip() if has_end else reply))
        ids = encode(renderer.escape(whole))
        wholes.append(ids if has_end else ids + renderer.default_ending)
    start = len(commonprefix([prompt, *wholes]))  # noqa: RUF071 (they are no paths)
    if not start or start in map(len, wholes):
        raise ValueError("a prompt or a reply comes out empty")
    chosen, rejected = (
        Segment(ids[:start], ids[start:], [1] * (len(ids) - start), [0.0] * (len(ids) - start))
        for ids in wholes
    )
    return [chosen], [rejected]
