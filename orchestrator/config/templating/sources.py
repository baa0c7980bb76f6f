"""The files of one template: itself, and those in its folder that it includes."""

import os
from contextlib import suppress
from pathlib import Path

from jinja2 import Template, TemplateError, TemplateNotFound

from orchestrator.config.files import read_config_text
from orchestrator.config.issues import Location
from orchestrator.config.templating.limits import MAX_SOURCE_CHARACTERS, STEPS_PER_INCLUDE, spend
from orchestrator.config.templating.sandbox import Compiled, compile_source
from orchestrator.errors import InputError, did_you_mean_file
from orchestrator.text_files import open_text


class Sources:
    def __init__(self, path: Path) -> None:
        self.main = str(path)
        self._root = os.path.realpath(path.parent)
        self.texts = {self.main: read_config_text(path)}
        self._lines: dict[str, list[str]] = {}

    def place(self, file: str, line: int) -> Location:
        if file not in self._lines:
            self._lines[file] = self.texts[file].split("\n")
        lines = self._lines[file]
        return Location(file, min(line, len(lines)), lines[min(line, len(lines)) - 1])

    def fetch(self, file: str) -> Template:
        spend(STEPS_PER_INCLUDE)
        return self._compiled(file).template

    def survey(self) -> frozenset[str]:
        """The variables that any branch reads. Adds the files of branches not taken to `texts`."""
        names, seen = set[str](), set[str]()
        pending = [(file, frozenset[str]()) for file in reversed(self.texts)]
        while pending:
            file, hidden = pending.pop()
            if file not in seen:
                seen.add(file)
                with suppress(InputError, TemplateError):  # said when that branch is taken
                    compiled = self._compiled(file)
                    names |= compiled.reads - hidden
                    pending += [(each, hidden | compiled.sets) for each in compiled.includes]
        return frozenset(names)

    def _compiled(self, file: str) -> Compiled:
        if file not in self.texts:
            self._check_size()
            self.texts[file] = self._read(Path(file))
        self._check_size()
        try:
            return compile_source(file, self.texts[file])
        except (RecursionError, SyntaxError, MemoryError):  # from Python's own compiler
            raise InputError(f"{file} nests too deeply") from None
        except ValueError:  # Python reads no number of thousands of digits
            raise InputError(f"{file} has a number that is too long") from None

    def _check_size(self) -> None:
        if sum(map(len, self.texts.values())) > MAX_SOURCE_CHARACTERS:
            raise InputError(
                f"a template and its includes may have at most {MAX_SOURCE_CHARACTERS:,} characters"
            )

    def _read(self, path: Path) -> str:
        if "\0" in str(path) or not Path(os.path.realpath(path)).is_relative_to(self._root):
            raise InputError(
                f"{path} is outside the folder of {self.main}; move it there, or use `extends`"
            )
        if not os.path.isfile(path):  # noqa: PTH113 (never raises)
            raise TemplateNotFound(str(path), f"there is no file {path}{did_you_mean_file(path)}")
        with open_text(path) as file:
            return file.read(MAX_SOURCE_CHARACTERS + 1)
