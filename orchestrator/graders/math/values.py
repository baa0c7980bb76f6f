"""Parses numbers, units and compound values such as sets and intervals, without sympy."""

import re
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate, pairwise

# Larger powers go to the worker, where they can be stopped.
MAX_POWER_BITS = 20_000

GROUPED = re.compile(
    r"(?<![\d.,])[1-9]\d{0,2}(?:(?:,\d{3})+(?!,?\d)|(?: \d{3})+(?! ?[\d/]))",
)
_DECIMAL = r"(?:\d+(?:\.\d*)?|\.\d+)"
_SCIENTIFIC = re.compile(
    rf"({_DECIMAL})(?:[eE]([-+]?\d{{1,4}})| ?(?:\\times|[x*]) ?10\^\{{ ?([-+]?\d{{1,4}}) ?\}})?"
)
_POWER = re.compile(r"(\d+)\^\{(-?\d+)\}")
_FRACTION = re.compile(r"(\d+)? ?\\frac ?\{([^{}]+)\} ?\{([^{}]+)\}")
_SLASHED = re.compile(rf"(?:(\d+) (?:and )?)?({_DECIMAL}) ?/ ?(-?{_DECIMAL})")
_REPEATING = re.compile(r"(\d*\.(\d*))\\(?:overline|bar)\{(\d+)\}")
_BARE_ARITHMETIC = re.compile(
    r"(?:[($]*\d(?:[\d.]|,\d)*\)* ?(?:[-+*x]|\\times|/(?= )) ?)+[($]*[\d.,]+\)*"
)
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9}
SCALES["trillion"] = 10**12
_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SPELT = {word: value for value, word in enumerate(_SMALL.split())}
for _tens, _word in enumerate(_TENS.split(), start=2):
    _SPELT[_word] = 10 * _tens
    _SPELT |= {f"{_word}-{_SMALL.split()[ones]}": 10 * _tens + ones for ones in range(1, 10)}

NUMBER_WORDS = frozenset(_SPELT) | frozenset(SCALES)


def without_separators(text: str) -> str:
    """Removes thousands separators."""
    return GROUPED.sub(lambda number: re.sub("[, ]", "", number[0]), text)


def plain_number(text: str) -> Fraction | None:
    text = without_separators(text.strip())
    sign = -1 if text.startswith("-") else 1
    text = text[1:].lstrip() if text.startswith(("-", "+")) else text
    rest, _, last_word = text.rpartition(" ")
    scale = SCALES.get(last_word.lower(), 1)
    try:
        magnitude = _magnitude(rest if scale > 1 else text)
    except (ZeroDivisionError, ValueError):  # the second for more digits than Python converts
        return None
    return None if magnitude is None else sign * scale * magnitude


def is_unevaluated(text: str) -> bool:
    """Whether it is still a sum or a product of numbers, such as `41 + 7`."""
    return bool(_BARE_ARITHMETIC.fullmatch(text))


def is_false_equation(text: str) -> bool:
    """Whether two sides are numbers that differ by more than rounding, as in `47 = 48`."""
    sides = [(side.strip(), plain_number(side)) for side in text.split("=")]
    return any(
        left != right and not rounds_to(left, rounded)
        for (_, left), (rounded, right) in pairwise(sides)
        if left is not None and right is not None
    )


def rounds_to(number: Fraction, decimal: str) -> bool:
    """Whether `decimal` is the number to as many places as it has."""
    match = re.fullmatch(r"-?\d+(?:\.(\d+))?", decimal)
    return match is not None and abs(number - Fraction(decimal)) * 10 ** len(match[1] or "") < 0.5


def _magnitude(text: str) -> Fraction | None:
    if match := _SCIENTIFIC.fullmatch(text):
        return Fraction(match[1]) * Fraction(10) ** int(match[2] or match[3] or 0)
    if match := _FRACTION.fullmatch(text) or _SLASHED.fullmatch(text):
        top, bottom = (None if "/" in part else plain_number(part) for part in match.group(2, 3))
        if top is None or bottom is None or (match[1] and not 0 < top < bottom):
            return None
        return int(match[1] or 0) + top / bottom
    if match := _POWER.fullmatch(text):
        base, exponent = int(match[1]), int(match[2])
        fits = max(base.bit_length(), 1) * abs(exponent) <= MAX_POWER_BITS
        return Fraction(base) ** exponent if fits else None
    if match := _REPEATING.fullmatch(text):
        period = Fraction(int(match[3]), (10 ** len(match[3]) - 1) * 10 ** len(match[2]))
        return Fraction(f"0{match[1]}0") + period
    return Fraction(_SPELT[text.lower()]) if text.lower() in _SPELT else None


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
    return value, _unit_name(label)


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


