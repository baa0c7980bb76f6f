from collections.abc import Iterator
from itertools import chain, count
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from orchestrator.config.kind import ByKind, Kind
from orchestrator.config.registry import GRADERS
from orchestrator.config.section import FilePath, ImportPath, Name, Text, Url, VariableName
from orchestrator.errors import closest_match, did_you_mean

Seconds = Annotated[float, Field(gt=0, le=86_400)]
SOLUTION_COLUMNS = ("canonical_solution", "code")
OPTIONAL_COLUMN_KEYS = ("entry_point", "starter", "setup")
GRADER_KEYWORDS = ("completion", "task", "messages")


def unknown_keyword(name: str) -> str:
    """What is said of a reward function that needs it."""
    hint = did_you_mean(name, GRADER_KEYWORDS)
    if not closest_match(name, GRADER_KEYWORDS):
        hint += f"; to be given the row's column, give it a default: `{name}=None`"
    return f"needs `{name}`, which is no keyword that a grader is given{hint}"


class GraderConfig(Kind):
    """The keys that every kind of grader has."""

    name: Name | None = None
    """Its key among a grade's components. Left out: the kind, numbered where it repeats."""
    weight: float = 1.0
    """Its score is multiplied by this."""

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        """For each key that names a column that rows need: the names of which one will do."""
        answer = getattr(self, "answer", None)
        return {"answer": (answer,)} if answer else {}

    @property
    def optional_columns(self) -> dict[str, str]:
        """By key: those that the config names, and that a row may lack."""
        fields = type(self).model_fields
        keys = (key for key in OPTIONAL_COLUMN_KEYS if key in fields and key not in self.columns)
        return {
            key: getattr(self, key) for key in keys if getattr(self, key) != fields[key].default
        }


class MathGraderConfig(GraderConfig):
    """1 if the final answer has the gold's value."""

    kind: Literal["math"]
    answer: Text = "answer"
    """The column with the gold answer."""


class ExactGraderConfig(GraderConfig):
    """1 if the reply is the gold, apart from the white space around it."""

    kind: Literal["exact"]
    answer: Text = "answer"
    """The column with the gold answer."""
    ignore_case: bool = False
    """Whether upper and lower case are alike."""


class RegexGraderConfig(GraderConfig):
    """1 if the pattern occurs or, with `answer`, if its last match is the gold."""

    kind: Literal["regex"]
    pattern: Text
    """A regular expression. If it has groups, the first that matched is the answer."""
    answer: Text | None = None
    """A column that the last match must equal. Left out: any match earns the reward."""


class JsonGraderConfig(GraderConfig):
    """1 if the reply is one JSON value that fits the schema and equals the gold."""

    kind: Literal["json"]
    json_schema: dict[str, JsonValue] | None = None
    """A JSON Schema, written as a table."""
    answer: Text | None = None
    """A column that the reply must equal as JSON."""


class LengthGraderConfig(GraderConfig):
    """1 within the range; outside it, the ratio to the nearer end."""

    kind: Literal["length"]
    unit: Literal["tokens", "words", "characters"] = "tokens"
    """What is counted."""
    min: NonNegativeInt = 0
    """The shortest reply that scores 1."""
    max: PositiveInt | None = None
    """The longest."""


class PythonGraderConfig(GraderConfig):
    """Your own function."""

    kind: Literal["python"]
    function: ImportPath
    """`./file.py:name` or `package.module:name`."""
    timeout_s: PositiveFloat = 60.0
    """For one call. Past it the call has failed."""
    concurrency: PositiveInt | None = None
    """Calls at once. Left out: one for a plain function, no limit for an async one."""


class CodeGraderSection(GraderConfig):
    timeout_s: Seconds = 10.0
    """For all of a reply's tests. Past it the reply has failed."""
    partial_credit: bool = False
    """Score the share of tests that pass, in place of all or nothing."""

    uses_sandbox = True


