"""The half of `undo.py` that runs inside a sandbox, with only the standard library of 3.10.

Its input is JSON that names a function and its arguments, and its output is the result as JSON.
"""

import json
import os
import re
import stat
import sys
import time
from contextlib import suppress
from fnmatch import fnmatchcase

TYPE_CHECKING = False  # spares importing `typing`
if TYPE_CHECKING:
    from collections.abc import Iterator

FILE_CLOCK = 5  # CLOCK_REALTIME_COARSE, from which files get their times
PROGRAM = re.compile(r"(ba|da)?sh|env|cat|tee|grep|python[\d.]*|py\.?test[\d.-]*|uvx?")
"""What the usual test.sh runs on its way to a reward."""
LOADED = re.compile(
    r"""(?x) .*?/ (conftest|sitecustomize|usercustomize) (\.pyc? | (\.[^/]*)?\.so | (?=/))
    | .*/ \.?pytest\.(ini|toml)$ | .*/\.local/bin/(env|uvx?)$
    | /(pyproject\.toml|tox\.ini|setup\.cfg|__init__\.py|etc/ld\.so\.preload)$"""
)
PYTEST = re.compile(r".*?/(_?pytest|pluggy|iniconfig)(\.pyc?$|(\.[^/]*)?\.so$|(-[^/]*-info)?(?=/))")
MODULE = re.compile(r"(.*?)/(\w+)(?:/__init__)?(?:\.pyc?|(?:\.[^/]*)?\.so)")
INSTALLED = re.compile(r"/(site|dist)-packages/")
UV_CACHE = re.compile(r".*?/\.cache/uv(?=/)")
"""uv does not notice a file that is missing from this, so it goes as a whole."""


def start(reserved: list[str]) -> "tuple[str, int, list[str], list[str]]":
    """The working folder, the time from which a file counts as changed, the programs that the image
    has, and those of the `reserved` folders that it has filled."""
    began = time.time_ns()
    while (since := time.clock_gettime_ns(FILE_CLOCK)) <= began:
        time.sleep(0.002)
    names = {name for folder in _program_folders() for name in _names(folder)}
    programs = sorted(filter(PROGRAM.fullmatch, names))
    return os.getcwd(), since, programs, list(filter(_names, reserved))


def planted(
    roots: list[str],
    since: int,
    programs: list[str],
    workdir: str | None,
    reserved: list[str],
    editable: list[str],
) -> "tuple[list[str], list[str]]":
    """What has been put where a verifier would load it, and all the Python that has changed. No
    command can turn back a file's ctime.

    It also deletes compiled code, which Python would take for its source."""
    finder, found, code = _Finder(programs, workdir, reserved), set(), []
    if workdir:
        _open_up(workdir)  # for a test.sh that copies its tests there
    for entry in (entry for root in roots for entry in _walk(root)):
        path = entry.path
        with suppress(OSError):
            is_compiled = path.endswith(".pyc") and "/__pycache__/" in path
            unit = path if is_compiled else finder.suspect(entry)
            if not (unit or path.endswith(".py")) or os.lstat(path).st_ctime_ns < since:
                continue
            if path.endswith(".py"):
                code.append(path)
            if is_compiled:
                _remove(path)
            elif not unit:
                continue
            elif finder.confirms(entry) and not any(fnmatchcase(path, e) for e in editable):
                found.add(cache[0] if (cache := UV_CACHE.match(unit)) else unit)
    return sorted(found), code


