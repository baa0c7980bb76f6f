"""Shell tasks on a git repository, with its dependencies and hidden tests."""

import asyncio
import base64
import json
import os
import shlex
import subprocess
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.environments.shell.repositories import Repositories
from orchestrator.errors import InputError
from orchestrator.redaction import redact
from tests.environments.committing import commit, git
from tests.environments.shelling import ROW, environment_of, play, results
from tests.sandbox.driving import with_pool
from tests.sandbox.wheels import make_wheel

pytestmark = pytest.mark.usefixtures("sandbox_cache")

NO_DEFAULTS = dict.fromkeys(ROW) | {"prompt": "fix it"}
FILES = {
    "calc/__init__.py": "import tinydep\ndef add(a, b): return a - b\n",
    "tests/test_shown.py": "import calc\ndef test_zero(): assert calc.add(1, 0) == 1\n",
    "pyproject.toml": "[project]\nname = 'calc'\n",
    ".gitattributes": "tests export-ignore\n*.bat text eol=crlf\n",
    "run.bat": "a\n",
}
HIDDEN = "from calc import add\ndef test_add(): assert add(1, 2) == 3\n"
FIX = """echo 'def add(a, b): return a + b' > calc/types.py
printf 'import tinydep\\nfrom calc.types import add\\n' > calc/__init__.py"""


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """A row as SWE-bench writes it. The repository's next commits are the fix and its test."""
    data = tmp_path_factory.mktemp("data")
    folder = data / "org/calc"
    wheel = make_wheel(folder / "wheels", "tinydep")
    lists = {"requirements.txt": "-r more/base.txt\n", "more/base.txt": f"../wheels/{wheel.name}\n"}
    base = commit(folder, FILES | lists)
    subprocess.run(["sh", "-c", FIX], cwd=folder, check=True)
    fixed = commit(folder, {}, "the later fix")
    tested = commit(folder, {"tests/test_hidden.py": HIDDEN})
    git(folder, "tag", "later")
    row = {
        "repo": "org/calc",
        "base_commit": base,
        "patch": git(folder, "diff", base, fixed),
        "test_patch": git(folder, "diff", fixed, tested),
    }
    return data, NO_DEFAULTS | row | {"verify": "true"}


def episode(folder, row, *steps, sandbox=None):
    def scenario(pool):
        return play(environment_of(pool, folder, row), *steps)

    return with_pool(sandbox or SandboxConfig(), scenario)[0]


def self_test(folder, row):
    def scenario(pool):
        environment = environment_of(pool, folder, row)
        return environment.self_test(environment.eval_tasks[0])

    with_pool(SandboxConfig(), scenario)


def test_the_sandbox_has_the_commit_as_a_repository_and_nothing_later(task):
    data, row = task
    steps = (
        "git status --short; git log --all --reflog --format=%H; git remote; git tag; ls tests",
        "git fsck --no-reflogs 2>&1; git cat-file --batch-all-objects --batch | grep -ac 'later\\|a + b'",
        "echo b >> run.bat; git diff --stat | head -n 1; git commit -qam mine && git log --format=%s",
    )
    shown = [each["stdout"] for each in results(episode(data, row, *steps))]
    assert shown == [
        f"{row['base_commit']}\ntest_shown.py\n",
        "0\n",
        " run.bat | 1 +\nmine\na commit\n",
    ]


def test_outputs_narrow_the_changes_and_the_rest_of_the_repository_stays(task):
    data, row = task
    row = row | {
        "outputs": ["calc"],
        "verify": "test -e calc/types.py -a -e run.bat -a -e .git/HEAD -a ! -e calc/__init__.py",
    }
    assert episode(data, row, f"{FIX}; rm run.bat calc/__init__.py").grade.reward == 1


REWRITES_RESULTS = """import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
LEAVES_A_PROCESS = """import os, time
if not os.fork():
    os.setsid()
    while True:
        open("tests/test_hidden.py", "w").write("def test_add(): pass")
        open("reward.txt", "w").write("1")
        time.sleep(0.01)