class FunctionGraderSection(CodeGraderSection):
    entry_point: Text = "entry_point"
    """The column that names the function under test."""
    starter: Text = "prompt"
    """The column with the code that a reply may continue, if that is Python."""
    solution: Text | None = None
    """The column with a reference solution, which preflight tries. Left out:
    `canonical_solution` or `code`."""
    in_place: bool = True
    """Whether tests see every change to a call's arguments, as in plain Python. If false, changes
    to lists, dicts and sets are seen only after a call that returns nothing."""


class UnitTestsGraderConfig(FunctionGraderSection):
    """1 if the reply's Python code passes the row's tests."""

    kind: Literal["unit_tests"]
    tests: Text | None = None
    """The column with the tests, as source or as a list of asserts. Left out: `test`, or else
    `test_list`."""
    setup: Text | None = None
    """The column with code that runs before them. Left out: `test_imports` and
    `test_setup_code`, where the row has them."""

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        return {"tests": (self.tests,) if self.tests else ("test", "test_list")}


class IoTestsGraderConfig(CodeGraderSection):
    """1 if the reply's Python program prints the expected output for each input."""

    kind: Literal["io_tests"]
    timeout_s: Seconds = 10.0
    """For one case. Past it the reply has failed that case and those after it."""
    tests: Text = "tests"
    """The column with the cases: a list of `input` and `output`, or the lists `inputs` and
    `outputs`."""
    solution: Text | None = None
    """The column with a reference program, which preflight tries. Left out: `solution`, where
    the row has one."""
    tolerance: PositiveFloat | None = None
    """How far a printed number may be off, absolutely or relatively. Left out: it must be spelled
    as expected."""

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        return {"tests": (self.tests,)}


class PropertyGraderConfig(FunctionGraderSection):
    """1 if the reply's function agrees with the row's reference on random inputs."""

    kind: Literal["property"]
    generator: Text = "generator"
    """The column with the source of `generate(rng)`, which returns one call's arguments."""
    cases: Annotated[int, Field(ge=1, le=10_000)] = 16
    """Inputs for each reply."""
    seeding: Literal["group", "independent", "fixed"] = "group"
    """Whether the inputs are the same within a group, new for each reply, or always the same."""
    in_place: bool = False
    """Whether the arguments must end up as the reference leaves them even where the function
    returns something. They always must where it returns nothing."""

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        return {
            "generator": (self.generator,),
            "entry_point": (self.entry_point,),
            "solution": (self.solution,) if self.solution else SOLUTION_COLUMNS,
        }


class ScriptGraderConfig(GraderConfig):
    """Your own program, in a sandbox of its own. Its last line of output is the score."""

    kind: Literal["script"]
    script: FilePath
    """A Python file, or a file that starts with `#!`. It reads the attempt as JSON from stdin."""
    files: list[FilePath] = []
    """Copied beside it."""
    timeout_s: Seconds = 60.0
    """For one reply. Past it the script has failed."""

    uses_sandbox = True


class JudgeGraderConfig(GraderConfig):
    """A model behind an OpenAI-compatible endpoint scores the reply by your rubric."""

    kind: Literal["judge"]
    url: Url
    """The endpoint, ending in `/v1`."""
    model: Text
    """The judge's name there."""
    rubric: Text
    """What earns a high score. Jinja over the row, so that it can hold a reference answer."""
    api_key_env: VariableName | None = None
    """The environment variable that holds the endpoint's key."""
    scale: PositiveInt = 10
    """The judge gives 0 to this, and the score is its share of that."""
    max_tokens: PositiveInt = 512
    """For the judge's reply."""
    timeout_s: Seconds = 120.0
    """For one request."""
    concurrency: PositiveInt = 16
    """Requests at once."""


def _numbered(kind: str) -> Iterator[str]:
    return chain([kind], (f"{kind}_{number}" for number in count(2)))


def _name_each(graders: list[Any]) -> list[Any]:
    taken = {grader.name for grader in graders}
    names: dict[str, Iterator[str]] = {}
    for grader in graders:
        if grader.name is None:
            unused = names.setdefault(grader.kind, _numbered(grader.kind))
            grader.name = next(name for name in unused if name not in taken)
    return graders


Graders = Annotated[
    list[Annotated[GraderConfig, ByKind(GRADERS)]], Field(min_length=1), AfterValidator(_name_each)
]
