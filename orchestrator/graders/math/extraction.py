"""Extracts the final answer from a reply, and the expected answer from a gold.

An answer is either marked, as by a box or "the answer is", or is the conclusion of unmarked prose.
Values that are offered beside it, as in `3, 4 or 5`, are answers too.
"""

import ast
import json
import re
from dataclasses import dataclass
from enum import IntEnum
from fractions import Fraction
from functools import lru_cache
from typing import Any

from orchestrator.data.rows import SpelledFloat
from orchestrator.graders.math.choices import chosen_options
from orchestrator.graders.math.notation import PLACEHOLDER, extract_boxes, standardize_notation
from orchestrator.graders.math.sentences import (
    ALSO_RIGHT,
    ANSWER,
    CHECK,
    DOUBT,
    FINAL_ANSWER,
    HEDGE,
    SECOND_THOUGHT,
    WITHDRAWAL,
    Mention,
    find_mentions,
    is_announcement,
    raises_alternative,
    split_sentences,
)
from orchestrator.graders.math.values import (
    PERCENT,
    bracket_depths,
    is_false_equation,
    is_measure,
    is_unevaluated,
    is_unit,
    plain_number,
    rounds_to,
    split_unit,
)

WINDOW_CHARACTERS = 8_000
MAX_ANSWER_CHARACTERS = 1_000
MAX_ANSWER_DEPTH = 20
MAX_ANSWERS = 12

# What may stand between two values of a list, and between a box and a value outside it.
_JOINER = re.compile(
    rf"(?i)(?:[\w ]{{0,30}}?\W{{0,3}}\b(?:or(?! equal)|{DOUBT})\b.{{0,20}}|,? and |[,;]? ?)"
)
_CLOSE_JOINER = re.compile(
    rf"(?i)(?:[\w %°]{{0,30}}?\W{{1,3}}(?<![\w%°] )|[%°]?(?: [\w%°/]+){{0,3}} )(?:or|{DOUBT})\b"
    r"(?:\W+(?:maybe|perhaps|possibly|even|else|about|it|is|the|answer|[a-z]))*\W*"
    rf"|[\w ,]{{0,40}}\b(?:{DOUBT})\W*|,? or, .{{0,30}}"
)
_RESTATEMENT = re.compile(
    r"(?i)[\w %°/]{0,30}?(?P<pause>,| ?\()? ?\bor,? (?P<about>(?:about|approximately|roughly) )?"
    r"(?:equivalently,? )?(?:[a-z] ?= ?)?"
)
_COUNTED = re.compile(
    r" ?[%°]| (?:[a-z]{2,}s|people|children|in(?=\W*$)|dozen|thousand|[mb]illion|[a-z]+/[a-z]+)\b"
)
_OPEN_OPERATOR = re.compile(r"(?:[-+*/=^(\[{,\\]|\\times|\\frac|\\sqrt|^[^a-z]*\d x)$")

_MAX_CLOSING_SENTENCES = 20
_MAX_LABEL_WORDS = 7

# A number after one of these usually gives circumstances: `48 pens after 3 days`.
_CIRCUMSTANCE = re.compile(
    r"(?i)(?:\b(?:in|after|for|over|on|per|during|from|among|across|within|into|than|every|all"
    r"|each of|out of|not|the|those|these|(?:after|by|from) \w+ing) |\w's )$"
)
_REASON = re.compile(r"(?i)\b(?:because|since)\b")
_NOT_A_RESULT = re.compile(
    r"(?i)(?:\bnot|n't(?: \w+)?|cannot be|(?:less|more|greater|fewer) than"
    r"|plus|minus|times|(?:multiplied|divided) by) $"
)
_NEW_CLAUSE = re.compile(r"(?i)[,;:(]|\b(?:so|then|and|but|we|I|which|because|since|if|let)\b")
_OPEN_WORD = re.compile(
    r"(?i)(?:\b(?:a|an|the|of|to|by|in|for|with|from|at|on|or|is|are|was|has|have|his|their|per"
    r"|than|plus|minus|equals|divided|multiplied|that|gives)|[-+*/=])$"
)
_ANNOUNCED_WORDS = rf"[{ANSWER}{FINAL_ANSWER}](?!correct|right)[a-zA-Z-]+(?: [a-zA-Z]+)?[.!]?$"
_CONCLUSION = re.compile(r"(?i)\b(?:so|therefore|thus|hence|finally|in total)\b")
_MORE_TO_DO = re.compile(r"(?i)\b(?:next|now we|then we|let's|let us|we (?:need|must|still))\b")

