"""The client that all Prime sandboxes share, with a deadline and one kind of error on each call.

The package repeats a request only under an idempotency key, or where that is harmless. Nothing
here repeats one.
"""

import asyncio
from collections.abc import Awaitable
from typing import ClassVar, TypeVar

from prime_sandboxes import (
    AsyncSandboxClient,
    PaymentRequiredError,
    SandboxImagePullError,
    UnauthorizedError,
)

from orchestrator.errors import InputError
from orchestrator.heartbeat import expected_wait
from orchestrator.redaction import redact_key
from orchestrator.sandbox.base import SandboxError

REQUEST_DEADLINE_S = 60.0  # the package sets none, and waits 40 s in all if it is rate limited
MAX_MESSAGE = 400

Result = TypeVar("Result")


class PrimeService:
    """One for each event loop and key, since the client batches the polls of its sandboxes."""

    _shared: ClassVar[dict[tuple[asyncio.AbstractEventLoop, str], "PrimeService"]] = {}

    def __init__(self, key: str) -> None:
        try:
            self.client = AsyncSandboxClient(api_key=key)
        except ValueError as error:
            raise InputError(f"Prime's own settings cannot be read: {error}") from None
        self._key, self._users = key, 0

    @classmethod
    def acquire(cls, key: str) -> "PrimeService":
        name = asyncio.get_running_loop(), key
        if name not in cls._shared:
            cls._shared[name] = cls(key)
        cls._shared[name]._users += 1
        return cls._shared[name]

    async def release(self) -> None:
        self._users -= 1
        if not self._users:
            del self._shared[asyncio.get_running_loop(), self._key]
            await self.client.aclose()

    async def call(self, request: Awaitable[Result], timeout_s: float | None = None) -> Result:
        timeout_s = timeout_s or REQUEST_DEADLINE_S
        try:
            with expected_wait(timeout_s):
                async with asyncio.timeout(timeout_s):
                    return await request
        except TimeoutError:
            raise SandboxError("timeout", f"Prime did not finish within {timeout_s:g} s") from None
        except Exception as error:  # its errors have no common base, and some are its libraries'
            message = self.quote(str(error) or type(error).__name__)
            raise SandboxError(_kind(error), f"Prime: {message}") from None

    def quote(self, text: str) -> str:
        """The service's words on one short line, without the key."""
        return " ".join(redact_key(text[: 2 * MAX_MESSAGE], self._key)[:MAX_MESSAGE].split())


def _kind(error: Exception) -> str:
    match error:
        case UnauthorizedError():
            return "http_401"
        case PaymentRequiredError():
            return "http_402"
        case SandboxImagePullError():
            return "image"
    match str(error).partition(":")[0].split():  # the only place where it keeps the status
        case ["HTTP", status]:
            return f"http_{status}"
    return "service"
