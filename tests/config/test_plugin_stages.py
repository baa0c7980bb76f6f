"""A stage whose `kind` is an import path is validated, saved and planned."""

import json
import tomllib

import pytest

from orchestrator.config.loading import read_draft
from orchestrator.config.run import Config, to_document, to_toml
from orchestrator.plugins import load_function
from orchestrator.store.inputs import input_files
from tests.configs import MINIMAL, flags, model_folder, plan, write
from tests.project import rlrun

STAGE = """
    from pathlib import Path

    from orchestrator.config.section import DataSource
    from orchestrator.config.stages import POLICY, REFERENCE, ModelRole, RowBatch
    from orchestrator.stages.base import TrainingStage
    from orchestrator.stages.sft import SftStage

    Path(__file__).with_name("imported").touch()

    class Pairs(TrainingStage):
        data: DataSource
        beta: float = 0.1
        frozen: bool = False
        critic: bool = False

        def roles(self, settings):
            return (POLICY, *[REFERENCE] * self.frozen, *[ModelRole("critic", True)] * self.critic)

        def row_batch(self):
            return RowBatch(rows=4, max_tokens=64)

        def build(self, context):
            raise AssertionError("planning trains nothing")

    class Smoothed(SftStage):
        smoothing: float = 0.0

    def function():
        pass
"""
TABLES = """
    [compute]
    gpu_type = "H100"
    [[stages]]
    kind = "./mine.py:Pairs"
    data = "rows.jsonl"
"""


@pytest.fixture
def path(tmp_path):
    model_folder(tmp_path / "model")
    write(tmp_path / "mine.py", STAGE)
    chats = (
        [{"role": "user", "content": f"{n}"}, {"role": "assistant", "content": "a"}]
        for n in range(16)
    )
    write(tmp_path / "rows.jsonl", *(json.dumps({"messages": each}) + "\n" for each in chats))
    return write(tmp_path / "c.toml", MINIMAL.replace("org/model", "./model"), TABLES)


def loaded(path, *overrides):
    draft = read_draft(Config, path, overrides, load_function)
    assert draft.diagnostics() == []
    return draft.config


def test_validate_does_not_run_the_file_and_says_what_it_skipped(path):
    result = rlrun("validate", path, "--strict", "--set", "compute.gpu_type=")
    assert result.exit_code == 0, result.output
    assert "stages.0.kind: skipped" in result.output
    assert not path.with_name("imported").exists()


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("./mine.py:Pair", "did you mean `Pairs`"),
        ("./absent.py:Pairs", "absent.py"),
        ("./mine.py", 'must look like "./file.py:name"'),
    ],
)
@pytest.mark.parametrize("command", ["validate", "plan"])
def test_a_wrong_path_is_reported_at_its_line(path, command, kind, message):
    path.write_text(path.read_text().replace("./mine.py:Pairs", kind))
    result = rlrun(command, path)
    assert result.exit_code == 2
    assert "c.toml:8: error: stages.0.kind" in result.output
    assert message in result.output


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.0.bta=1", "stages.0.bta: unknown key; did you mean `beta`?"),
        ("stages.0.beta=high", "stages.0.beta: should be a valid number"),
        ("stages.0.data=", "stages.0.data: is required"),
        ("stages.0.kind=FOLDER/mine.py:function", "stages.0.kind: must name a subclass"),
    ],
)
def test_plan_checks_the_keys_against_the_class(path, override, message):
    result = rlrun("plan", path, *flags([override.replace("FOLDER", str(path.parent))]))
    assert result.exit_code == 2
    assert message in result.output


def test_the_overridden_tables_are_checked_without_the_class(path):
    result = rlrun("validate", path, "--set", "stages.0.training.stps=1")
    assert "stages.0.training.stps: unknown key; did you mean `steps`?" in result.output


def test_it_is_planned_as_a_training_stage_named_after_its_class(path):
    planned = plan(path, "training.steps=7")
    names = [job["name"] for job in planned["jobs"]]
    assert names == ["preflight", "evaluate-before", "Pairs", "evaluate-after"]
    assert planned["jobs"][2]["kind"] == f"{path.with_name('mine.py')}:Pairs"
    assert (planned["optimizer_steps"], planned["training_rollouts"]) == (7, 0)


def test_memory_and_disk_follow_its_roles(path):
    def sizes(*overrides):
        planned = plan(path, "training.offload_optimizer=false", *overrides)
        parts = planned["memory"][0]["parts"]
        return parts["weights"], parts["optimizer"], planned["disk"]["checkpoint_bytes"]

    weights, optimizer, checkpoints = sizes()
    assert sizes("stages.0.frozen=true") == (2 * weights, optimizer, checkpoints)
    assert sizes("stages.0.critic=true") == (2 * weights, 2 * optimizer, 2 * checkpoints)


def test_a_frozen_role_gets_the_reference_gpus(path):
    split = "{type='single_node_split', gpus_for_inference=1, gpus_for_training=2, gpus_for_reference=1}"
    planned = plan(path, "stages.0.frozen=true", "compute.gpu_count=4", f"topology={split}")
    assert planned["jobs"][2]["placement"] == "trainer on 2 x H100; reference on 1 x H100"


def test_its_file_and_its_data_are_inputs_of_the_run(path):
    assert input_files(loaded(path)) == [path.with_name("mine.py"), path.with_name("rows.jsonl")]


def test_the_saved_config_reads_back_without_the_class(path):
    config = loaded(path, "stages.0.training.steps=3")
    path.with_name("mine.py").unlink()
    saved = to_document(Config.model_validate(tomllib.loads(to_toml(config))))
    assert saved == to_document(config)
    assert saved["stages"][0]["beta"] == 0.1


def test_a_built_in_kind_can_be_subclassed(path):
    path.write_text(path.read_text().replace(":Pairs", ":Smoothed"))
    overrides = ("stages.0.smoothing=0.1", "stages.0.epochs=3")
    assert plan(path, *overrides)["optimizer_steps"] == 6
    (saved,) = to_document(loaded(path, *overrides))["stages"]
    assert (saved["kind"], saved["smoothing"]) == (f"{path.with_name('mine.py')}:Smoothed", 0.1)


def test_it_can_be_named_as_a_module(path, monkeypatch):
    path.with_name("mine.py").rename(path.with_name("installed_stages.py"))
    monkeypatch.syspath_prepend(path.parent)
    assert plan(path, "stages.0.kind=installed_stages:Pairs")["stages"][0]["name"] == "Pairs"
