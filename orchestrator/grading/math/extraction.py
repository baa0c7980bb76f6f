"""Reads what a reply commits to as its answer."""

import re
from dataclasses import dataclass
from enum import IntEnum

from orchestrator.grading.math.boxes import PLACEHOLDER, lift_boxes
from orchestrator.grading.math.limits import (
    MAX_ANSWER_CHARACTERS,
    MAX_ANSWER_DEPTH,
    MAX_ANSWERS,
    WINDOW_CHARACTERS,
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
from orchestrator.grading.math.prose import NoAnswerError, concluding_answers, hedges, offered_with
from orchestrator.grading.math.structure import depths

_STATEMENT = re.compile(f"{PLACEHOLDER}|[{ANSWER}{FINAL_ANSWER}]")
_CONCLUSION = re.compile(rf"(?i){ANSWER}|\b(?:so|therefore|thus|hence|finally|in total)\b")
_DENIAL = re.compile(r"(?i)(?:\bnot|n't(?: be)?|cannot be|instead of|rather than) $")
_WITHDRAWAL = re.compile(
    r"(?i)\b(?:(?:that|this|which|it)(?:'s| is| was) (?:wrong|incorrect|not (?:right|correct))"
    r"|(?:made an?|my) (?:mistake|error)|correction|scratch that|oops|I (?:was wrong|meant)"
    r"|(?:actually|no|wait),? (?:it(?:'s| is| should be)|the \w+ is))\b"
)
_SECOND_THOUGHT = re.compile(
    r"(?i)\b(?:wait|actually|wrong|incorrect|mistake|error|correct(?:ed|ing|ion)|sorry|oops|instead"
    r"|forgot|missed|mis(?:count|calculat|read)\w+|re-?(?:check|comput|calculat|count|do)\w*"
    r"|should be|second thought|scratch that|I meant|not right|no(?=[,:]))\b"
)


class _Firmness(IntEnum):
    BOXED = 0
    CONCLUDED = 1
    FINAL = 2


@dataclass(slots=True)
class _Standing:
    """The answers that have been stated and not taken back."""

    answers: list[str]
    firmness: _Firmness = _Firmness.BOXED
    since: str = ""
    """The words since the last of them."""

    def state(self, answers: list[str], lead_in: str) -> None:
        firmness = _Firmness.CONCLUDED if _CONCLUSION.search(lead_in) else _Firmness.BOXED
        firmness = _Firmness.FINAL if FINAL_ANSWER in lead_in else firmness
        replaces = firmness > self.firmness or _SECOND_THOUGHT.search(self.since)
        if replaces and not (self.answers and hedges(lead_in)):
            self.answers, self.firmness = [], firmness
        # An empty box that is followed by an answer only quoted the instructions.
        self.answers = [*filter(None, self.answers), *answers]
        self.since = ""


def final_answers(reply: str) -> list[str]:
    """More than one where the reply leaves several standing. Raises `NoAnswerError`."""
    lifted = lift_boxes(standardize(_excerpt(reply)))
    if lifted is None:
        raise NoAnswerError("a box is never closed")
    text, boxes = lifted
    said = sentences(text)
    stated = [answer for each in _stated_answers(said, boxes) for answer in _unworded(each)]
    answers = list(dict.fromkeys(stated or concluding_answers(said, boxes)))
    if len(answers) > MAX_ANSWERS:
        raise NoAnswerError("too many answers are offered")
    require_readable(", ".join(answers))
    return answers


def require_readable(answer: str) -> None:
    if not answer:
        raise NoAnswerError("the answer is empty")
    if len(answer) > MAX_ANSWER_CHARACTERS:
        raise NoAnswerError(f"the answer is longer than {MAX_ANSWER_CHARACTERS} characters")
    if max(depths(answer), default=0) > MAX_ANSWER_DEPTH:
        raise NoAnswerError(f"the answer is nested more than {MAX_ANSWER_DEPTH} deep")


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
        if not (_STATEMENT.search(sentence) or (standing.answers and hedges(sentence))):
            standing.since += f" {sentence}"
            continue
        found, lead_in = mentions(sentence, boxes), ""
        for index, mention in enumerate(found):
            lead_in += mention.before
            standing.since += f" {mention.before}"
            if _is_stated(found, index):
                standing.state(offered_with(found, index), lead_in)
                lead_in, last = "", number
            elif standing.answers and number <= last + 2 and hedges(mention.before, closely=True):
                standing.answers.append(mention.quantity)
        standing.since += found[-1].after if found else sentence
    if standing.answers and _WITHDRAWAL.search(standing.since):
        return _answers_after_withdrawal(said[last:], boxes)
    return standing.answers


def _unworded(answer: str) -> list[str]:
    """A box may hold a sentence, such as `Tom has 5 pens`."""
    if re.match(r"(?=.*\d)[A-Z][a-z]+(?: [a-z]{2,}| ?:)", answer):
        return concluding_answers(sentences(f"{answer}."), {})
    return [answer]


def _is_stated(found: list[Mention], index: int) -> bool:
    mention = found[index]
    if mention.boxed:
        return not _DENIAL.search(mention.before)
    # In `the answer is 6 * 8 = \boxed{48}` the box speaks for the announcement.
    leads_to_box = any(next_one.boxed for next_one in found[index + 1 : index + 2])
    return is_announcement(mention.before) and not (leads_to_box and not mention.after.strip())


def _answers_after_withdrawal(said: list[str], boxes: dict[str, str]) -> list[str]:
    rest = _WITHDRAWAL.split("\n".join(said))[-1]
    if not re.search(r"\d", rest):
        raise NoAnswerError("the answer is withdrawn")
    return concluding_answers(rest.split("\n"), boxes)
