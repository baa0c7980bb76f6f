"""Decides which of an episode's changes may reach its verifier.

A change is left out if it could stand in for the tests or their verdict. The verifier then finds
that path as the task gave it.
"""

import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from posixpath import basename, dirname, normpath

from orchestrator.environments.shell.runner_settings import (
    NODE_SETTINGS,
    PYTHON_SETTINGS,
    has_runner_settings,
    with_given_settings,
)
from orchestrator.sandbox.trees import Entry, Listed, Listing, Tree, parents
from orchestrator.sandbox.trees_guest import is_cache_name, matches, reaches_into

LOADED_BY_TOOLS = re.compile(
    r"""(?ix) (^|/) (
        (conftest|sitecustomize|usercustomize) (\.py | (\.[^/]*)?\.so)?
        | \.?pytest\.(ini|toml) | \.coveragerc | __pycache__ | egg-info
        | [^/]*\.(pyc|pth|dist-info|egg-info|egg-link|egg)
        | (jest|vitest)\.(config|setup|workspace)\.\w+ | \.mocharc\.\w+ | \.rspec
    ) (/|$)"""
)
# A sandbox's working folder is also its home folder, where these are read without being asked for.
HOME_SETTINGS = {
    ".config", ".gitconfig", ".profile", ".bash_profile", ".bash_login", ".zshenv", ".jq",
    ".sqliterc", ".curlrc", ".npmrc", ".node_modules", ".node_libraries", ".Rprofile", ".Renviron",
    ".gem", ".cargo", ".pdbrc",
}  # fmt: skip
# pytest's own imports, and those that Python and common libraries try without needing them.
TOOL_MODULES = sys.stdlib_module_names | {
    "pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments", "exceptiongroup",
    "tomli", "colorama", "typing_extensions", "org", "simplejson", "ujson", "orjson",
}  # fmt: skip

TEST_MODULE = re.compile(
    r"(test_.*|.*_tests?|tests?)\.(py|go|rb|rs|c|cc|cpp|sh|lua|exs|php|R)"
    r"|.*\.(test|spec)\.[cm]?[jt]sx?|.*_spec\.rb|.*Tests?\.(java|kt|cs|php)|.*\.bats"
)
TEST_DATA = re.compile(
    r"(test|expected|golden)([_.-].*)?|.*[_-](expected|golden)\.\w+|.*\.(golden|snap)"
)
TEST_FOLDER = re.compile(r"tests|__tests__|__snapshots__|test_?data|(unit|integration)_?tests")
# Packages have these names too, so such a folder counts only if it has test modules.
POSSIBLE_TEST_FOLDER = re.compile(r"(?i)testing|specs?|(.*[_-])?tests?|tests?[_-].*")
TOP_TEST_FOLDERS = ("test", "fixtures", "expected", "golden")
RUNNER_NAME = re.compile(
    r"(?i)(^|[_.-])((run)?tests?|checks?|verify|verifier|grader?|expected)([_.-]|$)"
)
MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
MAKES_TESTS = re.compile(r"\bmake\b[^;&|\n]*\b(tests?|check)\b")
RUNS_PYTEST = re.compile(r"\bpytest +([^;&|<>\n]*)")
RUNS_SCRIPT = re.compile(r"(?:python[\d.]*(?: +-\w+)* +|(?:^|[;&|(] *)(?=\./))(\S+\.py)\b")
RUNS_NODE = re.compile(r"\b(npm|npx|yarn|pnpm|jest|mocha|ava)\b")
SETS_IMPORT_PATH = re.compile(
    r"PYTHONPATH=\S+|\bcd +\S+|pythonpath\s*=\s*(?:\[[^]]*|.*)|sys\.path\.\w+\(.*"
)
WORD = re.compile(r"[\w./@+-]+")
MAX_LINKS = 16


