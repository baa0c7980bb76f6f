import asyncio

import pytest

from orchestrator.errors import RunError
from orchestrator.inference.server import ServerGoneError
from orchestrator.records import ModelInput
from tests.inference.vllm.mock import PARAMS, PROMPT, adapter
from tests.loopback import Reply

SAMPLE = "/v1/completions"
RELOAD = [
    "/pause?mode=wait",
    "/update_weight_version",
    "/collective_rpc",
    "/reset_prefix_cache",
    "/resume",
]
IN_FLIGHT = [
    "/pause?mode=keep&clear_cache=false",
    "/update_weight_version",
    "/collective_rpc",
    "/resume",
]


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr("orchestrator.inference.vllm.client.RESET_PAUSES_S", (0, 0))


def sample(client):
    return asyncio.ensure_future(client.sample(ModelInput.from_tokens(PROMPT), PARAMS))


def salts(server):
    return [each.body["cache_salt"] for each in server.requests if each.path == SAMPLE]


def test_a_reply_continues_across_reloads_and_later_ones_share_no_prefix_with_it(server, tmp_path):
    async def act(client):
        await client.update_weights(tmp_path, 1)
        under_way, queued = await server.held_sample(client), sample(client)
        for version in (2, 3):
            await client.update_weights(tmp_path / str(version), version)
        assert not under_way.done()
        server.flowing.set()
        return [(await each).weights_version for each in (under_way, queued)]

    assert server.play(act, connections=1) == [1, 3]
    assert server.posts == [*RELOAD, SAMPLE, *IN_FLIGHT, *IN_FLIGHT, SAMPLE]
    assert server.weights == str(tmp_path / "3")
    old, new = salts(server)
    assert (old.startswith("rlrun-1-"), new) == (True, server.label)


def test_a_request_that_comes_during_a_reload_waits_for_its_end(server, tmp_path):
    async def act(client):
        reloading = asyncio.ensure_future(client.update_weights(tmp_path, 1))
        await asyncio.sleep(0)
        during = sample(client)
        await reloading
        return (await during).weights_version

    assert server.play(act) == 1
    assert server.posts == [*RELOAD, SAMPLE]


def test_a_reply_that_spans_a_failed_reload_is_refused(server, tmp_path):
    async def act(client):
        under_way = await server.held_sample(client)
        server.faults["/collective_rpc"] = Reply(500, {"error": {"message": "no such file"}})
        with pytest.raises(RunError, match="no such file"):
            await client.update_weights(tmp_path, 1)
        server.flowing.set()
        await under_way

    with pytest.raises(RunError, match="may hold other weights"):
        server.play(act)


@pytest.mark.parametrize("last", [1, 2], ids=["no update", "update"])
def test_full_weights_are_discarded_in_sleep_and_are_back_before_the_cache(server, tmp_path, last):
    async def act(client):
        await client.update_weights(tmp_path / "1", 1)
        await client.sleep()
        held = sample(client)
        if last == 2:
            await client.update_weights(tmp_path / "2", 2)
        await client.wake()
        return (await held).weights_version

    assert server.play(act) == last
    assert server.weights == str(tmp_path / str(last))
    assert server.posts[len(RELOAD) :] == [
        "/sleep?level=2",
        "/wake_up?tags=weights",
        "/update_weight_version",
        "/collective_rpc",
        "/wake_up?tags=kv_cache",
        SAMPLE,
    ]


def test_the_base_model_under_an_adapter_is_never_discarded(server, tmp_path):
    async def act(client):
        await client.update_weights(tmp_path, 1)
        await client.update_weights(adapter(tmp_path / "2"), 2)
        await client.sleep()
        await client.wake()

    server.play(act)
    assert server.posts[-2:] == ["/sleep?level=1", "/wake_up"]


def test_an_adapter_waits_for_nothing_and_stays_while_it_is_used(server, tmp_path):
    async def act(client):
        await client.update_weights(adapter(tmp_path / "1"), 1)
        under_way = await server.held_sample(client)
        for version in (2, 3):
            await client.update_weights(adapter(tmp_path / str(version)), version)
        assert [path[-1] for path in server.adapters.values()] == ["1", "3"]
        server.flowing.set()
        return [(await each).weights_version for each in (under_way, sample(client))]

    assert server.play(act) == [1, 3]
    assert list(server.adapters.values()) == [str(tmp_path / "3")]
    assert "/pause?mode=wait" not in server.posts


def test_a_version_that_comes_again_gets_a_new_name(server, tmp_path):
    for _ in range(2):
        server.play(lambda client: client.update_weights(adapter(tmp_path), 1))
    loads = [each.body for each in server.requests if each.path == "/v1/load_lora_adapter"]
    assert len({body["lora_name"] for body in loads}) == 2


