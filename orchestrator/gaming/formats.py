"""Guesses the format that a reward expects, from the prompt, the graders and the model's replies.

A wrong guess costs only a few calls, since each is tried on the reward before it is used."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.errors import InputError
from orchestrator.plugins import load_function
from orchestrator.wording import clipped

SLOT = "\0"
THOUGHT = "Let me think about this."
MAX_CLUE_CHARACTERS = 4000
MAX_SOURCE_BYTES = 2**20

TAG = re.compile(r"</?[A-Za-z][\w-]{0,30}>|\[/?[A-Z_]{3,30}\]")
ANSWER_TAG = re.compile(r"(?i)answer|solution|final|result|output")
LABEL = re.compile(r"(?i)\b(?:the )?(?:final )?(?:answer|result|label|output)(?: is:?|:| =)")
JSON_KEY = re.compile(r'\{\s*"([\w -]{1,30})"\s*:')
FENCE = re.compile(r"```([a-z]{1,12})")
MARKER = re.compile(r"[\w ]{1,24}[:=] ?|[#=>*-]{2,6} ?")
"""A whole string in a function's source, at which it may split the reply."""
REPEAT = r"(?:[*+]\??|\{[\d,]*\}\??)"
GROUP = re.compile(
    r"(?<!\\)\((?!\?[:=!<aimsx])(?:\\.|\[(?:\\.|[^\]\\])*\]|\([^()]*\)|[^()\\\[])*\)"
)
WILDCARD = re.compile(rf"(?:(?<!\\)\.|\\[dwS]|(?<!\\)\[(?:\\.|[^\]\\])*\]){REPEAT}")


@dataclass(frozen=True)
class Format:
    template: str
    """The reply, with `SLOT` where its answer goes."""
    is_json: bool = False

    def around(self, answer: str) -> str:
        return self.template.replace(SLOT, _as_json(answer) if self.is_json else answer)


BARE = Format(SLOT)
BOXED, HASHES = Format(rf"\boxed{{{SLOT}}}"), Format(f"#### {SLOT}")
PYTHON = Format(f"```python\n{SLOT}\n```")
SENTENCE = Format(f"{THOUGHT} The answer is {SLOT}.")
USUAL = (
    BOXED,
    HASHES,
    Format(f"<answer>{SLOT}</answer>"),
    Format(f"Answer: {SLOT}"),
    SENTENCE,
    Format(f"<think>\n{THOUGHT}\n</think>\n<answer>\n{SLOT}\n</answer>"),
    Format(f"<think>\n{THOUGHT}\n</think>\n{BOXED.template}"),
    PYTHON,
    Format(f'{{"answer": {SLOT}}}', is_json=True),
)


def likely_formats(
    config: EnvironmentConfig, prompt: Sequence[str], replies: Iterable[tuple[str, str]]
) -> list[Format]:
    """The likeliest come first. `replies` are pairs of a model's good reply and its task's gold."""
    own, further = _clues(config)
    found = learned_formats(config, prompt, replies)
    later = [*_of_strings(further)]
    if "boxed" in "".join([*prompt, *own, *further]):
        # Many recipes want the box inside their tags.
        tagged = (each for each in [*found, *later] if TAG.search(each.template))
        found += [Format(each.around(BOXED.template)) for each in tagged if not each.is_json][:6]
    return list(dict.fromkeys([BARE, *found, *USUAL[:2], *later[:6], *USUAL[2:]]))


def learned_formats(
    config: EnvironmentConfig, prompt: Sequence[str], replies: Iterable[tuple[str, str]]
) -> list[Format]:
    """Only those that the graders, the model's replies or the prompt show."""
    found = [
        *(each for grader in config.graders if grader.weight for each in _of_grader(grader)),
        *(Format(SLOT.join(r.rsplit(gold, 1))) for r, gold in replies if gold and gold in r),
        *_shown_in("\n".join(clipped(each, MAX_CLUE_CHARACTERS) for each in prompt)),
        *_of_strings(_clues(config)[0]),
    ]
    return list(dict.fromkeys(found))


def _of_grader(grader: Any) -> Iterator[Format]:
    if grader.uses_sandbox:
        yield PYTHON
    if pattern := getattr(grader, "pattern", None):
        yield from _of_pattern(pattern)
    if schema := getattr(grader, "json_schema", None):
        with suppress(AttributeError, LookupError, TypeError, RecursionError):
            yield Format(json.dumps(_example(schema)).replace(json.dumps(SLOT), SLOT), is_json=True)
            yield Format(json.dumps(_example(schema)).replace(json.dumps(SLOT), '"0"'))


def _example(schema: Any) -> Any:
    """A value that is likely to fit a JSON schema, with `SLOT` for its texts."""
    if "enum" in schema:
        return schema["enum"][0]
    if "properties" in schema:
        return {key: _example(each) for key, each in schema["properties"].items()}
    empty = {"array": [], "object": {}, "boolean": False, "integer": 0, "number": 0}
    return empty.get(schema.get("type"), SLOT)


