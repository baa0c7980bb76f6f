"""Reads what a reply commits to as its answer."""

import re
from dataclasses import dataclass
from enum import IntEnum

from orchestrator.grading.math.alternatives import offered_with
from orchestrator.grading.math.boxes import PLACEHOLDER, lift_boxes
from orchestrator.grading.math.choices import chosen_options
from orchestrator.grading.math.limits import (
    MAX_ANSWER_CHARACTERS,
    MAX_ANSWER_DEPTH,
    MAX_ANSWERS,
    WINDOW_CHARACTERS,
    NoAnswerError,
)
from orchestrator.grading.math.mentions import (
    ANSWER,
    FINAL_ANSWER,
    Mention,
    is_announcement,
    mentions,
    sentences,
)
from orchestrator.grading.math.notation import standardize
from orchestrator.grading.math.numbers import is_false_equation
from orchestrator.grading.math.prose import CONCLUSION, concluding_answers
from orchestrator.grading.math.revisions import (
    ALSO_RIGHT,
    CHECK,
    HEDGE,
    SECOND_THOUGHT,
    WITHDRAWAL,
    raises_alternative,
)
from orchestrator.grading.math.structure import depths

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


class _Firmness(IntEnum):
    IN_PASSING = 0
    BOXED = 1
    CONCLUDED = 2
    FINAL = 3


@dataclass(slots=True)
class _Standing:
    """The answers that have been stated and not taken back."""

    answers: list[str]
    firmness: _Firmness = _Firmness.IN_PASSING
    since: str = ""
    """The words since the last of them."""

    def state(self, answers: list[str], lead_in: str, firmness: _Firmness) -> None:
        is_alternative = bool(self.answers and HEDGE.search(lead_in))
        if firmness is _Firmness.IN_PASSING < self.firmness and not is_alternative:
            return
        if (firmness > self.firmness or SECOND_THOUGHT.search(self.since)) and not is_alternative:
            self.answers, self.firmness = [], firmness
        # An empty box that is followed by an answer only quoted the instructions.
        self.answers = [*filter(None, self.answers), *answers]
        self.since = ""


def final_answers(reply: str) -> list[str]:
    """More than one where the reply leaves several standing. Raises `NoAnswerError`."""
    text, boxes = _prepared(reply)
    said = sentences(text)
    stated = [answer for each in _stated_answers(said, boxes) for answer in unworded(each)]
    answers = list(dict.fromkeys(stated or concluding_answers(said, boxes)))
    if len(answers) > MAX_ANSWERS:
        raise NoAnswerError("too many answers are offered")
    require_readable(", ".join(answers))
    if any(is_false_equation(answer) for answer in answers if answer in boxes.values()):
        raise NoAnswerError("the box equates numbers that differ")
    return answers


def final_options(reply: str) -> list[str]:
    """The letters of the options that the reply chooses, if any. Raises `NoAnswerError`."""
    return chosen_options(*_prepared(reply))


def require_readable(answer: str) -> None:
    if not answer:
        raise NoAnswerError("the answer is empty")
    if len(answer) > MAX_ANSWER_CHARACTERS:
        raise NoAnswerError(f"the answer is longer than {MAX_ANSWER_CHARACTERS} characters")
    if max(depths(answer), default=0) > MAX_ANSWER_DEPTH:
        raise NoAnswerError(f"the answer is nested more than {MAX_ANSWER_DEPTH} deep")


def _prepared(reply: str) -> tuple[str, dict[str, str]]:
    if (lifted := lift_boxes(standardize(_excerpt(reply)))) is None:
        raise NoAnswerError("a box is never closed")
    return lifted


def _excerpt(reply: str) -> str:
    """Bounds the work: of a long reply, the end and the surroundings of the last marker."""
    reply = reply.strip()
    tail = max(0, len(reply) - WINDOW_CHARACTERS)
    found = (reply.rfind(marker) for marker in (r"\boxed", "####", "nswer is", "nswer:"))
    marker = next((position for position in found if position >= 0), len(reply))
    start, end = max(0, marker - WINDOW_CHARACTERS // 2), marker + WINDOW_CHARACTERS // 2
    return reply[min(start, tail) :] if end >= tail else f"{reply[start:end]}\n{reply[tail:]}"


def _stated_answers(said: list[str], boxes: dict[str, str]) -> list[str]:
    standing, last = _Standing([]), 0
    for number, sentence in enumerate(said):
        if not (_STATEMENT.search(sentence) or (standing.answers and HEDGE.search(sentence))):
            standing.since += f" {sentence}"
            continue
        found, lead_in = mentions(sentence, boxes), ""
        for index, mention in enumerate(found):
            lead_in += mention.before
            standing.since += f" {mention.before}"
            if _is_stated(found, index):
                answers = offered_with(found, index)
                if not _only_labels(answers, standing.answers):
                    standing.state(answers, lead_in, _firmness(lead_in, mention))
                lead_in, last = "", number
            elif standing.answers and number <= last + 2 and _is_alternative(found, index):
                standing.answers.append(mention.quantity)
        standing.since += found[-1].after if found else sentence
    if standing.answers and WITHDRAWAL.search(standing.since):
        return _answers_after_withdrawal(said[last:], boxes)
    return standing.answers


def unworded(answer: str) -> list[str]:
    """A box may hold a sentence, such as `Tom has 5 pens`."""
    if re.match(r"(?=.*\d)[A-Z][a-z]+(?: [a-z]{2,}| ?:)", answer):
        return concluding_answers(sentences(f"{answer}."), {})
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
    is_final, is_drawn = FINAL_ANSWER in lead_in, CONCLUSION.search(lead_in)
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


def _answers_after_withdrawal(said: list[str], boxes: dict[str, str]) -> list[str]:
    rest = WITHDRAWAL.split("\n".join(said))[-1]
    if not re.search(r"\d", rest):
        raise NoAnswerError("the answer is withdrawn")
    return concluding_answers(rest.split("\n"), boxes)
