"""The registry of kinds, what a kind needs, and the traits of keys."""

import subprocess
import sys

import pytest

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.graders import GraderConfig
from orchestrator.config.keys import split_key
from orchestrator.config.kind import EngineKind, kind_of
from orchestrator.config.registry import ENGINES, ENVIRONMENTS, GRADERS, STAGES, load_kind
from orchestrator.config.run import Config
from orchestrator.config.stages import StageConfig
from orchestrator.config.traits import Trait, keys_with, traits_at


def config(**tables):
    return Config.model_validate({"model": {"base": "org/model"}, **tables})


def modules_imported_by(code):
    program = f"import sys\n{code}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())


@pytest.mark.parametrize(
    ("kinds", "base"),
    [(STAGES, StageConfig), (ENVIRONMENTS, EnvironmentConfig), (GRADERS, GraderConfig)],
)
def test_each_entry_names_the_class_of_that_kind(kinds, base):
    classes = [load_kind(path) for path in kinds.values()]
    assert all(issubclass(each, base) for each in classes)
    assert [kind_of(each) for each in classes] == list(kinds)


def test_each_engine_in_the_registry_can_be_chosen():
    for name in ENGINES:
        assert isinstance(config(topology={"engine": name}).topology.engine_kind, EngineKind)


def test_no_kind_imports_a_heavy_library():
    imported = modules_imported_by(
        "from orchestrator.config.registry import *\n"
        "for kinds in (STAGES, ENVIRONMENTS, GRADERS, ENGINES):\n"
        "    list(map(load_kind, kinds.values()))"
    )
    assert not imported & {"torch", "transformers", "ray", "datasets", "sympy", "httpx"}


def test_a_config_imports_only_the_kinds_that_it_names():
    imported = modules_imported_by(
        "from orchestrator.config.run import Config\n"
        "Config(model={'base': 'm'}, environment={'kind': 'wordle'})"
    )
    module_of = {kind: path.partition(":")[0] for kind, path in ENVIRONMENTS.items()}
    assert module_of["wordle"] in imported
    assert module_of["openenv"] not in imported


def test_inputs_are_found_by_type_and_keyed_as_they_are_written():
    graders = [
        {"kind": "python", "function": "/reward.py:score"},
        {"kind": "script", "script": "/check.py", "files": ["/helper.txt"]},
    ]
    needs = config(
        algorithm={"loss": "losses:mine"},
        environment={"kind": "dataset", "train": "/train.jsonl", "graders": graders},
        evaluation={"sets": [{"name": "s", "data": "/set.jsonl", "tools": ["tools:add"]}]},
        stages=[
            {"kind": "rl", "environment": {"kind": "wordle", "words": "/words.txt"}},
            {"kind": "sft", "data": "/chats.jsonl"},
        ],
    ).needs
    assert needs.data == {
        "environment.0.train": "/train.jsonl",
        "evaluation.sets.0.data": "/set.jsonl",
        "stages.1.data": "/chats.jsonl",
    }
    assert needs.files == {
        "environment.0.graders.1.script": "/check.py",
        "environment.0.graders.1.files.0": "/helper.txt",
        "stages.0.environment.words": "/words.txt",
    }
    assert needs.import_paths == {
        "algorithm.loss": "losses:mine",
        "environment.0.graders.0.function": "/reward.py:score",
        "evaluation.sets.0.tools.0": "tools:add",
    }


@pytest.mark.parametrize(
    ("kind", "sandbox"), [("arithmetic", False), ("coding", True), ("shell", True)]
)
def test_a_sandbox_is_needed_if_an_environment_or_its_grader_uses_one(kind, sandbox):
    assert config(environment={"kind": kind}).needs.sandbox == sandbox


@pytest.mark.parametrize(
    ("key", "traits"),
    [
        ("training.checkpoint_every", {Trait.OPERATIONAL}),
        ("stages.0.training.checkpoint_every", {Trait.OPERATIONAL}),
        ("training.learning_rate", set()),
        ("tracking.wandb.project", {Trait.OPERATIONAL}),
        ("compute.slurm.time", {Trait.PLACEMENT}),
        ("compute.executor", {Trait.PLACEMENT, Trait.RUN_WIDE}),
        ("rollout.group_size", {Trait.RL_ONLY}),
        ("environment.connections", {Trait.OPERATIONAL}),
        ("environment.0.connections", {Trait.OPERATIONAL}),
        ("environment.env_config.connections", set()),
        ("stages.7.training.checkpoint_every", set()),
    ],
)
def test_a_key_has_the_traits_of_its_field_and_its_tables(key, traits):
    run = config(
        environment={"kind": "synth_task_app"},
        stages=[{"kind": "rl", "training": {"checkpoint_every": 2}}],
    )
    assert traits_at(run, split_key(key)) == traits


def test_the_keys_that_decide_rewards_without_graders_are_marked():
    marked = {
        kind: list(keys_with(Trait.GRADING, load_kind(ENVIRONMENTS[kind])))
        for kind in ("python", "shell")
    }
    shell = "protected editable verify fail_to_pass pass_to_pass partial_credit verifier_files"
    assert marked == {"python": ["factory", "options"], "shell": shell.split()}
