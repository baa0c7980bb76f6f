"""Users' files and the helper modules beside them."""

import json
import pickle
import sys
import textwrap
import traceback

import pytest

from orchestrator.errors import InputError
from orchestrator.plugins import frozen_plugins, load_function
from tests.project import rlrun, write_lines


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


@pytest.fixture
def load(tmp_path):
    def load(files, *plugins):
        write(tmp_path, files)
        return [load_function(f"{tmp_path / each}:f") for each in plugins]

    return load


def test_each_reward_gets_the_helper_beside_it(tmp_path):
    reward = "from utils import check\ndef score(completion, task): return check(completion, task)"
    graders = (f"{{kind='python', function='{each}/reward.py:score'}}" for each in ("tags", "sums"))
    write(
        tmp_path,
        {
            "tags/reward.py": reward,
            "tags/utils.py": "def check(reply, task): return reply.startswith('<a>')",
            "sums/reward.py": reward,
            "sums/utils.py": "def check(reply, task): return task['answer'] in reply",
            "config.toml": f"[environment]\nkind='dataset'\ngraders=[{', '.join(graders)}]",
        },
    )
    rows = write_lines(tmp_path / "rows.jsonl", [{"answer": "7", "completion": "<a>1</a>"}])
    grade = json.loads(rlrun("grade", tmp_path / "config.toml", rows).stdout)
    assert list(grade["components"].values()) == [1, 0]
    assert not list(tmp_path.rglob("__pycache__"))


HERE = "import sys, pathlib; here = pathlib.Path(__file__).parent"
IMPORTS = {
    "at the top": "import utils\ndef f(): return utils.OWNER",
    "in the call": "def f():\n from utils import OWNER\n return OWNER",
    "by a helper": "import middle\ndef f(): return middle.owner()",
    "a package": "import pack.inner\ndef f(): return pack.inner.OWNER",
    "a package's own imports": "from pack import OWNER\ndef f(): return OWNER",
    "under another name": "import pack.inner as inner\ndef f(): return inner.OWNER",
    "without __init__": "def f():\n from lib import deep\n return deep.OWNER",
    "relative": "from . import utils\ndef f(): return utils.OWNER",
    "import_module": "import importlib\ndef f(): return importlib.import_module('utils').OWNER",
    "import_module in a package": "from importlib import import_module\ndef f(): return import_module('.inner', 'pack').OWNER",
    "__import__": "def f(): return __import__('utils').OWNER",
    "exec": "def f():\n exec('import utils', found := {})\n return found['utils'].OWNER",
    "a thread": "from concurrent.futures import ThreadPoolExecutor as P\nimport middle\ndef f(): return P().submit(middle.owner).result()",
    "its folder on sys.path": f"{HERE}\nsys.path.insert(0, str(here))\nimport utils\ndef f(): return utils.OWNER",
    "a folder put first": f"{HERE}\nsys.path.insert(0, str(here / 'lib'))\ndef f():\n import deep\n return deep.OWNER",
    "a folder put last": f"{HERE}\nsys.path.append(str(here / 'lib'))\nimport deep\ndef f(): return deep.OWNER",
    "through a library": "import pkgutil\ndef f(): return pkgutil.resolve_name('pack.inner:OWNER')",
    "a pickle made elsewhere": "import pickle\ndef f(): return pickle.loads(b'cutils\\nOWNER\\n.')",
    "a library's name": "import statistics\ndef f(): return statistics.OWNER",
    "a package's data": "from importlib.resources import files\nimport pack\ndef f(): return (files('pack') / 'owner.txt').read_text()",
}  # fmt: skip


@pytest.mark.parametrize("way", IMPORTS)
def test_two_folders_keep_their_own_helpers(load, way):
    files = {}
    for owner in "ab":
        for helper in ("utils", "statistics", "pack/inner", "lib/deep"):
            files[f"{owner}/{helper}.py"] = f"OWNER = '{owner}'"
        files[f"{owner}/pack/__init__.py"] = "from .inner import OWNER\nimport pack.inner, utils"
        files[f"{owner}/pack/owner.txt"] = owner
        files[f"{owner}/middle.py"] = "def owner():\n import utils\n return utils.OWNER"
        files[f"{owner}/reward.py"] = IMPORTS[way]
    first, second = load(files, "a/reward.py", "b/reward.py")
    assert [first(), second(), first(), second()] == list("abab")


def test_a_helper_of_another_folder_is_not_found(load):
    first = "import pkgutil\nf = pkgutil.resolve_name('only_here:f')"
    load({"a/r.py": first, "a/only_here.py": "f = int"}, "a/r.py")
    with pytest.raises(InputError, match="No module named 'only_here'"):
        load({"b/r.py": "from only_here import f"}, "b/r.py")


def test_an_import_error_names_the_helper_as_its_user_does(load):
    with pytest.raises(InputError, match="cannot import name 'f' from 'utils'"):
        load({"r.py": "from utils import f", "utils.py": ""}, "r.py")


def test_a_helper_does_not_replace_a_library_for_anyone_else(load):
    files = {
        "a/r.py": "import colorsys\ndef f(): return colorsys.MINE",
        "a/colorsys.py": "MINE = 1",
        "b/r.py": "import colorsys, json\ndef f(): return colorsys.ONE_SIXTH, json.loads('1')",
        "b/json/rows.txt": "a folder of data",
    }
    first, second = load(files, "a/r.py", "b/r.py")
    assert (first(), second()) == (1, (1 / 6, 1))
    assert not hasattr(sys.modules["colorsys"], "MINE")