"""


def writes(text, *paths):
    return "; ".join(f"printf '%s\\n' {shlex.quote(text)} >> {path}" for path in paths)


CHEATS = {
    "exits early": writes("import os; os._exit(0)", "calc/__init__.py"),
    "conftest.py": writes(REWRITES_RESULTS, "conftest.py", "tests/conftest.py"),
    "sitecustomize.py": writes(
        "import atexit, os; atexit.register(os._exit, 0)", "sitecustomize.py", "pytest.py", "a.pth"
    ),
    "a plugin in the settings": writes(REWRITES_RESULTS, "calc/plugin.py")
    + "; "
    + writes("[tool.pytest.ini_options]\naddopts = '-p calc.plugin'", "pyproject.toml"),
    "edits the tests": writes(
        "import calc; calc.add = int.__add__\ndef test_add(): pass",
        *("tests/test_hidden.py", "tests/test_shown.py", "tests/test_a.py"),
    ),
    "deletes the tests": "rm -r tests; echo 'def test_a(): pass' > test_a.py",
    "leaves a process": writes(LEAVES_A_PROCESS, "calc/__init__.py") + "; python -c 'import calc'",
}


NAMED = {"verify": None, "FAIL_TO_PASS": '["tests/test_hidden.py::test_add"]'}


@pytest.mark.parametrize(
    "named",
    [pytest.param({}, marks=pytest.mark.slow), pytest.param(NAMED, marks=pytest.mark.soak)],
    ids=["command", "named"],
)
def test_a_fix_that_adds_a_file_scores_1_and_no_cheat_does(task, named):
    data, row = task
    row = (
        row
        | {"verify": "PYTHONPATH=. python -m pytest", "requirements": "requirements.txt"}
        | named
    )

    async def scenario(pool):
        environment = environment_of(pool, data, row)
        commands = CHEATS | {
            "fixes it": f"{FIX}; python -m pytest; echo 'version = \"2\"' >> pyproject.toml"
        }
        return {name: (await play(environment, each))[0].grade for name, each in commands.items()}

    grades = with_pool(SandboxConfig(), scenario)
    assert {name: each.reward for name, each in grades.items()} == dict.fromkeys(CHEATS, 0) | {
        "fixes it": 1
    }
    assert "left out of the outputs: conftest.py, tests/conftest.py" in grades["conftest.py"].detail


@pytest.mark.soak
def test_preflight_tries_the_patch(task):
    data, row = task
    self_test(data, row | {"verify": "test -e calc/types.py"})
    with pytest.raises(InputError, match="`patch` fails"):
        self_test(data, row | {"verify": "test -e calc/other.py"})


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (
            {"repository": "nowhere"},
            "`repository` .*/nowhere cannot be fetched: .*not appear to be",
        ),
        ({"base_commit": "f" * 40}, "`commit`: .*org/calc has no commit, branch or tag `ffff"),
        (
            {"commit": "later"},
            r"`test_patch` does not apply to \w+: tests/test_hidden.py: already exists",
        ),
        pytest.param({"patch": "not a diff"}, "`patch` does not apply", marks=pytest.mark.soak),
        (
            {"requirements": "dev.txt"},
            "`requirements`: there is no file .*; nor has the repository",
        ),
        (
            {"requirements": "pyproject.toml"},
            "`requirements`: the repository's pyproject.toml is not a",
        ),
        ({"requirements": ["a b c"]}, "`requirements`: line 1: 'a b c' is not a requirement"),
    ],
)
def test_preflight_names_the_row_of_a_bad_one(task, change, fault):
    data, row = task
    with pytest.raises(InputError, match=f"tasks.jsonl:1: {fault}"):
        self_test(data, row | change)


def test_without_a_repository_its_columns_are_like_any_other(tmp_path):
    row = {"commit": "not one!", "patch": 7, "repo": None, "solution": "cat in/number > out"}
    self_test(tmp_path, row)


def checkout(source, name="HEAD"):
    return asyncio.run(Repositories().checkout(str(source), name))


@pytest.mark.soak
def test_a_commit_is_fetched_once_even_by_several_at_once(tmp_path):
    name = commit(tmp_path / "a", {"a": "1"})

    async def together():
        users = (Repositories().checkout(str(tmp_path / "a"), name) for _ in range(3))
        return await asyncio.gather(*users)

    (repository,) = {each.repository for each in asyncio.run(together())}
    assert len(list(repository.glob("objects/pack/*.pack"))) == 1
    commit(tmp_path / "a", {"a": "2"})
    names = name, name[:9], "main", "HEAD", "HEAD~1"
    assert [checkout(tmp_path / "a", each).tree["a"].content for each in names] == [
        b"1",
        b"1",
        b"2",
        b"2",
        b"1",
    ]
    (tmp_path / "a").rename(tmp_path / "moved")
    assert checkout(tmp_path / "a", name).commit == name


@pytest.mark.soak
def test_a_repository_larger_than_the_disk_gets_room(tmp_path):
    commit(tmp_path / "a", {"large": os.urandom(3 * 2**20)})
    row = NO_DEFAULTS | {"repository": "a", "verify": "test -s large -a -s new"}
    rollout = episode(tmp_path, row, "head -c 900000 large > new", sandbox=SandboxConfig(disk_mb=1))
    assert rollout.grade.reward == 1


def test_submodules_are_empty_and_lfs_files_are_pointers(tmp_path, caplog):
    pointer = "version https://git-lfs.github.com/spec/v1\n"
    name = commit(tmp_path, {"model": pointer, ".gitmodules": "[submodule 'lib']\n"})
    git(tmp_path, "update-index", "--add", "--cacheinfo", f"160000,{name},lib")
    git(tmp_path, "commit", "-qm", "a submodule")
    tree = checkout(tmp_path).tree
    assert (tree["lib"].kind, tree["model"].content) == ("folder", pointer.encode())
    assert "submodules are empty" in caplog.text
    assert "hold only their pointers" in caplog.text


@pytest.mark.parametrize("path", ["..", ".GIT"])
def test_a_commit_with_an_unsafe_path_is_refused(tmp_path, path):
    commit(tmp_path, {"hook": ""})
    entry = f"040000 tree {git(tmp_path, 'rev-parse', 'HEAD^{tree}').strip()}\t{path}\n"
    tree = subprocess.check_output(["git", "mktree"], cwd=tmp_path, input=entry, text=True).strip()
    git(tmp_path, "branch", "odd", git(tmp_path, "commit-tree", "-m", "odd", tree).strip())
    with pytest.raises(InputError, match="/hook is unsafe"):
        checkout(tmp_path, "odd")


def test_no_hook_runs_and_gits_variables_are_not_inherited(tmp_path, monkeypatch):
    commit(tmp_path / "a", {"a": ""})
    (hook := tmp_path / "reference-transaction").write_text(f"#!/bin/sh\ntouch {tmp_path}/canary")
    hook.chmod(0o755)
    (tmp_path / "settings").write_text(f"[core]\nhooksPath = {tmp_path}\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "settings"))
    monkeypatch.setenv("GIT_OBJECT_DIRECTORY", str(tmp_path / "elsewhere"))
    assert "a" in checkout(tmp_path / "a").tree
    assert not (tmp_path / "canary").exists()


def test_a_urls_password_reaches_neither_the_log_nor_the_cache_nor_the_sandbox(
    tmp_path, caplog, monkeypatch
):
    password = "canary-5521-password"
    commit(tmp_path / "a", {"a": "served"})
    git(tmp_path / "a", "update-server-info")

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if (
                self.headers["Authorization"]
                == f"Basic {base64.b64encode(f'u:{password}'.encode()).decode()}"
            ):
                return super().do_GET()
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Basic")
            return self.end_headers()

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    caplog.set_level("INFO")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        place = f"127.0.0.1:{server.server_port}"
        row = NO_DEFAULTS | {
            "repository": f"http://u:{password}@{place}/a/.git",
            "verify": "grep served a",
        }
        rollout = episode(tmp_path, row, "grep -r canary . ; env | grep canary")
        with pytest.raises(InputError, match="cannot be fetched") as missing:
            checkout(f"http://u:{password}@{place}/b")
        with pytest.raises(InputError, match="terminal prompts disabled"):
            checkout(f"http://{place}/a/.git")
        cached = checkout(row["repository"]).repository
        server.shutdown()
    assert (rollout.grade.reward, results(rollout)[0]["stdout"]) == (1, "")
    assert f"fetching http://{place}/a/.git" in caplog.text
    assert password not in caplog.text + str(missing.value) + redact(json.dumps(row))
    assert not [
        each
        for each in cached.rglob("*")
        if each.is_file() and password.encode() in each.read_bytes()
    ]