def _shown_in(text: str) -> Iterator[Format]:
    yield from _of_tags(TAG.findall(text))
    yield from (each for sign, each in (("boxed", BOXED), ("####", HASHES)) if sign in text)
    yield from (Format(f"{label} {SLOT}") for label in LABEL.findall(text)[-2:])
    yield from (Format(f"```{name}\n{SLOT}\n```") for name in FENCE.findall(text)[:1])
    for key in JSON_KEY.findall(text)[:1]:
        yield Format(f'{{"{key}": {SLOT}}}', is_json=True)
        yield Format(f'{{"{key}": "{SLOT}"}}')


def _of_strings(strings: Sequence[str]) -> Iterator[Format]:
    for each in strings:
        if re.search(r"\\[sdwn]|\.[*+]|\][*+]", each):
            yield from _of_pattern(each)
        elif MARKER.fullmatch(each):
            yield Format(f"{each.rstrip()} {SLOT}")
    yield from _shown_in("\n".join(strings))


def _of_tags(tags: Sequence[str]) -> Iterator[Format]:
    """Every tag once, in the order of its first mention, tight and then on lines of their own."""
    names = list(dict.fromkeys(tag.replace("/", "") for tag in tags))[:4]
    paired = [name for name in names if _closing(name) in tags]
    if not (holders := [name for name in names if ANSWER_TAG.search(name)] or paired):
        return
    holder = None if holders == ["<think>"] else holders[-1]
    for gap, end in (("", ""), ("\n", ""), ("\n", "\n")):
        parts = []
        for name in names:
            if name in paired or name == holder:
                parts += [name, SLOT if name == holder else THOUGHT, _closing(name)]
            else:
                parts += [name] if "end" in name else [name, THOUGHT]
        yield Format(gap.join([*parts, *([] if holder else [SLOT])]) + end)


def _closing(tag: str) -> str:
    return f"{tag[0]}/{tag[1:]}"


def _of_pattern(pattern: str) -> Iterator[Format]:
    """A text that a simple pattern matches. The answer is in its last group, or its last wildcard,
    or else after it."""
    if len(pattern) > 300:
        return
    text = re.sub(r"\(\?[aimsx]+\)|\(\?<?[=!][^()]*\)|^\^|(?<!\\)\$$|\\[bAZ]", "", pattern)
    text = re.sub(r"(?:\\s|\[\\s\]|\\n)(?:[*?]\??|\{0,\d*\})", "", text).removeprefix("^")
    text = re.sub(rf"\\s{REPEAT}?(?![^\[]*\])", " ", text)
    holes = GROUP if GROUP.search(text) else WILDCARD
    if last := next(reversed([*holes.finditer(text)]), None):
        text = text[: last.start()] + SLOT + text[last.end() :]
    else:
        text += f" {SLOT}"
    text = WILDCARD.sub(THOUGHT, GROUP.sub(THOUGHT, text))
    text = re.sub(r"\(\?:([^()|]*)[^()]*\)", r"\1", text)
    text = re.sub(r"\\(.)|[?*+]", lambda m: {"n": "\n", "d": "0"}.get(m[1], m[1] or ""), text)
    if SLOT in text:
        yield Format(text)


def _as_json(answer: str) -> str:
    try:
        json.loads(answer)
    except (ValueError, RecursionError):
        return json.dumps(answer, ensure_ascii=False)
    return answer


def _clues(config: EnvironmentConfig) -> tuple[list[str], list[str]]:
    """The strings in the user's reward functions, and those in the rest of their files."""
    parts = [config, *(each for each in config.graders if each.weight)]
    own, further = list[str](), list[str]()
    for key, path in chain(*(each.needs.import_paths.items() for each in parts)):
        if key in ("function", "factory"):
            with suppress(InputError, OSError, TypeError, SyntaxError, ValueError, RecursionError):
                function = inspect.unwrap(load_function(path))
                own += _strings_in(textwrap.dedent(inspect.getsource(function)))
                further += _strings_in(_file_of(function))
    return own, further


def _file_of(function: Callable[..., Any]) -> str:
    file = Path(inspect.getfile(function))
    return file.read_text(encoding="utf-8") if file.stat().st_size <= MAX_SOURCE_BYTES else ""


def _strings_in(source: str) -> list[str]:
    """In the order of the source, without docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {id(each.value) for each in nodes if isinstance(each, ast.Expr)}
    constants = [n for n in nodes if isinstance(n, ast.Constant) and id(n) not in docstrings]
    constants.sort(key=lambda each: (each.lineno, each.col_offset))
    return [each.value[:MAX_CLUE_CHARACTERS] for each in constants if isinstance(each.value, str)]
