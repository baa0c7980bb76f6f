"""A server that does next to nothing, in a process of its own, so that its client is what is measured."""

import asyncio
import json
import multiprocessing
import re
import socket
from contextlib import contextmanager, suppress


@contextmanager
def instant_server(answer):
    """Yields its URL. `answer` takes a path and the request's JSON, and gives the reply's text."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        process = multiprocessing.get_context("fork").Process(
            target=_serve, args=[listener, answer]
        )
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()


def _serve(listener, answer):
    async def talk(reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while head := await reader.readuntil(b"\r\n\r\n"):
                length = re.search(rb"content-length: (\d+)", head.lower())
                body = (
                    json.loads(await reader.readexactly(int(length[1])))
                    if length and int(length[1])
                    else {}
                )
                reply = answer(head.split()[1], body).encode()
                writer.write(
                    b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(reply), reply)
                )
        writer.close()

    async def run():
        await (await asyncio.start_server(talk, sock=listener, backlog=1024)).serve_forever()

    asyncio.run(run())
