"""Crafter as text: its rules, its tools and what the player sees."""

from typing import Any

from pydantic import BaseModel, JsonValue, ValidationError

RULES = """You are playing Crafter. Stay alive, and unlock as many achievements as you can: \
collect resources, eat, drink, craft tools and defeat monsters.
`do` acts on the tile that you face: it chops, mines, drinks or attacks. A table takes 2 wood, and \
tools are made next to one. On the map, up is at the top."""
ACTIONS = """noop move_left move_right move_up move_down do sleep place_stone place_table
place_furnace place_plant make_wood_pickaxe make_stone_pickaxe make_iron_pickaxe make_wood_sword
make_stone_sword make_iron_sword"""
_TILES = """void water grass stone path sand tree lava coal iron diamond table furnace you cow
zombie skeleton arrow plant"""
TILES = dict(enumerate(_TILES.split()))
FACING: dict[tuple[int, ...], str] = {
    (-1, 0): "left",
    (1, 0): "right",
    (0, -1): "up",
    (0, 1): "down",
}
VITALS = ("health", "food", "drink", "energy")

_ACTION: JsonValue = {"type": "string", "enum": [*ACTIONS.split()]}
_ACTIONS: JsonValue = {"type": "array", "items": _ACTION, "minItems": 1, "maxItems": 8}


def _tool(name: str, description: str, parameter: str, schema: JsonValue) -> dict[str, Any]:
    parameters: dict[str, JsonValue] = {
        "type": "object",
        "properties": {parameter: schema},
        "required": [parameter],
        "additionalProperties": False,
    }
    return {"name": name, "description": description, "parameters": parameters}


TOOLS = [
    _tool("interact", "Take one action.", "action", _ACTION),
    _tool("interact_many", "Take up to 8 actions in order.", "actions", _ACTIONS),
]


class _Observation(BaseModel):
    inventory: dict[str, int]
    achievements_status: dict[str, bool]
    player_direction: tuple[int, int]
    semantic_map_patch7: list[list[int]]


def crafter_view(observation: dict[str, Any]) -> str | None:
    """The observation as text, or None if it does not have Crafter's usual fields."""
    try:
        seen = _Observation.model_validate(observation)
    except ValidationError:
        return None
    vitals = [f"{name} {n}" for name, n in seen.inventory.items() if name in VITALS]
    items = [f"{name} {n}" for name, n in seen.inventory.items() if n and name not in VITALS]
    unlocked = [name for name, is_unlocked in seen.achievements_status.items() if is_unlocked]
    lines = [
        f"Status: {', '.join(vitals)}",
        f"Inventory: {', '.join(items) or 'empty'}",
        f"Achievements: {', '.join(unlocked) or 'none'}",
        f"Facing: {FACING.get(seen.player_direction, 'nowhere')}",
        *(" ".join(TILES.get(tile, "?") for tile in row) for row in seen.semantic_map_patch7),
    ]
    return "\n".join(lines)
