"""The files beside a user's Python file that it imports, found without running it."""

import ast
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MAX_FILES = 200


def with_local_imports(file: Path) -> list[Path]:
    found = [file]
    for each in found:
        imported = (path for path in _imported_files(each, file.parent) if path not in found)
        found += list(dict.fromkeys(imported))[: MAX_FILES - len(found)]
    return found


def _imported_files(file: Path, root: Path) -> Iterator[Path]:
    # Whatever is wrong with the file, validation says.
    with suppress(OSError, SyntaxError, ValueError, RecursionError, MemoryError, IndexError):
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes() if file.is_file() else b"")
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _files_of(alias.name, root)
            elif isinstance(node, ast.ImportFrom):
                folder = file.parents[node.level - 1] if node.level else root
                for alias in node.names:
                    yield from _files_of(f"{node.module or ''}.{alias.name}", folder)


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    """With those of the packages above it."""
    for name in filter(None, module.split(".")):
        folder /= name
        yield from filter(Path.is_file, (folder / "__init__.py", folder.with_suffix(".py")))
