"""Calls to one server, and what their failures mean."""

from typing import Any

from orchestrator.errors import RunError
from orchestrator.http import NO_RETRIES, HttpClient, HttpError, Retries

HEALTH_TIMEOUT_S = 30.0
CONTROL_CONNECTIONS = 4

_HUNG_UP = Retries(lambda error: error.kind == "broken", times=1)
_LORA_SETTINGS = "start it with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
_DEV_SETTINGS = "it must be a supported vLLM, started with VLLM_SERVER_DEV_MODE=1"


class ServerGoneError(RunError):
    """The server has died or hangs. A new one may well answer the same request."""


class NoRouteError(RunError):
    """The server was started without this endpoint."""


class Server:
    def __init__(
        self, url: str, key: str, connections: int, timeout_s: float, is_direct: bool = False
    ) -> None:
        root = url.rstrip("/").removesuffix("/v1")
        self._sampling = HttpClient(root, connections, key, is_direct=is_direct)
        # Apart, so that neither an update nor a health check queues behind samples.
        self._control = HttpClient(root, CONTROL_CONNECTIONS, key, is_direct=is_direct)
        self._timeout_s = timeout_s
        self.url = self._control.url

    async def complete(self, body: object) -> Any:
        try:
            return await self._sampling.request(
                "POST", "/v1/completions", body, timeout_s=self._timeout_s, retries=_HUNG_UP
            )
        except HttpError as error:
            # The cause stands for the server's own error, by whose words a lack of memory is known.
            raise await self._explained(error, "/v1/completions") from RuntimeError(error.said)

    async def get(self, path: str, field: str) -> Any:
        reply = await self._call("GET", path, None, HEALTH_TIMEOUT_S, _HUNG_UP)
        return reply.get(field) if isinstance(reply, dict) else None

    async def post(self, path: str, body: object = None, timeout_s: float | None = None) -> Any:
        return await self._call("POST", path, body, timeout_s or self._timeout_s, NO_RETRIES)

    async def is_alive(self) -> bool:
        """It may still be asleep or paused."""
        try:
            await self._control.request(
                "GET", "/health", timeout_s=HEALTH_TIMEOUT_S, retries=_HUNG_UP
            )
        except HttpError:
            return False
        return True

    async def is_halted(self) -> bool:
        """Asleep or paused. Without the endpoint to ask, nothing can have halted it."""
        try:
            return bool(await self.get("/is_sleeping", "is_sleeping"))
        except NoRouteError:
            return False

    async def close(self) -> None:
        await self._sampling.close()
        await self._control.close()

    async def _call(
        self, method: str, path: str, body: object, timeout_s: float, retries: Retries
    ) -> Any:
        try:
            return await self._control.request(
                method, path, body, timeout_s=timeout_s, retries=retries, may_be_text=True
            )
        except HttpError as error:
            raise await self._explained(error, path) from None

    async def _explained(self, error: HttpError, path: str) -> RunError:
        message = f"the sampling server failed: {error}" + (f": {error.said}" if error.said else "")
        if error.kind in ("unreachable", "timeout", "broken") or error.status == 503:
            return ServerGoneError(message)
        # The requests under way when vLLM's engine dies get a plain 500.
        if error.status >= 500 and not await self.is_alive():
            return ServerGoneError(message)
        if error.status in (401, 403):
            return RunError(f"{message}; name its key's variable in topology.api_key_env")
        if error.status == 404 and not (error.said and path == "/v1/completions"):
            fix = "check topology.url" if path.startswith("/v1/") else _DEV_SETTINGS
            return NoRouteError(f"{message}; {_LORA_SETTINGS if 'lora' in path else fix}")
        return RunError(message)
