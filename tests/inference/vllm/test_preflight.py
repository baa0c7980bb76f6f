from types import SimpleNamespace

import pytest

from tests import tiny
from tests.configs import write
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
    assert "pipx install" in " ".join(run.result.output.split())


def test_on_a_cpu_a_tied_head_is_not_trained_in_full(tmp_path, programs):
    write(programs / "vllm", "#!/bin/sh\n").chmod(0o755)
    project = Project(tmp_path, tiny.save(tmp_path / "model", tie_word_embeddings=True))
    assert "set model.lora" in " ".join(project.run(*SETTINGS, expect=2).result.output.split())
