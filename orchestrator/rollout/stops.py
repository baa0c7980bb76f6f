"""Where stop strings end the text of a reply."""

import re
from collections.abc import Collection, Iterable

CLOSING_TAG = re.compile(r"([<\[])/([\w:.-]+)")
"""The start of `</answer>` or `[/ANSWER]`."""


def closing_stops(stop: Iterable[str]) -> tuple[str, ...]:
    """The stop strings that hold a closing tag."""
    return tuple(string for string in stop if CLOSING_TAG.search(string))


def cut_at_stop(text: str, stop: Iterable[str], kept: Collection[str] = (), start: str = "") -> str:
    """The text before the stop string that sampling meets first. One of `kept` stays if it closes
    an open tag. `start` is the part of the reply that was written for the model, not sampled."""
    found = [(text.find(string) + len(string), string) for string in stop if string in text]
    if not found:
        return start + text
    end, string = min(found, key=lambda each: (each[0], each[1] not in kept, -len(each[1])))
    before = start + text[: end - len(string)]
    return before + string if string in kept and _closes_a_tag(string, before) else before


def _closes_a_tag(string: str, before: str) -> bool:
    for bracket, name in CLOSING_TAG.findall(string):
        tags = re.findall(rf"{re.escape(bracket)}(/?){re.escape(name)}[\s>\]]", before)
        if tags.count("") > tags.count("/") or tags[-1:] == [""]:
            return True
    return False
