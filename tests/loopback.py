"""A JSON server on a loopback port, which records what it is sent."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import ThreadingUnixStreamServer


@dataclass
class Request:
    method: str
    path: str
    body: object
    authorization: str | None
    content_type: str | None
    port: int = field(compare=False)
    headers: object = field(default=None, compare=False, repr=False)


@dataclass
class Reply:
    status: int = 200
    body: object = field(default_factory=dict)
    """Bytes are sent as they are, and an iterator of bytes piece by piece."""
    headers: dict = field(default_factory=dict)


HANG_UP = Reply(0)


class Loopback:
    """`answer` takes a `Request` and gives a `Reply`."""

    def __init__(self, answer, socket_path=None):
        """With `socket_path`, it listens on that Unix socket instead."""
        self.requests, self._answer = [], answer
        if socket_path:
            self._server = _UnixServer(str(socket_path), _UnixHandler, bind_and_activate=False)
        else:
            self._server = _Server(("127.0.0.1", 0), _Handler, bind_and_activate=False)
        self._server.owner = self
        self._server.server_bind()
        address = self._server.server_address
        self.url = f"unix://{address}" if socket_path else f"http://127.0.0.1:{address[1]}"
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True)

    def listen(self):
        """Until now the port is ours, but refuses connections."""
        self._server.server_activate()
        self._thread.start()

    def close(self):
        if self._thread.is_alive():
            self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        self.listen()
        return self

    def __exit__(self, *_):
        self.close()


def in_turn(*replies):
    """The last one repeats."""
    queue = list(replies)
    return lambda _: queue.pop(0) if len(queue) > 1 else queue[0]


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024


class _UnixServer(ThreadingUnixStreamServer):
    daemon_threads, request_queue_size = True, 1024

    def get_request(self):
        return super().get_request()[0], ("", 0)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def serve(self):
        raw = self.read_body()
        headers = self.headers["Authorization"], self.headers["Content-Type"]
        body = raw if "proto" in (headers[1] or "") else json.loads(raw) if raw else None
        request = Request(
            self.command, self.path, body, *headers, self.client_address[1], self.headers
        )
        self.server.owner.requests.append(request)
        reply = self.server.owner._answer(request)
        if reply is HANG_UP:
            self.close_connection = True
            return
        self.send_response(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, value)
        if hasattr(reply.body, "__next__"):
            pieces = reply.body
            self.send_header("Connection", "close")
        else:
            pieces = [
                reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
            ]
            self.send_header("Content-Length", str(len(pieces[0])))
        self.end_headers()
        for piece in pieces:
            self.wfile.write(piece)

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        raw = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            raw += chunk
        return raw

    do_GET = do_POST = do_PUT = do_DELETE = serve  # noqa: N815

    def log_message(self, *_):
        pass


class _UnixHandler(_Handler):
    disable_nagle_algorithm = False
