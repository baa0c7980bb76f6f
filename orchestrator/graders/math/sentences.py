"""Splits prose into sentences, and finds the values, hedges and corrections in them."""

import re
from dataclasses import dataclass

from orchestrator.graders.math.notation import PLACEHOLDER
from orchestrator.graders.math.values import SCALES, is_unit

DOUBT = (
    r"maybe|perhaps|possibly|alternatively|(?:could|might|may)(?: also| just as well)? be"
    r"|(?:also|another) possib\w+"
)
HEDGE = re.compile(rf"(?i)\b(?:or(?! equal)|{DOUBT})\b")
ALSO_RIGHT = re.compile(r"(?i)\)? is also (?:possible|correct|right|an? (?:possib|answer))")
CHECK = re.compile(
    r"(?i)\b(?:check|verif|confirm|test)(?:y|s|ing|ying|ication)?"
    r"(?:(?: of)?(?: the| this| that| our| my)?(?: final)? answer\b(?! is)"
    r"|(?= ?[:,]| (?:it|this|by)\b))"
)
WITHDRAWAL = re.compile(
    r"(?i)\b(?:(?:that|this|which|it)(?:'s| is| was) (?:wrong|incorrect|not (?:right|correct))"
    r"|(?:made an?|my) (?:mistake|error)|correction|scratch that|oops|I (?:was wrong|meant)"
    r"|(?:actually|no|wait),? (?:it(?:'s| is| should be)|the \w+ is))\b"
)
SECOND_THOUGHT = re.compile(
    r"(?i)\b(?:wait|actually|wrong|incorrect|mistake|error|correct(?:ed|ing|ion)|sorry|oops|instead"
    r"|forgot|missed|mis(?:count|calculat|read)\w+|re-?(?:check|comput|calculat|count|do)\w*"
    r"|should be|second thought|scratch that|I meant|not right|no(?=[,:]))\b"
)
# `The digit could be 7` is about something else; `it could be 7` is about the answer.
_ALTERNATIVE = re.compile(
    r"(?i)(?:^\W*or|\b(?:maybe|perhaps|possibly|alternatively|(?:also|another) possib\w+)"
    r"|(?:^\W*|\b(?:it|that|this|but|answer|result) )(?:could|might|may) be"
    r"|\b(?:could|might|may) (?:also|just as well) be)"
    r"\b(?:\W+(?:it|it's|is|the|answer|even|option|choice))*\W*$"
)

# A phrase that announces an answer is rewritten to one of these, directly before the answer.
ANSWER, FINAL_ANSWER = "\x01", "\x02"

_STATES = r"(?:is|are|was|equals|(?:would|will|should|must|has to) be)"
_ANNOUNCEMENT = re.compile(
    rf"(?i)\b(?P<final>(?:final|correct)[ _])?(?:answers?|(?<=final )result)"
    rf"(?:(?: (?:to|for) (?:the|this|your)(?: [\w-]+){{1,3}}?)? {_STATES}\b ?:?| ?[:=]| ?\n)\s*"
    r"(?:(?:about|approximately|exactly|therefore|thus|indeed|actually|simply|just|still)\b,? )?"
)
# `#### 2. Add the parts` is a Markdown heading.
_TAG = re.compile(r"#### ?(?![ a-zA-Z#]|\d+[.)] [a-zA-Z])|<answer>\s*")
# These lead into working, not to a result.
_PREAMBLE = re.compile(r"(?i)^answer:(?=\s*(?:1[.)] |[^\n.]{0,80}=))|(?:find|get) the answer\b")
_COLUMN = re.compile(rf"(?m)(?<=[{ANSWER}{FINAL_ANSWER}])-?\d[\d./]*(?: ?\n\s*-?\d+(?:[./]\d+)?)+$")
_ITEM_NUMBER = re.compile(r"(?m)^ ?\d{1,2}[.)] ")
_SENTENCE_END = re.compile(r"(?<=[.?]) |(?<=[a-z]!) |(?<=\d!) (?=[A-Z])|\n")
_BULLET = re.compile(r"^(?:[#>*•]+ |- (?=\D|.*=)|(?i:step) \d+[:.]?)")
_MATRIX = re.compile(r"\\begin\{[pb]?matrix\}[^.]{0,500}?\\end")

_ASIDE = re.compile(r"(?<=[\w%]) \((?!or\b|maybe|perhaps|possibly)([^()]{1,200})\)(?! ?[-+*/=^\\])")
_OPENING_CLAUSE = re.compile(
    r"^((?:If|After|When|With|On|In|By) [^,]*\d), (?=\$?\d\S* (?!or)[a-z])"
)
_OPERATOR_WORDS = {"plus": "+", "minus": "-", "times": r"\times", "divided by": "/", "equals": "="}
_OPERATOR_WORD = re.compile(rf"(?<=\d) ({'|'.join(_OPERATOR_WORDS)}) (?=\$?\d)")
_SHORT_WORD = "(?i:an|as|at|be|by|do|go|he|if|in|is|it|me|mr|ms|my|no|of|oh|ok|on|or|so|to|up|we)"
_WORD = (
    rf"(?<![\\\w{{^])(?<!\{{ )(?<!\\angle )(?<!\\triangle )"
    rf"(?:[^\W\d_]{{3,}}|{_SHORT_WORD}|[aI](?= [\w$]|'))"
    r"(?:['-][a-z]+)*(?![\w{])(?: ?\^\{[23]\})?(?:/[a-z]+)?"
)
_BREAK = (
    r"(?:;|(?<!\d ):)(?= |$)|, (?=[$\d][^,=]{0,80}=)|\\(?:Rightarrow|implies|therefore)|=>|->|\\\\$"
)
_NOT_MATH = re.compile(rf"{_WORD}|{_BREAK}|[{ANSWER}{FINAL_ANSWER}]|(?P<box>{PLACEHOLDER})")
_CONTINUATION = re.compile(r"=|[-+*/] |x \$?\d|\\times")
_LABEL = re.compile(r"(?: (?!(?:and|or|so|but|because|since|which|as|if|not)\b)[a-zA-Z][^ ,;:]*)*")


