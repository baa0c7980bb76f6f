"""Reads which option of a multiple-choice question a reply chooses."""

import re
from enum import IntEnum

from orchestrator.graders.math.notation import PLACEHOLDER
from orchestrator.graders.math.sentences import (
    ALSO_RIGHT,
    ANSWER,
    FINAL_ANSWER,
    SECOND_THOUGHT,
    WITHDRAWAL,
    raises_alternative,
    with_announcements,
)

_LETTERS = "ABCDEFGHIJ"
_CONTEXT_CHARACTERS = 100

# A letter that is neither a word, as in `A car` and `I think`, nor part of a formula.
_LETTER = re.compile(
    r"(?<![a-zA-Z\d_\\°^])(?<![a-z]')(?<!° )"
    r"(?:[B-HJ]|(?<=[a-z] )A|[AI](?! (?!(?:is|or|and|because|since|as|which)\b)[a-z])"
    r"|(?<![-/{])[a-j](?=\)| ?(?:\.(?!\w)|\n|$)| or\b))"
    r"(?![\w(?-]|'\w| ?[=+*^_<>\\]| - [a-zA-Z]\b)"
)
_OPTION = r"(?:option|choice|letter)s?"
_FILLER = rf"[^\w{ANSWER}{FINAL_ANSWER}]*(?:{_OPTION}\W*)?$"
# These match the words before a letter.
_FINAL = re.compile(rf"(?i){FINAL_ANSWER}(?:\W*{ANSWER})?{_FILLER}")
_ANNOUNCED = re.compile(
    rf"(?i)(?:{ANSWER}|\bans(?:wer)?|答案[是为]?|选"
    rf"|\b(?:correct|right|best|final) (?:option|choice|statement|response|one)\b"
    rf"(?: is| would be| will be)?){_FILLER}"
)
_CONCLUDED = re.compile(
    r"(?i)\b(?:so|thus|hence|therefore|it's|(?:it|which|this|that|option|choice) is|matches"
    rf"|corresponds to|leav(?:es|ing)|choose|select|pick|go with)\b,? {_FILLER}"
)
_NAMED = re.compile(rf"(?i)\b{_OPTION}\W*$|(?<!\w)\($|\b(?:so|only) $")
_POINTED_AT = re.compile(r"(?i)(?:\b(?:is|be|say|IMO)|[-=]>) $")
_SET_ASIDE = re.compile(
    r"(?i)(?:\bnot|n't(?: be)?|\bthan|instead of|rule out|eliminate|look at|consider"
    rf"|check|try|each answer) {_FILLER}"
)
_STARTS_SENTENCE = re.compile(rf"(?i)(?:^|\n|[.!?] )[^\w\n]*(?P<option>{_OPTION} \W?)?$")
# These match the words after it.
_ENDS_CLAUSE = re.compile(r"[)\]]? ?(?:[.,:;!(\n]|$|- |because|since)|\) (?![a-z])")
_ENDS_LINE = re.compile(r"[^\w\n]*(?:\n|$)")
_IS_RIGHT = re.compile(
    r"\)? (?i:(?:is|are|must be)(?: the)? (?:correct|right|answer|best)|must be true)\b"
)
_APPROVED = re.compile(rf".{{0,60}}?(?:{_IS_RIGHT.pattern}|[-:(.] ?[Cc]orrect\W*(?:\n|$))")
_REJECTED = re.compile(
    r"(?i)[)\]]? (?:(?:is|was) (?:wrong|incorrect|false|not|too)"
    r"|can(?:not|'t| never)|does ?n[o']t)\b"
    r"|[.):][^\n]{0,30}?(?:[-:(]|(?<=[.)] )|\bis) ?(?:wrong|incorrect)\b"
)
_JOINER = re.compile(r"(?i)(?:[^\w\n.)]|\b(?:and|or|options?)\b|\)(?! $))*")
# The text of an option may stand between two letters: `(C) 7 or (D) 8`.
_NEXT_OPTION = re.compile(
    r"(?:[.):](?:[^.;\n]|\.\d){0,40}(?:\bor \(?\0|(?:\d |\()\0[.):])"
    r"|\) [^.;\n]{1,40} \0\)|[.):] \S.{0,80}\n[-*( ]*\0[.):] "
    r"|[.:] [^.;\n]{1,40} \0[.:] [^.\n]{1,40} [C-J][.:] )"
)
_EITHER = re.compile(rf"(?i)\)?,? (?:or|otherwise) {_FILLER}")
_BOTH = re.compile(rf"{_EITHER.pattern}|\)?(?: and |, |/)\(?")