_STATEMENT = re.compile(f"{PLACEHOLDER}|[{ANSWER}{FINAL_ANSWER}]")
_DENIAL = re.compile(r"(?i)(?:\bnot|n't(?: be)?|cannot be|instead of|rather than) $")
# `So the answer is` states it. `The square of the answer is` only speaks of it.
_HEADS_CLAUSE = re.compile(
    r"(?i)(?:^|[,;:(]|\b(?:so|thus|therefore|hence|then|and|but|that(?= the)|think|believe"
    r"|means|gives|us|get|have|here is|here's|maybe|perhaps|or|actually|wait|no)\b)"
    rf"\W*(?:(?:the|my|our|your) (?:(?!wrong|incorrect)\w+ )?)?[{ANSWER}{FINAL_ANSWER}]"
)
_SUPPOSITION = re.compile(r"(?i)\bif\b.*\b(?:had|were|was|asked|wanted|we)\b")
_OPTION_LETTER = re.compile(r"\(?[A-J]\)?")

_MAX_WORDS = 6
# A list that was saved as text. `[1, 2]`, with no quotes, is an interval.
_QUOTED = r"""'(?:[^'\\]|\\.)*'|\"(?:[^"\\]|\\.)*\""""
_SAVED_LIST = re.compile(rf"\[\s*(?:(?:(?:{_QUOTED})[\s,]*)*|(?P<number>-?[\d.]+))\]")


class NoAnswerError(Exception):
    """A text commits to no answer; the message says why."""


def final_answers(reply: str) -> list[str]:
    """The reply's final answer, or all of them if it offers several. Raises `NoAnswerError`."""
    text, boxes = _prepared(reply)
    sentences = split_sentences(text)
    stated = [
        answer for each in _stated_answers(sentences, boxes) for answer in _values_in_sentence(each)
    ]
    answers = list(dict.fromkeys(stated or _concluding_answers(sentences, boxes)))
    if len(answers) > MAX_ANSWERS:
        raise NoAnswerError("too many answers are offered")
    _require_readable(", ".join(answers))
    if any(is_false_equation(answer) for answer in answers if answer in boxes.values()):
        raise NoAnswerError("the box equates numbers that differ")
    return answers


def final_options(reply: str) -> list[str]:
    """The letters of the options that the reply chooses, if any. Raises `NoAnswerError`."""
    return chosen_options(*_prepared(reply))


def _require_readable(answer: str) -> None:
    if not answer:
        raise NoAnswerError("the answer is empty")
    if len(answer) > MAX_ANSWER_CHARACTERS:
        raise NoAnswerError(f"the answer is longer than {MAX_ANSWER_CHARACTERS} characters")
    if max(bracket_depths(answer), default=0) > MAX_ANSWER_DEPTH:
        raise NoAnswerError(f"the answer is nested more than {MAX_ANSWER_DEPTH} deep")


def _prepared(reply: str) -> tuple[str, dict[str, str]]:
    if (lifted := extract_boxes(standardize_notation(_excerpt(reply)))) is None:
        raise NoAnswerError("a box is never closed")
    return lifted


