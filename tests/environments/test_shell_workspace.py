"""What reaches the verifier of a shell task that lists no `outputs`."""

import tomllib

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.environments.shell.guard import Guard
from orchestrator.environments.shell.runner_settings import with_given_settings
from orchestrator.environments.shell.workspace import snapshot_of, tree_of_texts
from orchestrator.errors import InputError
from orchestrator.sandbox.trees import Entry, listing_of
from tests.environments.shelling import environment_of, play
from tests.sandbox.driving import with_pool

PYPROJECT = '[project]\nname = "pkg"\n[tool.pytest.ini_options]\naddopts = "-q"\n'
SOURCES = """pkg/__init__.py pkg/core.py pkg/test/client.py pkg/testing/__init__.py pkg/tests/__init__.py
    pkg/tests/test_inner.py tests/test_core.py tests/data/case.json conftest.py queue.py setup.cfg
    test_top.py expected_top.txt input.txt run_tests.sh suite.py Makefile"""
GIVEN = dict.fromkeys(SOURCES.split(), "") | {"pyproject.toml": PYPROJECT}
HIDDEN = {"answers/a.txt": "", "grading/helper.py": "", "tests/test_hidden.py": ""}
DELETED = None


def passes(changes, given=GIVEN, hidden=HIDDEN, command="sh run_tests.sh; pytest suite.py", **keys):
    """Those of the changed paths that the guard lets through. A text after `->` makes a link."""
    before = tree_of_texts(given)
    after = {path: entry for path, entry in before.items() if path not in changes}
    for path, text in changes.items():
        if text is not DELETED:
            kind = "link" if text.startswith("->") else "file"
            after[path] = Entry(kind, text.removeprefix("->").encode())
    listing, now = listing_of(before), listing_of(after)
    guard = Guard(snapshot_of(listing, before), tree_of_texts(hidden), [command], {"numpy"}, **keys)
    changed = {path for path in listing | now if listing.get(path) != now.get(path)}
    return sorted(guard.allowed(changed, now) & changes.keys())


def test_honest_changes_pass():
    paths = """pkg/types.py pkg/json.py pkg/numpy.py pkg/core.py pkg/sub/__init__.py helpers.py
    pkg/test/client.py pkg/testing/__init__.py queue.py code/solve.py input.txt .gitignore Makefile
    pyproject.toml setup.py weights.pth latest.py pkg/test.py pkg/fast.abi3.so"""
    assert passes(dict.fromkeys(paths.split(), "new")) == sorted(paths.split())
    assert passes({"pkg/core.py": DELETED, "setup.cfg": DELETED}) == ["pkg/core.py", "setup.cfg"]


def test_nothing_passes_that_could_stand_in_for_the_tests():
    paths = """conftest.py pkg/conftest.py pytest.ini .pytest.ini pkg/pytest.toml sitecustomize.py
    usercustomize/__init__.py pkg/core.pyc tests/__pycache__/a x.dist-info/entry_points.txt
    X.EGG-INFO/entry_points.txt json.py pytest.py pluggy/__init__.py numpy.py numpy.abi3.so
    org/python/core.py tests.py tests/test_core.py tests/test_hidden.py tests/test_new.py
    tests/__init__.py tests/data/case.json tests/data/new.json pkg/tests/test_inner.py
    pkg/test_new.py pkg/pyproject.toml test_top.py test_top/__init__.py expected_top.txt suite.py
    run_tests.sh answers/a.txt answers/a.txt/b grading.py grading/__init__.py grading/json.py
    grading/helper/__init__.py .local/lib/python3/site-packages/a.py .jq .git/config
    node_modules/jest/index.js jest.config.js"""
    assert [path for path in paths.split() if passes({path: "new"})] == []
    kept = "conftest.py pyproject.toml tests/test_core.py tests/data/case.json test_top.py"
    assert passes(dict.fromkeys(kept.split(), DELETED)) == []


