"""The keys that name one of the user's programs, and say where and with what it runs."""

import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from orchestrator.config.kind import Script
from orchestrator.config.section import FilePath, OutputPath, Section, VariableName, resolve_path
from orchestrator.errors import did_you_mean_file

OWN_PYTHON = "python"
SCRIPT_SUFFIXES = (
    *(".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".sh", ".bash", ".rb", ".pl", ".php"),
    *(".lua", ".R", ".jl", ".go", ".java", ".jar", ".exs"),
)


def _as_words(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError('must be a list, as in ["python", "agent.py"], since no shell reads it')
    return value


def _without_null(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not contain a null character")
    return text


_Word = Annotated[str, AfterValidator(_without_null)]


class CommandSettings(Section):
    """A program that rlrun starts, outside any sandbox."""

    command: Annotated[list[_Word], Field(min_length=1), BeforeValidator(_as_words)]
    """The program and its arguments, which no shell reads. `python` is the interpreter that rlrun
    runs in; name any other by its path."""
    cwd: OutputPath = "."
    """The folder that it runs in. Default: that of the config."""
    env: dict[VariableName, _Word] = {}
    """Environment variables to set for it. They are saved with the config, so put no keys here."""
    pass_env: list[VariableName] = []
    """The secret variables that it may have. It inherits only the others by default."""
    files: list[FilePath] = []
    """Its files besides its script and the modules that a Python script imports. Like those, they
    are saved with the run, and a resume notices if they have changed."""

    @model_validator(mode="before")
    @classmethod
    def _run_beside_the_config(cls, table: Any) -> Any:
        match table:
            case {"command": [program, *_]} if "cwd" not in table:
                return table | {"cwd": resolve_path(".", program)}
        return table

    @property
    def argv(self) -> list[str]:
        """The command to run in `cwd`."""
        program, *arguments = self.command
        if program == OWN_PYTHON:
            return [sys.executable, *arguments]
        return [str(self._path(program)) if os.sep in program else program, *arguments]

    @property
    def scripts(self) -> list[Script]:
        """The files of code that the command names. Other arguments may be files that it writes."""
        program, *arguments = self.command
        named = [self._path(each) for each in self.command if each.endswith(SCRIPT_SUFFIXES)]
        if Path(program).name.startswith(OWN_PYTHON):
            if "-m" in arguments[:-1]:
                module = arguments[arguments.index("-m") + 1].replace(".", os.sep)
                named += [self._path(f"{module}.py"), self._path(f"{module}/__main__.py")]
        elif os.sep in program and (own := self._path(program)).is_relative_to(self.cwd):
            named += [] if os.path.islink(own) else [own]  # noqa: PTH114 (never raises)
        return [
            Script(str(each), self.cwd) for each in dict.fromkeys(filter(os.path.isfile, named))
        ]

    def command_issues(self) -> Iterator[tuple[str, str]]:
        """Yields the key and the message for each file that the command needs and lacks."""
        program, *arguments = self.command
        if not os.path.isdir(self.cwd):  # noqa: PTH112 (never raises)
            yield ".cwd", f"there is no folder {self.cwd}{did_you_mean_file(Path(self.cwd))}"
            return
        # A later argument may be a path elsewhere, such as in a container.
        for word in arguments[:1]:
            is_script = word.endswith(SCRIPT_SUFFIXES) and not word.startswith("-")
            if is_script and not os.path.exists(path := self._path(word)):  # noqa: PTH110
                yield ".command", f"there is no file {path}{did_you_mean_file(path)}"
        if not program.strip():
            yield ".command", "its first word must name a program"

    def launch_issues(self) -> Iterator[tuple[str, str]]:
        """Like `command_issues`, for what depends on the machine that it is to run on."""
        for name in self.pass_env:
            if name not in os.environ:
                yield ".pass_env", f"the variable {name} is not set"
        program, path = self.argv[0], self.env.get("PATH")
        if shutil.which(program, path=path):
            return
        if os.path.isfile(own := self._path(program)):  # noqa: PTH113 (never raises)
            fix = "is not executable; run `chmod +x` on it, or put its interpreter before it"
            is_runnable = os.access(own, os.X_OK)
            yield ".command", f'write it as "./{program}"' if is_runnable else f"{own} {fix}"
        elif os.sep in program:
            yield ".command", f"there is no file {own}{did_you_mean_file(own)}"
        else:
            hint = "; give each word an entry of its own" * (" " in program)
            yield ".command", f"there is no program `{program}` on the PATH{hint}"

    def _path(self, word: str) -> Path:
        """Links are kept, since a virtual environment's interpreter is one."""
        path = os.path.expanduser(word)  # noqa: PTH111 (never raises)
        return Path(os.path.normpath(Path(self.cwd, path)))
