"""Reads the conclusion of a reply that marks no answer."""

import re

from orchestrator.grading.math.alternatives import OPEN_OPERATOR, offered_with
from orchestrator.grading.math.limits import NoAnswerError
from orchestrator.grading.math.mentions import (
    ANSWER,
    FINAL_ANSWER,
    Mention,
    mentions,
)
from orchestrator.grading.math.numbers import is_unworked
from orchestrator.grading.math.revisions import (
    CHECK,
    SECOND_THOUGHT,
    raises_alternative,
)

_MAX_CLOSING_SENTENCES = 20
_MAX_LABEL_WORDS = 7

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
_NEW_CLAUSE = re.compile(r"(?i)[,;:(]|\b(?:so|then|and|but|we|I|which|because|since|if|let)\b")
_OPEN_WORD = re.compile(
    r"(?i)(?:\b(?:a|an|the|of|to|by|in|for|with|from|at|on|or|is|are|was|has|have|his|their|per"
    r"|than|plus|minus|equals|divided|multiplied|that|gives)|[-+*/=])$"
)
_ANNOUNCED_WORDS = rf"[{ANSWER}{FINAL_ANSWER}](?!correct|right)[a-zA-Z-]+(?: [a-zA-Z]+)?[.!]?$"
CONCLUSION = re.compile(r"(?i)\b(?:so|therefore|thus|hence|finally|in total)\b")
_MORE_TO_DO = re.compile(r"(?i)\b(?:next|now we|then we|let's|let us|we (?:need|must|still))\b")


def concluding_answers(said: list[str], boxes: dict[str, str]) -> list[str]:
    if not said:
        raise NoAnswerError("the reply is empty, or its thinking never ends")
    said = _up_to_check(_up_to_announcement(said))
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
    if _DENIAL.search(found[index].before) or is_unworked(found[index].value):
        raise NoAnswerError("the reply reaches no result")
    answers = offered_with(found, index)
    # `47. 48.` and `It is 47. Or maybe 48.` offer two answers in two sentences.
    if number and (earlier := mentions(said[number - 1], boxes)):
        bare = all(_is_bare(mention) for mention in (earlier[-1], found[0]))
        if bare or raises_alternative(found[0].before):
            answers.insert(0, earlier[-1].quantity)
    return answers


def _up_to_check(said: list[str]) -> list[str]:
    """Without a closing check of the result, unless that leads to another conclusion."""
    for number in reversed(range(1, len(said))):
        if CONCLUSION.match(said[number]) and re.search(r"\d", said[number]):
            break
        if CHECK.search(said[number][:30]) and re.search(r"\d", said[number - 1]):
            return said if SECOND_THOUGHT.search(" ".join(said[number:])) else said[:number]
    return said


def _up_to_announcement(said: list[str]) -> list[str]:
    """Without the remarks after `Final answer: Tom has 48 pens.` or `The answer is Ann.`"""
    for number, sentence in reversed(list(enumerate(said))):
        if re.search(rf"{FINAL_ANSWER}.*\d|{_ANNOUNCED_WORDS}", sentence[-500:]):
            return said[: number + 1]
    return said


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
    if OPEN_OPERATOR.search(last.value) or any(map(_MORE_TO_DO.search, closing)):
        return True
    if ending.endswith((".", "!", "?", ")")) and not ending.endswith("..."):
        return False
    return bool(
        closing
        or len(ending.split()) > _MAX_LABEL_WORDS
        or _NEW_CLAUSE.search(ending)
        or _OPEN_WORD.search(ending)
    )


def _is_bare(mention: Mention) -> bool:
    return "=" not in mention.value and not re.search(r"\w", mention.before + mention.after)


def _concluding_words(said: list[str]) -> str:
    """For answers such as `Yes`, `(B)` or `The winner is Ann.`"""
    announced = [sentence for sentence in said if ANSWER in sentence or FINAL_ANSWER in sentence]
    words = re.split(rf"[{ANSWER}{FINAL_ANSWER}]|\b(?:is|are) ", (announced or said)[-1])
    conclusion = words[1] if announced and len(words) > 1 else words[-1]
    return re.split(r",? (?:because|since)\b|(?i:(?<=^yes)|(?<=^no)),", conclusion)[0].strip(" .!")
