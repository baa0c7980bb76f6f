"""The middleware that a started vLLM gets, loaded as vLLM loads it."""

import importlib
import os
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from orchestrator.config.run import Config
from orchestrator.inference.server import ServerSettings
from orchestrator.inference.vllm.command import vllm_command
from orchestrator.records import ModelInput
from tests.inference.vllm.mock import KEY, PARAMS, PROMPT, MockVllm, adapter

pytestmark = pytest.mark.extras


@pytest.fixture
def guarded(tmp_path, monkeypatch):
    """A client of an app that answers 200 on every route, behind the command's middleware."""
    from starlette.applications import Starlette
    from starlette.responses import Response
    from starlette.routing import Mount
    from starlette.testclient import TestClient

    (tmp_path / "vllm").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", "/my/plugins")
    config = Config(model={"base": "org/model"}, environment={"kind": "arithmetic"})
    settings = ServerSettings("org/model", None, "127.0.0.1", 1, KEY, 8, gpu_count=0)
    command, variables = vllm_command(config, settings)
    (name,) = (each.partition("=")[2] for each in command if each.startswith("--middleware="))
    folder, inherited = variables["PYTHONPATH"].split(os.pathsep)
    assert inherited == "/my/plugins"
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("VLLM_API_KEY", variables["VLLM_API_KEY"])
    module, attribute = name.rsplit(".", 1)
    app = Starlette(routes=[Mount("/", Response())])
    app.add_middleware(getattr(importlib.import_module(module), attribute))
    with TestClient(app) as client:
        yield client


def test_all_that_rlrun_sends_gets_in_and_without_the_key_only_the_health_check(guarded, tmp_path):
    async def act(client):
        await client.sample(ModelInput.from_tokens(PROMPT), replace(PARAMS, stop=("a",)))
        await client.update_weights(adapter(tmp_path / "adapter"), 1)
        await client.sleep()
        await client.update_weights(tmp_path, 2)
        await client.wake()
        await client.is_alive()

    with MockVllm() as server:
        server.play(act)
    assert {"/collective_rpc", "/health"} <= {urlsplit(each.path).path for each in server.requests}
    for sent in server.requests:
        refused = 200 if sent.path == "/health" else 401
        for key, status in ((sent.authorization, 200), ("Bearer another", refused), ("", refused)):
            headers = {"Authorization": key} if key else {}
            assert guarded.request(sent.method, sent.path, headers=headers).status_code == status
