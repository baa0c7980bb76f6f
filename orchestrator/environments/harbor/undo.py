"""Undoes those of the model's changes that could stand in for the tests or their verdict.

A task may be about any part of its sandbox, such as a user, a package or a repository's history.
So its verifier runs where the model worked, and everything else stays as the model left it.
"""

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from orchestrator.environments.harbor import undo_guest
from orchestrator.environments.harbor.sandboxes import TESTS, VERIFIER_LOGS, SandboxPlan
from orchestrator.environments.harbor.without_image import SYSTEM_FOLDER
from orchestrator.environments.shell.commands import describe_execution, has_failed
from orchestrator.environments.shell.guard import (
    TEST_MODULE,
    TOOL_MODULES,
    Guard,
    holds_settings,
    is_loaded_by_tools,
)
from orchestrator.environments.shell.workspace import as_patterns, installed_modules, take_snapshot
from orchestrator.sandbox.base import (
    PYTHON,
    Sandbox,
    SandboxFileError,
    StdlibSource,
    standalone_source,
)
from orchestrator.sandbox.trees import (
    TRANSFER_DEADLINE_S,
    Entry,
    Listed,
    Listing,
    Tree,
    is_inner_path,
    list_tree,
    parents,
    read_listed,
    write_tree,
)

RESERVED = [TESTS, VERIFIER_LOGS]
MAX_SETTINGS_BYTES = 2**20
COMMENT = re.compile(r"(?m)^\s*#.*")
IMPORT_PATH_OR_TEST = re.compile(r"sys\.path\.\w+\(.*|[\w./-]*test[\w./-]*\.py\b")
COPIES_TESTS = re.compile(r"\b(cp|mv|ln|rsync|install|tar)\b.*(/tests\b|TEST_DIR)")
NAMED_MODULE = re.compile(r"(?<![\w./-])[\w./-]{1,200}\.py\b")

OpenSandbox = Callable[[], AbstractAsyncContextManager[Sandbox]]


@dataclass(frozen=True)
class Baseline:
    """A sandbox as it was before the model's first command."""

    workdir: str
    roots: list[str]
    """The file systems that can be written to."""
    since: int
    programs: list[str]
    filled: list[str]
    """The reserved folders in which the image has files."""
    editable: list[str]
    guard: Guard | None
    """None if the working folder is one of the system's."""


async def take_baseline(
    sandbox: Sandbox, plan: SandboxPlan, instruction: str, tests: Tree, editable: Sequence[str]
) -> Baseline:
    workdir, since, programs, filled = await call(sandbox, "start", RESERVED)
    absolute = [posixpath.join(workdir, each) for each in as_patterns(editable)]
    guard = None
    if not SYSTEM_FOLDER.fullmatch(workdir):
        snapshot = await take_snapshot(sandbox, workdir)
        # A task may ask for a new module whose name is that of a test, or of another module.
        named = (posixpath.join(workdir, each) for each in NAMED_MODULE.findall(instruction))
        inner = (posixpath.relpath(path, workdir) for path in named)
        asked = [p for p in inner if p not in snapshot.listing and not is_loaded_by_tools(p)]
        # If test.sh copies its tests here, the model's must not be in their way or beside them.
        commands, names = list(_commands(tests)), map(posixpath.basename, tests)
        modules = list(filter(TEST_MODULE.fullmatch, names))
        copied = modules if any(map(COPIES_TESTS.search, commands)) else ()
        guard = Guard(
            snapshot,
            verifier_files={f".verifier/{name}": Entry("file") for name in copied},
            commands=commands,
            protected=[f"**/{name}" for name in copied],
            installed=await installed_modules(sandbox),
            root=workdir,
            editable=[*asked, *(each.removeprefix(f"{workdir}/") for each in absolute)],
        )
    roots = [*plan.spec.folders, "/tmp"] if plan.layout else ["/"]
    return Baseline(workdir, roots, since, programs, filled, absolute, guard)


def _commands(tests: Tree) -> Iterable[str]:
    """The parts of the tests that show what they run and import in the working folder."""
    for path, entry in tests.items():
        if path.endswith(".sh"):
            yield COMMENT.sub("", entry.content.decode(errors="replace"))
        elif path.endswith(".py"):
            yield from IMPORT_PATH_OR_TEST.findall(entry.content.decode(errors="replace"))


class Changes(NamedTuple):
    undone: list[str]
    code: list[str]
    """The Python files that the model wrote."""


