"""The settings of one shell task, which come from its row or else from the config."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError
from pydantic_core import ErrorDetails

from orchestrator.config.sandbox import NEEDS_IMAGES
from orchestrator.config.section import Section, SourcedStr
from orchestrator.config.traits import Trait
from orchestrator.data.prompts import RowError
from orchestrator.data.rows import ABSENT, column_value
from orchestrator.environments.shell.sources import repository_source, swe_bench_source
from orchestrator.records import Task

MAX_COMMAND_BYTES = 2**16  # Linux takes twice that as one argument
MAX_PATH_BYTES, MAX_NAME_BYTES = 1024, 255
MAX_FILES, MAX_CHECKS = 256, 32
MAX_NAMED_TESTS = 100_000
MAX_FILES_BYTES = 10 * 2**20
REPOSITORY_COLUMNS = ("commit", "patch", "test_patch")
"""Without a repository, these are columns like any other."""
TEXT_COLUMNS = ("setup", "solution", "image", "verifier_image", "repository", *REPOSITORY_COLUMNS)


def _utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds a lone surrogate, which is not valid text; remove it") from None


def _argument(text: str, most_bytes: int) -> str:
    if "\0" in text:
        raise ValueError("holds a NUL character; remove it")
    if len(_utf8(text)) > most_bytes:
        raise ValueError(f"is longer than {most_bytes:,} bytes; shorten it")
    return text


def _command(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty; write a command")
    return _argument(text, MAX_COMMAND_BYTES)


def inner_path(text: str) -> str:
    path = PurePosixPath(_argument(text, MAX_PATH_BYTES))
    if path.is_absolute() or ".." in path.parts:
        raise ValueError("must stay in the working folder; write it without `..` or a leading `/`")
    if text.rpartition("/")[2] in ("", "."):
        raise ValueError("is not a file's path; write it without a `/` at its end")
    for name in path.parts:
        _argument(name, MAX_NAME_BYTES)
    return text


def is_pattern(output: str) -> bool:
    return any(character in output for character in "*?[")


def _output(text: str) -> str:
    if any("**" in name and name != "**" for name in text.split("/")):
        raise ValueError("has `**` within a name; write it between slashes, as in `src/**/*.py`")
    if re.search(r"\{[^{}]*(,|\.\.)[^{}]*\}", text):
        raise ValueError("has braces, which are not expanded; list each path or pattern by itself")
    return text


def _test_name(text: str) -> str:
    path = PurePosixPath(_argument(text, MAX_COMMAND_BYTES).partition("::")[0])
    if not path.parts or path.is_absolute() or ".." in path.parts:
        raise ValueError("must start with a path in the working folder, as in `tests/a.py::test_b`")
    return text


def _commit(text: str) -> str:
    if not re.fullmatch(r"\w[\w./+~^-]{0,254}", text.strip()) or ".." in text:
        raise ValueError("is not the name of a commit; write its hash, a tag or a branch")
    return text.strip()


def _patch(text: str) -> str:
    _utf8(text)
    return text


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Command = Annotated[str, AfterValidator(_command)]
InnerPath = Annotated[str, AfterValidator(inner_path)]
Output = Annotated[InnerPath, AfterValidator(_output)]
Patterns = Annotated[list[Output], Field(max_length=MAX_FILES)]
Checks = Annotated[list[Command], Field(max_length=MAX_CHECKS)]
TestList = Annotated[
    list[Annotated[str, AfterValidator(_test_name)]], Field(max_length=MAX_NAMED_TESTS)
]
TestNames = Annotated[TestList, BeforeValidator(_as_list, json_schema_input_type=str | TestList)]
Image = Annotated[str, Field(pattern=r"^\w[\w.:/@+-]*$", max_length=255)]
TimeLimit = Annotated[float, Field(gt=0, le=3600)]


class ShellSettings(Section):
    """The keys that a row can override with a column of the same name."""

    repository: Annotated[str, Field(min_length=1), BeforeValidator(repository_source)] | None = (
        None
    )
    """A git repository, as a path or a URL. The working folder holds its `commit`, and no other."""
    commit: Annotated[str, AfterValidator(_commit)] | None = None
    """A hash, tag or branch of `repository`. Default: its HEAD."""
    requirements: str | list[str] | None = None
    """The task's Python packages, in place of `sandbox.requirements`: a list, the text of a
    requirements file, or the path of one in the repository or beside the rows."""
    setup: Command | None = None
    """Runs in the task's sandbox before the first turn, and must exit with 0."""
    outputs: Patterns | None = None
    """The only files that are copied from the task's sandbox to the verifier's, as paths, folders
    or patterns such as `pkg/*.py` and `src/**`. Default: the whole working folder."""
    protected: Annotated[Patterns, Trait.GRADING] = []
    """Files that the verifier gets as the task gave them, besides the tests that rlrun finds."""
    editable: Annotated[Patterns, Trait.GRADING] = []
    """Files that the model may write although they look like tests. An exact path may also be one
    that tools load, such as `conftest.py`."""
    max_workspace_mb: Annotated[float, Field(gt=0, le=2**14)] | None = None
    """The size limit for the new and changed files that go to the verifier. An episode that exceeds
    it scores 0. Default: `sandbox.disk_mb`."""
    verify: Annotated[
        Checks, BeforeValidator(_as_list, json_schema_input_type=str | Checks), Trait.GRADING
    ] = []
    """A command, or several. Each runs in a fresh sandbox and reads the conversation as JSON from
    stdin. The reward is the share of them that exit with 0. With `fail_to_pass`, it is the one
    command that runs pytest, and by default runs just the named tests."""
    fail_to_pass: Annotated[TestNames, Trait.GRADING] = []
    """The pytest tests that must pass, as node ids, classes, files or folders. The reward is the
    share of these names that pass, whatever the exit code."""
    pass_to_pass: Annotated[TestNames, Trait.GRADING] = []
    """The tests that must keep passing. They earn nothing, and if one does not pass the reward is
    0."""
    partial_credit: Annotated[bool, Trait.GRADING] = True
    """Whether a part of `fail_to_pass`, or of the `verify` commands, earns its share. If not, the
    reward is 0 or 1."""
    solution: Command | None = None
    """A command that solves the task. Preflight checks that it earns 1, and that doing nothing
    earns less."""
    image: Image | None = None
    """The image of the task's sandbox, in place of `sandbox.image` or `sandbox.template`."""
    verifier_image: Image | None = None
    """The image of the verifier's sandbox. Default: the task's."""
    timeout_s: TimeLimit = 30.0
    """The time limit for each of the model's commands, and for `solution`."""
    setup_timeout_s: TimeLimit = 120.0
    """The time limit for `setup`. An episode that exceeds it gets no reward."""
    verify_timeout_s: TimeLimit = 60.0
    """The time limit for each command of `verify`. A command that exceeds it has failed."""


