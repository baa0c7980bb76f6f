"""Moves trees of files into and out of a sandbox, with one command for each 8 MiB.

On the host a tree is only ever in memory. What a sandbox says of its files is checked as any
untrusted input is. Paths are relative, and a name that is not UTF-8 has surrogate escapes.
"""

import marshal
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from orchestrator.errors import InputError
from orchestrator.sandbox.base import (
    PYTHON,
    Sandbox,
    SandboxFileError,
    StdlibSource,
    last_line,
    standalone_source,
)
from orchestrator.sandbox.trees_guest import (
    BATCH_BYTES,
    DIGEST_BYTES,
    MAX_DEPTH,
    MORE,
    decoded,
    encoded,
)

MAX_TREE_BYTES, MAX_ENTRIES, MAX_PATH_BYTES = 2**30, 200_000, 4096
PIECE_BYTES, MAX_PAGES = 2**20, 16
TRANSFER_DEADLINE_S = 120.0
FOLDER_MODE = 0o755
FIELDS = 5
MARSHAL_VERSION = 4  # every Python that a sandbox may have reads it
MOVABLE_KINDS = ("file", "folder", "link")
OTHER_KINDS = ("cache", "special", "unreadable", "too deep")

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Entry:
    kind: Literal["file", "folder", "link"]
    content: bytes = b""
    """For a link, its target."""
    mode: int = 0o644


class Listed(NamedTuple):
    """What a sandbox says of an entry, without its content."""

    kind: str
    """One of `MOVABLE_KINDS` or `OTHER_KINDS`."""
    mode: int
    size: int
    digest: str
    """For a link, its target."""


Tree = Mapping[str, Entry]
"""The folders above an entry need no entries of their own."""
Listing = Mapping[str, Listed]


