"""Reads the conclusion of a reply that marks no answer, and the alternatives a sentence offers."""

import re

from orchestrator.grading.math.limits import MAX_ANSWERS
from orchestrator.grading.math.mentions import ANSWER, FINAL_ANSWER, Mention, mentions

_MAX_CLOSING_SENTENCES = 20
_MAX_LABEL_WORDS = 7

_DOUBT = (
    r"maybe|perhaps|possibly|alternatively|(?:could|might|may)(?: also| just as well)? be"
    r"|(?:also|another) possib\w+"
)
_HEDGE = re.compile(rf"(?i)\b(?:or|{_DOUBT})\b")
_CLOSE_HEDGE = re.compile(
    rf"(?i)(?:^\W*or|\b(?:{_DOUBT}))\b(?:\W+(?:it|it's|is|the|answer|even))*[\W]*$"
)
_JOINER = re.compile(
    rf"(?i)(?:[\w ]{{0,30}}?\W{{0,3}}\b(?:or|{_DOUBT})\b.{{0,20}}|,? and |[,;]? ?)"
)
# A number after one of these usually gives circumstances: `48 pens after 3 days`.
_CIRCUMSTANCE = re.compile(
    r"(?i)(?:\b(?:in|after|for|over|on|per|during|from|among|across|within|into|than|every|all"
    r"|each of|out of|not|the|those|these|(?:after|by|from) \w+ing) |\w's )$"
)
_REASON = re.compile(r"(?i)\b(?:because|since)\b")
_DENIAL = re.compile(
    r"(?i)(?:\bnot|n't(?: \w+)?|cannot be|(?:less|more|greater|fewer) than"
    r"|plus|minus|times|(?:multiplied|divided) by) $"
)
_OPEN_OPERATOR = re.compile(r"(?:[-+*/=^(\[{,\\]|\\times|\\frac|\\sqrt|\d x)$")
_BARE_ARITHMETIC = re.compile(
    r"(?:[($]*\d(?:[\d.]|,\d)*\)* ?(?:[-+*x]|\\times|/(?= )) ?)+[($]*[\d.,]+\)*"
)
_NEW_CLAUSE = re.compile(r"(?i)[,;:(]|\b(?:so|then|and|but|we|I|which|because|since|if|let)\b")
_OPEN_WORD = re.compile(
    r"(?i)(?:\b(?:a|an|the|of|to|by|in|for|with|from|at|on|or|is|are|was|has|have|his|their|per"
    r"|than|plus|minus|equals|divided|multiplied|that|gives)|[-+*/=])$"
)
_ANNOUNCED_WORDS = rf"[{ANSWER}{FINAL_ANSWER}](?!correct|right)[a-zA-Z-]+(?: [a-zA-Z]+)?[.!]?$"
_MORE_TO_DO = re.compile(r"(?i)\b(?:next|now we|then we|let's|let us|we (?:need|must|still))\b")


class NoAnswerError(Exception):
    """A text commits to no answer; the message says why."""


def concluding_answers(said: list[str], boxes: dict[str, str]) -> list[str]:
    if not said:
        raise NoAnswerError("the reply is empty, or its thinking never ends")
    said = _up_to_announcement(said)
    if re.search(_ANNOUNCED_WORDS, said[-1]):
        return [_concluding_words(said)]
    for number in reversed(range(len(said))[-_MAX_CLOSING_SENTENCES:]):
        if found := mentions(said[number], boxes):
            break
    else:
        return [_concluding_words(said)]
    if _breaks_off(found[-1], closing=said[number + 1 :]):
        raise NoAnswerError("the working breaks off")
    index = _main_mention(found)
    if _DENIAL.search(found[index].before) or _is_unworked(found[index].value):
        raise NoAnswerError("the reply reaches no result")
    answers = offered_with(found, index)
    # `47. 48.` and `It is 47. Or maybe 48.` offer two answers in two sentences.
    if number and (earlier := mentions(said[number - 1], boxes)):
        bare = all(_is_bare(mention) for mention in (earlier[-1], found[0]))
        if bare or hedges(found[0].before, closely=True):
            answers.insert(0, earlier[-1].quantity)
    return answers