class _Finder:
    def __init__(self, programs: list[str], workdir: str | None, reserved: list[str]) -> None:
        self._programs, self._program_folders = programs, _program_folders()
        self._import_folders = [*self._program_folders, workdir or "/"]
        self._workdir = f"{workdir}/"
        self._reserved = tuple(f"{each}/" for each in reserved)

    def suspect(self, entry: "os.DirEntry[str]") -> str | None:
        """The file or the package that has to go if this entry has changed. Most of an image is
        passed over by its name alone."""
        path, name = entry.path, entry.name
        is_installed, is_link = INSTALLED.search(path), entry.is_symlink()
        is_in_workdir = path.startswith(self._workdir) and not is_installed
        as_package = path + "/" * (is_link and "." not in name)
        if found := LOADED.match(as_package) or (not is_in_workdir and PYTEST.match(as_package)):
            return found[0]
        if name in self._programs and os.path.dirname(path) in self._program_folders:
            return path
        # Python looks for modules beside the script that it runs, and in the working folder.
        if (module := MODULE.fullmatch(path)) and not is_in_workdir:
            folder, stem = module[1] or "/", module[2]
            if stem in sys.stdlib_module_names and folder in self._import_folders:
                return path
        if is_link and f"{os.path.realpath(path)}/".startswith(self._reserved):
            return path
        return (
            path if name == "entry_points.txt" or (is_installed and path[-4:] == ".pth") else None
        )

    def confirms(self, entry: "os.DirEntry[str]") -> bool:
        """Whether a suspect's content, where that matters, is also against it."""
        if entry.name != "entry_points.txt" and not entry.name.endswith(".pth"):
            return True
        if not entry.is_file(follow_symlinks=False) or not os.access(entry.path, os.R_OK):
            return True
        with open(entry.path, errors="replace") as file:
            text = file.read(2**20)
        if len(text) == 2**20:
            return "\0" not in text  # PyTorch's weights have this suffix too
        if entry.name == "entry_points.txt":
            return "pytest11" in text
        folders = (f"{os.path.normpath(line)}/" for line in text.splitlines() if line.strip())
        return not all(folder.startswith(self._workdir) for folder in folders)


def _program_folders() -> list[str]:
    folders = os.environ.get("PATH", "").split(":")
    return sorted({os.path.realpath(each) for each in folders if each.startswith("/")})


def _names(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def _walk(root: str) -> "Iterator[os.DirEntry[str]]":
    """All but the folders, on the file system of `root`. A folder that cannot be listed can still
    be imported from, so it is opened."""
    pending = [root] if os.path.isdir(root) else []
    while pending:
        with suppress(OSError):
            if os.stat(folder := pending.pop()).st_dev == os.stat(root).st_dev:
                _open_up(folder, os.R_OK | os.X_OK)
                for entry in list(os.scandir(folder)):
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
                    else:
                        yield entry


def _open_up(folder: str, access: int = os.R_OK | os.W_OK | os.X_OK) -> None:
    if not os.access(folder, access):
        with suppress(OSError):
            os.chmod(folder, os.stat(folder).st_mode | stat.S_IRWXU)


def remove(paths: list[str], emptied: list[str]) -> None:
    """Afterwards each of `emptied` is an empty folder that anyone can write in."""
    for path in paths:
        _remove(path)
    for path in emptied:
        parent = os.path.dirname(path)
        for folder in (parent, path):
            if os.path.islink(folder) or not os.path.isdir(folder):
                _remove(folder)
                os.mkdir(folder)
            if folder != "/":
                with suppress(PermissionError):
                    os.chmod(folder, 0o777)
        for name in os.listdir(path):
            _remove(f"{path}/{name}")


def _remove(path: str) -> None:
    if not os.path.lexists(path):
        return
    _open_up(os.path.dirname(path))
    if os.path.islink(path) or not os.path.isdir(path):
        os.unlink(path)
        return
    _open_up(path)
    for name in os.listdir(path):
        _remove(f"{path}/{name}")
    if not os.path.ismount(path):
        os.rmdir(path)


def describe(paths: list[str]) -> "dict[str, tuple[str, int, int, str]]":
    """What `trees.list_tree` would say, from the root, of these paths and all below them."""
    listing, pending = {}, list(map(os.path.abspath, paths))
    while pending:
        if not os.path.lexists(path := pending.pop()):
            continue
        status, name = os.lstat(path), path.lstrip("/")
        if stat.S_ISLNK(status.st_mode):
            listing[name] = "link", 0o777, 0, os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            listing[name] = "file", status.st_mode & 0o777, status.st_size, ""
        elif stat.S_ISDIR(status.st_mode):
            listing[name] = "folder", status.st_mode & 0o777, 0, ""
            pending += [os.path.join(path, each) for each in os.listdir(path)]
    return listing


if __name__ == "__main__":
    function, *given = json.loads(sys.stdin.buffer.read())
    try:
        print(json.dumps(globals()[function](*given)))
    except OSError as failure:
        sys.exit(f"{failure.filename}: {failure.strerror}")
    except RecursionError:
        sys.exit("the folders are nested too deeply")