def _not_too_large(files: dict[str, str]) -> dict[str, str]:
    if sum(len(_utf8(text)) for text in files.values()) > MAX_FILES_BYTES:
        raise ValueError(f"holds more than {MAX_FILES_BYTES // 2**20} MiB; use `setup` or an image")
    return files


Texts = Annotated[dict[InnerPath, str], Field(max_length=MAX_FILES), AfterValidator(_not_too_large)]


class ShellTask(ShellSettings):
    task_files: Texts = {}
    verifier_files: Texts = {}
    patch: Annotated[str, AfterValidator(_patch)] | None = None
    """A diff that solves the task."""
    test_patch: Annotated[str, AfterValidator(_patch)] | None = None
    """A diff whose files are the verifier's."""

    @property
    def named_tests(self) -> list[str]:
        return [*self.fail_to_pass, *self.pass_to_pass]

    @property
    def named_test_files(self) -> list[str]:
        """The files and folders that the named tests are in."""
        return list(dict.fromkeys(name.partition("::")[0] for name in self.named_tests))


TEST_COLUMNS = ("fail_to_pass", "pass_to_pass")
SHELL_COLUMNS = tuple(ShellTask.model_fields)
SWE_BENCH_TEST_COLUMNS = tuple(map(str.upper, TEST_COLUMNS))


