"""Each command runs the checks that it has the access for, and a launch runs the rest."""

import subprocess
import sys

import pytest

from orchestrator import api
from orchestrator.bundled import CONFIGS
from orchestrator.errors import InputError
from tests.configs import MINIMAL, faults, flags, model_folder, write
from tests.project import ROOT, rlrun

ENDPOINT = "topology={engine='openai', url='http://localhost:1/v1'}"
GATEWAY = "sandbox={backend='collimate', urls=['http://localhost:1'], template='py', gateway=true}"
PROBE = """
    from pathlib import Path

    from orchestrator.config.checks import Access, requires
    from orchestrator.stages.rl import RlStage


    def ran(name):
        with Path(__file__).with_name("ran.txt").open("a") as file:
            print(name, file=file)
        return ()


    class Probe(RlStage):
        limit: int = 0

        def check(self, context):
            ran("config")
            if self.limit > 9:
                yield context.error(".limit", "is too high")

        @requires(Access.FILES)
        def files(self, context):
            return ran("files")

        @requires(Access.MACHINE)
        def machine(self, context):
            return ran("machine")

        @requires(Access.USER_CODE)
        def user_code(self, context):
            return ran("user-code") if context.trains else ()

        @requires(Access.CLUSTER)
        async def cluster(self, context, job, resources):
            if context.trains:
                ran("cluster")
                yield context.error(".limit", f"{job.name} has {resources.context_length} tokens")
"""
PROBE_STAGES = "stages=[{kind='evaluate'}, {kind='./probe.py:Probe'}]"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model_folder(tmp_path / "model")
    write(tmp_path / "probe.py", PROBE)
    return write(tmp_path / "c.toml", MINIMAL.replace("org/model", "./model"))


def checks_run(folder):
    file = folder / "ran.txt"
    return file.read_text().split() if file.exists() else []


def test_validate_says_that_it_skipped_a_users_stage_and_does_not_import_it(path):
    result = rlrun("validate", path, "--strict", "--set", PROBE_STAGES)
    assert result.exit_code == 0
    assert "skipped the keys and checks of `Probe`" in result.stdout
    assert checks_run(path.parent) == []


def test_a_plan_runs_each_check_that_needs_no_more_than_this_machine_once(path):
    assert rlrun("plan", path, "--set", PROBE_STAGES).exit_code == 0
    assert checks_run(path.parent) == ["config", "files", "machine"]


def test_an_invalid_config_is_reported_at_its_stage_without_looking_at_the_machine(path):
    result = rlrun("plan", path, *flags([PROBE_STAGES, "stages.1.limit=10"]))
    assert result.exit_code == 2
    assert "stages.1.limit: is too high" in result.output
    assert checks_run(path.parent) == ["config", "files"]


def test_preflight_runs_only_the_remaining_checks(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    write(project.folder / "probe.py", PROBE)
    run = project.run(PROBE_STAGES, expect=2)
    assert "stages.1.limit: Probe has 256 tokens" in run.result.stderr
    assert checks_run(project.folder) == ["config", "files", "machine", "user-code", "cluster"]


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        ([f"stages=[{{kind='rl'}}, {{kind='evaluate', {ENDPOINT}}}]"], "stages.1.topology.engine"),
        (
            ["environment={kind='coding', graders=[{kind='unit_tests'}]}", GATEWAY],
            "sandbox.api_key_env",
        ),
    ],
    ids=["an endpoint after training", "a gateway without a key"],
)
def test_strict_validation_refuses_what_a_launch_refuses_for_the_config_alone(path, overrides, key):
    assert [each["key"] for each in faults(path, *overrides)] == [key]
    assert rlrun("validate", path, "--strict", *flags(overrides)).exit_code == 2
    launch = rlrun("launch", path, *flags(overrides))
    assert (launch.exit_code, f"error: {key}" in launch.output) == (2, True)
    assert not (path.parent / "runs").exists()


def test_every_way_to_load_a_config_refuses_a_broken_rule(path):
    broken = "training.updates_per_step=7"
    sweep = rlrun("sweep", path, "--set", "sweep.grid={'training.updates_per_step'=[1, 7]}")
    write(path.with_name("replies.jsonl"), '{"completion": "1", "answer": 1}')
    grade = rlrun("grade", path, "replies.jsonl", "--set", broken)
    for result in (sweep, grade, rlrun("plan", path, "--set", broken)):
        assert (result.exit_code, "7 does not divide" in result.output) == (2, True)
    with pytest.raises(InputError, match="7 does not divide"):
        api.load(path, {"training.updates_per_step": 7})


def test_rows_that_are_all_alike_are_no_error_for_an_environment_without_a_prompt(path):
    write(path.with_name("rows.jsonl"), '{"level": 1}\n{"level": 1}\n')
    environment = "environment={kind='python', factory='json:JSONDecoder', eval='rows.jsonl'}"
    assert faults(path, environment) == []


def test_validate_imports_no_slow_library():
    config = CONFIGS / "own-data" / "config.toml"
    command = [sys.executable, "-v", "-m", "orchestrator", "validate", config]
    log = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stderr
    imported = {line.split("'")[1] for line in log.splitlines() if line.startswith("import '")}
    assert "orchestrator.validation.runner" in imported
    assert not imported & {"torch", "numpy", "huggingface_hub", "asyncio", "rich", "psutil"}
    unneeded = ("cli.launch", "store.run_folder", "plugins", "models.vision.processor_settings")
    assert not imported & {"jinja2", *(f"orchestrator.{each}" for each in unneeded)}
