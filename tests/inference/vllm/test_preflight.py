import json
from types import SimpleNamespace

import pytest

from tests import tiny
from tests.configs import write
from tests.inference.vllm.mock import KEY
from tests.loopback import Reply
from tests.project import Project

SETTINGS = ("topology.engine=vllm", "compute.gpu_count=0")


@pytest.fixture
def programs(tmp_path, monkeypatch):
    elsewhere = SimpleNamespace(executable=str(tmp_path / "python"))
    monkeypatch.setattr("orchestrator.inference.vllm.command.sys", elsewhere)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return tmp_path / "bin"


def test_a_missing_vllm_is_named_at_preflight(project, programs):
    run = project.run(*SETTINGS, expect=2)
    assert "rlrun[train,vllm]" in " ".join(run.result.output.split())


def test_on_a_cpu_a_tied_head_is_not_trained_in_full(tmp_path, programs):
    write(programs / "vllm", "#!/bin/sh\n").chmod(0o755)
    project = Project(tmp_path, tiny.save(tmp_path / "model", tie_word_embeddings=True))
    assert "set model.lora" in " ".join(project.run(*SETTINGS, expect=2).result.output.split())


def test_an_adapter_on_fused_experts_is_refused(tmp_path, programs):
    write(programs / "vllm", "#!/bin/sh\n").chmod(0o755)
    model = tiny.save(tmp_path / "model", "qwen3_moe", mlp_only_layers=[0])
    run = Project(tmp_path, model).run(
        *SETTINGS, "model.lora.target_modules=['down_proj']", expect=2
    )
    assert "cannot load an adapter on fused experts" in " ".join(run.result.output.split())


@pytest.mark.parametrize(
    ("settings", "length"),
    [((), -1), (("rollout.max_prompt_tokens=100", "evaluation.max_new_tokens=50"), 150)],
)
def test_the_server_is_started_for_the_longest_episode(project, programs, settings, length):
    write(programs / "vllm", '#!/bin/sh\necho "$@"; exit 1\n').chmod(0o755)
    run = project.run(*SETTINGS, *settings, expect=1)
    assert f" --max-model-len={length} " in (run.path / "logs/replica-0.log").read_text()


def test_a_server_without_room_for_one_long_prompt_is_refused_before_any_sample(
    project, server, monkeypatch
):
    monkeypatch.setenv("SERVER_KEY", KEY)
    card = {"id": str(project.model), "max_model_len": 50}
    server.faults["/v1/models"] = Reply(200, {"data": [card]})
    with (project.folder / "train.jsonl").open("a") as rows:
        rows.write(json.dumps({"prompt": "x y " * 20, "answer": "x"}) + "\n")
    attach = (f"topology.url={server.url}", "topology.api_key_env=SERVER_KEY")
    run = project.run(*SETTINGS, "topology.type=single_node_split", *attach, expect=1)
    assert "has room for 50; lower max_new_tokens" in " ".join(run.result.output.split())
    assert not server.posts
