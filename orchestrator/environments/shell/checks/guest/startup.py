"""Runs as `sitecustomize` in each Python that a check starts, and waits for a test runner's import.

Naming a plugin in pytest's own variables would break every pytest that cannot import it.
"""

import os
import sys

TYPE_CHECKING = False  # spares every Python the import of `typing`
if TYPE_CHECKING:
    from typing import Any


class ImportWatcher:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._program: dict[str, Any] = {}
        self._patches = {"_pytest.config": self._on_pytest, "unittest.main": self._on_unittest}

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        patch = self._patches.pop(name, None)
        if patch is None:
            return None
        from importlib.util import find_spec

        spec: Any = find_spec(name)
        if spec and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module

            def execute_and_patch(module: "Any") -> None:
                execute(module)
                if module.__name__ == name:
                    patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec

    def _load(self) -> "dict[str, Any]":
        if not self._program:
            path = os.path.join(self._folder, "watch")
            with open(path, "rb") as file:
                self._program["__name__"] = "rlrun"
                exec(compile(file.read(), path, "exec"), self._program)
        return self._program

    def _on_pytest(self, module: "Any") -> None:
        self._load()["watch_pytest"](module, self._folder)

    def _on_unittest(self, module: "Any") -> None:
        """Many programs import unittest and run no tests, so nothing is loaded until they do."""
        run = module.TestProgram.__init__

        def watched(program: "Any", *arguments: "Any", **keywords: "Any") -> None:
            self._load()["watch_unittest"](
                program, lambda: run(program, *arguments, **keywords), self._folder
            )

        module.TestProgram.__init__ = watched


def start(folder: str) -> None:
    sys.path[:] = [each for each in sys.path if each != folder]
    sys.meta_path.insert(0, ImportWatcher(folder))
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # the one that this hides
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
