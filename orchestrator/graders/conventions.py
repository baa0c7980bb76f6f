"""The ways in which a reward function expects to be called: rlrun's two, TRL's and verl's."""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

from orchestrator.data.rows import ABSENT, as_variable, column_value
from orchestrator.errors import GraderError
from orchestrator.graders.gold import VERL_GOLD
from orchestrator.images.messages import images_in, text_without_images, with_text_part
from orchestrator.images.nested import with_pil_images
from orchestrator.records import Attempt, Grade, Message, Task, Turn
from orchestrator.thinking import THINK_CLOSE, THINK_OPEN

MAX_WRAPPERS = 20
GROUND_TRUTH = (VERL_GOLD, "ground_truth")


class Parameters(NamedTuple):
    """The keywords that a function takes, other than those that already have a value."""

    named: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    takes_any: bool = False
    positional: tuple[str, ...] = ()
    """Required arguments that cannot be passed by keyword."""
    fixed: frozenset[str] = frozenset()
    """The keywords that a `partial` has set."""

    @classmethod
    def of(cls, signature: inspect.Signature, fixed: Collection[str] = ()) -> Self:
        every = [each for each in signature.parameters.values() if each.name not in fixed]
        named = [p for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        return cls(
            tuple(each.name for each in named),
            tuple(each.name for each in named if each.default is each.empty),
            any(each.kind is each.VAR_KEYWORD for each in every),
            tuple(p.name for p in every if p.kind is p.POSITIONAL_ONLY and p.default is p.empty),
            frozenset(fixed),
        )


class Convention(NamedTuple):
    name: str
    values: Callable[[Task, Attempt], dict[str, Any]]
    """The keywords that describe one reply. A batch has a list for each."""
    keywords: tuple[str, ...]
    """All the keywords that are not the name of a column."""
    renamed_columns: Mapping[str, tuple[str, ...]] = {}
    """Keywords that come from one of these columns."""
    is_batched: bool = False

    def columns_for(self, keyword: str) -> tuple[str, ...]:
        """The columns that may supply a keyword. There are none for one that the run supplies."""
        return self.renamed_columns.get(keyword, () if keyword in self.keywords else (keyword,))

    def column_keywords(self, parameters: Parameters, columns: Collection[str]) -> list[str]:
        """The keywords that are looked up in a row, if the rows have these columns."""
        if self.renamed_columns:  # verl passes no other column, so a default is meant to stay
            given = [
                k for k in self.renamed_columns if parameters.takes_any or k in parameters.named
            ]
            return [*given, *parameters.required]
        if not parameters.takes_any:
            return list(parameters.named)
        if self is TRL:
            return [*parameters.named, *(c for c in columns if c not in ("prompt", "completion"))]
        return [*parameters.named, *columns, *filter(None, map(as_variable, columns))]

    def look_up(self, keyword: str, row: Mapping[str, Any]) -> Any:
        values = (column_value(row, column) for column in self.columns_for(keyword))
        return next((value for value in values if value is not ABSENT), ABSENT)


class _UnknownTokens:
    """Stands for token ids where no tokenizer was involved. Many functions take the ids and never
    read them."""

    def _refuse(self, *_: object) -> NoReturn:
        raise GraderError(
            "the function reads `completion_ids`, but the reply's tokens are not known; an "
            "endpoint gives none, and a row of `rlrun grade` needs a column `completion_ids`"
        )

    __len__ = __iter__ = __getitem__ = _refuse


@dataclass(frozen=True)
class GroupMember:
    """One of the `rollouts` that a function over a group is given."""

    completion: str
    answer: str
    thinking: str
    messages: list[Message]
    turns: list[Turn]
    token_count: int | None
    reward: float | None
    """What the environment and the graders of single replies gave it. None after an outage."""
    scores: dict[str, float]
    """The parts of that reward, by name."""

    @classmethod
    def of(cls, attempt: Attempt) -> Self:
        grade = attempt.grade or Grade(0.0)
        texts = attempt.completion, attempt.answer, attempt.thinking
        messages, turns = copy.deepcopy((attempt.messages, list(attempt.turns)))
        episode = with_pil_images(messages), turns, attempt.token_count
        return cls(*texts, *episode, grade.reward, dict(grade.components))


def _rlrun_values(task: Task, attempt: Attempt) -> dict[str, Any]:
    return {
        "completion": attempt.completion,
        "completion_answer": attempt.answer,
        "completion_thinking": attempt.thinking,
        "task": task.row,
        "messages": attempt.messages,
    }


def _plain(text: str, attempt: Attempt) -> str:
    """TRL and verl decode without special tokens. The tags of thinking stay, even if they are
    special, since those are how rlrun writes every model's thinking."""
    for token in attempt.special_tokens:
        text = text if token in (THINK_OPEN, THINK_CLOSE) else text.replace(token, "")
    return text


def _trl_values(_: Task, attempt: Attempt) -> dict[str, Any]:
    start, ids = attempt.prompt_length, attempt.token_ids
    prompt = attempt.messages[:start]
    replies = [
        each | {"content": _plain(each["content"], attempt)}
        if each["role"] == "assistant"
        else each
        for each in attempt.messages[start:]
    ]
    last = next((m["content"] for m in reversed(attempt.messages) if m["role"] == "assistant"), "")
    if last != attempt.completion:  # it is what an agent printed
        replies.append({"role": "assistant", "content": _plain(attempt.completion, attempt)})
    text = text_without_images(prompt[-1]) if prompt else ""
    if images_in(prompt):  # TRL then gives every message of the prompt a list of parts
        prompt = [each if each.get("images") else with_text_part(each) for each in prompt]
    return {
        "prompts": prompt if attempt.is_conversational else text,
        "completions": replies
        if attempt.is_conversational
        else _plain(attempt.completion, attempt),
        "completion_ids": _UnknownTokens() if ids is None else ids,
    }


RLRUN = Convention(
    "rlrun",
    _rlrun_values,
    ("completion", "task", "messages", "completion_answer", "completion_thinking"),
)
GROUP = Convention(
    "group", lambda task, _: {"task": task.row}, ("rollouts", "task"), is_batched=True
)
TRL = Convention(
    "trl",
    _trl_values,
    ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric"),
    is_batched=True,
)
VERL = Convention(
    "verl",
    lambda _, attempt: {"solution_str": _plain(attempt.completion, attempt), "extra_info": {}},
    ("solution_str", "extra_info"),
    {"data_source": ("data_source",), "ground_truth": GROUND_TRUTH, "extra_info": ("extra_info",)},
)
VERL_BATCH = Convention(
    "verl_batch",
    lambda _, attempt: {"solution_strs": _plain(attempt.completion, attempt), "extra_infos": {}},
    ("solution_strs", "extra_infos"),
    {f"{keyword}s": columns for keyword, columns in VERL.renamed_columns.items()},
    is_batched=True,
)
CONVENTIONS = {each.name: each for each in (RLRUN, GROUP, TRL, VERL, VERL_BATCH)}
ONLY_IF_NAMED = ("completion_answer", "completion_thinking")
"""`**kwargs` is not given these."""

SIGNS = {
    "completion": RLRUN,
    "completions": TRL,
    "solution_str": VERL,
    "solution_strs": VERL_BATCH,
    "completion_answer": RLRUN,
    "completion_thinking": RLRUN,
    "completion_ids": TRL,
    "prompts": TRL,
    "trainer_state": TRL,
    "rollouts": GROUP,
    "task": RLRUN,
    "messages": RLRUN,
}
"""The keywords that show a function's convention. The first counts, since a later one, such as
`task`, may be the name of a column."""


def convention_of(keywords: Collection[str]) -> Convention | None:
    return next((convention for sign, convention in SIGNS.items() if sign in keywords), None)


def parameters_of(function: Callable[..., Any]) -> Parameters:
    """Looks inside a decorator that passes its keywords on, with or without `functools.wraps`."""
    pending: list[tuple[Any, frozenset[str]]] = [(function, frozenset())]
    found: list[Parameters] = []
    for each, fixed in pending:
        fixed = fixed.union(each.keywords if isinstance(each, partial) else ())
        parameters = Parameters(takes_any=True, fixed=fixed)
        with suppress(TypeError, ValueError):  # a compiled function may have no signature
            parameters = Parameters.of(inspect.signature(each, follow_wrapped=False), fixed)
        if convention_of(parameters.named):
            return parameters
        found.append(parameters)
        # A function with keywords of its own, and no `__wrapped__`, may hold others as helpers.
        is_wrapper = isinstance(each, partial) or hasattr(each, "__wrapped__")
        if (is_wrapper or (parameters.takes_any and not parameters.named)) and not (
            inspect.isclass(each) or len(pending) > MAX_WRAPPERS
        ):
            pending += [(inner, fixed) for inner in _wrapped_by(each)]
    with suppress(TypeError, ValueError):
        return Parameters.of(inspect.signature(function), found[0].fixed)
    return found[0]


def _wrapped_by(wrapper: Any) -> Iterator[Callable[..., Any]]:
    held = [wrapper.func] if isinstance(wrapper, partial) else []
    held += getattr(wrapper, "__dict__", {}).values()
    for cell in getattr(wrapper, "__closure__", None) or ():
        with suppress(ValueError):  # it is empty
            held.append(cell.cell_contents)
    return filter(callable, held)
