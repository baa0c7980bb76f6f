"""Rewrites the many ways to typeset mathematics into one, and finds boxed answers."""

import re

_CHARACTERS = str.maketrans(
    {
        **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{FULLWIDTH HYPHEN-MINUS}", "-"),
        **dict.fromkeys("\N{MULTIPLICATION SIGN}\N{MIDDLE DOT}\N{DOT OPERATOR}", r"\times "),
        **dict.fromkeys("“”【】", " "),
        "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        "\N{UNION}": r"\cup ",
        "\N{EM DASH}": "; ",
        "÷": "/",
        "π": r"\pi ",
        "∞": r"\infty ",
        "√": r"\sqrt",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "∈": r"\in ",
        "∅": r"\{\}",
        "…": "...",
        "。": ". ",
        "½": r"\frac{1}{2}",
        "⅓": r"\frac{1}{3}",
        "⅔": r"\frac{2}{3}",
        "¼": r"\frac{1}{4}",
        "¾": r"\frac{3}{4}",
    }
)
_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_LOWERED = str.maketrans(_SUPERSCRIPTS, "0123456789-")
_SUPERSCRIPT = re.compile(f"[{_SUPERSCRIPTS}]+")

_STYLE = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boldsymbol|bm|underline)"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # Tags of every style are written `<name>` and `</name>`.
        (r"<\|(/?)(?:(?:begin|start)_of_)?(\w{1,40}?)(?:_start)?\|>", r"<\1\2>"),
        (r"(?i)\[(/?(?:final[_ ])?(?:answer|solution))\]", r"<\1>"),
        (r'<(\w{3,40})(?: \w+="[^"<>]{0,80}")+>', r"<\1>"),
        # Those that hold the answer become `<answer>`, and all others only end a line.
        (r"(?i)<(?:final[-_ ]?)?(?:final|answer|box)>", "<answer>"),
        (r"(?i)<(solution|result|response)>(?=\s*(?:[^\n<=.]|\.\d){1,40}\.?\s*</\1>)", "<answer>"),
        (r"</?(?:[biu]|em|strong)>", ""),
        (r"<(?!answer>)/?[a-zA-Z](?:[\w-]{2,40}|(?i:inal answer))>", "\n"),
        (r'[^\S\n]+|[`"~]', " "),
        (r"\\\\", r"\\\\ "),  # so that a row break is never read as the start of a command
        (r"(?<=\d)(?:\{,\}|,\\! ?|\\,)(?=\d{3}(?!\d))", ""),
        (r"\{,\}", ","),
        (r"<<[^<>]{0,200}>>", ""),  # GSM8K's calculator notes
        (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|rm|bf)(?![a-zA-Z])|\\!", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|\\[()]", " "),
        (r"\$\$|\\[\[\]]", " "),
        (r"\\(?:begin|end)\{(?:align|aligned|equation|gather)\*?\}|&(?= ?=)", " "),
        (r"(?<!\\)\$(?!\s)([^$\n]{0,300}(?:\\\$[^$\n]{0,300})?)(?<![\s\\])\$(?!\d)", r"\1"),
        (r"\\\$", "$"),
        (r"\$(?! ?-?\.?\d)", ""),
        (r"(?<=[\w)])\*\*(?=\d{1,9}(?![\d.,]{0,20}\*\*))", "^"),
        (r"\*\*|__", ""),
        (r"(?<![\w)*])\*(\S[^*\n]{0,80})(?<! )\*(?![\w(])", r"\1"),
        (_STYLE + r" ?\{([^{}]{0,300})\}", r" \1 "),
        (_STYLE + r"(?= ?\{)", ""),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\w)", r"\\frac{\1}"),
        (r"(\\frac\{[^{}]{1,80}\}) ?(\w)", r"\1{\2}"),
        (r"\\?sqrt ?\(([^()]{1,80})\)", r"\\sqrt{\1}"),
        (r"\\sqrt ?(\d+|[a-z])", r"\\sqrt{\1}"),
        (r"\^ ?\(([^()]{1,80})\)", r"^{\1}"),
        (r"\^ ?(-?\d+)", r"^{\1}"),
        (r"(?<![\\a-zA-Z])((?<!of )pi\b|(?:sin|cos|tan|log|ln)(?=[(_^]| ?\d| [x\\]))", r"\\\1"),
        (r"(?i)\b(?:infinity|inf)\b", r"\\infty "),
        (r"\\(?:emptyset|varnothing)", r"\\{\\}"),
        (r"\\mathbb ?\{R\}|(?i:all real numbers)", r"(-\\infty, \\infty)"),
        (r"\bUS(?=\$)|\bUSD (?=\$)", ""),
        (r"\bRs\.? ?(?=\d)", "₹"),
        (r"\\lbrace", r"\\{"),
        (r"\\rbrace", r"\\}"),
        (r"\\\{ ?[a-z] ?(?:\||\\mid|:) ?((?:[^{},=]|\{[^{}]{0,40}\}){1,80})\\\}", r"\1"),
        (r"\^ ?(?:\\prime|\{ ?\\prime ?\})", "'"),
        (r"\\cdot(?!s)", r"\\times "),
        (r"\\div\b", "/"),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\\%", "%"),
        (r"(?<=\d)/(?=[a-z]{3})", " per "),
        (r"(?<=\d) ?(?:\\Omega|Ω)", " ohm"),
        (r"\bsq\.", "sq "),
        (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", "°"),
        (r"(?i)(?<![a-z])([ap])\.m\b\.?", r"\1m"),
        (r"(?i)\b(?:negative|minus(?<!\d minus)) (?=\d)", "-"),
        (r" +", " "),
    ]
]

# A box leaves one private-use character behind, so that prose around it can be read as prose.
_FIRST_PLACEHOLDER = 0xE000
PLACEHOLDER = "[\ue000-\uf8ff]"

_BOX = r"\\(?:boxed|fbox|framebox)"
_OPENING = re.compile(_BOX + r" ?\{")
_UNBRACED = re.compile(_BOX + r" (-?[\d.,]*\d)")
_BRACE = re.compile(r"\\.|[{}]")


def standardize_notation(text: str) -> str:
    if not text.isascii():
        text = _SUPERSCRIPT.sub(lambda power: f"^{{{power[0].translate(_LOWERED)}}}", text)
        text = text.translate(_CHARACTERS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def extract_boxes(text: str) -> tuple[str, dict[str, str]] | None:
    """Returns the text with a placeholder for each box, and their contents. None if one is open."""
    text = _UNBRACED.sub(r"\\boxed{\1}", re.sub(PLACEHOLDER, " ", text))
    outside, contents, position = "", dict[str, str](), 0
    while opening := _OPENING.search(text, position):
        end = _closing_brace(text, opening.end())
        if end is None:
            return None
        content = " ".join(_OPENING.sub("{", text[opening.end() : end]).split())
        content = re.sub(r"(?i)^(?:the )?(?:final )?answer(?: is|:) ?", "", content)
        placeholder = chr(_FIRST_PLACEHOLDER + len(contents))
        contents[placeholder] = content.removesuffix(".").strip()
        outside += text[position : opening.start()] + placeholder
        position = end + 1
    return outside + text[position:], contents


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None
