"""The requirements of a row, and those that may go to another service."""

import re
from pathlib import Path

from orchestrator.config.requirements_file import (
    LOGIN,
    VARIABLE,
    parse_requirements,
    read_requirements,
)
from orchestrator.errors import InputError

FILE_NAME = re.compile(r"(?!-)[^\n=<>@#]*\.(txt|in|lock|toml|ya?ml)")


def row_requirements(cell: str, folder: Path) -> str:
    """The text for a `SandboxSpec`, from a requirements file's text or from its path.

    A row may come from a stranger, so the requirements files that it names must be in `folder`.
    """
    try:
        if FILE_NAME.fullmatch(cell.strip()):
            return read_requirements(folder / cell.strip(), within=folder).text
        if _has_password(cell):
            raise ValueError(
                "holds a password, which would be saved in the run folder; set PIP_INDEX_URL"
            )
        return parse_requirements(cell, folder, within=folder).text
    except InputError as error:
        raise ValueError(str(error)) from None


def portable_requirements(text: str) -> str:
    """The text for a service that runs pip itself. Raises `ValueError` if there can be none."""
    try:
        read = parse_requirements(text, Path())
    except InputError as error:
        raise ValueError(str(error)) from None
    if local := [*read.packages, *read.searched]:
        raise ValueError(f"names {local[0]}, which is only on this machine")
    if has_secret(read.text):
        raise ValueError("holds a password or a variable, which rlrun does not send to a service")
    if read.constraints:
        raise ValueError("includes constraints with `-c`; pin the versions in the file itself")
    return read.text


def has_secret(text: str) -> bool:
    """Whether it holds a password, or a variable that may."""
    return _has_password(text) or bool(VARIABLE.search(text))


def _has_password(text: str) -> bool:
    logins = (each.partition("://")[2].rpartition("@")[0] for each in LOGIN.findall(text))
    return any(each != "git" and not VARIABLE.search(each) for each in logins)
