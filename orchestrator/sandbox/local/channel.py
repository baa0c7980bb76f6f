"""The host's ends of a sandbox's socket and pipes."""

import asyncio
import fcntl
import os
import socket
from contextlib import suppress

from orchestrator.sandbox.tail import Tail

MAX_MESSAGE_BYTES = 4096
USUAL_PIPE_BYTES, LARGE_PIPE_BYTES = 2**16, 2**20


def socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    ours.setblocking(False)
    return ours, theirs


async def receive(channel: socket.socket) -> bytes:
    """Empty once the other end is gone."""
    try:
        return await asyncio.get_running_loop().sock_recv(channel, MAX_MESSAGE_BYTES)
    except ConnectionError:
        return b""


def memory_file(content: bytes) -> int:
    descriptor = os.memfd_create("input")
    with os.fdopen(descriptor, "wb", closefd=False) as file:
        file.write(content)
        file.seek(0)
    return descriptor


class Output(Tail):
    """A pipe that is emptied as it fills."""

    def __init__(self) -> None:
        super().__init__()
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        os.fchmod(self.writer, 0o666)  # so that another uid can open it as /dev/stdout
        asyncio.get_running_loop().add_reader(self._reader, self._read)

    def finish(self) -> None:
        self._read()
        asyncio.get_running_loop().remove_reader(self._reader)
        os.close(self._reader)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            chunk = os.read(self._reader, LARGE_PIPE_BYTES)
            self.add(chunk)
            if not chunk:
                asyncio.get_running_loop().remove_reader(self._reader)
            elif len(chunk) == USUAL_PIPE_BYTES:  # while a model samples, reads are far apart
                with suppress(OSError):
                    fcntl.fcntl(self._reader, fcntl.F_SETPIPE_SZ, LARGE_PIPE_BYTES)