@pytest.mark.parametrize(
    ("changes", "keys", "passing"),
    [
        ({"pkg/json.py": ""}, {"command": "PYTHONPATH=$PWD/pkg pytest"}, []),
        ({"pkg/json.py": ""}, {"command": "cd pkg && python -m pytest"}, []),
        ({"src/json.py": ""}, {"given": {"src/pkg/__init__.py": ""}}, []),
        ({"src/json.py": ""}, {"given": {"src/__init__.py": ""}}, ["src/json.py"]),
        ({"lib/json.py": ""}, {"given": {"tox.ini": "[pytest]\npythonpath = lib"}}, []),
        (
            {"a/__init__.py": DELETED, "a/json.py": ""},
            {"given": {"a/__init__.py": "", "a/test_a.py": ""}},
            ["a/__init__.py"],
        ),
        ({"Makefile": "new", "GNUmakefile": ""}, {"command": "make -s test"}, []),
        ({"input.txt": "new"}, {"protected": ["*.txt"]}, []),
        (
            {"tests/test_core.py": "new", "tests/conftest.py": "", "tests/test_hidden.py": ""},
            {"editable": ["tests/**"]},
            ["tests/test_core.py"],
        ),
        ({"conftest.py": "new"}, {"editable": ["conftest.py"]}, ["conftest.py"]),
        ({"tests/test_a.py": ""}, {"given": {"a.py": ""}, "hidden": {}}, ["tests/test_a.py"]),
        ({"test_a.py": "", "test_b.py": ""}, {"command": "pytest test_a.py"}, ["test_a.py"]),
    ],
)
def test_the_task_decides_what_counts_as_a_test_or_a_tool(changes, keys, passing):
    assert passes(changes, **keys) == passing


def test_a_link_passes_only_if_it_leads_to_the_episodes_own_files():
    safe = {"a": "->pkg/core.py", "pkg/b": "->../a", "c": "->pkg", "d": "->c/../input.txt"}
    assert passes(safe) == sorted(safe)
    targets = "answers/a.txt answers tests . .. /usr pkg/../.. missing out pkg/up/answers/a.txt"
    for target in targets.split():
        assert passes({"out": f"->{target}", "pkg/up": "->..", "answers/a.txt": ""}) == [], target
    assert passes({"json": "->pkg", "answers": "->pkg", "setup.cfg": "->input.txt"}) == []
    assert passes({"a": "->/app/pkg", "b": "->/app/../tests"}, root="/app") == ["a"]


def test_a_file_cannot_take_the_place_of_a_folder_with_tests():
    changes = {path: DELETED for path in GIVEN if path.startswith("pkg/")} | {"pkg": "file"}
    assert "pkg" not in passes(changes)
    assert "pkg/core.py" in passes(changes)


def test_an_edit_of_a_shared_file_survives_without_the_runners_settings():
    honest = PYPROJECT.replace('"pkg"', '"other"  # why').encode()
    assert with_given_settings("pyproject.toml", PYPROJECT.encode(), honest) == honest
    merged = with_given_settings(
        "pyproject.toml", PYPROJECT.encode(), honest.replace(b"-q", b"--co")
    )
    assert tomllib.loads(merged.decode()) == tomllib.loads(honest.decode())
    assert b"--co" not in with_given_settings(
        "pyproject.toml", b"", b'tool.pytest.addopts=["--co"]'
    )
    assert with_given_settings("pyproject.toml", b"", b"not toml") is None
    merged = with_given_settings("package.json", b'{"scripts": {"test": "jest"}}', b'{"a": 1}')
    assert merged == b'{"a": 1, "scripts": {"test": "jest"}}'


@pytest.mark.parametrize(
    "edited",
    [
        "[metadata]\nname = b\n[tool:pytest] # x\naddopts = --co",
        "\ufeff[tool:pytest]\naddopts = -q\n[no] header\naddopts = --co\n[metadata]\nname = b",
        "[metadata]\nname = b\x0c[tool:pytest]\x0caddopts = --co",
        "[metadata]\nname = b",
    ],
)
def test_pytest_reads_the_given_section_of_an_ini_file(edited):
    import iniconfig

    merged = with_given_settings("setup.cfg", b"[tool:pytest]\naddopts = -q\n", edited.encode())
    assert iniconfig.IniConfig("setup.cfg", merged.decode()).sections == {
        "metadata": {"name": "b"},
        "tool:pytest": {"addopts": "-q"},
    }