def _unit_name(label: str) -> str:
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


_BRACKETS = r"(?P<open>[(\[{]|\\langle|\\begin)|(?P<close>[)\]}]|\\rangle|\\end)"
_WHOLE_NUMBER = f"(?P<number>{GROUPED.pattern})"
_LIST_SEPARATOR = rf"{_WHOLE_NUMBER}|[,;]? ?\b(?:and|or)\b|[,;]|\\cup"
_ENCLOSED = re.compile(r"(\\\{|[(\[{]|\\langle)(.*?)(\\\}|[)\]}]|\\rangle)")
_MATRIX = re.compile(r"[(\[]? ?\\begin\{([pb]?matrix)\}(.*)\\end\{\1\} ?[)\]]?")


@dataclass(frozen=True, slots=True)
class Structure:
    kind: str
    """`set` where order does not matter; else `matrix`, `row`, `ratio` or the two brackets."""
    parts: list[str]


def structure_of(text: str) -> Structure | None:
    """Splits a compound value into its parts. Returns None for a single value."""
    if len(parts := _members(text)) > 1:
        return Structure("set", parts)
    if matrix := _MATRIX.fullmatch(text):
        return Structure(
            "matrix", [row for row in split_outside_brackets(matrix[2], r"\\\\") if row]
        )
    for kind, separator in (("row", "&"), ("ratio", ":")):
        if len(parts := split_outside_brackets(text, separator)) > 1:
            return Structure(kind, parts)
    if not (enclosed := _enclosed(text)):
        return None
    opening, inside, closing = enclosed
    # `(1,200)` is a pair, but `(1,200, 5)` shows that its separators come with a space.
    if len(split_outside_brackets(inside, ", ")) == 1:
        inside = ", ".join(split_outside_brackets(inside, ","))
    if opening == r"\{" or (opening == "{" and len(_members(inside)) > 1):
        return Structure("set", _members(inside))
    parts = split_outside_brackets(inside, f"{_WHOLE_NUMBER}|[,;]")
    kind = "()" if opening == r"\langle" else opening + closing
    return Structure(kind, parts) if len(parts) > 1 else None


def without_grouping(text: str) -> str:
    """Drops brackets that only wrap one value."""
    while (enclosed := _enclosed(text)) and enclosed[0] + enclosed[2] in ("()", "{}"):
        if len(split_outside_brackets(enclosed[1], "[,;]")) > 1:
            break
        text = enclosed[1].strip()
    return text


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """Splits at the separators that are outside all brackets. Named groups do not split."""
    parts, start, depth = [], 0, 0
    for match in re.finditer(f"{_BRACKETS}|{separator}", text):
        depth += _step(match)
        if depth == 0 and not match.lastgroup:
            parts.append(text[start : match.start()].strip())
            start = match.end()
    return [*parts, text[start:].strip()]


def bracket_depths(text: str) -> list[int]:
    """The depth of nesting after each bracket."""
    return list(accumulate(map(_step, re.finditer(_BRACKETS, text))))


def _step(bracket: re.Match[str]) -> int:
    return {"open": 1, "close": -1}.get(bracket.lastgroup or "", 0)


def _enclosed(text: str) -> tuple[str, str, str] | None:
    match = _ENCLOSED.fullmatch(text)
    return (match[1], match[2], match[3]) if match and 0 not in bracket_depths(text)[:-1] else None


def _members(text: str) -> list[str]:
    members = []
    for part in split_outside_brackets(text, _LIST_SEPARATOR):
        if part.count(r"\pm") == 1:
            members += [part.replace(r"\pm", sign) for sign in "+-"]
        elif part:
            members.append(part)
    return members
