import asyncio
import itertools
import logging
import time
import traceback
from contextlib import closing
from email.utils import formatdate

import pytest

from orchestrator.errors import InputError
from orchestrator.runtime.http import NO_RETRIES, HttpClient, HttpError, RetryRule, read_api_key
from tests.loopback import HANG_UP, Loopback, Reply, in_turn

KEY = "secret_key"
ALWAYS = RetryRule(lambda _: True)


def ask(url, retries=NO_RETRIES, timeout_s=5, **settings):
    async def main():
        client = HttpClient(url, 1, KEY, **settings)
        try:
            return await client.request(
                "POST", "/x", {"a": 1}, timeout_s=timeout_s, retries=retries
            )
        finally:
            await client.close()

    return asyncio.run(main())


def failure(answer, **settings):
    with Loopback(answer) as server, pytest.raises(HttpError) as caught:
        ask(server.url, **settings)
    return caught.value, len(server.requests)


@pytest.fixture
def pauses(monkeypatch):
    """Each is drawn at its ceiling, and recorded in place of being slept."""
    taken = []

    async def sleep(seconds):
        taken.append(seconds)

    monkeypatch.setattr("orchestrator.runtime.retries.asyncio.sleep", sleep)
    monkeypatch.setattr(
        "orchestrator.runtime.retries.random.uniform", lambda low, high: high + 1000 * low
    )
    return taken


def test_json_goes_out_with_the_key_and_comes_back():
    with Loopback(in_turn(Reply(201, [1]))) as server:
        assert ask(f"{server.url}/v1/?version=2") == [1]
    (request,) = server.requests
    assert (request.path, request.body) == ("/v1/x?version=2", {"a": 1})
    assert request.authorization == f"Bearer {KEY}"


def test_a_thousand_requests_share_a_few_connections():
    async def main(client):
        replies = await asyncio.gather(
            *(client.request("POST", "/", n, timeout_s=30) for n in range(1024))
        )
        await client.close()
        return replies

    with Loopback(lambda request: Reply(200, request.body)) as server:
        assert asyncio.run(main(HttpClient(server.url, 64))) == list(range(1024))
    assert 1 < len({request.port for request in server.requests}) <= 128


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_client_outlives_its_event_loop():
    async def main(client):
        return await asyncio.gather(*(client.request("POST", "/", n, timeout_s=5) for n in (1, 2)))

    with Loopback(lambda request: Reply(200, request.body)) as server:
        client = HttpClient(server.url, 1)
        assert asyncio.run(main(client)) == asyncio.run(main(client)) == [1, 2]


def test_a_cancelled_request_gives_its_turn_back():
    async def main(client):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.request("POST", "/", 0.5, timeout_s=5), 0.1)
        reply = await client.request("POST", "/", 0, timeout_s=5)
        await client.close()
        return reply

    with Loopback(lambda request: time.sleep(request.body) or Reply(200, request.body)) as server:
        assert asyncio.run(main(HttpClient(server.url, 1))) == 0


def test_pauses_double_and_tries_are_bounded(pauses):
    error, count = failure(in_turn(Reply(503)), retries=ALWAYS)
    assert (error.status, count, pauses) == (503, 4, [0.15, 0.3, 0.6])


def test_only_what_the_caller_allows_is_retried(pauses):
    only_503 = RetryRule(lambda error: error.status == 503)
    error, count = failure(in_turn(Reply(503), Reply(500)), retries=only_503)
    assert (error.status, count) == (500, 2)


@pytest.mark.parametrize(
    ("header", "wait_s"), [("7", 7), ("date", 20), ("soon", 0), ("nan", 0), ("-5", 0)]
)
def test_retry_after_is_waited_out(pauses, header, wait_s):
    value = formatdate(time.time() + 20.5, usegmt=True) if header == "date" else header
    with Loopback(in_turn(Reply(429, headers={"Retry-After": value}), Reply(200, 1))) as server:
        assert ask(server.url, ALWAYS) == 1
    assert pauses == [pytest.approx(wait_s + 0.15, abs=2 if header == "date" else 0.001)]


def test_a_wait_beyond_the_budget_is_not_cut_short(pauses):
    _, count = failure(in_turn(Reply(429, headers={"Retry-After": "20"})), retries=ALWAYS)
    assert (count, pauses) == (2, [20.15])


def test_a_trickle_does_not_extend_the_deadline():
    trickle = (time.sleep(0.02) or b" " for _ in range(500))
    assert failure(in_turn(Reply(200, trickle)), timeout_s=0.2)[0].kind == "timeout"


def test_an_endless_reply_is_cut_off():
    flood = Reply(200, itertools.repeat(b" " * 4096))
    assert failure(in_turn(flood), max_reply_bytes=10_000)[0].kind == "too_large"


def test_a_refusal_is_told_from_a_hang_up():
    with closing(Loopback(None)) as deaf, pytest.raises(HttpError) as refused:
        ask(deaf.url)
    assert (refused.value.kind, failure(in_turn(HANG_UP))[0].kind) == ("unreachable", "broken")


@pytest.mark.parametrize(
    ("reply", "kind", "code"),
    [
        (Reply(401, {"error": {"message": KEY, "code": "bad_key"}}), "status", "bad_key"),
        (Reply(401, {"code": KEY}), "status", ""),
        (Reply(500, KEY.encode()), "status", ""),
        (Reply(307, headers={"Location": f"/{KEY}"}), "status", ""),
        (Reply(200, KEY.encode()), "malformed", ""),
    ],
)
def test_no_failure_shows_the_key(reply, kind, code, caplog):
    caplog.set_level(logging.INFO)
    error, count = failure(in_turn(reply))
    assert (error.kind, error.code, count) == (kind, code, 1)
    assert KEY not in "".join(traceback.format_exception(error)) + caplog.text


@pytest.mark.parametrize("value", ["", " ", f"{KEY}\nmore", f"{KEY}é"])
def test_an_unusable_key_is_refused_unseen(value, monkeypatch):
    monkeypatch.setenv("SOME_KEY", value)
    with pytest.raises(InputError, match="SOME_KEY") as caught:
        read_api_key("SOME_KEY")
    assert KEY not in str(caught.value)
