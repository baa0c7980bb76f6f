"""Learns a template's format of tool calls, by having it write calls whose parts are known."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import Any

from orchestrator.records import ToolCall
from orchestrator.rollout.tool_calls import marks
from orchestrator.rollout.tool_calls.bodies import Body, JsonArguments, JsonCall, Pair, Pairs
from orchestrator.rollout.tool_calls.marks import ANY, ARGUMENTS, ID, KEY, NAME, PREVIOUS_NAME
from orchestrator.rollout.tool_calls.parser import ToolParser
from orchestrator.rollout.tool_calls.values import read_call, read_json

TEXT = "Wadingbirds"
"""What a probe's reply says beside its calls."""
FIRST = ToolCall("count_otters", {"kriver": "Wyewater"}, id="otter0001")
SECOND = ToolCall("count_herons", FIRST.arguments, id="heron0002")
_KEY, _VALUE, _OTHER_KEY, _OTHER_VALUE = "kriver", "Wyewater", "kseason", "Midwinter"
_AWKWARD = "Wye \"o'\\q <&\nwater"
_NUMBER = "4711"
_OTHER_VALUES: dict[str, tuple[Any, str]] = {
    "integer": (4711, _NUMBER),
    "number": (47.25, r"47\.25"),
    "boolean": (True, "true|True"),
    "null": (None, "null|None"),
    "array": ([4711], rf"\[\s*{_NUMBER}\s*\]"),
    "object": ({"kdepth": 4711}, rf"\{{[^{{}}]*{_NUMBER}\s*\}}"),
}
"""A value of each type, and an expression that finds it however it is spelled."""
_ROUND_TRIP = {
    _KEY: 'Wye "é" o\'\nwater',
    _OTHER_KEY: "12",
    "kinteger": -3,
    "kboolean": False,
    "karray": [1, 2],
    "kobject": {"kdepth": 2, "kbank": "left"},
}


def _tools(properties: dict[str, Any]) -> list[dict[str, Any]]:
    described = {key: each | {"description": "A fact."} for key, each in properties.items()}
    parameters = {"type": "object", "properties": described, "required": []}
    function = {"description": "Counts them.", "parameters": parameters}
    return [
        {"type": "function", "function": {"name": call.name, **function}}
        for call in (FIRST, SECOND)
    ]


_SCALARS = {
    **{key: {"type": "string"} for key in (_KEY, _OTHER_KEY)},
    **{f"k{kind}": {"type": kind} for kind in ("integer", "number", "boolean")},
}
TOOLS = _tools(_SCALARS)
"""What a template is shown. Some fail on the schema of a list or an object."""
_TYPED_TOOLS = _tools(
    _SCALARS
    | {
        "karray": {"type": "array", "items": {"type": "integer"}},
        "kobject": {"type": "object", "properties": {"kdepth": {"type": "integer"}}},
    }
)
_LLAMA_TAG = "<|python_tag|>"


@dataclass(frozen=True)
class Probe:
    """Has a template write replies to one question."""

    write: Callable[[str, Sequence[ToolCall]], str]
    """Returns all that follows the question for a reply's text and calls, or "" on an error."""
    prompt: str
    """What follows the question in a prompt."""
    endings: Sequence[str]

    def reply(self, text: str, *calls: ToolCall) -> str:
        """Returns the part that the model would write, with its end of turn."""
        written = self.write(text, calls)
        return written.removeprefix(marks.common_start(self.prompt, written))

    def until_ending(self, text: str) -> str:
        for ending in self.endings:
            text = text.partition(ending)[0]
        return text


def learn_parser(probe: Probe) -> ToolParser | None:
    """Returns the template's format, if calls that it writes are read back as they were given."""
    # A template that writes Python's form of a dict expects the arguments as JSON text.
    if FIRST.name not in (one := probe.reply("", FIRST)) or repr(FIRST.arguments) in one:
        return None
    try:
        parser = _derive(probe, one)
    except ValueError:  # a part of a call is missing, or is not where any format has it
        return None
    trials = [[replace(FIRST, arguments=arguments)] for arguments in (_ROUND_TRIP, {})]
    if parser.between is not None:
        trials += [[FIRST, replace(SECOND, arguments={})], [replace(FIRST, arguments={}), SECOND]]
    return parser if all(reads_back(parser, probe, "", calls) for calls in trials) else None


def reads_back(parser: ToolParser, probe: Probe, text: str, calls: Sequence[ToolCall]) -> bool:
    written = probe.reply(text, *(escaped(parser, call) for call in calls))
    last = max(written.rfind(calls[-1].name), 0)
    _, found = parser.parse(written[:last] + probe.until_ending(written[last:]), _TYPED_TOOLS)
    return [replace(call, id="") for call in found] == [replace(call, id="") for call in calls]