class _Firmness(IntEnum):
    NAMED = 0
    """`Option C gives 7`"""
    LABEL = 1
    """`C. 7 hours`"""
    CONCLUDED = 2
    """`So it is C`, `C is correct`, or the letter alone."""
    ANNOUNCED = 3
    FINAL = 4


def chosen_options(text: str, boxes: dict[str, str]) -> list[str]:
    """The letters that are stated most firmly, with any that are offered beside them."""
    text = re.sub(PLACEHOLDER, lambda box: f"{ANSWER}{boxes[box[0]]} ", with_announcements(text))
    text = _without_option_lists(text)
    letters = list(_LETTER.finditer(text))
    chosen: list[str] = []
    firmest, chosen_end = _Firmness.NAMED, -1
    for index, letter in enumerate(letters):
        start = letters[index - 1].end() if index else 0
        end = letters[index + 1].start() if index + 1 < len(letters) else len(text)
        before, after = text[start : letter.start()], text[letter.end() : end]
        if _SET_ASIDE.search(before[-_CONTEXT_CHARACTERS:]) or _REJECTED.match(after):
            continue
        rest = text[letter.end() : letter.end() + _CONTEXT_CHARACTERS]
        firmness = _firmness(letter, rest, after)
        follows_choice = bool(chosen) and start == chosen_end
        if not (follows_choice and _is_offered_too(before, rest)):
            if firmness is None or firmness < firmest:
                continue
            if firmness > firmest or _is_corrected(firmness, text[chosen_end : letter.start()]):
                chosen, firmest = [], firmness
        chosen, chosen_end = [*chosen, letter[0].upper()], letter.end()
        if index and (_EITHER if firmness is not _Firmness.CONCLUDED else _BOTH).fullmatch(before):
            chosen.append(letters[index - 1][0].upper())
        if WITHDRAWAL.search(after):
            chosen, firmest = [], _Firmness.NAMED
    return list(dict.fromkeys(chosen))


def _firmness(letter: re.Match[str], rest: str, after: str) -> _Firmness | None:
    """`rest` is the text that follows, and `after` only that up to the next letter."""
    before = letter.string[max(0, letter.start() - _CONTEXT_CHARACTERS) : letter.start()]
    starts, ends = _STARTS_SENTENCE.search(before), _ENDS_CLAUSE.match(rest)
    if _FINAL.search(before):
        return _Firmness.FINAL
    if _ANNOUNCED.search(before):
        return _Firmness.ANNOUNCED
    is_label = starts and not starts["option"] and (ends or rest.startswith(")"))
    is_named = _NAMED.search(before) or (ends and _POINTED_AT.search(before))
    if letter[0].islower():  # `(a)` more often numbers a step
        is_named = re.search(rf"(?i){_OPTION}\W*$", before)
    is_alone = starts and (_ENDS_LINE.match(rest) or (starts["option"] and rest.startswith(".")))
    is_approved = _APPROVED.match(after) if is_label or is_named else _IS_RIGHT.match(after)
    if is_alone or is_approved or (ends and _CONCLUDED.search(before)):
        return _Firmness.CONCLUDED
    if is_label:
        return _Firmness.LABEL
    return _Firmness.NAMED if is_named else None


def _is_corrected(firmness: _Firmness, since: str) -> bool:
    # Between the options of an analysis, `wrong` is no second thought.
    return firmness >= _Firmness.CONCLUDED and bool(SECOND_THOUGHT.search(since))


def _is_offered_too(between: str, rest: str) -> bool:
    """Whether a letter is an alternative to the one before it, as in `C or D`."""
    if raises_alternative(between.lstrip(".)")) or ALSO_RIGHT.match(rest):
        return True
    if re.match(r"\)? (?:is|was|has|does|gives|would)\b", rest):
        return False
    is_alone = _ENDS_LINE.match(rest) and not re.search(r"\w", between)
    return bool(is_alone or _JOINER.fullmatch(between) or _NEXT_OPTION.match(f"{between}\0{rest}"))


def _without_option_lists(text: str) -> str:
    """Repeating the options from `A.` on chooses none of them, unless one is called correct."""

    def item(letter: str) -> str:
        return rf"[-*( ]*(?:Option )?{letter}[.):] ?\S.*"

    later = ""
    for letter in reversed(_LETTERS[2:]):
        later = rf"(?:\n+{item(letter)}{later})?"
    first = rf"(?:^{item('A')}\n*|\bA[.):] ?\S.{{0,200}}+)"
    return re.sub(
        rf"(?m){first}\n{item('B')}{later}",
        lambda options: "\n".join(["", *filter(_APPROVED.match, options[0].splitlines()), ""]),
        text,
    )
