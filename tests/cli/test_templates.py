"""Templates and `--var` in the commands."""

import json
import re
import shlex
import subprocess
import sys
import tomllib

import pytest

from orchestrator.bundled import TEMPLATES
from orchestrator.config.document import ConfigDocument
from orchestrator.config.run import to_toml
from orchestrator.validation.runner import load_config
from tests.configs import MINIMAL, faults, only_fault, places, write
from tests.project import rlrun, write_lines

STEPS = "[training]\nsteps = {{ steps }}\n"


def test_the_last_var_wins_and_the_resolved_config_is_plain(tmp_path):
    path = write(tmp_path / "mine.toml.j2", MINIMAL, "[training]\nsteps = {{ n | default(3) }}")
    config = load_config(path, ["var.n=1", "var.n=7"])
    assert (config.name, tomllib.loads(to_toml(config))["training"]["steps"]) == ("mine", 7)
    assert load_config(path, ["var.n=1", "var.n="]).training.steps == 3


@pytest.mark.parametrize(
    "command", ["validate", "plan", "launch", "eval", "grade", "burst", "doctor"]
)
def test_every_command_renders_with_var(tmp_path, command):
    path = write(tmp_path / "t.toml.j2", MINIMAL, "[sandbox]\nbackend = {{ backend }}")
    rows = [write_lines(tmp_path / "rows.jsonl", [])] * (command == "grade")
    result = rlrun(command, path, *rows, "--var", "backend=nowhere")
    assert result.exit_code == 2
    assert "t.toml.j2:6: error: sandbox.backend" in result.output
    assert "6 | backend = {{ backend }}" in result.output


def test_an_issue_in_a_loop_points_at_the_included_line(tmp_path):
    part = write(tmp_path / "stage.j2", "[[stages]]\nkind = 'rl'\ntraining.steps = {{ n }}\n")
    loop = "{% for n in steps %}{% include 'stage.j2' %}{% endfor %}"
    (fault,) = faults(write(tmp_path / "t.toml.j2", MINIMAL, loop), "var.steps=[1, 2, -1]")
    assert (fault["file"], fault["line"], fault["key"]) == (str(part), 3, "stages.2.training.steps")


def test_extends_goes_to_and_from_templates(tmp_path):
    write(tmp_path / "base.toml", MINIMAL)
    write(tmp_path / "middle.toml.j2", "extends = 'base.toml'\n", STEPS)
    top = write(tmp_path / "top.toml", "extends = 'middle.toml.j2'")
    assert load_config(top, ["var.steps=4"]).training.steps == 4
    assert places(top, "var.steps=-4") == [(3, "training.steps")]


def test_a_path_is_relative_to_the_included_file_that_names_it(tmp_path):
    write(tmp_path / "parts/base.toml", "[model]\nbase = 'org/model'")
    write(tmp_path / "parts/data.j2", "extends = 'base.toml'\nenvironment.train = 'a.jsonl'\n")
    path = write(
        tmp_path / "t.toml.j2", "{% include 'parts/data.j2' %}environment.eval = 'b.jsonl'"
    )
    data = ConfigDocument.read(path).data
    assert [each.folder for each in data["environment"].values()] == [tmp_path / "parts", tmp_path]
    assert data["model"] == {"base": "org/model"}


def test_a_var_must_be_used(tmp_path):
    write(tmp_path / "part.j2", "[training]\nsteps = {{ steps }}\nlearning_rate = {{ rate }}")
    text = "{% set rate = 1 %}{% if false %}{% include 'part.j2' %}{% endif %}"
    path = write(tmp_path / "t.toml.j2", MINIMAL, text)
    assert faults(path, "var.steps=1") == []
    assert "did you mean `steps`?" in only_fault(path, "var.stpes=1")
    assert "no template uses" in only_fault(path, "var.rate=1")
    assert "name=value" in only_fault(path, "var.training.steps=1")
    assert "did you mean --set?" in only_fault(write(tmp_path / "p.toml", MINIMAL), "var.steps=1")
    assert [rlrun(command, "--var", "a=1").exit_code for command in ("burst", "doctor")] == [2, 2]


def test_a_folder_is_checked_without_its_partials(tmp_path):
    write(tmp_path / "plain.toml", MINIMAL)
    write(tmp_path / "parts/training.toml.j2", "[training]\nsteps = {{ n }}\n")
    write(tmp_path / "parts/_unused.toml.j2", "{{ nothing }}")
    write(
        tmp_path / "t.toml.j2", MINIMAL, "{% set n = steps %}{% include 'parts/training.toml.j2' %}"
    )
    result = rlrun("validate", tmp_path, "--var", "steps=2")
    assert (result.exit_code, result.stdout.splitlines()[-1]) == (
        0,
        "Checked 2 configs: no problems.",
    )
    (fault,) = faults(tmp_path)
    assert "`steps` is undefined" in fault["message"]


def test_templates_that_only_include_each_other_are_still_checked(tmp_path):
    write(tmp_path / "a.toml.j2", "{% include 'b.toml.j2' %}")
    write(tmp_path / "b.toml.j2", "{% include 'a.toml.j2' %}")
    assert "refer to itself" in faults(tmp_path)[0]["message"]


def test_a_config_with_no_template_does_not_import_jinja(tmp_path):
    write_lines(tmp_path / "t.jsonl", [{"prompt": f"{n}?", "answer": str(n)} for n in range(50)])
    tasks = "environment = { kind = 'dataset', train = 't.jsonl', graders = [{ kind = 'exact' }] }"
    path = write(tmp_path / "plain.toml", "model.base = 'org/model'\n", tasks)
    code = """
import sys
from orchestrator.cli.app import app
status = app(["validate", sys.argv[1]], standalone_mode=False)
sys.exit(status or "jinja2" in sys.modules)
"""
    command = [sys.executable, "-c", code, path]
    assert subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.parametrize("source", sorted((TEMPLATES / "sweeps").iterdir()), ids=lambda p: p.name)
def test_each_setting_of_a_shipped_sweep_is_valid(tmp_path, source):
    rlrun("init", f"sweep-{source.name.removesuffix('.toml.j2')}", "--dir", tmp_path)
    path = tmp_path / source.name
    ((key, values),) = ConfigDocument.read(path).data["sweep"]["grid"].items()
    settings = [["sweep=", f"{key}={json.dumps(value)}"] for value in values]
    assert [faults(path, *each) for each in settings] == [[]] * len(values)
    assert len({to_toml(load_config(path, each)) for each in settings}) == len(values) > 1
    (example,) = re.findall(r"^# +rlrun sweep \S+ (.*)", path.read_text(), re.MULTILINE)
    assert rlrun("validate", path, *shlex.split(example)).exit_code == 0
