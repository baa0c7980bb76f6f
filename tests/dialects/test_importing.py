"""What holds for an import whoever's file it is: detection, secrets, limits and odd values."""

import json
import tomllib

import pytest

from orchestrator.dialects import prime_rl, trl, verl
from orchestrator.dialects.importing import import_file
from tests.configs import MINIMAL, faults, write
from tests.dialects import test_prime_rl, test_trl, test_verl
from tests.dialects.imported import imported
from tests.project import rlrun

FILES = {"grpo.yaml": test_trl.BASE, "run.sh": test_verl.BASE, "rl.toml": test_prime_rl.BASE}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_told_by_its_keys_and_validate_points_to_import(tmp_path, name):
    named = imported(tmp_path / name, FILES[name])
    assert imported(tmp_path / "config", FILES[name]).path.read_text() == named.path.read_text()
    assert "`rlrun import`" in rlrun("validate", tmp_path / name).output


def test_a_format_can_be_named(tmp_path):
    source = tmp_path / "few.yaml"
    assert "use --from" in imported(source, "beta: 0.1", expect=2).result.stderr
    native = imported(source, "beta: 0.1", "--from", "trl", expect=2)
    assert native["algorithm.kl_coef"] == 0.1
    assert len(native.said("error")) == 3
    assert "did you mean `verl`" in imported(source, "", "--from", "vrl", expect=2).result.stderr


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("native.toml", MINIMAL, "needs no import"),
        ("sft.yaml", "model_name_or_path: a/b\npacking: true", "another of TRL's trainers"),
        ("a.yaml", "a: 1\nb: [", "a.yaml:2: error: not valid YAML"),
        ("a.yaml", "a: &a [*a]", "nested at most 32 deep"),
        ("a.yaml", "a: " + "[" * 600, "not valid YAML"),
        ("a.yaml", "a: !!int b", "not of its tag's type"),
        ("a.yaml", "defaults: [a]\nactor_rollout_ref: {}", "goes in a circle"),
        ("a.sh", "echo hello", "no command such as"),
        ("grpo.py", "def reward(completions):\n    return [0]", "grpo.py is Python"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_be_imported_is_refused(tmp_path, name, text, words):
    refused = imported(tmp_path / name, text, expect=2)
    assert words in refused.result.stderr
    assert not refused.path.exists()


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("grpo.yaml", "hub_token: hunter2\nenv: {ANY: hunter2}\ntop_k: 5 # hunter2"),
        ("run.sh", "+custom_reward_function.reward_kwargs.api_key=hunter2 data.zebra=1"),
        ("run.sh", "MY_TOKEN=hunter2; trainer.experiment_name=a$MY_TOKEN$(curl -u hunter2)"),
        ("rl.toml", '    env.taskset_judge = { api_key = "hunter2" }\n[env_vars]\nA = "hunter2"'),
    ],
)
def test_a_secret_is_neither_copied_nor_shown(tmp_path, name, more):
    native = imported(tmp_path / name, FILES[name] + more)
    assert "hunter2" not in native.result.output + native.path.read_text()


def test_paths_are_rewritten_for_the_new_files_folder(tmp_path):
    write(tmp_path / "project/rewards.py", "def score(completions): ...")
    source = write(tmp_path / "project/recipes/grpo.yaml", test_trl.BASE)
    out = tmp_path / "elsewhere/config.toml"
    assert rlrun("import", source, "-o", out).exit_code == 0
    assert '"../project/rewards.py:score"' in out.read_text()
    assert faults(out) == []


ODD_VALUES = [0, -1, 0.5, "x", [], [None], {"a": None}, True, None, 10**30, ""]


@pytest.mark.parametrize(
    ("name", "module"), [("grpo.yaml", trl), ("run.sh", verl), ("rl.toml", prime_rl)]
)
def test_an_odd_value_gives_diagnostics_and_a_file_that_parses(tmp_path, name, module):
    """Each key that has a default is given one of the values."""
    source = write(tmp_path / name, FILES[name])
    for number, key in enumerate(module.DEFAULTS):
        value = json.dumps(ODD_VALUES[number % len(ODD_VALUES)])
        result = import_file(source, tmp_path, overrides=[f"{key}={value}"])
        assert "model" in tomllib.loads(result.text)
        assert any(line.startswith(key) for line in result.account)
