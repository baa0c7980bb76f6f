"""Many requests at once succeed under a low limit on open files, and EMFILE blames no server."""

import asyncio
import os
import resource
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path

import pytest
from starlette.responses import Response

from orchestrator.errors import RunError
from orchestrator.inference.server import ServerGoneError
from orchestrator.inference.vllm.api import VllmApi
from orchestrator.launch.run import explain_failure
from orchestrator.progress import Progress
from orchestrator.runtime import connections
from orchestrator.runtime.http import HttpClient
from orchestrator.serving.address import listen, url_of
from orchestrator.serving.http_server import HttpServer

REQUESTS, LOW = 2048, 1024
HARD = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
pytestmark = pytest.mark.skipif(0 <= HARD < 4 * REQUESTS, reason="the hard limit is too low")

LIMITED = """
import asyncio, resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, tuple(map(int, sys.argv[1:3])))
"""
# It answers nothing until it holds so many requests, and has a request on /release.
SERVER = """
from orchestrator.serving.address import listen, url_of
from orchestrator.serving.http_server import HttpServer, json_response

async def main():
    held, is_full, is_released = [], asyncio.Event(), asyncio.Event()

    async def answer(request, send):
        held.append(body := await request.json())
        if len(held) >= int(sys.argv[3]):
            is_full.set()
        await is_full.wait()
        if request.url.path == "/release":
            open(sys.executable).close()  # there are files left for other work
            is_released.set()
        await is_released.wait()
        return json_response(body)

    await HttpServer(listener := listen("127.0.0.1", 0, "", ""), answer).start()
    print(url_of(listener), flush=True)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""
CLIENT = """
from orchestrator.runtime.http import HttpClient

async def main(url, count, order):
    first, second, control = (HttpClient(url, count, is_direct=True) for _ in range(3))
    requests = [[first, second][n % 2].request("POST", "/", n, timeout_s=240) for n in range(count)]
    requests.insert(order, control.request("POST", "/release", order, timeout_s=240))
    replies = await asyncio.gather(*requests)
    assert replies.pop(order) == order and replies == list(range(count))
    print(len(replies))

asyncio.run(main(sys.argv[3], *map(int, sys.argv[4:])))
"""


def limited(program, hard, *arguments):
    return [sys.executable, "-c", LIMITED + program, *map(str, (LOW, hard, *arguments))]


@pytest.mark.parametrize(
    ("client_limit", "server_limit", "at_once", "release_at"),
    [
        pytest.param(HARD, HARD, REQUESTS + 1, REQUESTS, id="soft limit"),
        # The last request frees the others, and so must not queue behind them.
        pytest.param(LOW, LOW, 512, REQUESTS, id="hard limit"),
        pytest.param(HARD, LOW, 700, 0, id="on the server alone", marks=pytest.mark.soak),
    ],
)
def test_2048_requests_succeed_with_1024_files(client_limit, server_limit, at_once, release_at):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(limited(SERVER, server_limit, at_once), text=True, **pipes) as server:
        url = server.stdout.readline().strip()
        command = limited(CLIENT, client_limit, url, REQUESTS, release_at)
        client = subprocess.run(command, capture_output=True, text=True)
        assert (client.stdout, client.stderr) == (f"{REQUESTS}\n", "")
        assert server.communicate()[0] == ""


@contextmanager
def no_file_left():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, before[1]))  # the standard streams
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@asynccontextmanager
async def serving():
    """It closes each connection, so that the next request needs a new socket."""

    async def answer(request, _):
        await request.body()
        return Response("[1]", headers={"Connection": "close"})

    async with AsyncExitStack() as stack:
        server = HttpServer(listener := listen("127.0.0.1", 0, "", ""), answer)
        stack.push_async_callback(server.close)
        await server.start()
        yield url_of(listener)


def test_a_request_waits_until_a_file_is_free(caplog):
    async def main():
        async with serving() as url:
            client = HttpClient(url, 1, is_direct=True)
            await client.request("GET", "/", timeout_s=60)
            with no_file_left():
                request = asyncio.create_task(client.request("GET", "/", timeout_s=60))
                while "EMFILE" not in caplog.text and not request.done():  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            return await request

    assert asyncio.run(main()) == [1]
    assert "waiting for a socket" in caplog.text


def test_a_lasting_lack_of_files_is_named_and_loses_no_replica(monkeypatch):
    monkeypatch.setattr(connections, "SOCKET_WAIT_S", connections.SOCKET_POLL_S)

    async def main():
        async with serving() as url:
            api = VllmApi(url, "", 1, 60, is_direct=True)
            await api.complete({})
            with no_file_left():
                await api.complete({})

    with pytest.raises(RunError, match=r"too many open files \(EMFILE\).*ulimit") as raised:
        asyncio.run(main())
    assert not isinstance(raised.value, ServerGoneError)


def test_a_run_that_cannot_open_a_file_says_what_to_raise():
    with pytest.raises(OSError, match="Too many") as raised, no_file_left():
        os.pipe()
    assert "ulimit -Hn" in explain_failure(raised.value, Progress("rl", "training"), Path())