def parents(path: str) -> Iterator[str]:
    """The folders above a path, from the nearest, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


def printable(path: str) -> str:
    """A path as text that can be saved, on one line."""
    return path if path.isprintable() else repr(encoded(path))[1:]


def is_inner_path(path: str) -> bool:
    parts = path.split("/")
    is_short = len(parts) <= MAX_DEPTH and len(encoded(path)) <= MAX_PATH_BYTES
    return is_short and "\0" not in path and {"", ".", ".."}.isdisjoint(parts)


def load_tree(folder: Path, max_bytes: int = MAX_TREE_BYTES) -> dict[str, Entry]:
    """Reads a folder of the host. Links are kept as links, and FIFOs and devices are left out."""
    tree, pending, room = dict[str, Entry](), [""], max_bytes
    try:
        while pending:
            prefix = pending.pop()
            for path in sorted((folder / prefix).iterdir()):
                name, status = prefix + decoded(os.fsencode(path.name)), path.lstat()
                mode, room = (
                    status.st_mode & 0o777,
                    room - status.st_size * stat.S_ISREG(status.st_mode),
                )
                if room < 0 or len(tree) >= MAX_ENTRIES or not is_inner_path(name):
                    raise InputError(
                        f"{folder}: is too large to copy into a sandbox; the limits are "
                        f"{max_bytes / 2**20:g} MB, {MAX_ENTRIES:,} files and {MAX_DEPTH} levels"
                    )
                if stat.S_ISLNK(status.st_mode):
                    tree[name] = Entry("link", os.readlink(os.fsencode(path)))  # noqa: PTH115
                elif stat.S_ISDIR(status.st_mode):
                    tree[name] = Entry("folder", mode=mode)
                    pending.append(f"{name}/")
                elif stat.S_ISREG(status.st_mode):
                    tree[name] = Entry("file", path.read_bytes(), mode)
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None
    return tree


def listing_of(tree: Tree) -> dict[str, Listed]:
    """What `list_tree` gives for a tree that has just been written to an empty folder."""
    implied = Listed("folder", FOLDER_MODE, 0, "")
    listing = {folder: implied for path in tree for folder in parents(path)}
    for path, entry in tree.items():
        if entry.kind == "file":
            digest = blake2b(entry.content, digest_size=DIGEST_BYTES).hexdigest()
            listing[path] = Listed("file", entry.mode, len(entry.content), digest)
        elif entry.kind == "link":
            listing[path] = Listed("link", 0o777, 0, decoded(entry.content))
        else:
            listing[path] = implied._replace(mode=entry.mode)
    return listing


async def write_tree(
    sandbox: Sandbox, tree: Tree, folder: str = ".", deleted: Iterable[str] = ()
) -> None:
    """Deletes some paths, and then adds the tree to what the folder holds.

    A deleted folder stays if anything is left in it. Links that are already there are followed to
    a folder, and never to a file."""
    steps = list(_steps(tree, deleted))
    if not steps and folder != ".":
        await _call(sandbox, "write_steps", folder, [])
    for batch in _batches(steps, lambda each: len(each[0][1]) + len(each[1])):
        contents = b"".join(content for _, content in batch)
        await _call(sandbox, "write_steps", folder, [step for step, _ in batch], contents=contents)


def _steps(tree: Tree, deleted: Iterable[str]) -> Iterator[tuple[list[Any], bytes | memoryview]]:
    for path in sorted(deleted, reverse=True):
        yield ["delete", path], b""
    last_modes = {}  # set at the end, since they may forbid writing
    for path, entry in tree.items():
        if entry.kind == "link":
            yield ["link", path, decoded(entry.content)], b""
        elif entry.kind == "folder":
            last_modes[path] = entry.mode
            yield ["folder", path, entry.mode], b""
        else:
            mode = entry.mode
            if len(entry.content) > PIECE_BYTES:
                last_modes[path], mode = mode, mode | 0o200
            for offset in range(0, len(entry.content) or 1, PIECE_BYTES):
                piece = memoryview(entry.content)[offset : offset + PIECE_BYTES]
                yield ["file", path, mode, offset, len(piece)], piece
    for path in sorted(last_modes, reverse=True):
        yield ["mode", path, last_modes[path]], b""


async def list_tree(
    sandbox: Sandbox,
    folder: str = ".",
    hashed: Sequence[str] | None = None,
    entered: Sequence[str] | None = None,
) -> dict[str, Listed]:
    """Lists a folder, without following links.

    With `hashed`, only the files that match those patterns get a digest. With `entered`, caches,
    virtual environments and `.git` are listed without their contents, unless one of those patterns
    leads into them."""
    listing: dict[str, Listed] = {}
    patterns = [None if each is None else list(map(str, each)) for each in (hashed, entered)]
    for _ in range(MAX_PAGES):
        page = await _call(sandbox, "list_folder", folder, len(listing), *patterns)
        *fields, ending = page.split(b"\0", FIELDS * MAX_ENTRIES + 1)
        if len(listing) + len(fields) / FIELDS > MAX_ENTRIES:
            break
        listing.update(_parsed(fields[n : n + FIELDS]) for n in range(0, len(fields), FIELDS))
        if ending != MORE:
            return listing
    raise SandboxFileError(f"the folder has more than {MAX_ENTRIES:,} files")


def _parsed(fields: list[bytes]) -> tuple[str, Listed]:
    with suppress(ValueError):
        path, kind, mode, size, digest = map(decoded, fields)
        if (
            kind in (*MOVABLE_KINDS, *OTHER_KINDS)
            and 0 <= int(size) < 2**63
            and is_inner_path(path)
        ):
            return path, Listed(kind, int(mode) & 0o777, int(size), digest)
    raise SandboxFileError(f"the folder's listing has an entry that is not valid: {fields!r:.100}")


async def read_listed(
    sandbox: Sandbox, listing: Listing, folder: str = ".", max_bytes: int = MAX_TREE_BYTES
) -> dict[str, Entry]:
    """Reads those entries of a listing that can be moved."""
    sizes = {path: each.size for path, each in listing.items() if each.kind == "file"}
    if (total := sum(sizes.values())) > max_bytes:
        largest = printable(max(sizes, key=sizes.__getitem__))
        raise TreeTooLargeError(
            f"the files hold {-(-total // 2**20):,} MB, and the limit is {max_bytes / 2**20:g} MB "
            f"(the largest is {largest:.200})"
        )
    pieces = [
        (path, offset, min(size - offset, PIECE_BYTES))
        for path, size in sizes.items()
        for offset in range(0, size, PIECE_BYTES)
    ]
    contents: dict[str, list[bytes]] = defaultdict(list)
    for batch in _batches(pieces, lambda piece: len(piece[0]) + piece[2]):
        data, start = await _call(sandbox, "read_pieces", folder, batch), 0
        for path, _, length in batch:
            contents[path].append(data[start : (start := start + length)])
        if start != len(data):
            raise SandboxFileError("the files changed while they were read")
    tree = {}
    for path, each in listing.items():
        if each.kind == "file":
            tree[path] = Entry("file", b"".join(contents.pop(path, ())), each.mode)
        elif each.kind == "link":
            tree[path] = Entry("link", encoded(each.digest))
        elif each.kind == "folder":
            tree[path] = Entry("folder", mode=each.mode)
    return tree


class TreeTooLargeError(SandboxFileError):
    pass


def _batches(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    batch, room = list[Item](), BATCH_BYTES
    for item in items:
        if batch and size_of(item) > room:
            yield batch
            batch, room = [], BATCH_BYTES
        batch.append(item)
        room -= size_of(item)
    if batch:
        yield batch


async def _call(sandbox: Sandbox, *request: Any, contents: bytes = b"") -> bytes:
    packed = marshal.dumps(request, MARSHAL_VERSION)
    stdin = b"".join([b"%d\n" % len(packed), packed, contents])
    result = await sandbox.exec([PYTHON, "-c", _guest_source()], TRANSFER_DEADLINE_S, stdin)
    if result.exceeded:
        raise SandboxFileError(f"copying the files reached the limit on {result.exceeded}")
    if result.exit_code or result.is_truncated:
        reason = last_line(result.stderr) or f"copying the files gave exit code {result.exit_code}"
        raise SandboxFileError(f"{reason:.300}")
    return result.stdout


@cache
def _guest_source() -> StdlibSource:
    # The working folder may hold a `json.py` of its own.
    without_working_folder = "import sys; sys.path[:] = filter(None, sys.path)\n"
    source = standalone_source("orchestrator.sandbox.trees_guest")
    return StdlibSource(without_working_folder + source)
