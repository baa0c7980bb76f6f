"""Which requests a server answers: those with its key, or else those of this machine's programs."""

import secrets

from starlette.requests import Request

from orchestrator.serving.address import names_loopback
from orchestrator.serving.http_server import ApiError


def has_key(request: Request, key: str) -> bool:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    given = token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")
    return any(secrets.compare_digest(each.strip().encode(), key.encode()) for each in given)


def require_key(request: Request, key: str) -> None:
    if not has_key(request, key):
        message = (
            "the key is missing or wrong; send `Authorization: Bearer KEY` or `x-api-key: KEY`"
        )
        raise ApiError(401, message, "invalid_api_key")


def refuse_web_pages(request: Request) -> None:
    """A web page can post a form to any port, and can have its own name resolve to this machine."""
    if not names_loopback(request.headers.get("host", "")):
        message = "the Host header must name loopback, unless the server has --api-key-env"
        raise ApiError(403, message, "forbidden_host")
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if request.method == "POST" and media_type != "application/json":
        raise ApiError(415, "send `Content-Type: application/json`", "unsupported_media_type")