@dataclass(frozen=True)
class Snapshot:
    """A folder as it was before the model's first command."""

    listing: Listing
    settings: Mapping[str, bytes]
    """The content of each file for which `holds_settings` is true."""


def holds_settings(path: str) -> bool:
    return basename(path) in (*PYTHON_SETTINGS, NODE_SETTINGS)


def is_loaded_by_tools(path: str) -> bool:
    """Whether Python or a test runner would load this file without being asked to."""
    return bool(LOADED_BY_TOOLS.search(path))


@dataclass(frozen=True)
class Guard:
    snapshot: Snapshot
    verifier_files: Tree = field(default_factory=dict)
    """Those that the verifier adds to this folder."""
    commands: Sequence[str] = ()
    """What the verifier runs."""
    installed: Collection[str] = ()
    """The top-level modules that the verifier's Python has."""
    root: str | None = None
    """The folder's absolute path, if it is the same for the verifier and is not the home folder."""
    protected: Sequence[str] = ()
    """Patterns for further files that count as tests."""
    editable: Sequence[str] = ()
    """Patterns for files that do not count as tests. An exact path also passes any other rule."""

    def allowed(self, changed: Collection[str], now: Listing) -> set[str]:
        """Those of the new, changed and deleted paths that the verifier may see."""
        before = self.snapshot.listing
        folders = self._import_folders(before) | self._import_folders(now)
        allowed = {path for path in changed if not self._rejects(path, now.get(path), folders)}
        # What stays must fit with what arrives, or one path could be written through another.
        staying = {path: each for path, each in before.items() if path not in allowed}
        needed = {
            folder for path in chain(staying, self.verifier_files) for folder in parents(path)
        }
        for path in sorted(allowed & now.keys()):
            above = (staying[each].kind for each in parents(path) if each in staying)
            is_in_folder = all(kind == "folder" for kind in above) or path in self.editable
            if is_in_folder and (now[path].kind == "folder" or path not in needed):
                staying[path] = now[path]
            else:
                allowed.remove(path)
                staying.update({path: before[path]} if path in before else {})
        links = {path for path in allowed if path in now and now[path].kind == "link"}
        while unsafe := {path for path in links if not self._is_safe_link(path, staying)}:
            links, allowed = links - unsafe, allowed - unsafe
            for path in unsafe:
                del staying[path]
        return allowed

    def reviewed(self, path: str, entry: Entry) -> Entry | None:
        """An allowed entry as the verifier gets it, or None if its content rules it out."""
        if entry.kind != "file" or path in self.editable:
            return entry
        if path.endswith(".pth"):  # PyTorch's weights have this suffix too
            return entry if b"\0" in entry.content else None
        if self._has_shared_settings(path):
            given = self.snapshot.settings.get(path, b"")
            content = with_given_settings(basename(path), given, entry.content)
            return None if content is None else Entry("file", content, entry.mode)
        return entry

    def _rejects(self, path: str, now: Listed | None, import_folders: set[str]) -> bool:
        places = [path, *parents(path)]
        if not self._verifier_paths.isdisjoint(places):
            return True
        if path in self.editable:
            return False
        if now is None and "__pycache__" in path.split("/"):
            return False  # or it would keep a deleted package in being
        if self._is_for_tools(path, now):
            return True
        is_new = path not in self.snapshot.listing
        if now and is_new and self._hides_a_module(path, now, import_folders):
            return True
        if matches(path, self.editable) or (now and now.kind == "folder" and is_new):
            return False
        if any(matches(place, self.protected) for place in places):
            return True
        return self._is_new_test(path) if is_new else self._is_given_test(path)

    def _is_for_tools(self, path: str, now: Listed | None) -> bool:
        is_file = bool(now and now.kind == "file")
        if is_loaded_by_tools(path.removesuffix(".pth") if is_file else path):
            return True
        for place in (path, *parents(path)):
            is_home_setting = self.root is None and place in HOME_SETTINGS
            is_for_tools = is_home_setting or is_cache_name(basename(place))
            if is_for_tools and not reaches_into(place, self.editable):
                return True
        if self._has_shared_settings(path) and not is_file:
            given = self.snapshot.settings.get(path, b"")
            return now is not None or has_runner_settings(basename(path), given)
        return basename(path) in MAKEFILES and self._runs_makefile

    def _has_shared_settings(self, path: str) -> bool:
        if basename(path) == NODE_SETTINGS:
            return any(map(RUNS_NODE.search, self.commands))
        return basename(path) in PYTHON_SETTINGS

    @cached_property
    def _runs_makefile(self) -> bool:
        is_verifiers = any(basename(path) in MAKEFILES for path in self.verifier_files)
        return is_verifiers or any(map(MAKES_TESTS.search, self.commands))

    @cached_property
    def _verifier_paths(self) -> set[str]:
        return {path for path, entry in self.verifier_files.items() if entry.kind != "folder"}

    # Tests

    def _is_given_test(self, path: str) -> bool:
        name = basename(path)
        if _is_test_module(path) or self._is_in_test_folder(path):
            return True
        if self.snapshot.listing[path].kind == "folder":
            return False
        is_data = dirname(path) in self._test_parents and TEST_DATA.fullmatch(name)
        is_runner = name in self._command_names and RUNNER_NAME.search(name)
        return bool(
            is_runner or path in self._pytest_arguments or (is_data and not name.endswith(".py"))
        )

    def _is_new_test(self, path: str) -> bool:
        """If the task has no tests, or its verifier asks for this one, the job is to write them."""
        if _is_test_module(path):
            return bool(self._tests) and path not in self._words
        # pytest would take such a folder for the project's root, and miss a conftest.py above it.
        moves_root = basename(path) in ("pyproject.toml", "setup.py") and "/" in path
        if moves_root and any(dirname(path) in parents(test) for test in self._tests):
            return True
        return bool(self._tests) and self._is_in_test_folder(path)

    def _is_in_test_folder(self, path: str) -> bool:
        return not self._test_folders.isdisjoint([path, *parents(path)])

    @cached_property
    def _tests(self) -> list[str]:
        paths = chain(self.snapshot.listing, self.verifier_files)
        return [path for path in paths if _is_test_module(path)]

    @cached_property
    def _test_parents(self) -> set[str]:
        return set(map(dirname, self._tests))

    @cached_property
    def _test_folders(self) -> set[str]:
        folders = {path for path, each in self.snapshot.listing.items() if each.kind == "folder"}
        folders.update(*map(parents, self.verifier_files))
        found = {
            folder
            for folder in folders
            if TEST_FOLDER.fullmatch(basename(folder))
            or (folder in TOP_TEST_FOLDERS and (self._tests or folder == "test"))
        }
        for test in self._tests:
            nearest = (
                each for each in parents(test) if POSSIBLE_TEST_FOLDER.fullmatch(basename(each))
            )
            found.add(next(nearest, ""))
        return found

    @cached_property
    def _pytest_arguments(self) -> set[str]:
        """A module with doctests is also the code under test."""
        runs = (each for command in self.commands for each in RUNS_PYTEST.findall(command))
        words = (word for each in runs if "--doctest-modules" not in each for word in each.split())
        paths = (word.strip("'\"").partition("::")[0] for word in words)
        return {self._inner(path) for path in paths if path.endswith(".py")}

    @cached_property
    def _command_names(self) -> set[str]:
        return {basename(word) for command in self.commands for word in WORD.findall(command)}

    @cached_property
    def _texts(self) -> list[str]:
        contents = (entry.content for entry in self.verifier_files.values())
        return [*self.commands, *(each.decode(errors="replace") for each in contents)]

    @cached_property
    def _words(self) -> set[str]:
        words = {word for text in self._texts for word in WORD.findall(text) if "." in word}
        return set(map(self._inner, words))

    def _inner(self, word: str) -> str:
        return normpath(word.removeprefix("PWD/").removeprefix(f"{self.root}/"))

    # Imports

    def _hides_a_module(self, path: str, now: Listed, import_folders: set[str]) -> bool:
        if path.endswith((".py", ".so")) and now.kind != "folder":
            module = _module(path)
        elif now.kind == "link":  # it may lead to a package
            module = path
        else:
            return False
        if module in self._verifier_modules or (module in self._test_folders and self._tests):
            return True
        for folder in import_folders:
            # Python tries to import `org.python`, for which no `__init__.py` is needed.
            if path.startswith(f"{folder}/org/python".removeprefix("/")):
                return True
        name, given = basename(module), self.snapshot.listing
        is_the_tasks = f"{module}.py" in given or f"{module}/__init__.py" in given
        is_taken = name in TOOL_MODULES or name in self.installed
        return is_taken and dirname(module) in import_folders and not is_the_tasks

    @cached_property
    def _verifier_modules(self) -> set[str]:
        """The tests' and the verifier's modules, and the packages of the verifier's helpers."""
        own = [path for path in self.verifier_files if path.endswith(".py")]
        modules = {_module(path) for path in (*own, *self._tests) if path.endswith(".py")}
        for path in set(own).difference(self._tests):
            if not (self._is_in_test_folder(path) or is_loaded_by_tools(path)):
                modules.update(parents(path))
        return modules

    def _import_folders(self, listing: Listing) -> set[str]:
        """The folders that may be on the verifier's `sys.path`."""
        paths = listing.keys() | self.verifier_files.keys()
        packages = {dirname(path) for path in paths if basename(path) == "__init__.py"}
        folders = {"", *self._named_import_folders()}
        conftests = (path for path in self.snapshot.listing if basename(path) == "conftest.py")
        for path in chain(self._tests, conftests, self.verifier_files):
            if path.endswith(".py"):  # pytest adds the first folder above it that is no package
                folders.add(next((each for each in parents(path) if each not in packages), ""))
        if "src" not in packages and "src" in map(dirname, packages):
            folders.add("src")
        return folders

    def _named_import_folders(self) -> Iterator[str]:
        settings = (each.decode(errors="replace") for each in self.snapshot.settings.values())
        for text in chain(self._texts, settings):
            for statement in SETS_IMPORT_PATH.findall(text):
                yield from map(self._inner, WORD.findall(statement))
        for command in self.commands:
            for script in RUNS_SCRIPT.findall(command):
                if not _is_test_module(script):
                    yield dirname(self._inner(script))

    # Links

    def _is_safe_link(self, path: str, staying: Listing) -> bool:
        """Whether it leads, inside the folder, to something that the verifier does not provide."""
        place, ahead, links = "", path.split("/"), 0
        while ahead:
            name = ahead.pop(0)
            if name == ".." and not place:
                return False
            if name in ("", ".", ".."):
                place = dirname(place) if name == ".." else place
                continue
            place = f"{place}/{name}".removeprefix("/")
            if place not in staying or place in self._verifier_paths:
                return False
            if staying[place].kind == "link":
                target, place, links = staying[place].digest, dirname(place), links + 1
                if self.root and target.startswith(f"{self.root}/"):
                    target, place = target.removeprefix(f"{self.root}/").lstrip("/"), ""
                if target.startswith("/") or links > MAX_LINKS:
                    return False
                ahead[:0] = target.split("/")
        return not any(place in ("", *parents(each)) for each in self.verifier_files)


def _module(path: str) -> str:
    """The module or package that Python would import from this file, as a path."""
    name = basename(path).partition(".")[0]
    return dirname(path) if name == "__init__" else f"{dirname(path)}/{name}".removeprefix("/")


def _is_test_module(path: str) -> bool:
    # A package's `test.py` usually holds helpers for its users' tests.
    return bool(TEST_MODULE.fullmatch(basename(path))) and not path.endswith("/test.py")
