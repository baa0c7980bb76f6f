"""Finds what an episode has changed in its sandbox, and puts that into the verifier's."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from posixpath import basename, normpath

from orchestrator.environments.shell.commands import run_command
from orchestrator.environments.shell.guard import Guard, Snapshot, holds_settings
from orchestrator.environments.shell.tasks import is_pattern
from orchestrator.errors import GraderError, InputError, did_you_mean_file
from orchestrator.records import Grade
from orchestrator.redaction import redact
from orchestrator.sandbox.base import FILE_DEADLINE_S, Sandbox, SandboxFileError
from orchestrator.sandbox.spec import SandboxSpec
from orchestrator.sandbox.trees import (
    MOVABLE_KINDS,
    Entry,
    Listing,
    Tree,
    list_tree,
    parents,
    printable,
    read_listed,
    write_tree,
)
from orchestrator.sandbox.trees_guest import is_cache_name, matches

MAX_CHANGES = 20_000
LEFT_OUT = "left out of the outputs"
LIST_MODULES = """
for python in python python3; do "$python" -c '
import sys; sys.path[:] = filter(None, sys.path)
import pkgutil; print(" ".join([m[1] for m in pkgutil.iter_modules()]))' && break; done
"""


def load_files(paths: Sequence[str]) -> dict[str, Entry]:
    """The config's files, by their names."""
    files = {}
    for path in map(Path, paths):
        try:
            files[path.name] = Entry("file", path.read_bytes())
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}{did_you_mean_file(path)}") from None
    return with_runnable_scripts(files)


def tree_of_texts(texts: Mapping[str, str]) -> dict[str, Entry]:
    files = {normpath(path): Entry("file", text.encode()) for path, text in texts.items()}
    return with_runnable_scripts(files)


def with_runnable_scripts(tree: Tree) -> dict[str, Entry]:
    return {
        path: replace(each, mode=each.mode | 0o111) if each.content.startswith(b"#!") else each
        for path, each in tree.items()
    }


def as_patterns(written: Iterable[str]) -> list[str]:
    """A path may name a folder, which stands for every file below it."""
    plain = list(map(normpath, written))
    return plain + [f"{path}/**" for path in plain if not is_pattern(path)]


async def put_task_files(sandbox: Sandbox, tree: Tree, deleted: Iterable[str] = ()) -> None:
    """The model is not to blame if these do not fit."""
    try:
        await write_tree(sandbox, tree, deleted=deleted)
    except SandboxFileError as error:
        raise GraderError(f"{error}; if the files do not fit, raise sandbox.disk_mb") from None


async def installed_modules(sandbox: Sandbox) -> frozenset[str]:
    """The top-level modules of the Python on its PATH, if it has one."""
    result = await run_command(sandbox, LIST_MODULES, FILE_DEADLINE_S)
    return frozenset(result.stdout.decode(errors="replace").split())


async def take_snapshot(sandbox: Sandbox, folder: str = ".") -> Snapshot:
    """For a folder whose files the host does not know, since they came with the image."""
    listing = await list_tree(sandbox, folder, entered=())
    settings = {path: each for path, each in listing.items() if holds_settings(path)}
    return snapshot_of(listing, await read_listed(sandbox, settings, folder))


async def state_after_setup(
    sandbox: Sandbox, given: Tree, before: Listing, max_bytes: int, needed: Sequence[str] | None
) -> tuple[Tree, Listing]:
    """The files after a trusted command. Of those that it changed, only the `needed` are read."""
    now = await list_tree(sandbox, hashed=needed)
    changed = {path: each for path, each in now.items() if each != before.get(path)}
    kept = {path: entry for path, entry in given.items() if path in now and path not in changed}
    if needed is not None:
        changed = {path: each for path, each in changed.items() if matches(path, needed)}
    return kept | await read_listed(sandbox, changed, max_bytes=max_bytes), now


def snapshot_of(listing: Listing, tree: Tree) -> Snapshot:
    settings = {path: each.content for path, each in tree.items() if holds_settings(path)}
    return Snapshot(listing, settings)


