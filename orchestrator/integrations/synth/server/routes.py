"""The service's routes, who may call them, and the shape of its errors."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

from orchestrator.errors import describe_error
from orchestrator.inference.engine import ContextLimitError
from orchestrator.integrations.synth.server import bodies
from orchestrator.integrations.synth.server.service import EnvironmentService
from orchestrator.openai_api.types import WireModel
from orchestrator.redaction import redact
from orchestrator.serving.access import has_key, refuse_web_pages, require_key
from orchestrator.serving.http_server import (
    ApiError,
    Json,
    json_response,
    parse_body,
    parse_json_body,
    unknown_url,
    validate_body,
)

log = logging.getLogger(__name__)

RUN_STATUS = "/run/status/"
ENDPOINTS = {"env": "/env/*", "policy": "/policy/*", "rollout": "/rollout", "run": "/run/*"}


class Routes:
    def __init__(self, service: EnvironmentService, key: str) -> None:
        """Without a key, only this machine's programs are served."""
        self._service, self._key = service, key
        self._posts: dict[str, tuple[type[WireModel], Callable[[Any], Awaitable[Json]]]] = {
            "/env/create": (bodies.CreateEnv, service.create_env),
            "/env/reset": (bodies.ResetEnv, service.reset_env),
            "/env/step": (bodies.StepEnv, service.step_env),
            "/env/snapshot": (bodies.NamesEnv, service.snapshot_env),
            "/env/restore": (bodies.NamesSnapshot, service.restore_env),
            "/env/terminate": (bodies.NamesEnv, service.terminate_env),
            "/policy/create": (bodies.CreatePolicy, service.create_policy),
            "/policy/step": (bodies.StepPolicy, service.step_policy),
            "/policy/snapshot": (bodies.NamesPolicy, service.snapshot_policy),
            "/policy/restore": (bodies.NamesSnapshot, service.restore_policy),
            "/policy/terminate": (bodies.NamesPolicy, service.terminate_policy),
            "/rollout": (bodies.Rollout, service.rollout),
            "/run/abort": (bodies.NamesRun, service.abort_run),
        }

    async def handle(self, request: Request, send: Send) -> Response:
        path = request.scope["path"]
        if not self._key:
            refuse_web_pages(request)
        elif path != "/health":
            require_key(request, self._key)
        if path not in self._posts:
            reply = self._get(path, request)
            _require_method(request, "GET")
            return json_response(reply)
        _require_method(request, "POST")
        try:
            return json_response(await self._post(path, request))
        except ApiError as error:
            if error.status == 400:  # synth-ai's clients know a malformed body by FastAPI's status
                error.status = 422
            raise

    async def _post(self, path: str, request: Request) -> Json:
        shape, answer = self._posts[path]
        body = validate_body(shape, await parse_body(request, parse_json_body))
        try:
            return await answer(body)
        except ApiError:
            raise
        except ContextLimitError as error:
            raise ApiError(400, str(error)) from None
        except Exception as error:
            log.warning("%s failed: %s", path, describe_error(error))
            raise ApiError(500, "the request failed; the server's log has the cause") from None

    def _get(self, path: str, request: Request) -> Json:
        if path == "/health":
            return {"status": "healthy", "authorized": not self._key or has_key(request, self._key)}
        if path.startswith(RUN_STATUS):
            return self._service.run_status(path.removeprefix(RUN_STATUS))
        environments = self._service.descriptions()
        if path == "/info":
            return {
                "service": {"base_url": str(request.base_url).rstrip("/"), "endpoints": ENDPOINTS},
                "inference": {"base_url": None, "default_model": None},
                "environments": environments,
            }
        if path == "/task_info":
            sizes = next(iter(environments.values()))["sizes"] if len(environments) == 1 else {}
            taskset = {"default_split": next(iter(sizes), None), "sizes": sizes}
            return {"taskset": taskset, "environments": environments}
        raise unknown_url()


def _require_method(request: Request, method: str) -> None:
    if request.method != method:
        raise ApiError(405, f"send a {method} request")


def error_body(request: Request, error: ApiError) -> Json:
    return {"detail": redact(str(error))}