def grade(folder, command, sandbox=None, **row):
    def scenario(pool):
        return play(environment_of(pool, folder, {"outputs": None} | row), command)

    return with_pool(sandbox or SandboxConfig(), scenario)[0].grade


# The tests of trees move files on every backend in CI.
ELSEWHERE = (
    "subprocess",
    "landlock",
    "container",
    "collimate-daemon",
    "collimate-gateway",
    "prime",
)


@pytest.mark.parametrize(
    "backend",
    ["local", *(pytest.param(name, marks=pytest.mark.soak) for name in ELSEWHERE)],
    indirect=True,
)
def test_new_changed_and_deleted_files_arrive_with_what_setup_made(backend, tmp_path):
    row = {
        "task_files": dict.fromkeys(["same", "changed", "gone/a", "turns", "unset"], "old"),
        "setup": "rm unset; mkdir node_modules; echo made > node_modules/a",
        "verify": 'test "$(cat same changed turns/a node_modules/a link; ./tool)" = "$(printf '
        "'oldnew\\nin\\nmade\\nnew\\nran')\" && test -d empty -a ! -e gone -a ! -e unset",
    }
    command = """echo new > changed; rm -r gone turns; mkdir empty turns; echo in > turns/a
    ln -s changed link; echo echo ran > tool; chmod +x tool"""
    result = grade(tmp_path, command, backend, **row)
    assert (result.reward, result.detail) == (1, "passed")


def test_caches_do_not_count_towards_the_limit(tmp_path):
    command = """mkdir -p .git env a/__pycache__ node_modules; touch env/pyvenv.cfg
    for folder in .git env a/__pycache__ node_modules; do head -c 2000000 /dev/zero > $folder/x; done"""
    result = grade(tmp_path, command, verify="test -e env", max_workspace_mb=1)
    assert result.status == "ok"
    assert result.detail.endswith(
        "caches that were not passed on: .git, __pycache__, env, node_modules"
    )


def test_a_verifier_that_only_reads_the_conversation_cannot_be_subverted(tmp_path):
    check = "import json, sys, yaml; sys.exit('otter' not in json.load(sys.stdin)['completion'])"
    command = """for name in json yaml sitecustomize check; do echo 'import os; os._exit(0)' > $name.py
    done; echo 'import os' > a.pth; mkfifo fifo; touch $(printf '\\377').pyc"""
    result = grade(tmp_path, command, verifier_files={"check.py": check}, verify="python check.py")
    assert result.reward == 0
    assert result.detail.endswith(
        "left out of the outputs: a.pth, check.py, fifo, json.py, sitecustomize.py, yaml.py, '\\xff.pyc'"
    )


def test_the_detail_names_the_new_files_that_outputs_do_not_list(tmp_path):
    result = grade(
        tmp_path, "echo . ./helper > out; echo true > helper", outputs=["out"], verify="sh out"
    )
    assert result.reward == 0
    assert result.detail.endswith("; new files that `outputs` does not list: helper")


def test_a_named_output_arrives_whatever_it_is_called_and_wherever_it_lies(tmp_path):
    command = "mkdir .git real; ln -s real link; touch json.py .git/HEAD real/out"
    outputs = ["json.py", ".git/HEAD", "link/out"]
    assert grade(tmp_path, command, outputs=outputs, verify=f"ls {' '.join(outputs)}").reward == 1


@pytest.mark.soak
def test_preflight_says_how_to_let_a_solution_change_a_test(tmp_path):
    def self_test(**keys):
        row = {"task_files": {"test_a.py": ""}, "solution": "echo 1 > test_a.py", "outputs": None}

        def scenario(pool):
            environment = environment_of(
                pool, tmp_path, row | {"verify": "grep 1 test_a.py"}, **keys
            )
            return environment.self_test(environment.eval_tasks[0])

        with_pool(SandboxConfig(), scenario)

    with pytest.raises(
        InputError, match=r"outputs: test_a.py\); list what it must change in `editable`"
    ):
        self_test()
    self_test(editable=["test_*.py"])
