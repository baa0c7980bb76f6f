"""Separates a value from its unit, and gives each unit one name."""

import re

from orchestrator.grading.math.numbers import NUMBER_WORDS, plain_number

PERCENT = "%"

_SPELLINGS = """
    % percent percentage pct; ° degree deg; rad radian; °c celsius; °f fahrenheit;
    $ dollar usd buck; ¢ cent; € euro eur; £ gbp; ¥ yen; ₹ rupee;
    mm millimeter millimetre; cm centimeter centimetre; m meter metre; km kilometer kilometre;
    inch inches in; ft foot feet; yd yard; mi mile; unit;
    mg milligram; g gram; kg kilogram kilo; lb pound; oz ounce; ton tonne;
    ml milliliter millilitre; l liter litre; gal gallon; kb kilobyte; mb megabyte; gb gigabyte;
    s sec second; min minute; h hr hour; day; week; month; yr year; am; pm;
    newton; joule; watt; volt; amp ampere; kelvin; ohm; hz hertz; pa pascal; mol mole;
    kn; kj kilojoule; kw kilowatt; kwh; kpa; khz; mhz; ev; nm nanometer nanometre; ms millisecond;
    mi/h mph; km/h kph kmh; square sq; cubic cu
"""
_NAMES = {word: line.split()[0] for line in _SPELLINGS.split(";") for word in line.split()}
# In small letters these would be variables.
_CAPITALS = {"N": "newton", "J": "joule", "W": "watt", "V": "volt", "A": "amp", "K": "kelvin"}
_CAPITAL = re.compile(rf"(?<=[\d}}] )[{''.join(_CAPITALS)}](?=$|/[a-z]| [a-z]$)")
_SHORT_WORDS = {"a", "an", "at", "by", "of", "on", "to", "up"}
# These change or qualify the value, so they cannot be dropped as a label.
_QUALIFIERS = NUMBER_WORDS | {
    *("and", "not", "maybe", "perhaps", "possibly", "least", "most", "than", "plus", "minus"),
    *("half", "halves", "third", "thirds", "fourths", "fifths", "tenths", "hundredths"),
    *("squared", "cubed", "factorial", "root", "sqrt", "mod", "abc", "xyz"),
}

_CURRENCY = re.compile(r"([-+]?) ?([$€£¥₹]) ?(.+)")
_BASE = re.compile(r"(\d[\dA-F.]*)_\{?(\d+)\}?")
_ORDINAL = re.compile(r"(\d+)\^?\{? ?(?:st|nd|rd|th) ?\}?")
_TOKEN = r"(?:[%°¢€$]|(?<![\\a-zA-Z])[a-zA-Z]+(?:['-][a-z]+)*(?![a-zA-Z]))(?: ?\^\{[23]\})?"
_LAST_TOKEN = re.compile(rf"(?:/ ?)?{_TOKEN} ?$")
_ALGEBRA = re.compile(r"(?<![\\a-zA-Z])(?!e-?\d|x ?10)[a-zA-Z]|\\(?:sin|cos|tan)")
_MAX_LABEL_WORDS = 8


def split_unit(text: str) -> tuple[str, str]:
    """The value and its unit, which is empty where none is stated."""
    if match := _BASE.fullmatch(text):
        return match[1], f"base {match[2]}"
    if (capital := _CAPITAL.search(text)) and plain_number(text[: capital.start()]) is not None:
        text = text[: capital.start()] + _CAPITALS[capital[0]] + text[capital.end() :]
    value, label = _split_label(text)
    if match := _CURRENCY.fullmatch(value):
        return match[1] + match[3], match[2]
    if match := _ORDINAL.fullmatch(value):
        return match[1], ""
    return value, _name(label)


def is_unit(word: str) -> bool:
    return _known(word) is not None


def is_measure(name: str) -> bool:
    """Whether a name from `split_unit` is a unit of measure, rather than a thing counted."""
    return is_unit(re.sub(r"^(?:square|cubic)|/.*", "", name))


def _known(word: str) -> str | None:
    word = word.lower()
    return _NAMES.get(word) or (_NAMES.get(word.removesuffix("s")) if len(word) > 2 else None)


def _split_label(text: str) -> tuple[str, str]:
    value = text
    for _ in range(_MAX_LABEL_WORDS):
        token = _LAST_TOKEN.search(value, max(0, len(value) - 40))
        if not token or not _is_label(token[0], value[: token.start()]):
            break
        value = value[: token.start()].rstrip()
    ends_a_value = re.search(r"(?:[\d})\]]|\\pi)$", value) or plain_number(value) is not None
    label = text[len(value) :]
    # The `h` of `\pi r^2 h` and the `°` of `\sin 30°` belong to the expression.
    is_factor = re.match(r" ?(?:°|[a-z]\b)", label) and _ALGEBRA.search(value)
    return (value, label) if ends_a_value and not is_factor else (text, "")


def _is_label(token: str, before: str) -> bool:
    word = token.strip("/ ").partition("^")[0].strip().lower()
    if word in ("squared", "cubed"):
        return before.rstrip()[-1:].isalpha()
    if word in _QUALIFIERS or (token.startswith("/") and not before.rstrip()[-1:].isalpha()):
        return token.startswith("/") and len(word) > 1 and is_unit(word)
    if before.rstrip().endswith("°"):
        return True
    if word.isalpha() and not before.endswith(" ") and not token.startswith("/"):
        return len(word) > 1 and is_unit(word)  # `5cm` has a unit, `5m` a variable
    return is_unit(word) or len(word) > 2 or (word in _SHORT_WORDS and before[-2:-1].isalpha())


def _name(label: str) -> str:
    label = re.sub(r"\bper cent\b", "%", label.lower())
    label = re.sub(r"\b(?:per|an?|each)\b(?= \w)", "/", label)
    label = re.split(r"\b(?:in|of|on|at|to|by|for) \w", label)[0]
    label = re.sub(r"(\w+) ?(?:\^\{2\}|squared)", r"square \1", label)
    label = re.sub(r"(\w+) ?(?:\^\{3\}|cubed)", r"cubic \1", label)
    label = re.sub(r"(?:°|degrees?) ?([cf])(?:elsius|ahrenheit)?\b", r"°\1", label)
    words = re.findall(r"°[cf]\b|[a-z]+|[%°¢€$/]", label)
    name = ""
    for word in words:
        known = "/" if word == "/" else _known(word)
        if known is None:
            break
        name += known
    # What is not a unit of measure is a thing counted, named by its first word.
    return name.strip("/") or next((word.removesuffix("s") for word in words if word != "/"), "")
