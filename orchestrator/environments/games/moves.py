"""Finds the one move that a reply names."""

import re
import unicodedata
from collections.abc import Callable

from orchestrator.grading.thinking import after_thinking

WORD = re.compile(r"[^\W_]+(?:'[^\W_]+)*")
TAGGED = re.compile(r"<(?:answer|guess|move|action)>([^<]{0,200})</|\\boxed\{([^}]{0,200})\}")
LABELLED = re.compile(r'\b(?:answer|guess|move|action)(?:[*"]*:| is\b:?)\s{0,9}([^.\n]{0,200})')
STRESSED = re.compile(r'\*\*([^*]{1,200})\*\*|\[([^]]{1,200})\]|"([^"]{1,200})"|`([^`]{1,200})`')
FILLER = frozenset(
    {"answer", "guess", "think", "maybe", "about", "would", "first", "word", "next", "will"}
    | {"text", "with", "the", "try", "how", "let", "my", "is"}
)
"""Words that come with a guess, and are one only when they stand alone."""
DENIAL = (
    r"\w{1,30}[*`\"\]]{0,2} (?:(?:is|was|does|did|will|wo|would)(?: not| never|n't)"
    r"|(?:is|was) (?:blocked|impossible|invalid|wrong))\b"
    r"|(?:(?<!why )not|no|never|neither|cannot|cant|dont|\w{1,9}n't|avoid(?:ing)?|without|except"
    r"|instead of|rather than)(?= (?!is\b))"
)
CLAUSE_END = r",(?! n?or\b)|[.;:!?\n(<\\\N{EM DASH}]| - |\b(?:but|so|then|because|therefore)\b"
DENIED = re.compile(rf"\b(?:{DENIAL})(?:(?!{CLAUSE_END}).){{0,200}}")
"""From a denial, with its subject in `up won't work`, to the end of the clause."""


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text.lower())


def read_move(reply: str, is_move: Callable[[str], bool]) -> str | None:
    """The most clearly marked parts that name any move decide, and they must name just one."""
    text = folded(after_thinking(reply)).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    text = DENIED.sub(lambda clause: _without_moves(clause[0], is_move), text)
    marked = (
        [match[match.lastindex or 0] for match in pattern.finditer(text)]
        for pattern in (TAGGED, LABELLED, STRESSED)
    )
    for parts in (*marked, [text]):
        if moves := {word for part in parts for word in _words(part) if is_move(word)}:
            return moves.pop() if len(moves) == 1 else None
    return None


def _without_moves(text: str, is_move: Callable[[str], bool]) -> str:
    """Each becomes a word that is no move, so that the marks around it still pair up."""
    return WORD.sub(lambda w: "00" if is_move(w[0]) and w[0] not in FILLER else w[0], text)


def _words(text: str) -> list[str]:
    words = WORD.findall(text)
    if all(len(word) == 1 for word in words):  # spelt out, or an initial
        return ["".join(words)]
    # One letter among words is never a move.
    return words if len(words) == 1 else [w for w in words if len(w) > 1 and w not in FILLER]