def offered_with(found: list[Mention], index: int) -> list[str]:
    """One mention, with those that the sentence joins to it as in `3, 4 or 5`."""
    first = last = index
    while first > 0 and _are_joined(found[first - 1], found[first]):
        first -= 1
    while last + 1 < len(found) and _are_joined(found[last], found[last + 1]):
        last += 1
    if last - first >= MAX_ANSWERS:
        raise NoAnswerError("too many answers are offered")
    if _OPEN_OPERATOR.search(found[last].value) or re.fullmatch(r",? or\W*", found[last].after):
        raise NoAnswerError("the answer breaks off")
    if re.match(r",? or (?:more|less|fewer|so)\b", found[last].after):
        raise NoAnswerError("the answer is only a bound")
    return [mention.quantity for mention in found[first : last + 1]]


def hedges(words: str, closely: bool = False) -> bool:
    """Whether they raise an alternative; `closely` if it must be the very next thing said."""
    return bool(_CLOSE_HEDGE.search(words[-60:]) if closely else _HEDGE.search(words))


def _up_to_announcement(said: list[str]) -> list[str]:
    """Without the remarks after `Final answer: Tom has 48 pens.` or `The answer is Ann.`"""
    for number, sentence in reversed(list(enumerate(said))):
        if re.search(rf"{FINAL_ANSWER}.*\d|{_ANNOUNCED_WORDS}", sentence[-500:]):
            return said[: number + 1]
    return said


def _are_joined(left: Mention, right: Mention) -> bool:
    if left.boxed != right.boxed and not hedges(right.before):
        return False
    if right.before == " to ":
        return not left.before.endswith("from ")
    working = any(re.match(r"[$\d][^=]*=", mention.value) for mention in (left, right))
    return bool(_JOINER.fullmatch(right.before)) and (hedges(right.before) or not working)


def _main_mention(found: list[Mention]) -> int:
    main, since = None, ""
    for index, mention in enumerate(found):
        since += mention.before
        if main is not None and _REASON.search(since):
            break
        # In `240 / 6 = 40 minutes to fill 240 packets` the rest only describes the result.
        describes = main is not None and "=" in found[main].value and not _NEW_CLAUSE.search(since)
        circumstance = _CIRCUMSTANCE.search(mention.before) and not mention.value.startswith("$")
        if "=" in mention.value or not (describes or circumstance):
            main, since = index, ""
    return len(found) - 1 if main is None else main


def _breaks_off(last: Mention, closing: list[str]) -> bool:
    ending = closing[-1] if closing else last.after.rstrip()
    if ending.endswith(("...", "?")) and not closing:
        return True
    if _OPEN_OPERATOR.search(last.value) or any(map(_MORE_TO_DO.search, closing)):
        return True
    if ending.endswith((".", "!", "?", ")")) and not ending.endswith("..."):
        return False
    return bool(
        closing
        or len(ending.split()) > _MAX_LABEL_WORDS
        or _NEW_CLAUSE.search(ending)
        or _OPEN_WORD.search(ending)
    )


def _is_unworked(value: str) -> bool:
    return bool(_BARE_ARITHMETIC.fullmatch(value))


def _is_bare(mention: Mention) -> bool:
    return "=" not in mention.value and not re.search(r"\w", mention.before + mention.after)


def _concluding_words(said: list[str]) -> str:
    """For answers such as `Yes`, `(B)` or `The winner is Ann.`"""
    announced = [sentence for sentence in said if ANSWER in sentence or FINAL_ANSWER in sentence]
    words = re.split(rf"[{ANSWER}{FINAL_ANSWER}]|\b(?:is|are) ", (announced or said)[-1])
    conclusion = words[1] if announced and len(words) > 1 else words[-1]
    return re.split(r",? (?:because|since)\b|(?i:(?<=^yes)|(?<=^no)),", conclusion)[0].strip(" .!")
