"""Reads rows from JSON Lines."""

import json
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.text_files import open_text

MAX_LINE_CHARACTERS = 16_000_000
MAX_NESTING = 64
OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".gz", ".xlsx")
ONE_PER_LINE = "write one JSON object per line"


def read_rows(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Each row with its place, as `file:line`. Blank lines are skipped."""
    if path.suffix.lower() in OTHER_FORMATS:
        raise InputError(f"{path}: only JSON Lines can be read; {ONE_PER_LINE}")
    rows = []
    with open_text(path) as file:
        lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
        for number, line in enumerate(lines, start=1):
            if line.strip():
                origin = f"{path}:{number}"
                rows.append((origin, _parse(line, origin)))
    if not rows:
        raise InputError(f"{path}: the file has no rows")
    return rows


def _parse(line: str, origin: str) -> dict[str, Any]:
    if len(line) > MAX_LINE_CHARACTERS:
        raise InputError(f"{origin}: a row may have at most {MAX_LINE_CHARACTERS:,} characters")
    if line.lstrip().startswith("["):
        raise InputError(f"{origin}: this is a JSON array; {ONE_PER_LINE} (jq -c '.[]' does that)")
    too_deep = f"{origin}: a row may nest at most {MAX_NESTING} levels deep"
    try:
        row = json.loads(line)
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        reason = str(error).partition(": line ")[0]
        raise InputError(f"{origin}: not valid JSON ({reason}); {ONE_PER_LINE}") from None
    if not isinstance(row, dict):
        raise InputError(f"{origin}: not a JSON object; {ONE_PER_LINE}")
    if line.count("{") + line.count("[") > MAX_NESTING and _nests_beyond(row, MAX_NESTING):
        raise InputError(too_deep)
    return row


def _nests_beyond(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_nests_beyond(item, levels - 1) for item in items)