@dataclass(frozen=True)
class ShellTaskReader:
    """Reads a row as a `ShellTask`. It is hashable, so that `validate` can cache its results."""

    defaults: str
    """The config's `ShellSettings`, as JSON."""
    task_names: tuple[str, ...]
    verifier_names: tuple[str, ...]
    """The names of the config's `task_files` and `verifier_files`."""
    has_images: bool
    sources: tuple[str, ...] = ()
    """The files that the rows come from."""

    def __call__(self, task: Task) -> ShellTask:
        cells = {column: _cell(task, column) for column in SHELL_COLUMNS}
        given = {column: cell for column, cell in cells.items() if cell not in (ABSENT, None, "")}
        try:
            read = ShellTask.model_validate(self._with_defaults(task, given))
        except ValidationError as error:
            raise RowError(task, _describe_error(error.errors()[0])) from None
        if mistake := _verifier_mistake(read):
            raise RowError(task, mistake)
        if read.commit and not read.repository:
            raise RowError(task, "the config has `commit`; give it or the row a `repository` too")
        for column in ("image", "verifier_image"):
            if column in given and not self.has_images:
                raise RowError(task, f"`{column}` {NEEDS_IMAGES}")
        if conflict := _path_conflict(_merged_names(self.task_names, read.task_files)):
            raise RowError(task, f"`task_files`: {conflict}; rename one")
        named = [output for output in read.outputs or () if not is_pattern(output)]
        if conflict := _path_conflict(
            [*_merged_names(self.verifier_names, read.verifier_files), *named]
        ):
            raise RowError(task, f"`verifier_files` and `outputs`: {conflict}; rename one")
        return read

    def folder_of(self, task: Task) -> Path:
        """Where the row's relative paths start."""
        own = [source for source in self.sources if task.origin.startswith(source)]
        return Path(max(own, key=len, default=self.sources[0])).parent if self.sources else Path()

    def _with_defaults(self, task: Task, given: dict[str, Any]) -> dict[str, Any]:
        defaults, given = json.loads(self.defaults), dict(given)
        commit = given.get("commit", column_value(task.row, "base_commit"))
        if commit not in (ABSENT, None, ""):
            given["commit"], repo = commit, column_value(task.row, "repo")
            if not (
                given.get("repository") or defaults["repository"] or repo in (ABSENT, None, "")
            ):
                given["repository"] = swe_bench_source(repo, self.folder_of(task))
        if isinstance(given.get("repository"), str):
            given["repository"] = SourcedStr(given["repository"], self.folder_of(task))
        elif not (given.get("repository") or defaults["repository"]):
            given = {name: cell for name, cell in given.items() if name not in REPOSITORY_COLUMNS}
        return {**defaults, **given}


def _verifier_mistake(task: ShellTask) -> str | None:
    if task.pass_to_pass and not task.fail_to_pass:
        return "`pass_to_pass` earns nothing by itself; name a test in `fail_to_pass`"
    if not task.verify and not task.fail_to_pass:
        return "nothing verifies the task; give the row or the config `verify` or `fail_to_pass`"
    if task.fail_to_pass and len(task.verify) > 1:
        return "with `fail_to_pass`, `verify` is one command; join them with `;`"
    if both := set(task.fail_to_pass).intersection(task.pass_to_pass):
        return f"{min(both)!r:.100} is in `fail_to_pass` and in `pass_to_pass`; remove one"
    return None


def _cell(task: Task, column: str) -> Any:
    """Parses the lists and tables that CSV holds as text, and drops the nulls that Parquet adds."""
    value = column_value(task.row, column)
    if column in TEST_COLUMNS and value in (ABSENT, None, ""):
        value = column_value(task.row, column.upper())
    if column in TEST_COLUMNS and isinstance(value, str) and value.startswith("['"):
        with suppress(ValueError, SyntaxError, RecursionError):
            return ast.literal_eval(value)  # as pandas writes a list
    if column == "partial_credit" and isinstance(value, str):
        value = value.lower()  # a spreadsheet writes TRUE
    if isinstance(value, str) and column not in TEXT_COLUMNS:
        with suppress(ValueError, RecursionError):
            decoded = json.loads(value)
            value = (
                decoded
                if column not in ("verify", "requirements") or isinstance(decoded, list)
                else value
            )
    if isinstance(value, dict):
        return {path: text for path, text in value.items() if text is not None}
    return value


def _describe_error(error: ErrorDetails) -> str:
    column, *inner = error["loc"]
    item = inner[0] if inner and isinstance(inner[0], str) else error["input"]
    place = f"`{column}`, {item!r:.60}" if inner else f"`{column}`"
    return f"{place}: {error['msg'].removeprefix('Value error, ')}"


def _merged_names(shared: Iterable[str], own: dict[str, str]) -> list[str]:
    """A row's file replaces the config's of the same name."""
    return [*(name for name in shared if name not in own), *own]


def _path_conflict(paths: Iterable[str]) -> str | None:
    files: set[PurePosixPath] = set()
    for path in map(PurePosixPath, paths):
        if path in files:
            return f"two files have the path {str(path)!r:.60}"
        files.add(path)
    folders = sorted(files.intersection(folder for path in files for folder in path.parents))
    return f"{str(folders[0])!r:.60} is both a file and a folder" if folders else None
