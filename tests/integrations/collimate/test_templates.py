"""Baking templates, blocking the network, and reaching the daemon through its socket."""

import pytest

from orchestrator.errors import InputError
from orchestrator.integrations.collimate.backend import OPEN_NETWORK
from orchestrator.sandbox.base import CommandResult
from orchestrator.sandbox.spec import SandboxSpec
from tests.integrations.collimate.server import IMAGE, KEY, TEMPLATE, running
from tests.sandbox.driving import shell, with_pool, with_sandbox

TEMPLATES = "orchestrator.integrations.collimate.templates"


@pytest.fixture
def gateway(monkeypatch):
    monkeypatch.setattr(f"{TEMPLATES}.POLL_S", 0)
    with running(gateway=True) as server:
        yield server


def start(server, settings=None, **spec):
    with_pool(server.config(**settings or {}), lambda pool: pool.start(SandboxSpec(**spec)))


def bodies(server, path):
    return [each.body for each in server.requests if each.path == path]


def test_an_image_is_baked_once_whoever_names_it(gateway):
    start(gateway, {"template": None, "image": IMAGE})
    start(gateway, image=IMAGE)
    (baked,) = gateway.templates.keys() - {TEMPLATE}
    assert {body["template"] for body in bodies(gateway, "/v1/sandboxes")} == {baked}
    assert gateway.operations.count("poll") == 4 + 1


def test_a_rows_template_replaces_the_configs_image(gateway):
    start(gateway, {"template": None, "image": IMAGE}, image=TEMPLATE)
    assert "bake" not in gateway.operations


def test_each_lock_file_has_a_template_of_its_own(gateway):
    gateway.faults["bake"] = [gateway.error(403, "forbidden", "baking needs pro")] * 3
    for lock in ("a==1", "a==2", "a==1"):
        with pytest.raises(InputError, match=r"403.*baking needs pro.*check the key"):
            start(gateway, requirements=lock)
    first, second, third = bodies(gateway, "/v1/templates")
    assert first == third
    assert first["name"] != second["name"]
    assert (first["image"], first["ready"]["network"]) == (IMAGE, True)


def test_a_failed_bake_gives_its_reason(gateway):
    with pytest.raises(InputError, match=r"failed to bake no:such .*: manifest unknown") as caught:
        start(gateway, image="no:such")
    assert KEY not in str(caught.value)


def test_a_bake_has_a_time_limit(gateway):
    with pytest.raises(InputError, match=r"has not baked .* within 1e-09 s \(Pending\)"):
        start(gateway, {"build_timeout_s": 1e-9}, image=IMAGE)


@pytest.mark.parametrize(
    ("lock", "reason"),
    [
        ("".join(f"package{n}==1\n" for n in range(9000)), "up to 96 KiB"),
        ("--index-url https://ann:hunter22@localhost/simple\na==1", "holds a password"),
    ],
    ids=["long", "password"],
)
def test_some_requirements_are_never_sent(gateway, lock, reason):
    with pytest.raises(InputError, match=reason):
        start(gateway, requirements=lock)
    assert "bake" not in gateway.operations


def test_a_daemon_cannot_bake():
    with running() as daemon, pytest.raises(InputError, match="only Collimate's gateway can bake"):
        start(daemon, requirements="a==1")


@pytest.mark.parametrize("is_known", [True, False])
def test_a_template_that_takes_no_network_rule_still_starts(gateway, is_known, caplog):
    gateway.templates[TEMPLATE].has_network = False
    gateway.faults["create"] = [] if is_known else [gateway.error(400, "bad_request")]
    start(gateway)
    assert ["egress" in body for body in bodies(gateway, "/v1/sandboxes")] == [True, False]
    assert (OPEN_NETWORK in caplog.text) != is_known


def test_the_daemon_is_reached_through_its_socket(socket_path, monkeypatch):
    with running() as proxy, running(socket_path=socket_path) as daemon:
        monkeypatch.setenv("http_proxy", proxy.url)
        result = with_sandbox(daemon.config(), lambda sandbox: shell(sandbox, "cat", b"hi"))
        assert (result, proxy.requests) == (CommandResult(0, b"hi"), [])
    with pytest.raises(InputError, match=r"unix:///.*sock/v1/health cannot be reached"):
        start(daemon)
