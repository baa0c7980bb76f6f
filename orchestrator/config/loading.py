"""Reads a config: the file, those that it extends, and `--set` on top."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from orchestrator.config.faults import explain
from orchestrator.config.overrides import assign, parse_override
from orchestrator.config.run import Config, GradingConfig
from orchestrator.config.section import Sourced
from orchestrator.errors import InputError
from orchestrator.text_files import open_text

MAX_CHARACTERS = 1_000_000
MAX_NESTING = 32
MAX_EXTENDS = 16

Schema = TypeVar("Schema", bound=GradingConfig)


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    return load_as(Config, path, overrides)


def load_as(schema: type[Schema], path: Path, overrides: Sequence[str] = ()) -> Schema:
    document = {"name": path.stem, **_read_with_bases(path, ())}
    inherited = _spelled_out_preset(document)
    for override in overrides:
        parts, value = parse_override(override)
        assign(document, parts, _sourced(value, Path.cwd(), "--set", len(parts)))
    _refuse_relabelling(inherited, document, path)
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        faults = explain(error, document, schema)
        raise InputError("\n".join(f"{path}: {fault}" for fault in faults)) from None


def _read_with_bases(path: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    chain = (*extended_by, path)
    if any(path.resolve() == earlier.resolve() for earlier in extended_by):
        raise InputError(f"`extends` goes in a circle: {' -> '.join(map(str, chain))}")
    if len(chain) > MAX_EXTENDS:
        raise InputError(f"{chain[0]}: `extends` chains more than {MAX_EXTENDS} files")
    document = _read(path)
    if "extends" not in document:
        return document
    base = document.pop("extends")
    if not isinstance(base, str):
        raise InputError(f"{path}: extends: must be the path of one file")
    if not (path.parent / base).is_file():
        raise InputError(f"{path}: extends: there is no file {path.parent / base}")
    extended = _read_with_bases(path.parent / base, chain)
    merged = dict(_merge(extended, document))
    _refuse_relabelling(_spelled_out_preset(extended), merged, path)
    return merged


def _spelled_out_preset(document: dict[str, Any]) -> tuple[Any, ...] | None:
    """The algorithm's name and parts, if all are given, as in a run's own config."""
    algorithm, keys = (
        document.get("algorithm"),
        ("name", "advantage", "loss", "ratio", "aggregation"),
    )
    if isinstance(algorithm, dict) and all(key in algorithm for key in keys):
        return tuple(algorithm[key] for key in keys)
    return None


def _refuse_relabelling(
    before: tuple[Any, ...] | None, document: dict[str, Any], path: Path
) -> None:
    after = _spelled_out_preset(document)
    if before and after and before[0] != after[0] and before[1:] == after[1:]:
        raise InputError(
            f"{path}: algorithm.name: every setting of {before[0]} is spelled out here, so "
            f"`{after[0]}` would change only the label; start from a config that leaves them out"
        )


def _read(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path}: a config may have at most {MAX_CHARACTERS:,} characters")
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise _too_deep(str(path)) from None
    return dict(_sourced(document, path.absolute().parent, str(path), 0))


def _sourced(value: Any, folder: Path, origin: str, depth: int) -> Any:
    if depth > MAX_NESTING:
        raise _too_deep(origin)
    if isinstance(value, dict):
        return {key: _sourced(item, folder, origin, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_sourced(item, folder, origin, depth + 1) for item in value]
    return Sourced(value, folder) if isinstance(value, str) else value


def _too_deep(origin: str) -> InputError:
    return InputError(f"{origin}: a config may nest at most {MAX_NESTING} levels deep")


def _merge(base: Any, child: Any) -> Any:
    """Tables merge key by key, unless their kinds differ. Anything else is replaced."""
    if not (isinstance(base, dict) and isinstance(child, dict)):
        return child
    if "kind" in base and child.get("kind", base["kind"]) != base["kind"]:
        return child
    return base | {key: _merge(base.get(key), value) for key, value in child.items()}
