import asyncio
import threading

import pytest

from orchestrator.config.environment import RemoteConfig
from orchestrator.errors import InputError, RunError
from orchestrator.integrations import remote as module
from orchestrator.integrations.remote import RemoteService, ServiceReply, is_transient
from orchestrator.runtime.concurrency import PausableTimeout
from orchestrator.runtime.http import HttpClient, HttpError
from tests.integrations.synth.fakes import KEY, LEAK, Fake
from tests.loopback import HANG_UP, Loopback, Reply, in_turn

FINE = Reply(body={"n": 1})


class Number(ServiceReply):
    n: float


@pytest.fixture(autouse=True)
def _key_and_short_pauses(monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", KEY)
    monkeypatch.setattr(module, "FIRST_DELAY_S", 0.001)
    monkeypatch.setattr(module, "WATCH_S", 0.05)


def using(server, work, **settings):
    async def run():
        config = RemoteConfig(kind="x", url=server.url, api_key_env="SERVICE_KEY", **settings)
        service = RemoteService(config)
        try:
            return await work(service)
        finally:
            await service.close()

    return asyncio.run(run())


def healthy(*replies):
    answer = in_turn(*replies)
    return Loopback(lambda request: Reply() if request.path == "/health" else answer(request))


def ask(service, *retry):
    return service.call("/ask", {}, Number, *retry)


def test_the_start_waits_for_health():
    with Loopback(in_turn(Reply(503), Reply(body={"healthy": False}), Reply())) as server:
        using(server, RemoteService.start)
    assert len(server.requests) == 3


def test_a_service_that_never_comes_up_is_named():
    server = Loopback(None)
    with pytest.raises(
        InputError, match=f"{server.url}/health cannot be reached.*health_timeout_s"
    ):
        using(server, RemoteService.start, health_timeout_s=0.5)
    server.close()


@pytest.mark.parametrize(
    "reply",
    [Reply(400, LEAK), Reply(401, LEAK), Reply(body={"authorized": False, "prefix": KEY[:14]})],
)
def test_a_wrong_key_is_named_at_once(reply):
    with Loopback(in_turn(reply)) as server, pytest.raises(InputError) as caught:
        using(server, RemoteService.start)
    assert str(caught.value) == f"{server.url} refuses the key; check the key in SERVICE_KEY"
    assert len(server.requests) == 1


def test_a_key_that_is_withdrawn_stops_the_run():
    refusal = Reply(400, {"detail": {"error": {"code": "unauthorised"}}})
    with healthy(refusal) as server, pytest.raises(RunError, match="refuses the key"):
        using(server, ask)


@pytest.mark.parametrize(
    "spoilt",
    [
        HANG_UP,
        Reply(500, LEAK),
        Reply(503),
        Reply(body=b"{"),
        Reply(body=[1]),
        Reply(body={"n": "1"}),
        Reply(body=b'{"n": NaN}'),
    ],
)
def test_what_may_have_run_is_sent_again_only_if_that_is_safe(spoilt):
    with healthy(spoilt, FINE) as server, pytest.raises(HttpError, match=server.url) as caught:
        using(server, ask)
    assert KEY[:6] not in str(caught.value)
    with healthy(spoilt, FINE) as server:
        assert using(server, lambda service: ask(service, is_transient)).n == 1


def test_what_was_turned_away_is_sent_again_but_not_for_ever():
    with healthy(Reply(429), FINE) as server:
        assert using(server, ask).n == 1
    with healthy(Reply(429)) as server, pytest.raises(HttpError, match="429"):
        using(server, ask)
    assert sum(request.path == "/ask" for request in server.requests) == 1 + module.RETRIES


def test_episodes_wait_out_an_outage_together_and_off_their_clocks(monkeypatch):
    monkeypatch.setattr(module, "WATCH_S", 60)  # or a slow reply would also ask for the health
    server = Loopback(in_turn(FINE))

    async def episode(service):
        async with PausableTimeout(1.0).running():
            return await ask(service)

    async def work(service):
        asyncio.get_running_loop().call_later(1.5, server.listen)
        return await asyncio.gather(*(episode(service) for _ in range(8)))

    assert len(using(server, work)) == 8
    server.close()
    assert sum(request.path == "/health" for request in server.requests) == 1


def test_the_line_for_a_connection_is_off_the_clock():
    async def episode(service):
        async with PausableTimeout(2.0).running():
            return await ask(service)

    async def work(service):
        return await asyncio.gather(*(episode(service) for _ in range(25)))

    with Loopback(lambda _: threading.Event().wait(0.1) or FINE) as server:
        assert len(using(server, work, connections=1)) == 25


def test_a_service_that_hangs_stops_the_run_before_a_long_request_would_end():
    with Fake() as server:
        server.spoil = server.hang
        with pytest.raises(RunError, match=f"{server.url}.*outage_timeout_s"):
            using(server, ask, outage_timeout_s=0.5)


def test_so_does_one_that_answers_only_its_health_check():
    async def work(service):
        for _ in range(5):
            with pytest.raises(HttpError):
                await ask(service, is_transient)

    with Fake() as server:
        server.spoil = lambda request, serve: serve() if request.body is None else server.hang()
        with pytest.raises(RunError, match=f"{server.url}.*no request has been answered"):
            using(server, work, request_timeout_s=0.05, outage_timeout_s=0.6)


def test_a_release_outlasts_an_outage():
    server = Loopback(in_turn(FINE))

    async def work(service):
        service.release("/end", {})
        asyncio.get_running_loop().call_later(0.4, server.listen)

    using(server, work)
    server.close()
    assert server.requests[-1].path == "/end"


@pytest.mark.parametrize("part", [KEY, KEY[:6], KEY[:15], KEY[9:20], KEY[-8:]])
def test_a_part_of_the_key_is_redacted(part):
    assert HttpClient("http://localhost", 1, KEY).redact(f"a {part}, {part}") == "a [key], [key]"