@dataclass(frozen=True, slots=True)
class Mention:
    """A value in a sentence, with the words around it."""

    value: str
    before: str
    """The words since the previous mention, or since the start of the sentence."""
    after: str
    boxed: bool

    @property
    def quantity(self) -> str:
        """The value with the words that scale it or give its unit."""
        if self.boxed and re.search(r"(?<![a-zA-Z])[a-zA-Z]$", self.value):
            return self.value  # after a variable, a unit would read as more variables
        words = []
        label = _LABEL.match(self.after)
        for word in (label[0] if label else "").rstrip(".!?)").split()[:4]:
            stem = re.split(r"[/^]", word)[0]
            scales = stem in SCALES or stem in ("squared", "cubed", "factorial")
            unit = (is_unit(stem) and stem != "in") or word in ("per", "^{2}", "^{3}")
            if not (unit or (scales and not self.boxed)):
                break
            words.append(word)
        if not self.boxed and self.after.startswith(" and a half"):
            words = [r"\frac{1}{2}"]
        return " ".join([self.value, *words]).removesuffix(" per")


def split_sentences(text: str) -> list[str]:
    text = _MATRIX.sub(lambda matrix: matrix[0].replace("\n", " "), text)
    text = _PREAMBLE.sub("", text)
    if re.search(r"(?m)^ ?1[.)] ", text):
        text = _ITEM_NUMBER.sub("", text)
    text = _COLUMN.sub(lambda column: ", ".join(column[0].split()), with_announcements(text))
    found = (_BULLET.sub("", sentence.strip()).strip() for sentence in _SENTENCE_END.split(text))
    return [sentence for sentence in found if sentence.strip(".")]


def find_mentions(sentence: str, boxes: dict[str, str]) -> list[Mention]:
    sentence = _ASIDE.sub(_without_remark, sentence)
    sentence = _OPENING_CLAUSE.sub(r"\1, then ", sentence)
    sentence = _OPERATOR_WORD.sub(lambda word: f" {_OPERATOR_WORDS[word[1]]} ", sentence)
    sentence = re.sub(r"(?<=\d)-(?=[a-z]{3})|(?<=\d)(?=[mgL](?:[.,]|$| [a-z]{2}))", " ", sentence)
    spans = _spans(sentence)
    edges = [0, *(edge for span in spans for edge in span), len(sentence)]
    found = []
    for index, (start, end) in enumerate(spans):
        text = sentence[start:end]
        before, after = sentence[edges[2 * index] : start], sentence[end : edges[2 * index + 3]]
        # Words inside a span are the labels in `41 pens + 7 pens = 48`.
        value = boxes[text] if text in boxes else re.sub(f" {_WORD}", "", text)
        found.append(Mention(value, before, after, text in boxes))
    return found


def with_announcements(text: str) -> str:
    """Rewrites each phrase or tag that announces an answer to `ANSWER` or `FINAL_ANSWER`."""
    text = re.sub(f"[{ANSWER}{FINAL_ANSWER}]", " ", text)
    text = CHECK.sub("check", text)  # `Verify the answer: 9 * 9 = 81` announces nothing
    text = _ANNOUNCEMENT.sub(lambda said: FINAL_ANSWER if said["final"] else ANSWER, text)
    return _TAG.sub(f"\n{FINAL_ANSWER}", text)


def is_announcement(words: str) -> bool:
    return words.rstrip().endswith((ANSWER, FINAL_ANSWER))


def raises_alternative(words: str) -> bool:
    """Whether the value right after these words is offered beside an earlier answer."""
    return bool(_ALTERNATIVE.search(words[-60:]))


def _without_remark(aside: re.Match[str]) -> str:
    is_remark = re.search(rf"{_WORD}|=", aside[1]) or (
        aside.string[aside.start() - 1].isdigit() and re.fullmatch(r"\d[-+*/\d ]+", aside[1])
    )
    return "" if is_remark and not re.search(PLACEHOLDER, aside[1]) else aside[0]


def _spans(sentence: str) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    position, open_ended = 0, False
    for stop in [*_NOT_MATH.finditer(sentence), None]:
        piece = sentence[position : stop.start() if stop else None]
        start = position + len(piece) - len(re.sub(r"^(?:[ ,)?!]|\.(?!\d))+", "", piece))
        text = _trimmed(sentence[start : position + len(piece)])
        lead_in = sentence[max(0, start - 4) : start]
        announced = is_announcement(lead_in) or (spans and lead_in == " or " and text[-1:] != "=")
        if spans and open_ended and _CONTINUATION.match(text):
            spans[-1] = spans[-1][0], start + len(text)
        elif re.search(r"(?<![a-zA-Z]{2})\d|\\[a-z{]", text) or (
            announced and re.search(r"\w", text)
        ):
            spans.append((start, start + len(text)))
            open_ended = True
        if stop and stop["box"]:
            spans.append(stop.span())
        if stop:
            position, open_ended = stop.end(), open_ended and stop[0][0].isalpha()
    return spans


def _trimmed(piece: str) -> str:
    """Strips the punctuation that belongs to the sentence and not to the value."""
    piece = piece.rstrip(" ,.?(")
    if piece.endswith((")", "}")) and not re.search(r"[(\[{]", piece):
        return piece[:-1].rstrip()
    return piece.removesuffix("!") if re.search(r"\d\d!$", piece) else piece