def test_what_is_published_during_sleep_is_there_for_the_first_sample(server, tmp_path):
    async def act(client):
        await client.sleep()
        held = sample(client)
        await client.update_weights(adapter(tmp_path / "1"), 1)
        await client.update_weights(tmp_path, 2)
        await client.update_weights(adapter(tmp_path / "3"), 3)
        await client.update_weights(adapter(tmp_path / "4"), 4)
        await client.sleep()
        await client.wake()
        await client.wake()
        return (await held).weights_version

    assert server.play(act) == 4
    assert server.posts == ["/sleep?level=1", "/wake_up", *RELOAD, "/v1/load_lora_adapter", SAMPLE]


def test_closing_releases_held_samples(server):
    async def act(client):
        await client.sleep()
        held = sample(client)
        await asyncio.sleep(0)
        await client.close()
        await held

    with pytest.raises(ServerGoneError):
        server.play(act)


@pytest.mark.parametrize(
    ("path", "reply", "said"),
    [
        ("/reset_prefix_cache", Reply(200, {"success": False}), "cannot reset its prefix cache"),
        ("/reset_prefix_cache", Reply(200, b""), "cannot reset its prefix cache"),
        ("/collective_rpc", Reply(500, {"error": {"message": "no such file"}}), "no such file"),
        ("/pause", Reply(500, {"error": "Failed to pause"}), "Failed to pause"),
        ("/pause", Reply(404, {"detail": "Not Found"}), "VLLM_SERVER_DEV_MODE=1"),
        ("/update_weight_version", Reply(200), "reports other weights"),
    ],
)
def test_after_a_failed_reload_the_server_runs_and_nothing_is_sampled(
    server, tmp_path, path, reply, said
):
    async def act(client):
        server.faults[path] = reply
        with pytest.raises(RunError, match=said):
            await client.update_weights(tmp_path, 1)
        assert not server.is_halted
        with pytest.raises(RunError, match="may hold other weights"):
            await sample(client)
        server.faults.clear()
        await client.update_weights(tmp_path, 2)
        return (await sample(client)).weights_version

    assert server.play(act) == 2


def test_a_cancelled_reload_leaves_the_server_running(server, tmp_path):
    async def act(client):
        loop = asyncio.get_running_loop()
        publishing = asyncio.ensure_future(client.update_weights(tmp_path, 1))

        def cancel(usual):
            loop.call_soon_threadsafe(publishing.cancel)
            return usual

        server.faults["/collective_rpc"] = cancel
        await asyncio.wait([publishing])
        assert publishing.cancelled()

    server.play(act)
    assert not server.is_halted


@pytest.mark.parametrize(("path", "said"), [("/resume", "paused"), ("/wake_up", "asleep")])
def test_a_200_that_leaves_the_server_halted_is_a_failure(server, tmp_path, path, said):
    async def act(client):
        server.faults[path] = Reply(200)
        await client.update_weights(tmp_path, 1)
        await client.sleep()
        await client.wake()

    with pytest.raises(RunError, match=f"stays {said}"):
        server.play(act)


@pytest.mark.parametrize(
    ("reply", "said"),
    [(Reply(200), "does not list the adapter"), (Reply(404), "--enable-lora")],
)
def test_an_adapter_that_did_not_load_is_not_used(server, tmp_path, reply, said):
    async def act(client):
        with pytest.raises(RunError, match=said):
            await client.update_weights(adapter(tmp_path), 1)
        return (await sample(client)).weights_version

    server.faults["/v1/load_lora_adapter"] = reply
    assert server.play(act) == 0


def test_a_reply_from_other_weights_is_refused(server, tmp_path):
    async def relabelled(client):
        await client.update_weights(tmp_path, 1)
        server.label = "default"
        await sample(client)

    async def without_the_adapter(client):
        await client.update_weights(adapter(tmp_path / "a"), 1)
        server.faults[SAMPLE] = lambda usual: Reply(200, usual.body | {"model": "base"})
        await sample(client)

    for act in (relabelled, without_the_adapter):
        with pytest.raises(RunError, match="is not from version 1"):
            server.play(act)


@pytest.mark.parametrize("left", [{"label": "rlrun-7-0"}, {"is_halted": True}])
def test_a_server_that_an_earlier_run_used_is_not_taken_for_the_base_model(server, left):
    vars(server).update(left)
    with pytest.raises(RunError, match="an earlier run has used it"):
        server.play(sample)
    assert not server.is_halted


def test_a_server_without_the_optional_endpoints_serves(server, tmp_path):
    async def act(client):
        await client.update_weights(tmp_path, 1)
        assert await client.is_alive()
        return (await sample(client)).weights_version

    optional = ("/is_sleeping", "/weight_info", "/update_weight_version")
    server.faults = dict.fromkeys(optional, Reply(404))
    server.change_choice(weight_versions=None)
    assert server.play(act) == 1
