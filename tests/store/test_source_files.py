"""Which files a plug-in consists of, and when two are the same."""

import json
import shutil

import pytest

from orchestrator.config.run import Config
from orchestrator.planning.eval_sets import tasks_and_graders
from orchestrator.store.inputs import input_files, plugin_hashes
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.source_files import plugin_files, plugin_hash
from tests.project import rlrun
from tests.test_plugins import write

FILES = {
    "own/utils.py": "",
    "own/middle.py": "def f(): import utils",
    "own/pack/__init__.py": "",
    "own/pack/inner.py": "from . import other",
    "own/pack/other.py": "",
    "own/lib/deep.py": "",
    "own/statistics.py": "",
    "common/shared.py": "",
}


@pytest.mark.parametrize(
    ("code", "helpers"),
    [
        ("import json, pydantic, orchestrator.api", ""),
        ("import middle", "middle utils"),
        ("import statistics", "statistics"),
        ("from pack.inner import f", "__init__ inner other"),
        ("from lib import deep", "deep"),
        ("import importlib; importlib.import_module('utils')", "utils"),
        ("import_module('.other', 'pack')", "__init__ other"),
        ("import_module(f'pack.{kind}')", "__init__ inner other"),
        ("__import__(name)", "middle statistics utils"),
        ("sys.path.insert(0, str(HERE / 'lib')); import deep", "deep"),
        ("sys.path.append(join(HERE, '..', 'common')); import shared", "shared"),
        ("sys.path.append(str(HERE.parent)); from common import shared", "shared"),
        ("runpy.run_path(HERE / 'utils.py')", "utils"),
        ("import utils (", ""),
    ],
)
def test_helpers_are_found_without_running_anything(tmp_path, code, helpers):
    write(tmp_path, FILES | {"own/reward.py": code})
    first, *rest = plugin_files(str(tmp_path / "own/reward.py"))
    assert (first.name, sorted(file.stem for file in rest)) == ("reward.py", helpers.split())


def test_the_last_of_many_helpers_counts(tmp_path):
    write(tmp_path, {f"h{n}.py": f"import h{n + 1}" for n in range(250)})
    before = plugin_hash(f"{tmp_path}/h0.py")
    write(tmp_path, {"h249.py": ""})
    assert plugin_hash(f"{tmp_path}/h0.py") != before


@pytest.mark.parametrize("place", ["project", "site-packages"])
def test_a_plugin_that_is_named_as_a_module_counts_with_its_package(tmp_path, monkeypatch, place):
    files = {
        "own_marks/__init__.py": "",
        "own_marks/top.py": "",
        "own_marks/r.py": "from . import top",
    }
    write(tmp_path / place, files)
    monkeypatch.syspath_prepend(tmp_path / place)
    grader = {"kind": "python", "function": "own_marks.r:score"}
    config = Config(model={"base": "m"}, environment=[{"kind": "arithmetic", "graders": [grader]}])
    before = plugin_hashes(config)
    write(tmp_path / place, {"own_marks/top.py": "TOP = 2"})
    assert plugin_hashes(config) != before
    # An installed file is neither copied nor hidden from sandboxes.
    assert len(input_files(config)) == (3 if place == "project" else 0)


def grading_of(path):
    folder = RunFolder.open(path)
    config = Config.model_validate(folder.settings())
    return tasks_and_graders(config, config.set_names[0], folder.input_hashes())[1]


def test_a_grader_changes_with_its_helper_and_not_with_its_place(project, tmp_path_factory):
    project.reward("import marks\nreturn marks.TOP")
    write(project.folder, {"marks.py": "TOP = 0"})
    copy = shutil.copytree(project.folder, tmp_path_factory.mktemp("other") / "copy")
    first = project.run(command=("eval",))
    write(project.folder, {"marks.py": "TOP = 1"})
    edited = project.run(command=("eval",))
    project.config = copy / "config.toml"
    same = project.run(command=("eval",))
    assert grading_of(first.path) == grading_of(same.path) != grading_of(edited.path)
    said = rlrun("compare", first.path, edited.path).output
    assert ("is better" in said, "other graders" in said) == (False, True)

    record = {key: value for key, value in first.record.items() if not key.startswith("plugin_")}
    (first.path / "run.json").write_text(json.dumps(record))  # as an earlier version wrote it
    assert grading_of(first.path) == grading_of(same.path)


def test_an_environments_own_code_is_its_grader(tmp_path):
    environment = {"kind": "python", "factory": f"{tmp_path}/e.py:E", "eval": f"{tmp_path}/a.jsonl"}
    config = Config(model={"base": "m"}, environment=[environment])
    first, second = (
        tasks_and_graders(config, "python", {f"{tmp_path}/e.py": each}) for each in "ab"
    )
    assert (first[0] == second[0], first[1] == second[1]) == (True, False)