def _excerpt(reply: str) -> str:
    """Bounds the work on a long reply by keeping only its end and the text at its last marker."""
    reply = reply.strip()
    tail = max(0, len(reply) - WINDOW_CHARACTERS)
    found = (reply.rfind(marker) for marker in (r"\boxed", "####", "nswer is", "nswer:"))
    marker = next((position for position in found if position >= 0), len(reply))
    start, end = max(0, marker - WINDOW_CHARACTERS // 2), marker + WINDOW_CHARACTERS // 2
    return reply[min(start, tail) :] if end >= tail else f"{reply[start:end]}\n{reply[tail:]}"


class _Firmness(IntEnum):
    """How firmly an answer is stated. A firmer statement replaces a weaker one."""

    IN_PASSING = 0
    BOXED = 1
    CONCLUDED = 2
    FINAL = 3


@dataclass(slots=True)
class _CurrentAnswers:
    """The answers that have been stated and not taken back."""

    answers: list[str]
    firmness: _Firmness = _Firmness.IN_PASSING
    since: str = ""
    """The text since the last answer."""

    def state(self, answers: list[str], lead_in: str, firmness: _Firmness) -> None:
        is_alternative = bool(self.answers and HEDGE.search(lead_in))
        if firmness is _Firmness.IN_PASSING < self.firmness and not is_alternative:
            return
        if (firmness > self.firmness or SECOND_THOUGHT.search(self.since)) and not is_alternative:
            self.answers, self.firmness = [], firmness
        # An empty box that is followed by an answer only quoted the instructions.
        self.answers = [*filter(None, self.answers), *answers]
        self.since = ""


def _stated_answers(sentences: list[str], boxes: dict[str, str]) -> list[str]:
    current, last = _CurrentAnswers([]), 0
    for number, sentence in enumerate(sentences):
        if not (_STATEMENT.search(sentence) or (current.answers and HEDGE.search(sentence))):
            current.since += f" {sentence}"
            continue
        found, lead_in = find_mentions(sentence, boxes), ""
        for index, mention in enumerate(found):
            lead_in += mention.before
            current.since += f" {mention.before}"
            if _is_stated(found, index):
                answers = _offered_with(found, index)
                if not _only_labels(answers, current.answers):
                    current.state(answers, lead_in, _firmness(lead_in, mention))
                lead_in, last = "", number
            elif current.answers and number <= last + 2 and _is_alternative(found, index):
                current.answers.append(mention.quantity)
        current.since += found[-1].after if found else sentence
    if current.answers and WITHDRAWAL.search(current.since):
        return _answers_after_withdrawal(sentences[last:], boxes)
    return current.answers


def _values_in_sentence(answer: str) -> list[str]:
    """A box may hold a sentence, such as `Tom has 5 pens`."""
    if re.match(r"(?=.*\d)[A-Z][a-z]+(?: [a-z]{2,}| ?:)", answer):
        return _concluding_answers(split_sentences(f"{answer}."), {})
    return [answer]


def _is_stated(found: list[Mention], index: int) -> bool:
    mention = found[index]
    if mention.boxed:
        return not _DENIAL.search(mention.before)
    # In `the answer is 6 * 8 = \boxed{48}` the box speaks for the announcement.
    leads_to_box = any(later.boxed and _is_stated([later], 0) for later in found[index + 1 :])
    return is_announcement(mention.before) and not leads_to_box


def _firmness(lead_in: str, mention: Mention) -> _Firmness:
    lead_in = lead_in[-200:]
    is_final, is_drawn = FINAL_ANSWER in lead_in, _CONCLUSION.search(lead_in)
    is_supposed = _SUPPOSITION.search(lead_in) or CHECK.search(lead_in)
    is_aside = is_supposed and not (is_final or is_drawn or SECOND_THOUGHT.search(lead_in))
    if not mention.boxed and (is_aside or not _HEADS_CLAUSE.search(lead_in)):
        return _Firmness.IN_PASSING
    if is_final:
        return _Firmness.FINAL
    return _Firmness.CONCLUDED if is_drawn or ANSWER in lead_in else _Firmness.BOXED


def _is_alternative(found: list[Mention], index: int) -> bool:
    # Within a sentence, an `or` that is not next to the answer belongs to some other list.
    before = found[index].before if index == 0 else f"and{found[index].before}"
    return raises_alternative(before) or bool(ALSO_RIGHT.match(found[index].after))


def _only_labels(answers: list[str], earlier: list[str]) -> bool:
    """In `\\boxed{7}. Answer: C` the letter names the option that has the value."""
    has_value = any(re.search(r"\d", answer) for answer in earlier)
    return has_value and all(map(_OPTION_LETTER.fullmatch, answers))


def _answers_after_withdrawal(sentences: list[str], boxes: dict[str, str]) -> list[str]:
    rest = WITHDRAWAL.split("\n".join(sentences))[-1]
    if not re.search(r"\d", rest):
        raise NoAnswerError("the answer is withdrawn")
    return _concluding_answers(rest.split("\n"), boxes)


def _concluding_answers(sentences: list[str], boxes: dict[str, str]) -> list[str]:
    if not sentences:
        raise NoAnswerError("the reply is empty, or its thinking never ends")
    sentences = _up_to_check(_up_to_announcement(sentences))
    if re.search(_ANNOUNCED_WORDS, sentences[-1]):
        return [_concluding_words(sentences)]
    for number in reversed(range(len(sentences))[-_MAX_CLOSING_SENTENCES:]):
        if found := find_mentions(sentences[number], boxes):
            break
    else:
        return [_concluding_words(sentences)]
    if _breaks_off(found[-1], closing=sentences[number + 1 :]):
        raise NoAnswerError("the working breaks off")
    index = _main_mention(found)
    if _NOT_A_RESULT.search(found[index].before) or is_unevaluated(found[index].value):
        raise NoAnswerError("the reply reaches no result")
    answers = _offered_with(found, index)
    # `47. 48.` and `It is 47. Or maybe 48.` offer two answers in two sentences.
    if number and (earlier := find_mentions(sentences[number - 1], boxes)):
        bare = all(_is_bare(mention) for mention in (earlier[-1], found[0]))
        if bare or raises_alternative(found[0].before):
            answers.insert(0, earlier[-1].quantity)
    return answers


def _up_to_check(sentences: list[str]) -> list[str]:
    """Drops a closing check of the result, unless it leads to another conclusion."""
    for number in reversed(range(1, len(sentences))):
        if _CONCLUSION.match(sentences[number]) and re.search(r"\d", sentences[number]):
            break
        if CHECK.search(sentences[number][:30]) and re.search(r"\d", sentences[number - 1]):
            return (
                sentences
                if SECOND_THOUGHT.search(" ".join(sentences[number:]))
                else sentences[:number]
            )
    return sentences


def _up_to_announcement(sentences: list[str]) -> list[str]:
    """Drops the sentences after `Final answer: Tom has 48 pens.` or `The answer is Ann.`"""
    for number, sentence in reversed(list(enumerate(sentences))):
        if re.search(rf"{FINAL_ANSWER}.*\d|{_ANNOUNCED_WORDS}", sentence[-500:]):
            return sentences[: number + 1]
    return sentences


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


def _is_bare(mention: Mention) -> bool:
    return "=" not in mention.value and not re.search(r"\w", mention.before + mention.after)


def _concluding_words(sentences: list[str]) -> str:
    """Reads an answer that is not a number, such as `Yes`, `(B)` or `The winner is Ann.`"""
    announced = [
        sentence for sentence in sentences if ANSWER in sentence or FINAL_ANSWER in sentence
    ]
    words = re.split(rf"[{ANSWER}{FINAL_ANSWER}]|\b(?:is|are) ", (announced or sentences)[-1])
    conclusion = words[1] if announced and len(words) > 1 else words[-1]
    return re.split(r",? (?:because|since)\b|(?i:(?<=^yes)|(?<=^no)),", conclusion)[0].strip(" .!")


def _offered_with(found: list[Mention], index: int) -> list[str]:
    """The value of one mention, and of those that are listed with it, as in `3, 4 or 5`."""
    first = last = index
    while first > 0 and _are_joined(found[first - 1], found[first]):
        first -= 1
    while last + 1 < len(found) and _are_joined(found[last], found[last + 1]):
        last += 1
    run = found[first : last + 1]
    if len(run) == 2 and _is_restated(found[index], *run):
        return [found[index].quantity]
    if last - first >= MAX_ANSWERS:
        raise NoAnswerError("too many answers are offered")
    is_open = _OPEN_OPERATOR.search(found[last].value) and not found[last].boxed
    if is_open or re.fullmatch(r",? or\W*", found[last].after):
        raise NoAnswerError("the answer breaks off")
    if re.match(r",? or (?:more|less|fewer|so)\b", found[last].after):
        raise NoAnswerError("the answer is only a bound")
    return [mention.quantity for mention in run]


def _are_joined(left: Mention, right: Mention) -> bool:
    is_hedged = bool(HEDGE.search(right.before))
    if left.boxed != right.boxed:
        # `\boxed{3}, 4 or 5` is a list, and `\boxed{3} red or blue balls of 5` is not.
        is_listed = left.boxed and right.before == ", " and re.match(r",? or $|, $", right.after)
        return bool(is_listed or (is_hedged and _CLOSE_JOINER.fullmatch(right.before)))
    if right.before == " to ":
        return not left.before.endswith("from ")
    working = any(re.match(r"[$\d][^=]*=", mention.value) for mention in (left, right))
    return bool(_JOINER.fullmatch(right.before)) and (is_hedged or not working)


def _is_restated(answer: Mention, left: Mention, right: Mention) -> bool:
    """Whether `or` gives a marked answer in another form, as in `3 feet, or 36 inches`."""
    other = right if answer is left else left
    link = _RESTATEMENT.fullmatch(right.before)
    is_marked = answer.boxed or is_announcement(answer.before)
    if not (link and is_marked) or other.boxed or "either" in left.before.lower():
        return False
    (own_name, value, unit), (name, other_value, other_unit) = _measure(answer), _measure(other)
    if len(name) > 1 and name != own_name:  # the working, as in `9x = 81, or x = 9`
        return True
    if is_measure(unit) and is_measure(other_unit):
        # `1 hour 30 minutes` ends in the unit of `90 minutes`.
        has_larger_unit = is_unit(other.before.removesuffix("and ").strip()) and other is left
        if unit != other_unit or has_larger_unit:
            return answer.boxed or bool(link["pause"])
    if not (link["pause"] or link["about"]) and PERCENT not in (unit, other_unit):
        return False
    number, other_number = plain_number(value), plain_number(other_value)
    if unit != other_unit and PERCENT not in (unit, other_unit):
        is_bare_count = not other_unit and other_value.isdigit()
        return answer.boxed and bool(unit) and not is_bare_count
    if number is None or other_number is None:
        return bool(re.fullmatch(r"-?\d+\.\d+", other_value))
    scale = 1 if unit == other_unit else 100 if other_unit else Fraction(1, 100)
    return (
        number * scale == other_number
        or rounds_to(number * scale, other_value)
        or rounds_to(other_number / scale, value)
    )


def _measure(mention: Mention) -> tuple[str, str, str]:
    """The name before its `=`, its value, and its unit or the things that it counts."""
    name, _, value = mention.value.rpartition("=")
    words = _COUNTED.match(mention.after)
    label = mention.quantity.removeprefix(mention.value) or (words[0] if words else "")
    return name.strip(), *split_unit(f"{value.strip()}{label}")


def gold_answers(gold: Any) -> list[str]:
    """The gold's answer, or one for each item if it is a list. Raises `NoAnswerError`."""
    if isinstance(gold, str) and (saved := _SAVED_LIST.fullmatch(gold.strip())):
        gold = saved["number"] or [_unquoted(item) for item in re.findall(_QUOTED, gold)]
    if not isinstance(gold, list):
        return [_gold_answer(_as_text(gold))]
    if not gold:
        raise NoAnswerError("the list is empty")
    answers = [_item_answer(item) for item in gold]
    _require_readable(", ".join(answers))
    return answers


def _item_answer(item: Any) -> str:
    first, *others = gold_answers(item)
    return f"({', '.join([first, *others])})" if others else first


def _unquoted(item: str) -> str:
    """Python and JSON double each backslash, but a person may have left LaTeX as it is."""
    is_escaped = not re.search(r"\\(?!n(?![a-z])|u[\da-f]{4}|['\"])", item.replace("\\\\", ""))
    try:
        return str(ast.literal_eval(item)) if is_escaped else item[1:-1]
    except (SyntaxError, ValueError):
        return item[1:-1]


def _as_text(gold: Any) -> str:
    if gold is None or isinstance(gold, dict):
        raise NoAnswerError("it is not text, a number or a list of them")
    return str(gold) if isinstance(gold, str | SpelledFloat) else json.dumps(gold)


@lru_cache(maxsize=1024)
def _gold_answer(gold: str) -> str:
    if r"\boxed" in gold or r"\fbox" in gold or ("####" not in gold and "nswer" in gold):
        return ", ".join(final_answers(gold))
    marked = gold.rpartition("####")[2].strip()
    _require_readable(marked)
    answer = " ".join(standardize_notation(marked).split()).removesuffix(".").strip()
    _require_readable(answer)
    if answer.lower() in ("nan", "null", "n/a"):
        raise NoAnswerError("it stands for a missing value")
    if len(re.findall(r"(?<![\\{\w])[a-zA-Z]{2,}(?=[ .]|$)", answer)) > _MAX_WORDS:
        raise NoAnswerError(r"it is prose with no `####` or `\boxed` answer")
    return ", ".join(_values_in_sentence(answer))