def escaped(parser: ToolParser, call: ToolCall) -> ToolCall:
    """Escapes the strings that a template would quote as they are, which could not be read back."""
    if not (isinstance(parser.body, Pairs) and (quote := parser.body.unescaped_quote)):
        return call
    escapes = str.maketrans({"\\": "\\\\", quote: f"\\{quote}"})
    items = call.arguments.items()
    arguments = {k: v.translate(escapes) if isinstance(v, str) else v for k, v in items}
    return replace(call, arguments=arguments)


def _derive(probe: Probe, one: str) -> ToolParser:
    body, first = _json_body(one) or _pairs_body(probe, one)
    # The marks are whatever surrounds the bodies of calls.
    start, closing = _split(one, first)
    between = None
    if SECOND.name in (two := probe.reply("", FIRST, SECOND)) and FIRST.name in two:
        second = re.escape(first.replace(FIRST.name, SECOND.name).replace(FIRST.id, SECOND.id))
        # A number within a body may count the calls.
        between, closing = re.split(re.sub(r"\d+", r"\\d+", second), _split(two, first)[1])
        between = _with_slots(between, SECOND).replace(FIRST.name, PREVIOUS_NAME)
        # A model cannot write on after an end of turn.
        between = between.replace(FIRST.id, ID) if probe.until_ending(between) == between else None

    plain_start, _, plain_end = probe.reply(TEXT).partition(TEXT)
    before_call, _, after_call = probe.reply(TEXT, FIRST).partition(first)
    if follows_text := bool(after_call) and TEXT in before_call:
        start = marks.common_end(start, before_call.partition(TEXT)[2])
        start = start.removeprefix(_through_last_tag(marks.common_start(start, plain_end)))
    else:  # such as an empty thinking block, which every reply has
        start = start.removeprefix(_through_last_tag(marks.common_start(start, plain_start)))
    if TEXT in after_call:
        closing = marks.common_start(closing, after_call.partition(TEXT)[0])
    # A call that is a message of its own closes that message, but the prompt may have opened it.
    own_end = marks.common_start(probe.until_ending(closing), between or "")
    closing = max(_before_end_of_turn(closing, plain_end, probe), own_end.rstrip(), key=len)
    opened = (start[:n] for n in reversed(_boundaries(start)) if probe.prompt.endswith(start[:n]))
    start = _with_slots(start.removeprefix(next(opened)), FIRST).lstrip("\n")
    closing = _with_slots(_with_slots(closing, FIRST), SECOND).replace(NAME, PREVIOUS_NAME)
    other_starts = tuple(_other_starts(start, body))
    reply_marks = probe.write(TEXT, ())
    return ToolParser(start, body, between, closing, other_starts, reply_marks, follows_text)


def _before_end_of_turn(text: str, plain_end: str, probe: Probe) -> str:
    """Cuts off the token that ends the turn, and whatever also follows an ordinary answer."""
    text = probe.until_ending(text.removesuffix(marks.common_end(text, plain_end))).rstrip()
    return text.removesuffix(marks.common_end(text, probe.until_ending(plain_end).rstrip()))


def _other_starts(start: str, body: Body) -> Iterator[str]:
    """Lists the liberties that real models take with the start of a call."""
    tag = marks.TAG.pattern
    if not start.strip():  # Llama's models may announce bare JSON
        yield _LLAMA_TAG
    if isinstance(body, JsonCall) and re.search(f"(^|{tag}){NAME}({tag})", start):
        yield start.replace(NAME, "")
    if (without_id := re.sub(f"(?:{tag}){ID}", "", start)) != start:
        yield without_id
    # In a header with a recipient and a channel, the two come in either order, and more may follow.
    recipient, channel = re.search(rf"\w+=[\w.]*{NAME}", start), re.search(rf"({tag})\w+", start)
    if recipient and channel and isinstance(body, JsonArguments):
        rest = recipient[0] + ANY + marks.pieces(start.rstrip())[-1]
        yield from (rest, f"{channel[1]}{ID} {rest}")


def _json_body(one: str) -> tuple[Body, str] | None:
    """Finds the innermost JSON object that holds the name and arguments, or else the arguments."""
    found: tuple[Body, str] | None = None
    for brace in reversed([match.start() for match in re.finditer("{", one)]):
        try:
            value, end = read_json(one, brace)
        except ValueError:
            continue
        written = one[brace:end]
        names = [key for key, each in value.items() if each == FIRST.name]
        keys = [k for k, each in value.items() if read_call("", each).arguments == FIRST.arguments]
        if value == FIRST.arguments:
            found = JsonArguments(), written
        elif names and keys:
            arguments = found[1] if found else json.dumps(value[keys[0]])
            layout = _with_slots(ARGUMENTS.join(_split(written, arguments)), FIRST)
            id_key = next((key for key, each in value.items() if each == FIRST.id), None)
            return JsonCall(layout, names[0], keys[0], id_key), written
    return found