@dataclass(frozen=True)
class Changes:
    written: Tree = field(default_factory=dict)
    deleted: Collection[str] = ()
    left_out: Sequence[str] = ()
    """Changes that could have stood in for the tests or their verdict, or cannot be copied."""
    unlisted: Sequence[str] = ()
    """New files that `outputs` does not cover."""
    caches: Sequence[str] = ()
    """The names of the new folders that were not looked into."""

    def annotate(self, grade: Grade) -> Grade:
        """Adds to the detail what the verifier did not get."""
        notes = {LEFT_OUT: self.left_out}
        if grade.reward != 1:
            notes["new files that `outputs` does not list"] = self.unlisted
            notes["caches that were not passed on"] = self.caches
        parts = (f"; {what}: {_names(paths)}" for what, paths in notes.items() if paths)
        return replace(grade, detail=grade.detail + "".join(parts))


def _names(paths: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(f"{redact(printable(path)):.100}" for path in paths[:most])
    return shown + f" and {len(paths) - most:,} more" * (len(paths) > most)


async def collect_changes(
    sandbox: Sandbox,
    guard: Guard,
    max_bytes: int,
    folder: str = ".",
    outputs: Sequence[str] | None = None,
) -> Changes:
    """What differs from the guard's snapshot. With `outputs`, only what matches those patterns.

    Raises `SandboxFileError` at a limit, or if a path in `outputs` is neither a regular file nor a
    folder with something in it."""
    before = guard.snapshot.listing
    now = await list_tree(sandbox, folder, outputs, [*guard.editable, *(outputs or ())])
    caches = {path for path, each in now.items() if each.kind == "cache"}
    changed, unlisted = _differences(before, now) - caches, list[str]()
    if outputs is not None:
        _check_named_outputs(now, outputs)
        listed = {path for path in changed if matches(path, outputs)}
        above = {each for path in listed & now.keys() for each in parents(path)}
        listed |= {path for path in above & changed & now.keys() if now[path].kind == "folder"}
        unlisted = sorted(
            path for path in changed - listed - before.keys() if now[path].kind != "folder"
        )
        changed = listed
    if len(changed) > MAX_CHANGES:
        raise SandboxFileError(f"{len(changed):,} files have changed; the limit is {MAX_CHANGES:,}")
    movable = {path for path in changed if path not in now or now[path].kind in MOVABLE_KINDS}
    allowed = guard.allowed(movable, now) if movable else set()
    to_read = {path: each for path, each in now.items() if path in allowed}
    read = await read_listed(sandbox, to_read, folder, max_bytes)
    written = {path: kept for path, each in read.items() if (kept := guard.reviewed(path, each))}
    deleted = (allowed - now.keys()) | {
        path for path in written if path in before and before[path].kind != now[path].kind
    }
    left_out = (changed - allowed) | {path for path in read if written.get(path) != read[path]}
    return Changes(
        written if outputs is None else with_runnable_scripts(written),
        deleted,
        sorted(path for path in left_out if _is_worth_naming(path, before, now)),
        unlisted,
        sorted({basename(path) for path in caches - before.keys()}) if outputs is None else (),
    )


def _differences(before: Listing, now: Listing) -> set[str]:
    unseen = {
        path for path, each in now.items() if each.kind in ("cache", "unreadable", "too deep")
    }
    gone = {path for path in before.keys() - now.keys() if unseen.isdisjoint(parents(path))}
    return gone | {path for path, each in now.items() if each != before.get(path)}


def _is_worth_naming(path: str, before: Listing, now: Listing) -> bool:
    is_folder = (now.get(path) or before[path]).kind == "folder"
    return not is_folder and not any(is_cache_name(basename(each)) for each in parents(path))


def _check_named_outputs(now: Listing, outputs: Sequence[str]) -> None:
    filled = {above for path in now for above in parents(path)}
    for path in filter(now.__contains__, outputs):
        if (kind := now[path].kind) == "unreadable":
            raise SandboxFileError(f"{path}: cannot be read")
        if kind != "file" and (kind != "folder" or path not in filled):
            raise SandboxFileError(f"{path}: is not a regular file")


@dataclass(frozen=True)
class Submission:
    """All that the verifier's sandbox holds."""

    spec: SandboxSpec
    task_files: Tree
    """As they were before the model's first command."""
    verifier_files: Changes
    changes: Changes

    async def put(self, sandbox: Sandbox) -> None:
        """Raises `SandboxFileError` only if it is the episode's changes that do not fit."""
        await put_task_files(sandbox, self.task_files)
        await put_task_files(sandbox, self.verifier_files.written, self.verifier_files.deleted)
        await write_tree(sandbox, self.changes.written, deleted=self.changes.deleted)

    def without_changes(self) -> "Submission":
        return replace(self, changes=Changes())
