"""The HTTP client of a Collimate daemon or gateway, with its rules for retries."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from orchestrator.runtime.http import MAX_SERVER_MESSAGE, HttpClient, HttpError, RetryRule

CONNECTIONS = 4096  # made on demand; the pool of sandboxes is what bounds them
QUERY_DEADLINE_S = 10.0
CREATE_DEADLINE_S = 120.0
EXEC_MARGIN_S = 30.0
SERVER_ERRORS = frozenset({500, 502, 503, 504})


@dataclass(frozen=True, slots=True)
class CollimateApi:
    """What differs between the API of a daemon and that of the gateway."""

    route: str
    template_field: str
    id_field: str
    transient_statuses: frozenset[int]
    unstarted_codes: frozenset[str]
    """Errors that prove that nothing ran."""
    final_codes: frozenset[str] = frozenset()

    def is_transient(self, error: HttpError) -> bool:
        """Whether to retry a GET or a DELETE, which are safe to repeat."""
        if error.kind != "status":
            return error.kind != "too_large"
        return error.status in self.transient_statuses and error.code not in self.final_codes

    def never_started(self, error: HttpError) -> bool:
        """Whether to retry creating a session or running a command, which must not happen twice."""
        return error.kind == "unreachable" or (
            error.status in self.transient_statuses and error.code in self.unstarted_codes
        )


DAEMON = CollimateApi(
    route="/v1/sessions",
    template_field="template_id",
    id_field="session_id",
    transient_statuses=SERVER_ERRORS | {429},
    unstarted_codes=frozenset({"at_capacity", "session_bringup_failed", "draining"}),
)
GATEWAY = CollimateApi(
    route="/v1/sandboxes",
    template_field="template",
    id_field="id",
    transient_statuses=SERVER_ERRORS,
    unstarted_codes=frozenset({"at_capacity"}),
    final_codes=frozenset(
        {
            "bad_request",
            "demo_tier_limit",
            "forbidden",
            "not_found",
            "quota_exceeded",
            "unauthorized",
        }
    ),
)


class _CollimateHttp(HttpClient):
    def error_reason(self, body: bytearray) -> str:
        with suppress(ValueError, RecursionError):
            match json.loads(body):
                case {"message": str(message)}:  # the gateway's form
                    return message
        return super().error_reason(body)


class CollimateNode:
    """A client of one daemon or gateway. Every failure is an `HttpError`."""

    def __init__(self, url: str, api: CollimateApi, key: str = "") -> None:
        self._http = _CollimateHttp(url, CONNECTIONS, key)
        self._api = api
        self.url = self._http.url

    async def health(self) -> dict[str, Any]:
        return await self._request(
            "GET", "/v1/health", None, QUERY_DEADLINE_S, self._api.is_transient
        )

    async def create(self, template: str, blocks_network: bool = False) -> str:
        api = self._api
        body: dict[str, object] = {api.template_field: template}
        if blocks_network:
            body["egress"] = {"mode": "none"}
        reply = await self._request("POST", api.route, body, CREATE_DEADLINE_S, api.never_started)
        if not isinstance(session := reply.get(api.id_field), str) or not session:
            raise HttpError("malformed", f"{self.url} gave no id for the session that it made")
        return session

    async def run(self, session: str, script: str, timeout_s: int) -> tuple[int, str]:
        """Returns the exit code, which is -1 after a timeout, and stdout and stderr combined."""
        path, body = (
            f"{self._path(session)}/exec",
            {"command": script, "timeout_seconds": timeout_s},
        )
        deadline_s = timeout_s + EXEC_MARGIN_S
        match await self._request("POST", path, body, deadline_s, self._api.never_started):
            case {"exit_code": int(exit_code), "stdout": str(output)}:
                return exit_code, self._http.redact(output) if exit_code else output
        raise HttpError("malformed", f"{self.url} gave no exit code and output for a command")

    async def delete(self, session: str) -> None:
        path = self._path(session)
        try:
            await self._request("DELETE", path, None, QUERY_DEADLINE_S, self._api.is_transient)
        except HttpError as error:
            if error.status not in (404, 410):
                raise

    async def bake(self, name: str, image: str, ready: dict[str, object]) -> str:
        """Returns the template's id. The gateway bakes a name once, so this is safe to repeat."""
        # Warm machines are billed, and the gateway adds more as they are used.
        body = {"name": name, "image": image, "pool": {"width": 1}}
        body |= {"ready": ready} if ready else {}
        reply = await self._request(
            "POST", "/v1/templates", body, CREATE_DEADLINE_S, self._api.is_transient
        )
        if not isinstance(template := reply.get("id"), str) or not template:
            raise HttpError("malformed", f"{self.url} gave no id for the template")
        return template

    async def template(self, template: str) -> dict[str, Any]:
        path = f"/v1/templates/{quote(template, safe='')}"
        return await self._request("GET", path, None, QUERY_DEADLINE_S, self._api.is_transient)

    def quote(self, words: object) -> str:
        """The end of the service's words, on one line and without the key."""
        return " ".join(self._http.redact(str(words)).split())[-MAX_SERVER_MESSAGE:]

    async def close(self) -> None:
        await self._http.close()

    def _path(self, session: str) -> str:
        return f"{self._api.route}/{quote(session, safe='')}"

    async def _request(
        self,
        method: str,
        path: str,
        body: object,
        timeout_s: float,
        may_retry: Callable[[HttpError], bool],
    ) -> dict[str, Any]:
        retries = RetryRule(may_retry)
        reply = await self._http.request(method, path, body, timeout_s=timeout_s, retries=retries)
        if not isinstance(reply, dict):
            raise HttpError("malformed", f"{self.url}{path} sent JSON that is not an object")
        return reply