async def undo(sandbox: Sandbox, baseline: Baseline, open_untouched: OpenSandbox) -> Changes:
    """Raises `SandboxFileError` if the model has left the sandbox so that it cannot."""
    guard, workdir = baseline.guard, baseline.workdir
    planted, code = await call(
        sandbox,
        "planted",
        baseline.roots,
        baseline.since,
        baseline.programs,
        workdir if guard else None,
        RESERVED,
        baseline.editable,
    )
    rejected, corrected = await _review(sandbox, guard, workdir) if guard else ([], {})
    paths = {*planted, *(f"{workdir}/{path}" for path in rejected)}
    paths = {path for path in paths if paths.isdisjoint(parents(path))}
    await call(sandbox, "remove", sorted(paths), RESERVED)
    # Most are new files in the working folder, which take no second sandbox to put back.
    new = {f"{workdir}/{path}" for path in rejected if guard and path not in guard.snapshot.listing}
    if given := [*(paths - new), *baseline.filled]:
        async with open_untouched() as untouched:
            originals = await read_paths(untouched, given)
        await write_tree(sandbox, originals, "/")
    if corrected:
        await write_tree(sandbox, corrected, workdir)
    undone = sorted(paths | {f"{workdir}/{path}" for path in corrected})
    return Changes(undone, [path for path in code if paths.isdisjoint([path, *parents(path)])])


async def _review(sandbox: Sandbox, guard: Guard, workdir: str) -> tuple[list[str], Tree]:
    """The changes in the working folder that the guard rejects, and the files of settings without
    what it rejects in them."""
    before, now = guard.snapshot.listing, await list_tree(sandbox, workdir, entered=())
    changed = {path for path in before.keys() | now.keys() if before.get(path) != now.get(path)}
    # The guard does not look into a repository's history or a virtual environment, which a task may
    # well be about. But a package or a folder of tests must not pass for one.
    caches = {p for p in changed if "cache" in (_kind(before, p), _kind(now, p))}
    modules = {*TOOL_MODULES, *guard.installed}
    rejected = {
        p for p in caches if _kind(before, p) == "folder" or p.rpartition("/")[2] in modules
    }
    changed = {path for path in changed if caches.isdisjoint([path, *parents(path)])}
    # Unlike in a copy of the folder, a link may lead out of it, and a FIFO can stay.
    plain = {
        path: each._replace(kind="file")
        for path, each in now.items()
        if each.kind not in ("folder", "cache") and path.rpartition("/")[2] not in modules
    }
    allowed = guard.allowed(changed, {**now, **plain}) if changed else set()
    settings = {path: now[path] for path in allowed & now.keys() if holds_settings(path)}
    readable = {
        path: each
        for path, each in settings.items()
        if each.kind == "file" and each.size <= MAX_SETTINGS_BYTES
    }
    rejected |= (changed - allowed) | (settings.keys() - readable.keys())
    corrected: dict[str, Entry] = {}
    for path, entry in (await read_listed(sandbox, readable, workdir)).items():
        if (reviewed := guard.reviewed(path, entry)) is None:
            rejected.add(path)
        elif reviewed != entry:
            corrected[path] = reviewed
    return sorted(rejected), corrected


def _kind(listing: Listing, path: str) -> str | None:
    return listing[path].kind if path in listing else None


async def read_paths(
    sandbox: Sandbox, paths: Sequence[str], is_wanted: Callable[[str], bool] = bool
) -> dict[str, Entry]:
    """Those that exist, and all below them, as a tree from the root."""
    described = await call(sandbox, "describe", paths)
    listing = {
        path: Listed(*each)
        for path, each in sorted(described.items())
        if is_inner_path(path) and is_wanted(path)
    }
    return await read_listed(sandbox, listing, "/")


async def call(sandbox: Sandbox, *request: object) -> Any:
    """Calls a function of `undo_guest` in the sandbox."""
    command = [PYTHON, "-c", _guest_source()]
    result = await sandbox.exec(command, TRANSFER_DEADLINE_S, json.dumps(request).encode())
    if has_failed(result) or result.is_truncated:
        raise SandboxFileError(f"looking through its files {describe_execution(result)}")
    return json.loads(result.stdout)


@cache
def _guest_source() -> StdlibSource:
    # The working folder may hold a `json.py` of its own.
    without_working_folder = "import sys; sys.path[:] = filter(None, sys.path)\n"
    return StdlibSource(without_working_folder + standalone_source(undo_guest.__name__))
