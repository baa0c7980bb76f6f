"""Points a config at where its files are now."""

import json
from typing import Any

from orchestrator.config.keys import join_key, leaves


def follow_moves(value: Any, moves: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: follow_moves(inner, moves) for key, inner in value.items()}
    if isinstance(value, list):
        return [follow_moves(inner, moves) for inner in value]
    if not isinstance(value, str):
        return value
    file, _, function = value.rpartition(":")
    return f"{moves[file]}:{function}" if file in moves else moves.get(value, value)


def overrides_for_moves(document: dict[str, Any], moves: dict[str, str]) -> list[str]:
    return [
        f"{join_key(parts)}={json.dumps(new, ensure_ascii=False)}"
        for parts, value in leaves(document)
        if isinstance(value, str) and (new := follow_moves(value, moves)) != value
    ]
