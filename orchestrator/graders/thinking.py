"""Separates a reply's thinking from its answer."""

import re

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"

# Mistral, gpt-oss and Gemma have their own markers.
_OPENING = re.compile(r"<think>|\[THINK\]|<\|channel\|>analysis|<\|channel>thought")
_CLOSING = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final<\|message\|>|<channel\|>")


def after_thinking(completion: str) -> str:
    """The part of a reply that counts as its answer: nothing, if the thinking never ends."""
    reply = _CLOSING.split(completion)[-1]
    return "" if _OPENING.search(reply) else reply
