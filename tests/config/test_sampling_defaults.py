"""How many episodes sample at once, and whether in lockstep, depends on where sampling runs."""

import tomllib

import pytest

from orchestrator.config.run import Config, to_document
from tests.project import ROOT

BATCH = {"prompts_per_step": 64, "group_size": 8}
VLLM = {"engine": "vllm"}
SPLIT = {"type": "single_node_split", "gpus_for_inference": 4, "gpus_for_training": 4}
OWN = {"kind": "python", "factory": "game:Game"}


def config(**tables):
    given = {"model": {"base": "a/b"}, "environment": {"kind": "arithmetic"}, "rollout": BATCH}
    return Config.model_validate(given | tables)


def sampling(settings, on_gpu):
    return settings.concurrency(on_gpu), settings.in_lockstep(on_gpu)


@pytest.mark.parametrize(
    ("tables", "on_cpu", "on_gpu"),
    [
        ({}, (64, True), (512, False)),
        ({"topology": VLLM}, (512, False), (512, False)),
        ({"rollout": BATCH | {"max_staleness": 2}}, (64, False), (1536, False)),
        ({"rollout": {}}, (64, True), (256, False)),
        ({"rollout": {}, "topology": SPLIT | {"tensor_parallel": 2}}, (64, True), (512, False)),
        ({"rollout": {"concurrency": 64, "deterministic": True}}, (64, True), (64, True)),
        ({"rollout": {"concurrency": 7, "deterministic": False}}, (7, False), (7, False)),
        ({"environment": OWN}, (64, True), (64, False)),
        ({"environment": OWN | {"max_episodes": 200}}, (64, True), (512, False)),
        ({"environment": {"kind": "openenv"}}, (64, True), (64, False)),
        ({"environment": {"kind": "verifiers", "package": "wordle"}}, (64, True), (64, False)),
        ({"environment": {"kind": "arithmetic", "tools": ["a:b"]}}, (64, True), (64, False)),
    ],
)
def test_the_defaults_suit_the_place(tables, on_cpu, on_gpu):
    for settings in (config(**tables), Config.model_validate(to_document(config(**tables)))):
        assert [sampling(settings, place) for place in (False, True)] == [on_cpu, on_gpu]


def test_an_endpoint_is_not_flooded_from_a_machine_with_a_gpu():
    assert config(topology={"engine": "openai"}).concurrency(on_gpu=True) == 64


def test_a_stage_follows_its_own_batch():
    (stage,) = config(stages=[{"kind": "rl", "rollout": {"group_size": 16}}]).resolved_stages
    assert stage.settings.concurrency(on_gpu=True) == 1024


def test_an_old_run_samples_as_it_did():
    saved = tomllib.loads((ROOT / "tests/fixtures/format-1/run/config.toml").read_text())
    for stage in Config.model_validate(saved).views:
        assert sampling(stage.settings, on_gpu=True) == (64, True)
