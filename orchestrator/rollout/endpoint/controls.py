"""vLLM's routes that change a server's weights or state, and those that report it."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from orchestrator.errors import InputError, describe
from orchestrator.rollout.endpoint.api import json_response, read_body
from orchestrator.rollout.endpoint.errors import ApiError, as_api_error, invalid
from orchestrator.rollout.endpoint.messages import Wire
from orchestrator.rollout.endpoint.requests import read_json, validated
from orchestrator.rollout.endpoint.served import Served

log = logging.getLogger(__name__)

MAX_ADAPTERS = 64

Route = tuple[str, Callable[[Request], Awaitable[Response]]]
"""A method, and what answers it."""
_Name = Annotated[str, Field(min_length=1, max_length=256)]
_Folder = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


class _Unload(Wire):
    lora_name: _Name


class _Load(_Unload):
    lora_path: _Folder


class _Weights(Wire):
    weights_path: _Folder


class _Reload(Wire):
    method: Literal["reload_weights"]
    weights: Annotated[_Weights, Field(alias="kwargs")]


class _Label(Wire):
    new_version: _Name


def unknown_model(name: str) -> ApiError:
    return ApiError(404, f"no model or adapter is named `{name:.100}`", "model_not_found")


class Controls:
    def __init__(self, served: Served, allows_updates: bool, on_change: Callable[[], None]) -> None:
        self._name, self._engine = served.name, served.engine
        self._allows_updates, self._on_change = allows_updates, on_change
        self.label = "default"
        """What a client has called the weights."""
        engine = served.engine
        changes: dict[str, Callable[[Any], Awaitable[None]]] = {
            "/v1/load_lora_adapter": self._load_adapter,
            "/v1/unload_lora_adapter": self._unload_adapter,
            "/collective_rpc": self._reload,
            "/update_weight_version": self._relabel,
            "/reset_prefix_cache": lambda _: engine.forget_prefixes(),
            "/pause": lambda _: engine.pause(),
            "/resume": lambda _: engine.resume(),
            "/sleep": lambda _: engine.sleep(),
            "/wake_up": lambda _: self._wake(),
        }
        self.routes: dict[str, Route] = {
            **{path: ("POST", partial(self._change, each)) for path, each in changes.items()},
            **dict.fromkeys(("/is_sleeping", "/is_paused", "/weight_info"), ("GET", self._state)),
        }

    async def _state(self, _: Request) -> Response:
        engine = self._engine
        is_halted = engine.is_sleeping or engine.is_paused  # as vLLM has it
        return json_response(
            {"is_sleeping": is_halted, "is_paused": is_halted, "weight_version": self.label}
        )

    async def _change(self, change: Callable[[Any], Awaitable[None]], request: Request) -> Response:
        if not self._allows_updates:
            message = "this URL is served only by `rlrun serve --allow-updates`"
            raise ApiError(404, message, "unknown_url")
        fields = read_json(await read_body(request) or b"{}")
        self._on_change()
        try:
            await change(fields)
        except ApiError:
            raise
        except Exception as error:
            log.warning("%s failed: %s", request.scope["path"], describe(error))
            if isinstance(error, InputError):
                raise ApiError(400, str(error), "invalid_value") from None
            raise as_api_error(error) from None
        return json_response({"success": True})

    async def _load_adapter(self, fields: Any) -> None:
        body, loaded = validated(_Load, fields), self._engine.adapters
        if body.lora_name in (self._name, *loaded):
            raise invalid("lora_name", "is taken; give each version a name of its own")
        if len(loaded) >= MAX_ADAPTERS:
            raise invalid("lora_name", f"{MAX_ADAPTERS} adapters are loaded; unload one")
        await self._engine.load_adapter(body.lora_name, Path(body.lora_path))

    async def _unload_adapter(self, fields: Any) -> None:
        if (name := validated(_Unload, fields).lora_name) not in self._engine.adapters:
            raise unknown_model(name)
        self._engine.unload_adapter(name)

    async def _reload(self, fields: Any) -> None:
        folder = Path(validated(_Reload, fields).weights.weights_path)
        await self._engine.publish(folder, version=0)

    async def _relabel(self, fields: Any) -> None:
        self.label = validated(_Label, fields).new_version

    async def _wake(self) -> None:
        await self._engine.wake()
        await self._engine.resume()
