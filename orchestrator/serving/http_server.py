"""An HTTP server for JSON APIs, whose errors have OpenAI's format by default.

It leaves signals and logging to the caller."""

import asyncio
import json
import logging
import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import uvicorn
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send
from uvicorn.server import ServerState

from orchestrator.errors import InputError, describe_error
from orchestrator.inference.engine import ContextLimitError, ReplyError
from orchestrator.openai_api.types import WireModel
from orchestrator.plain_data import MAX_DEPTH, finite_float, to_plain_data
from orchestrator.redaction import redact
from orchestrator.runtime.open_files import open_file_limit, raise_open_file_limit

SHARE_OF_FILES = 0.75
"""Connections may take this share of the process's open files. Further clients wait their turn."""
CROWDED = 0.75
"""Above this share of its connections, the server closes each one after its reply."""
ACCEPT_PAUSE_S = 0.05
KEEP_ALIVE_S = 600
"""Longer than clients keep a connection, since a request sent just as we close it would be lost."""
SHUTDOWN_WAIT_S = 1.0

Handler = Callable[[Request, Send], Awaitable[Response | None]]

MAX_BODY_BYTES = 8 * 2**20
BODY_DEADLINE_S = 120.0
LARGE_BODY_BYTES = 2**18

Json = dict[str, Any]

Shape = TypeVar("Shape", bound=WireModel)

Parsed = TypeVar("Parsed")


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {
            "message": redact(str(self)),
            "type": kind,
            "param": self.param,
            "code": self.code,
        }
        return {"error": fields}


ErrorBody = Callable[[Request, ApiError], Json]


def invalid_value(param: str, message: str) -> ApiError:
    return ApiError(400, message, "invalid_value", param)


def unsupported_parameter(param: str, message: str = "is not supported; leave it out") -> ApiError:
    return ApiError(400, message, "unsupported_parameter", param)


def unknown_url() -> ApiError:
    return ApiError(404, "nothing is served at this URL", "unknown_url")


def as_api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case ContextLimitError():
            return ApiError(400, str(error), "context_length_exceeded", "messages")
        case ReplyError(is_transient=True):
            return ApiError(502, str(error), "no_reply")
        case ReplyError():
            return ApiError(400, str(error), "no_reply")
        case InputError():
            return ApiError(400, str(error), "invalid_value")
    return ApiError(500, describe_error(error))


