"""The socket that a server listens on, and the key that it needs beyond loopback."""

import errno
import ipaddress
import os
import re
import socket

from orchestrator.errors import InputError
from orchestrator.runtime.http import read_api_key

BACKLOG = 4096


def listen(host: str, port: int, host_setting: str, port_setting: str) -> socket.socket:
    """Opens the socket. Clients that connect from now on wait until a server takes it."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (socket.gaierror, UnicodeError):
        raise InputError(f"{host_setting}: `{host}` is not a known host or address") from None
    except OSError as error:
        is_port = error.errno in (errno.EADDRINUSE, errno.EACCES)
        fix = f"{port_setting} (0 takes a free one)" if is_port else host_setting
        reason = os.strerror(error.errno or 0).lower()
        raise InputError(
            f"can't listen on {host}, port {port}: {reason}; choose another {fix}"
        ) from None
    # Connections inherit it. Without it, a reply's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    """Returns the URL at which this machine reaches the socket."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def read_server_key(host: str, key_env: str | None) -> str:
    """The key that clients must send. Only a server on loopback may go without."""
    if key_env is not None and not (key_env.isascii() and key_env.isidentifier()):
        raise InputError("--api-key-env takes a variable's name, such as API_KEY, not the secret")
    key = read_api_key(key_env)
    if not key and not is_loopback(host):
        raise InputError(
            f"--host {host} lets other machines in, so it needs a token; put one in a variable, "
            "and name that with --api-key-env"
        )
    return key


def names_loopback(host_header: str) -> bool:
    """A web page can have its own name resolve to this machine, but cannot choose this header. Its
    port may be any, since a tunnel changes that."""
    found = re.fullmatch(r"(?:\[([\da-fA-F:.]+)\]|([^:]+))(?::\d*)?", host_header)
    return found is not None and is_loopback(found[1] or found[2])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
