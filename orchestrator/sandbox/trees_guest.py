"""The half of `trees.py` that runs inside a sandbox, with only the standard library of 3.10.

Its input is a request, which names a function and its arguments, and then any files' contents.
It avoids `json`, `re` and `hashlib`, whose imports would take longer than most of its work.
Paths are handled as bytes, since an image's locale may be any.
"""

import marshal
import os
import stat
import sys
from _blake2 import blake2b

TYPE_CHECKING = False  # spares importing `typing`
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from typing import Any

MAX_DEPTH = 64
BATCH_BYTES = 8 * 2**20  # fits in one output stream
DIGEST_BYTES = 16
MORE = b"more"
CACHE_NAMES = {
    ".git", ".hg", ".svn", "__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".tox",
    ".nox", ".hypothesis", ".cache", ".local", ".npm", "node_modules", "site-packages",
    "dist-packages", "__pypackages__",
}  # fmt: skip
CACHE_MARKERS = (b"pyvenv.cfg", b"CACHEDIR.TAG")


def is_cache_name(name: str) -> bool:
    # A sandbox's TMPDIR may be its working folder, where pytest then keeps its temporary files.
    return name in CACHE_NAMES or name.startswith("pytest-of-")


def matches(path: str, patterns: "Sequence[str]") -> bool:
    """Matches as a shell does, with `**` for any folders. A pattern is also tried as it is, for
    paths such as `app/[id].js`."""
    parts = path.split("/")
    return path in patterns or any(_matches(parts, each.split("/")) for each in patterns)


def reaches_into(folder: str, patterns: "Sequence[str]") -> bool:
    """Whether a pattern leads to this folder other than by `**`."""
    parts = folder.split("/")
    starts = (pattern.split("/")[: len(parts)] for pattern in patterns)
    return any("**" not in start and _matches(parts, start) for start in starts)


def _matches(parts: list[str], pattern: list[str]) -> bool:
    if not parts or not pattern:
        return not parts and not pattern
    is_hidden = parts[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        is_below = not is_hidden and (
            len(parts) == len(pattern) == 1 or _matches(parts[1:], pattern)
        )
        return is_below or _matches(parts, pattern[1:])
    return not is_hidden and _fits(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _fits(name: str, pattern: str) -> bool:
    if "*" not in pattern and "?" not in pattern and "[" not in pattern:
        return name == pattern
    from fnmatch import fnmatchcase

    return fnmatchcase(name, pattern)


def encoded(path: str) -> bytes:
    return path.encode("utf-8", "surrogateescape")


def decoded(path: bytes) -> str:
    return path.decode("utf-8", "surrogateescape")


def list_folder(
    folder: str, start: int, hashed: list[str] | None, entered: list[str] | None
) -> None:
    """Prints the entries from number `start` on, and then `MORE` if they did not all fit.

    An entry is its path, kind, mode, size and digest, each followed by a NUL."""
    if not os.path.lexists(encoded(folder)):
        return
    os.chdir(encoded(folder))
    found = dict(_walk("", sorted(os.listdir(b".")), entered))
    for path in hashed or ():  # a path that is named may lie behind a link to a folder
        if path not in found and os.path.isfile(encoded(path)):
            found[path] = _kind(os.lstat(encoded(path)).st_mode)
    room = BATCH_BYTES
    for path, kind in list(found.items())[start:]:
        if room < 0:
            sys.stdout.buffer.write(MORE)
            return
        try:
            fields = _described(path, kind, hashed is None or matches(path, hashed))
        except OSError:
            fields = [path, "unreadable", 0, 0, ""]
        room -= sys.stdout.buffer.write(encoded("".join(f"{each}\0" for each in fields)))


def _walk(
    prefix: str, names: list[bytes], entered: list[str] | None
) -> "Iterator[tuple[str, str]]":
    for name in map(decoded, names):
        path, inside = prefix + name, []
        try:
            if (kind := _kind(os.lstat(encoded(path)).st_mode)) == "folder":
                inside = sorted(os.listdir(encoded(path)))
        except OSError:
            kind = "unreadable"
        if kind == "folder" and entered is not None and not reaches_into(path, entered):
            is_cache = is_cache_name(name) or any(marker in inside for marker in CACHE_MARKERS)
            kind = "cache" if is_cache else kind
        if kind == "folder" and inside and path.count("/") + 1 >= MAX_DEPTH:
            kind = "too deep"
        yield path, kind
        if kind == "folder":
            yield from _walk(f"{path}/", inside, entered)


def _kind(mode: int) -> str:
    kinds = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
    return kinds.get(stat.S_IFMT(mode), "special")


def _described(path: str, kind: str, is_hashed: bool) -> list[str | int]:
    if kind == "link":
        return [path, kind, 0o777, 0, decoded(os.readlink(encoded(path)))]
    status = os.lstat(encoded(path))
    if kind != "file":
        return [path, kind, status.st_mode & 0o777, 0, ""]
    digest = blake2b(digest_size=DIGEST_BYTES)
    if is_hashed:
        with open(encoded(path), "rb", buffering=0) as file:
            while chunk := file.read(2**18):
                digest.update(chunk)
    return [path, kind, status.st_mode & 0o777, status.st_size, digest.hexdigest() * is_hashed]


def read_pieces(folder: str, pieces: list[tuple[str, int, int]]) -> None:
    os.chdir(encoded(folder))
    for path, offset, length in pieces:
        with open(encoded(path), "rb") as file:
            file.seek(offset)
            sys.stdout.buffer.write(file.read(length))


def write_steps(folder: str, steps: "list[list[Any]]") -> None:
    """Each step is an action, a path, and the action's other arguments."""
    os.umask(0)
    _make_folders(encoded(folder))
    os.chdir(encoded(folder))
    for action, path, *arguments in steps:
        try:
            ACTIONS[action](encoded(path), *arguments)
        except OSError as error:
            sys.exit(f"{path}: {error.strerror}")


def _make_folders(path: bytes, mode: int = 0o755) -> None:
    if path and not os.path.isdir(path):
        _make_folders(os.path.dirname(path))
        os.mkdir(path, mode | 0o700)


def _make_room(path: bytes) -> None:
    _make_folders(os.path.dirname(path))
    if os.path.isdir(path) and not os.path.islink(path):
        from shutil import rmtree  # slow to import, and seldom needed

        rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _delete(path: bytes) -> None:
    """A folder stays if anything is left in it."""
    if os.path.isdir(path) and not os.path.islink(path):
        if not os.listdir(path):
            os.rmdir(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _write(path: bytes, mode: int, offset: int, length: int) -> None:
    if not offset:
        _make_room(path)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, mode), "wb") as file:
        file.write(sys.stdin.buffer.read(length))


def _link(path: bytes, target: str) -> None:
    _make_room(path)
    os.symlink(encoded(target), path)


def _set_mode(path: bytes, mode: int) -> None:
    status = os.lstat(path)
    is_ours = os.geteuid() in (0, status.st_uid)
    if is_ours and status.st_mode & 0o777 != mode and not stat.S_ISLNK(status.st_mode):
        os.chmod(path, mode)


ACTIONS: "dict[str, Any]" = {
    "delete": _delete,
    "folder": _make_folders,
    "file": _write,
    "link": _link,
    "mode": _set_mode,
}

if __name__ == "__main__":
    function, *given = marshal.loads(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))
    try:
        globals()[function](*given)
    except OSError as failure:
        sys.exit(f"{os.fsdecode(failure.filename or '.')}: {failure.strerror}")
