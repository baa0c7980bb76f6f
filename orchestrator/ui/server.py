"""Serves the pages over HTTP, to this machine's browsers or to those with the token.

It uses the standard library's server, because `rlrun ui` must work without any extra.
"""

import gzip
import secrets
import socket
import sys
from base64 import b64decode
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from orchestrator.serving.address import names_loopback
from orchestrator.ui.site import Response, Site

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
HEADERS = {
    "Content-Security-Policy": POLICY,
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
NEEDS_TOKEN = (
    "This needs the token. In a browser it is the password, with any user name. A script sends "
    "`Authorization: Bearer TOKEN`.\n"
)
WRONG_HOST = "The Host header must name loopback, unless `rlrun ui` has --api-key-env.\n"
UPDATE_HEADER = "X-Rlrun-Update"
"""The script of an open page sends it."""
COMPRESSED_BYTES = 4096


class UiServer(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, site: Site, token: str = "") -> None:
        super().__init__(listener.getsockname()[:2], _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.site, self.token = listener, site, token

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a browser may hang up at any time
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: UiServer
    protocol_version = "HTTP/1.1"
    server_version, sys_version = "rlrun", ""
    timeout = 60

    def do_GET(self) -> None:
        response = self._refusal() or self.server.site.respond(
            self.path, self.headers.get("If-None-Match")
        )
        if response.status is HTTPStatus.NOT_FOUND and UPDATE_HEADER in self.headers:
            response = response._replace(status=HTTPStatus.OK)  # the page then says what has gone
        self._send(response)

    do_HEAD = do_GET  # noqa: N815

    def _refuse_change(self) -> None:
        self.close_connection = True  # its body is not read
        words = "`rlrun ui` only reads.\n"
        self._send(self._refusal() or Response(HTTPStatus.METHOD_NOT_ALLOWED, words, "text/plain"))

    do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _refuse_change  # noqa: N815

    def _refusal(self) -> Response | None:
        if token := self.server.token:
            is_right = secrets.compare_digest(self._given_token(), token.encode())
            return (
                None if is_right else Response(HTTPStatus.UNAUTHORIZED, NEEDS_TOKEN, "text/plain")
            )
        hosts = self.headers.get_all("Host", [])
        is_local = len(hosts) == 1 and names_loopback(hosts[0])
        return None if is_local else Response(HTTPStatus.FORBIDDEN, WRONG_HOST, "text/plain")

    def _given_token(self) -> bytes:
        """A browser asks for a password itself. Unlike a cookie, it goes to no other port."""
        scheme, _, given = self.headers.get("Authorization", "").partition(" ")
        try:
            if scheme.lower() == "basic":
                return b64decode(given).partition(b":")[2]
        except ValueError:
            return b""
        return given.strip().encode() if scheme.lower() == "bearer" else b""

    def _send(self, response: Response) -> None:
        body = response.content or response.text.encode(errors="backslashreplace")
        charset = "" if response.content else "; charset=utf-8"
        headers = HEADERS | {"Content-Type": response.media_type + charset}
        takes_gzip = "gzip" in self.headers.get("Accept-Encoding", "")
        if takes_gzip and len(response.text) > COMPRESSED_BYTES:
            body, headers["Content-Encoding"] = gzip.compress(body, 1), "gzip"  # for a tunnel
        if response.etag:
            headers["ETag"] = response.etag
        if response.status is HTTPStatus.UNAUTHORIZED:
            headers["WWW-Authenticate"] = 'Basic realm="rlrun: the token is the password"'
        if response.status is HTTPStatus.METHOD_NOT_ALLOWED:
            headers["Allow"] = "GET, HEAD"
        self.send_response(response.status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:  # noqa: A002
        """Stays silent, since every open page asks once a second."""