class HttpServer:
    """Runs on the caller's event loop. It accepts connections itself, since asyncio would go on
    until the process had no file left for anything else."""

    def __init__(
        self,
        listener: socket.socket,
        handler: Handler,
        error_body: ErrorBody = lambda _, error: error.body,
    ) -> None:
        self._listener, self._handler, self._error_body = listener, handler, error_body
        self._config = uvicorn.Config(
            self._app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        self._state = ServerState()
        self._connecting: set[asyncio.Task[object]] = set()
        self._accepting: asyncio.Task[None] | None = None

    async def start(self) -> None:
        raise_open_file_limit()
        self._config.load()
        self._listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())

    async def close(self) -> None:
        if self._accepting:
            self._accepting.cancel()
            await asyncio.wait([self._accepting, *self._connecting])
        self._listener.close()
        await self._let_requests_end()
        for connection in list(self._state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)  # for the loop to close their sockets
        await self._let_requests_end()

    @property
    def _load(self) -> float:
        """The open connections, as a share of the most that there may be."""
        count = len(self._state.connections) + len(self._connecting)
        return count / (SHARE_OF_FILES * open_file_limit())

    async def _accept(self) -> None:
        """Takes all waiting clients without yielding, since a turn of the loop may be long."""
        loop, is_waiting = asyncio.get_running_loop(), asyncio.Event()
        while True:
            try:
                while self._load < 1:
                    client, _ = self._listener.accept()
                    task = asyncio.create_task(loop.connect_accepted_socket(self._protocol, client))
                    self._connecting.add(task)
                    task.add_done_callback(self._connecting.discard)
            except BlockingIOError:
                loop.add_reader(descriptor := self._listener.fileno(), is_waiting.set)
                try:
                    await is_waiting.wait()
                finally:
                    loop.remove_reader(descriptor)
                    is_waiting.clear()
                continue
            except OSError:  # other code holds the files, or the client has already left
                pass
            await asyncio.sleep(ACCEPT_PAUSE_S)

    def _protocol(self) -> asyncio.Protocol:
        protocol: Callable[..., asyncio.Protocol] = self._config.http_protocol_class
        return protocol(config=self._config, server_state=self._state, app_state={})

    async def _let_requests_end(self) -> None:
        if tasks := self._state.tasks:
            await asyncio.wait(tasks, timeout=SHUTDOWN_WAIT_S)

    async def _app(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_making_room(message: Message) -> None:
            """Idle connections must never fill the server, or waiting clients would get no turn."""
            if message["type"] == "http.response.start" and self._load > CROWDED:
                headers = [*message.get("headers", ()), (b"connection", b"close")]
                message = {**message, "headers": headers}
            await send(message)

        request = Request(scope, receive)
        try:
            response = await self._handler(request, send_making_room)
        except ApiError as error:
            response = json_response(self._error_body(request, error), error.status)
        except ClientDisconnect:
            return
        if response:
            await response(scope, receive, send_making_room)


class ServerThread:
    """Runs a server, and so its handler, on an event loop of its own. It then answers while a
    forward pass or a training step holds the caller's loop."""

    def __init__(self, server: HttpServer) -> None:
        self._server = server
        self._thread = threading.Thread(target=self._run, name="http", daemon=True)
        self._started, self._closing, self._ended = Future[None](), Future[None](), Future[None]()

    async def start(self) -> None:
        self._thread.start()
        await asyncio.shield(asyncio.wrap_future(self._started))

    async def close(self) -> None:
        self._closing.set_result(None)
        if self._thread.is_alive():
            await asyncio.shield(asyncio.wrap_future(self._ended))

    def _run(self) -> None:
        try:
            asyncio.run(self._serve())
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(error)
        finally:
            self._ended.set_result(None)

    async def _serve(self) -> None:
        await self._server.start()
        self._started.set_result(None)
        await asyncio.wrap_future(self._closing)
        await self._server.close()


def json_response(body: Json, status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


async def parse_body(
    request: Request, parse: Callable[[bytes], Parsed], max_bytes: int = MAX_BODY_BYTES
) -> Parsed:
    """A body that is large, or may have an image to decode, is parsed in a thread, so that other
    requests are answered meanwhile."""
    body = await read_body(request, max_bytes)
    is_slow = len(body) > LARGE_BODY_BYTES or b"image" in body
    return await asyncio.to_thread(parse, body) if is_slow else parse(body)


async def read_body(request: Request, max_bytes: int = MAX_BODY_BYTES) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_DEADLINE_S):
            async for chunk in request.stream():
                body += chunk
                if len(body) > max_bytes:
                    message = f"the body is larger than {max_bytes:,} bytes"
                    raise ApiError(413, message, "request_too_large")
    except TimeoutError:
        raise ApiError(408, f"the body took more than {BODY_DEADLINE_S:g} s to arrive") from None
    return bytes(body)


def parse_json_body(content: bytes, check_size: Callable[[Any], None] = lambda _: None) -> Any:
    """`check_size` may reject the value before the slow work on each of its parts."""
    try:
        value = json.loads(content, parse_float=finite_float, parse_constant=finite_float)
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}", "invalid_json") from None
    except RecursionError:
        raise _too_deep() from None
    check_size(value)
    try:
        return to_plain_data(value)
    except ValueError:
        raise _too_deep() from None


def _too_deep() -> ApiError:
    return ApiError(400, f"the body is nested more than {MAX_DEPTH} deep", "invalid_json")


def validate_body(shape: type[Shape], fields: Any) -> Shape:
    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        param = ".".join(map(str, first["loc"])) or "body"
        raise invalid_value(param, first["msg"].removeprefix("Value error, ")) from None
