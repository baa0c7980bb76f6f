"""Checks the keys with which an environment declares its seats."""

import os
from collections.abc import Iterator

from orchestrator.config.checks import CheckContext
from orchestrator.config.issues import Issue
from orchestrator.config.seats import FixedSeat, SeatsConfig
from orchestrator.config.section import referenced_stage
from orchestrator.data.row_templates import row_template
from orchestrator.errors import InputError, did_you_mean
from orchestrator.openai_api.extra_body import extra_body_issues

SAMPLING_KEYS = ("model", "temperature", "max_new_tokens")
KEYS_OF_PLAYERS = {
    "a function": ("function", "timeout_s"),
    "an endpoint": ("url", *SAMPLING_KEYS, "api_key_env", "extra_body", "concurrency", "timeout_s"),
    "a local model": (*SAMPLING_KEYS, "revision", "device"),
    "the starting model": (*SAMPLING_KEYS, "device"),
}
OWN_FIELDS = {
    "model": "the seat's `model`",
    "temperature": "the seat's `temperature`",
    "max_tokens": "the seat's `max_new_tokens`",
    "max_completion_tokens": "the seat's `max_new_tokens`",
}


def seat_issues(config: SeatsConfig, context: CheckContext) -> Iterator[Issue]:
    if not (seats := config.seats):
        for key in ("fixed_seats", "opponent"):
            if getattr(config, key) is not None:
                message = 'needs `seats`; list them, as in seats = ["first", "second"]'
                yield context.error(f".{key}", message, ".seats")
        return
    for name in sorted({each for each in seats if seats.count(each) > 1}):
        yield context.error(".seats", f"names `{name}` twice; give each seat its own name")
    for name in config.fixed_seats or ():
        if name not in seats:
            message = f"is none of `seats`{did_you_mean(name, seats)}"
            yield context.error(f".fixed_seats.{name}", message, ".seats")
    if not config.trained_seats:
        yield context.error(".fixed_seats", "leaves the model no seat; remove one", ".seats")
    elif len(config.trained_seats) == 1 and config.opponent is not None:
        message = "has no seat to take, since the model plays only one; remove it"
        yield context.error(".opponent", message, ".seats", ".fixed_seats")
    if config.may_continue_replies:
        message = "does not go with `seats`; remove it"
        yield context.error(".continue_final_message", message, ".seats")
    for key, player in config.fixed_players():
        yield from _player_issues(f".{key}", player, context)


def _player_issues(key: str, player: FixedSeat, context: CheckContext) -> Iterator[Issue]:
    kind = _kind_of(player)
    for name, field in FixedSeat.model_fields.items():
        is_used = name == "system" or name in KEYS_OF_PLAYERS[kind]
        if not is_used and getattr(player, name) != field.default:
            message = f"has no effect on a seat that {kind} plays; remove it"
            yield context.error(f"{key}.{name}", message, f"{key}.url", f"{key}.model")
    if kind == "an endpoint" and not player.model:
        yield context.error(f"{key}.model", "is required with `url`; name the endpoint's model")
    if kind == "a local model" and referenced_stage(player.model):
        yield context.error(f"{key}.model", "cannot be a stage's output; name a folder or a hub id")
    elif kind == "a local model" and _is_missing_folder(player.model or ""):
        yield context.error(f"{key}.model", f"{player.model} is not a folder; correct the path")
    yield from extra_body_issues(context, f"{key}.extra_body", player.extra_body, OWN_FIELDS)
    try:
        if player.system:
            row_template(player.system, "system")
    except InputError as error:
        yield context.error(f"{key}.system", str(error))


def _is_missing_folder(model: str) -> bool:
    return model.startswith("/") and not os.path.isdir(model)  # noqa: PTH112 (never raises)


def _kind_of(player: FixedSeat) -> str:
    if player.function or player.url:
        return "a function" if player.function else "an endpoint"
    return "a local model" if player.model else "the starting model"
