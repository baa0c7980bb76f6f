"""Tells the code under test from the code of the tests and of the libraries."""

import os
import sys
import time

from orchestrator.environments.shell.checks.guest.files import read_regular

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

STANDARD_LIBRARY = os.path.dirname(os.path.realpath(os.__file__)) + "/"


class Authors:
    def __init__(self, folder: str, settings: "dict[str, Any]") -> None:
        self._folder, self._started = folder, time.time()
        self._own = set(settings["own_files"])
        changed = settings["changed_files"]
        self._changed = None if changed is None else set(changed)
        self._reward_files = settings["reward_files"]

    def trust(self, path: object) -> None:
        """Counts a file or a folder as the tests' own."""
        self._own.add(os.path.realpath(str(path)))

    def trust_test_module(self, path: str) -> None:
        """The model may give any module of its own the name of a test."""
        if os.path.realpath(path) not in (self._changed or ()):
            self.trust(path)

    def is_under_test(self, file: str) -> bool:
        if self._is_library(file) or os.path.basename(file) == "conftest.py":
            return False
        path = folder = os.path.realpath(file)
        while folder != "/":
            if folder in self._own:
                return False
            folder = os.path.dirname(folder)
        if self._changed is None or path in self._changed:
            return True
        return not os.path.isfile(path) or os.stat(path).st_ctime > self._started

    def raiser(self, error: "BaseException | None") -> str:
        """The file of the code under test that raised this, if any did. pytest raises a skip of its
        own while it handles one of unittest's."""
        for each in (error, error and error.__context__):
            files, traceback = [], each and each.__traceback__
            while traceback:
                files.append(traceback.tb_frame.f_code.co_filename)
                traceback = traceback.tb_next
            if not all(map(self._is_library, files)):
                return self.innermost(reversed(files))
        return ""

    def innermost(self, files: "Iterable[str]") -> str:
        """The first of a stack's files outside the libraries, if it is under test."""
        file = next((each for each in files if not self._is_library(each)), "")
        return file if file and self.is_under_test(file) else ""

    def named_reward_files(self, plugins: "Iterable[str]") -> "list[str]":
        """The reward files that the tests' own modules name, and so may write."""
        if not self._reward_files:
            return []
        files = {module_file(module) for module in list(sys.modules.values())} - {""}
        own = {file for file in files if not self._is_library(file)}.union(plugins)
        text = b"".join(read_regular(file) or b"" for file in own if not self.is_under_test(file))
        return [
            path
            for path in self._reward_files
            for names in [
                [os.path.basename(path), *(k for k, v in os.environ.items() if v == path)]
            ]
            if any(os.fsencode(name) in text for name in names)
        ]

    def _is_library(self, file: str) -> bool:
        if file.startswith(("<frozen ", self._folder)):
            return True
        path = os.path.realpath(file)
        if self._changed and path in self._changed:
            return False
        is_installed = "/site-packages/" in path or "/dist-packages/" in path
        return is_installed or path.startswith(STANDARD_LIBRARY)


def module_file(module: object) -> str:
    """This does not wake a lazy module, as reading its attribute would."""
    try:
        file = object.__getattribute__(module, "__dict__").get("__file__")
    except AttributeError:
        return ""
    return file if isinstance(file, str) else ""