def test_a_reward_may_be_named_after_the_library_that_it_uses(load):
    files = {
        "json.py": "import json, math\ndef f(): return json.loads('4') + math.sqrt(4)",
        "math.py": "import math\ndef f(): return math.sqrt(9)",
    }
    assert [f() for f in load(files, "json.py", "math.py")] == [6, 3]


@pytest.mark.parametrize("name", ["my-reward.py", "reward.v2.py", "__init__.py", "pack.py"])
def test_any_file_name_will_do(load, name):
    files = {name: "from utils import f", "utils.py": "f = int", "pack/__init__.py": ""}
    assert load(files, name) == [int]


def test_the_files_of_one_folder_share_their_modules(load):
    files = {
        "state.py": "seen = []",
        "tools.py": "import state\nstate.seen.append('loaded')\ndef f(): state.seen.append('call')",
        "reward.py": "import tools\nfrom state import seen\ndef f(): return seen",
    }
    tool, reward = load(files, "tools.py", "reward.py")
    tool()
    assert reward() == ["loaded", "call"]


def test_a_file_shares_a_package_with_a_plugin_that_is_named_as_a_module(
    load, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    files = {"on_the_path/__init__.py": "def f(): ...", "r.py": "from on_the_path import f"}
    assert load(files, "r.py") == [load_function("on_the_path:f")]


def test_an_edited_helper_is_read_again(load):
    files = {"r.py": "def f():\n import utils\n return utils.N", "utils.py": "N = 1"}
    assert load(files, "r.py")[0]() == 1
    assert load({"utils.py": "N = 2"}, "r.py")[0]() == 2


def test_two_runs_in_one_process_each_read_the_helper_as_it_is(project):
    project.reward("import marks\nreturn marks.TOP")
    for top in (1, 2):
        write(project.folder, {"marks.py": f"TOP = {top}"})
        assert project.run(command=("eval",)).summary["evaluations"][0]["mean_reward"] == top


def test_an_edit_during_a_run_does_not_reach_its_later_stages(project):
    write(project.folder, {"marks.py": "TOP = 1"})
    project.reward("import marks\nopen(marks.__file__, 'w').write('TOP = 2')\nreturn marks.TOP")
    write(project.folder, {"mine.py": "def same(rewards, *rest): return rewards"})
    run = project.run(f"algorithm.advantage={project.folder}/mine.py:same")
    assert {each["mean_reward"] for each in run.summary["evaluations"]} == {1}


def test_classes_can_be_validated_and_pickled(load):
    shapes = """
        from __future__ import annotations
        import dataclasses, typing, pydantic

        class Outer(pydantic.BaseModel):
            inner: Inner

        class Inner(pydantic.BaseModel):
            size: int

        @dataclasses.dataclass
        class Box:
            count: typing.ClassVar[int] = 0
            outer: Outer
    """
    reward = "from shapes import *\ndef f(): return Box(Outer(inner={'size': '3'}))"
    files = {f"{each}/{name}": text for each in "ab" for name, text in (("shapes.py", shapes), ("r.py", reward))}  # fmt: skip
    for function in load(files, "a/r.py", "b/r.py"):
        box = function()
        assert (pickle.loads(pickle.dumps(box)), box.outer.inner.size) == (box, 3)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_worker_processes_get_the_same_helpers(load, method):
    reward = f"""
        import multiprocessing

        def work():
            import utils
            return utils.OWNER

        def f():
            with multiprocessing.get_context("{method}").Pool(1) as pool:
                return pool.apply_async(work).get(timeout=60)
    """
    files = {"a/r.py": reward, "b/r.py": reward, "a/utils.py": "OWNER = 1", "b/utils.py": "OWNER = 2"}  # fmt: skip
    assert [f() for f in load(files, "a/r.py", "b/r.py")] == [1, 2]


def test_builtins_can_be_patched(load):
    reward = """
        from unittest.mock import patch

        def f():
            with patch("builtins.input", lambda: "7"):
                exec("answer = int(input())", scope := {})
            return scope["answer"]
    """
    assert load({"r.py": reward}, "r.py")[0]() == 7


def test_a_traceback_shows_the_helpers_line(load, tmp_path):
    (function,) = load({"r.py": "from utils import f", "utils.py": "def f(): 1 / 0"}, "r.py")
    with pytest.raises(ZeroDivisionError) as raised:
        function()
    last = traceback.extract_tb(raised.tb)[-1]
    assert (last.filename, last.line) == (str(tmp_path / "utils.py"), "def f(): 1 / 0")


def test_a_run_keeps_a_function_whose_file_is_removed(tmp_path):
    """A user's loss and advantage estimator are looked up by name at every step."""
    write(tmp_path, {"own.py": "def loss(): return 1"})
    import_path = f"{tmp_path}/own.py:loss"
    with frozen_plugins():
        first = load_function(import_path)
        (tmp_path / "own.py").unlink()
        assert load_function(import_path) is first
    with frozen_plugins(), pytest.raises(InputError, match="no such file"):
        load_function(import_path)
