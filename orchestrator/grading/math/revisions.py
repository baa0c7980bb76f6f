"""The words with which a reply doubts, checks, corrects or withdraws an answer."""

import re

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


def raises_alternative(words: str) -> bool:
    """Whether the value right after these words is offered beside an earlier answer."""
    return bool(_ALTERNATIVE.search(words[-60:]))