def _pairs_body(probe: Probe, one: str) -> tuple[Body, str]:
    def write(arguments: dict[str, Any]) -> str:
        return probe.reply("", replace(FIRST, arguments=arguments))

    head, separator, tail = _around_pairs(
        write({_KEY: _VALUE, _OTHER_KEY: _OTHER_VALUE}), write({})
    )

    def written_pair(key: str, value: Any) -> str:
        return write({key: value}).removeprefix(head).removesuffix(tail).replace(key, KEY)

    def pair_marks(key: str, value: Any, spelling: str) -> Pair | None:
        # The last match, since a mark before the value may name its type.
        found = re.fullmatch(f"(.*{KEY}.*)(?:{spelling})(.*)", written_pair(key, value), re.DOTALL)
        return Pair(found[1], found[2]) if found else None

    text, number = pair_marks(_KEY, _VALUE, _VALUE), pair_marks("kinteger", 4711, _NUMBER)
    if not text or not number or not text.end.strip():
        raise ValueError("nothing says where a value ends")
    awkward = pair_marks(_KEY, _AWKWARD, re.escape(_AWKWARD))
    others = (pair_marks(f"k{kind}", *each) for kind, each in _OTHER_VALUES.items())
    body = _pairs(text, awkward, [number, *filter(None, others)], separator)
    listed = written_pair("karray", [4711]).removeprefix(text.start)
    if not body.for_text.is_literal and (item := marks.matcher(text.start).match(listed)):
        body = replace(body, item_key=marks.slot_value(item))
    return body, one.removeprefix(head).removesuffix(tail)


def _pairs(text: Pair, awkward: Pair | None, others: list[Pair], separator: str) -> Pairs:
    """Decides how values are read, from the marks around strings and around other values.

    `awkward` has the marks around a string full of special characters, unless it was escaped."""
    needs_schema, quote = text in others, text.start[-1]
    literals = [replace(pair, is_literal=True) for pair in others if pair != text]
    raw = [
        replace(pair, needs_schema=needs_schema and pair == text)
        for pair in (awkward, text)
        if pair
    ]
    if quote in "'\"" and text.end.startswith(quote):
        quoted = Pair(text.start[:-1], text.end[1:], is_literal=True, needs_schema=needs_schema)
        pairs = tuple(dict.fromkeys([quoted, *literals, *(raw if awkward else ())]))
        return Pairs(
            pairs, quoted, (*literals, quoted)[0], separator, "", "", quote * bool(awkward)
        )
    longest_first = sorted(dict.fromkeys(raw + literals), key=lambda pair: -len(pair.start))
    has_quote = text.start.startswith(others[0].start)
    quote = text.start.removeprefix(others[0].start) if has_quote else ""
    for_others = raw[-1] if needs_schema else literals[0]
    return Pairs(tuple(longest_first), raw[-1], for_others, separator, quote)


def _around_pairs(two: str, none: str) -> tuple[str, str, str]:
    """Returns the text before, between and after the pairs of a call with two arguments.

    Without its pairs, that call must be the call with no arguments."""
    before, rest = _split(two, _KEY)
    middle, rest = _split(_split(rest, _VALUE)[1], _OTHER_KEY)
    after = _split(rest, _OTHER_VALUE)[1]
    after = after.replace(_OTHER_KEY, _KEY)  # an end mark may repeat its key
    starts = [before[n:] for n in _boundaries(before) if middle.endswith(before[n:])]
    ends = [after[:n] for n in _boundaries(after) if middle.startswith(after[:n])]
    for start, end in product(starts, reversed(ends)):
        head, tail = before.removesuffix(start), after.removeprefix(end)
        fits = len(start) + len(end) <= len(middle) and not start.startswith(">")
        if fits and "".join((head + tail).split()) == "".join(none.split()):
            return head, middle[len(end) : len(middle) - len(start)], tail
    raise ValueError("the arguments are not pairs")


def _boundaries(text: str) -> list[int]:
    return list(accumulate(map(len, marks.pieces(text)), initial=0))


def _split(text: str, part: str) -> tuple[str, str]:
    position = text.index(part)
    return text[:position], text[position + len(part) :]


def _through_last_tag(text: str) -> str:
    return text[: max((tag.end() for tag in marks.TAG.finditer(text)), default=0)]


def _with_slots(text: str, call: ToolCall) -> str:
    return text.replace(call.name, NAME).replace(call.id, ID)
