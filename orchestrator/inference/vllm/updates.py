"""The calls that change a server's weights."""

import asyncio
import secrets
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import RunError
from orchestrator.inference.vllm.server import HEALTH_TIMEOUT_S, NoRouteError, Server

NAME_PREFIX = "rlrun-"
RESET_PAUSES_S = (0.0, 0.05, 0.2, 1.0)


def publication_name(version: int) -> str:
    """Never used before: cached prefixes go by name, and a resumed run repeats its versions."""
    return f"{NAME_PREFIX}{version}-{secrets.token_hex(4)}"


async def was_reloaded(server: Server) -> bool:
    """Whether an earlier run has replaced the weights that the server started with."""
    try:
        return str(await server.get("/weight_info", "weight_version")).startswith(NAME_PREFIX)
    except NoRouteError:
        return False


async def load_adapter(server: Server, folder: Path, name: str) -> None:
    await server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
    match await server.get("/v1/models", "data"):
        case [*cards] if any(isinstance(card, dict) and card.get("id") == name for card in cards):
            return
    raise RunError(f"{server.url} does not list the adapter that it was given, from {folder}")


async def unload_adapter(server: Server, name: str) -> None:
    """A failure costs only a name, and the next sample finds out if the server is gone."""
    with suppress(RunError):
        await server.post("/v1/unload_lora_adapter", {"lora_name": name}, HEALTH_TIMEOUT_S)


async def reload_weights(server: Server, folder: Path, label: str) -> None:
    try:
        await server.post("/pause?mode=wait")
        # First, so that a later run knows even of a reload that broke off.
        is_labelled = await _label(server, label)
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await server.post("/collective_rpc", reload)
        await _reset_prefix_cache(server)
    except BaseException:
        with suppress(RunError):
            await server.post("/resume", timeout_s=HEALTH_TIMEOUT_S)
        raise
    await server.post("/resume")
    if await server.is_halted():
        raise RunError(f"{server.url} stays paused after an update of its weights")
    if is_labelled and await server.get("/weight_info", "weight_version") != label:
        raise RunError(f"{server.url} reports other weights than it was given, from {folder}")


async def _label(server: Server, label: str) -> bool:
    """A server that is attached to may lack this endpoint."""
    try:
        await server.post("/update_weight_version", {"new_version": label})
    except NoRouteError:
        return False
    return True


async def _reset_prefix_cache(server: Server) -> None:
    for pause_s in RESET_PAUSES_S:  # it fails while blocks are still held
        await asyncio.sleep(pause_s)
        match await server.post("/reset_prefix_cache"):
            case {"success": True}:
                return
    raise RunError(
        f"{server.url} can't reset its prefix cache, and would sample from the old weights' "
        "keys and values; is something else using it?"
    )
