import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from orchestrator.config.environment import RowsConfig
from orchestrator.config.section import FilePath, Section, Text
from orchestrator.config.traits import Trait

MAX_COMMAND_BYTES = 2**16  # Linux takes twice that as one argument
MAX_PATH_BYTES, MAX_NAME_BYTES = 1024, 255
MAX_FILES, MAX_CHECKS = 256, 32


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds a lone surrogate, which is no text; remove it") from None


def _argument(text: str, most_bytes: int) -> str:
    if "\0" in text:
        raise ValueError("holds a NUL character; remove it")
    if len(utf8(text)) > most_bytes:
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
        raise ValueError("is no file's path; write it without a `/` at its end")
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


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Command = Annotated[str, AfterValidator(_command)]
InnerPath = Annotated[str, AfterValidator(inner_path)]
Output = Annotated[InnerPath, AfterValidator(_output)]
Checks = Annotated[list[Command], Field(max_length=MAX_CHECKS)]
Image = Annotated[str, Field(pattern=r"^\w[\w.:/@+-]*$", max_length=255)]
TimeLimit = Annotated[float, Field(gt=0, le=3600)]


class ShellSettings(Section):
    """What a row's column of the same name replaces."""

    setup: Command | None = None
    """Runs in the task's sandbox before the first turn, and must exit with 0."""
    outputs: Annotated[list[Output], Field(max_length=MAX_FILES)] = []
    """The files that are copied from the task's sandbox to the verifier's, as paths, folders or
    patterns such as `pkg/*.py` and `src/**`."""
    verify: Annotated[
        Checks, BeforeValidator(_as_list, json_schema_input_type=str | Checks), Trait.GRADING
    ] = []
    """A command, or several. Each runs in a fresh sandbox and reads the conversation as JSON from
    stdin. The reward is the share of them that exit with 0."""
    solution: Command | None = None
    """A command that does the task. Preflight checks that it earns 1, and doing nothing less."""
    image: Image | None = None
    """For the task's sandbox, in place of `sandbox.image` or `sandbox.template`."""
    verifier_image: Image | None = None
    """The same for the verifier's. Left out: the task's."""
    timeout_s: TimeLimit = 30.0
    """For each of the model's commands, and for `solution`."""
    setup_timeout_s: TimeLimit = 120.0
    """For `setup`. Past it there is no reward."""
    verify_timeout_s: TimeLimit = 60.0
    """For each command of `verify`. Past it that one has failed."""


class ShellConfig(ShellSettings, RowsConfig):
    """Tasks that are done with a shell in one sandbox, and verified in another."""

    kind: Literal["shell"]
    prompt: Text | None = None
    """Jinja over the row. Left out: the row's `messages` or `prompt`."""
    system: Text | None = None
    """Jinja over the row, for a system message."""
    task_files: list[FilePath] = []
    """Copied into every task's working folder, beside the row's own."""
    verifier_files: Annotated[list[FilePath], Trait.GRADING] = []
    """The same for the verifier. The task's sandbox never holds them."""
    max_output_bytes: Annotated[int, Field(ge=16, le=2**20)] = 2048
    """How much of the end of a command's stdout, and of its stderr, the model is shown."""
    capacity: PositiveInt | None = None
    """Episodes at once, since each holds a sandbox. Left out: 32 with `container`, 24 with
    `collimate` and else 256, or `sandbox.concurrency` if that is more."""

    uses_sandbox = True
