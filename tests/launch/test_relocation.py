"""Runs with helper modules that have been moved, and projects that have been copied."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.project import ROOT, Project, Run
from tests.test_plugins import write

LONGER = ("--set", "training.steps=3")


@pytest.fixture
def run(tmp_path, tiny_model):
    (home := tmp_path / "home").mkdir()
    project = Project(home, tiny_model)
    project.reward("import marks\nreturn marks.TOP")
    write(home, {"marks/__init__.py": "from levels import TOP", "levels.py": "TOP = 1"})
    return project.run()


def regraded(run):
    """In a process of its own, which has none of the modules from before."""
    command = [sys.executable, "-m", "orchestrator", "regrade", run.path, "--json"]
    lines = subprocess.check_output(command, cwd=ROOT, timeout=120).splitlines()
    return {json.loads(line)["new"]["reward"] for line in lines}


def test_a_run_that_has_left_its_project_brings_back_the_helpers(run, tmp_path):
    moved = Run(run.path.rename(tmp_path / "elsewhere"))
    shutil.rmtree(tmp_path / "home")
    assert regraded(moved) == {1}
    moved.resume(*LONGER)
    again = Run(moved.path.rename(tmp_path / "again"))
    again.resume("--set", "training.steps=4")
    assert [line["reward_mean"] for line in again.metrics] == [1] * 4
    assert len(list(again.path.glob("inputs/*/levels.py"))) == 1


def test_a_lost_helper_is_brought_back_until_it_returns(run, tmp_path):
    (tmp_path / "home/levels.py").unlink()
    run.resume(*LONGER)
    assert run.metrics[-1]["reward_mean"] == 1
    write(tmp_path, {"home/levels.py": "TOP = 2"})
    assert 'home/levels.py: line 1: "TOP = 1" -> "TOP = 2"' in run.resume(expect=2).stderr


def test_a_helper_that_is_no_longer_imported_is_not_missed(run, tmp_path):
    (tmp_path / "home/levels.py").unlink()
    write(tmp_path, {"home/marks/__init__.py": "TOP = 5"})
    assert regraded(run) == {5}


@pytest.mark.parametrize(
    ("name", "text"),
    [("levels.py", "TOP = 2"), ("rewards.py", "def score(completion): return 2")],
)
def test_a_copy_of_a_project_reads_its_own_files(run, tmp_path, name, text):
    copy = Run(shutil.copytree(tmp_path / "home", tmp_path / "copy") / run.path.name)
    write(tmp_path / "copy", {name: text})
    assert (regraded(copy), regraded(run)) == ({2}, {1})
    assert f"{tmp_path}/copy/{name}: line 1" in copy.resume(*LONGER, expect=2).stderr
    copy.resume(*LONGER, "--force")
    assert copy.metrics[-1]["reward_mean"] == 2
    assert f"{tmp_path}/home" not in (copy.path / "config.toml").read_text()


def test_an_edit_of_the_original_does_not_reach_a_copy(run, tmp_path):
    copy = Run(shutil.copytree(tmp_path / "home", tmp_path / "copy") / run.path.name)
    write(tmp_path / "home", {"levels.py": "TOP = 2", "train.jsonl": "", "config.toml": ""})
    assert "has changed" not in copy.resume(*LONGER).stderr
    assert copy.metrics[-1]["reward_mean"] == 1


def test_a_reward_that_is_named_as_a_module_is_compared_too(project, monkeypatch):
    monkeypatch.syspath_prepend(project.folder)
    write(project.folder, {"by_name.py": "def score(completion): return 1"})
    run = project.run("environment.graders.0.function=by_name:score")
    write(project.folder, {"by_name.py": "def score(completion): return 2"})
    assert "by_name.py: line 1" in run.resume(*LONGER, expect=2).stderr
    assert "all evaluations run again" in run.resume(*LONGER, "--force").stderr
