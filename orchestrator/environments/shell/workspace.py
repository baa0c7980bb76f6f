"""Moves a task's files into a sandbox, and collects what an episode left there."""

import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from orchestrator.environments.shell.commands import describe_execution, has_failed
from orchestrator.environments.shell.tasks import MAX_FILES, inner_path, is_pattern
from orchestrator.errors import GraderError, InputError, did_you_mean_file
from orchestrator.sandbox.base import (
    FILE_DEADLINE_S,
    Sandbox,
    SandboxFileError,
    last_line,
)
from orchestrator.sandbox.supervision import MAX_OUTPUT_BYTES

Files = Mapping[str, bytes]


def load_files(paths: Sequence[str]) -> Files:
    """The config's files, by their names."""
    files = {}
    for path in map(Path, paths):
        try:
            files[path.name] = path.read_bytes()
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}{did_you_mean_file(path)}") from None
    return files


async def put_files(sandbox: Sandbox, files: Files) -> None:
    """Writes files into a sandbox. A file that starts with `#!` is made executable."""
    for path, content in files.items():
        await sandbox.write_file(path, content)
    if programs := [f"./{path}" for path, content in files.items() if content.startswith(b"#!")]:
        run = await sandbox.exec(["chmod", "+x", *programs], FILE_DEADLINE_S)
        if run.exit_code:
            raise SandboxFileError(f"chmod: {last_line(run.stderr) or run.exit_code}")


async def put_task_files(sandbox: Sandbox, shared: Files, own: Mapping[str, str]) -> None:
    """Writes the config's files and the row's. The model is not to blame if they do not fit."""
    try:
        await put_files(sandbox, {**shared, **{path: text.encode() for path, text in own.items()}})
    except SandboxFileError as error:
        raise GraderError(f"{error}; if the files do not fit, raise sandbox.disk_mb") from None


# Collecting an episode's outputs. They are listed and read inside its sandbox, so this reaches
# nothing that the model's commands could not reach.

NOT_THERE = 3
READ_OUTPUT = (
    f'[ -e "$1" ] || [ -L "$1" ] || exit {NOT_THERE}; '
    '[ -f "$1" ] && [ ! -L "$1" ] || { echo "is not a regular file" >&2; exit 1; }; exec cat < "$1"'
)
# An image need not have `find`. With no IFS, a variable without quotes is only matched, never
# split or run. A name is also tried as it is, for paths such as `app/[id].js`.
LIST_MATCHES = r"""
IFS=
is_folder() { case $1 in .|..|*/.|*/..) false;; *) [ -d "$1" ] && [ ! -L "$1" ];; esac; }
match() {
    case $2 in
        '**') match "$1" '**/*';;
        '**/'*)
            match "$1" "${2#*/}"
            for path in "$1"*; do is_folder "$path" && match "$path/" "$2"; done;;
        */*)
            for path in "$1"${2%%/*}; do is_folder "$path" && match "$path/" "${2#*/}"; done;;
        *)
            for path in "$1"$2; do show "$path"; done;;
    esac
}
show() { [ -f "$1" ] && [ ! -L "$1" ] && printf '%s\000' "$1"; }
for pattern; do show "$pattern"; match "" "$pattern"; done
exit 0
"""
AUTO_LOADED_NAMES = {
    "conftest.py", "pytest.ini", "sitecustomize.py", "usercustomize.py", "__pycache__",
}  # fmt: skip
TOOL_MODULES = sys.stdlib_module_names | {"pytest", "_pytest", "pluggy"}


@dataclass(frozen=True)
class Outputs:
    files: Files
    left_out: Sequence[str] = ()
    """Files that match a pattern, but could have changed what the verifier does."""


async def collect_outputs(
    sandbox: Sandbox, outputs: Sequence[str], given: Collection[str], verifiers: Collection[str]
) -> Outputs:
    """Reads the outputs that exist. A folder stands for every file below it.

    `given` holds the paths of the task's files, and `verifiers` those of the verifier's. Raises
    `SandboxFileError` at a limit, or if a named output is not a regular file or a folder."""
    paths = {PurePosixPath(output) for output in outputs if not is_pattern(output)}
    patterns = [output if is_pattern(output) else f"{output}/**" for output in outputs]
    matches = await _matches(sandbox, patterns) - paths
    paths -= {folder for match in matches for folder in match.parents}
    output_filter = _OutputFilter(
        set(map(PurePosixPath, given)), set(map(PurePosixPath, verifiers))
    )
    left_out = set(filter(output_filter.rejects, matches))
    paths |= matches - left_out
    if len(paths) > MAX_FILES:
        raise SandboxFileError(f"the outputs are {len(paths):,} files; the limit is {MAX_FILES}")
    files = await _read_outputs(sandbox, sorted(map(str, paths)))
    return Outputs(files, sorted(str(path) for path in left_out if "__pycache__" not in path.parts))


async def _matches(sandbox: Sandbox, patterns: list[str]) -> set[PurePosixPath]:
    if not patterns:
        return set()
    plain = [str(PurePosixPath(pattern)) for pattern in patterns]  # without `./` and `//`
    run = await sandbox.exec(["sh", "-c", LIST_MATCHES, "sh", *plain], FILE_DEADLINE_S)
    if run.is_truncated:
        raise SandboxFileError(f"the outputs are more than {MAX_FILES} files")
    if has_failed(run):
        raise SandboxFileError(f"the search for the outputs {describe_execution(run)}")
    matches = set()
    for name in run.stdout.split(b"\0"):
        with suppress(ValueError):  # the name is not UTF-8, or is too long
            matches.add(PurePosixPath(inner_path(name.decode())))
    return matches


class _OutputFilter:
    """Rejects the files that a check would load. With a pattern, the model chooses the names."""

    def __init__(self, given: set[PurePosixPath], verifiers: set[PurePosixPath]) -> None:
        self._given, self._files = given, verifiers
        self._folders = {folder for path in verifiers for folder in path.parents}
        self._modules = set(filter(None, map(_module, verifiers)))
        self._import_folders = {PurePosixPath(), *(module.parent for module in self._modules)}

    def rejects(self, path: PurePosixPath) -> bool:
        if path in self._folders or not self._files.isdisjoint([path, *path.parents]):
            return True
        if not AUTO_LOADED_NAMES.isdisjoint(path.parts):
            return True
        module = _module(path)
        if module is None or path in self._given:
            return False
        hides_a_tool = module.parent in self._import_folders and module.name in TOOL_MODULES
        return hides_a_tool or module in self._modules


def _module(path: PurePosixPath) -> PurePosixPath | None:
    """The module or package that Python would import from this file."""
    if path.suffix not in (".py", ".pyc", ".so"):
        return None
    name = path.name.partition(".")[0]
    return path.parent if name == "__init__" else path.parent / name


async def _read_outputs(sandbox: Sandbox, paths: list[str]) -> Files:
    files, bytes_left = {}, MAX_OUTPUT_BYTES
    for path in paths:
        run = await sandbox.exec(["sh", "-c", READ_OUTPUT, "sh", path], FILE_DEADLINE_S)
        if run.exit_code == NOT_THERE:
            continue
        bytes_left -= len(run.stdout)
        if run.is_truncated or bytes_left < 0:
            raise SandboxFileError(f"{path}: the outputs exceed {MAX_OUTPUT_BYTES // 2**20} MiB")
        if run.exit_code:
            reason = last_line(run.stderr) or f"cannot be read (exit code {run.exit_code})"
            raise SandboxFileError(f"{path}: {reason:.200}")
        files[path] = run.stdout
    return files
