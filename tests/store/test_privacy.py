"""No copy of a user's file is more readable than the file."""

import os
import stat

import pytest

from orchestrator.store.permissions import allowed_readers
from tests.project import rlrun
from tests.test_plugins import write

SECRET = "hunter2-hunter2"


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture
def credentials(project):
    project.reward("import credentials\nreturn len(completion)")
    write(project.folder, {"credentials.py": f"KEY = '{SECRET}'"})
    (project.folder / "credentials.py").chmod(0o600)
    return project.folder / "credentials.py"


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def holding(text, folder):
    return [f for f in folder.rglob("*") if f.is_file() and text.encode() in f.read_bytes()]


def test_a_private_helper_is_hashed_and_never_copied_or_quoted(project, credentials):
    run = project.run()
    assert str(credentials) in run.record["data_hashes"]
    assert (mode(run.path), mode(run.path / "config.toml")) == (0o755, 0o644)

    credentials.write_text(f"KEY = '{SECRET}-new'")
    said = run.resume("--set", "training.steps=3", expect=2).stderr
    assert f"{credentials}: SHA-256" in said
    assert SECRET not in said + run.resume("--force").stderr
    assert not holding(SECRET, run.path)

    credentials.unlink()
    said = run.resume("--set", "training.steps=3", expect=2).stderr
    assert f"its helper {credentials} is gone" in said
    assert "more private than the config" in said


def test_a_file_that_has_become_private_is_no_longer_quoted(project, credentials):
    credentials.chmod(0o644)
    run = project.run(command=("eval",))
    credentials.chmod(0o600)
    run.resume("--force", "--set", "evaluation.instances=4")
    assert [mode(file) for file in holding(SECRET, run.path)] == [0o600]
    credentials.write_text("KEY = 'another'")
    assert "another" not in run.resume(expect=2).stderr


def test_code_that_holds_a_variables_secret_is_not_copied(project, credentials, monkeypatch):
    credentials.chmod(0o644)
    credentials.write_text("KEY = 'swordfish-swordfish'")
    monkeypatch.setenv("MY_API_KEY", "swordfish-swordfish")
    assert not holding("swordfish", project.run(command=("eval",)).path)


def test_a_changed_key_in_the_config_is_not_shown(project):
    write(
        project.folder,
        {
            "e.py": "class E:\n def __init__(self, api_key): ...\n def prepare(self): return 'a'\n def grade(self, messages): return 1"
        },
    )
    environment = (
        f"{{kind='python', factory='{project.folder}/e.py:E', options.api_key='{SECRET}'}}"
    )
    run = project.run("environment=", f"environment={environment}", command=("eval",))
    said = run.resume("--set", "environment.options.api_key=marlin-marlin", expect=2).stderr
    assert "api_key" in said
    assert SECRET not in said
    assert "marlin" not in said


def test_the_copies_of_a_private_project_are_private(project, credentials):
    for name in ("config.toml", "rewards.py", "train.jsonl"):
        (project.folder / name).chmod(0o600)
    run = project.run()
    (run.path / "model/notes.txt").touch(0o600)
    credentials.unlink()
    run.resume("--set", "training.steps=3")
    copies = [
        *run.path.glob("snapshots/*/*"),
        *run.path.glob("inputs/*/*"),
        run.path / "config.toml",
    ]
    assert len(holding(SECRET, run.path)) == 2
    assert {mode(file) for file in (*copies, run.path / "model/notes.txt")} == {0o600}
    assert mode(run.path) == 0o700


def test_private_rows_close_the_folder_that_quotes_them(project):
    (project.folder / "train.jsonl").chmod(0o640)
    run = project.run(command=("eval",))
    assert mode(run.path) == 0o750
    assert not holding("299 y", run.path / "snapshots")


def test_a_folder_with_other_files_keeps_its_own_permissions(project):
    write(project.folder, {"shared/notes.txt": ""})
    (project.folder / "train.jsonl").chmod(0o600)
    said = rlrun("eval", project.config, "--run-dir", project.folder / "shared").stderr
    assert "close it yourself" in said
    assert [mode(project.folder / each) for each in ("shared", "shared/rollouts")] == [0o755, 0o700]


def test_the_saved_config_is_as_private_as_the_file_that_it_extends(project):
    project.config.rename(project.folder / "base.toml").chmod(0o600)
    project.config.write_text("extends = 'base.toml'")
    assert mode(project.run(command=("eval",)).path / "config.toml") == 0o600


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "allowed"),
    [(0o644, 0o755, 0o44), (0o640, 0o755, 0o40), (0o644, 0o750, 0o40), (0o644, 0o700, 0)],
)
def test_a_closed_folder_makes_its_files_private(tmp_path, file_mode, folder_mode, allowed):
    write(tmp_path, {"keys/a.py": "", "keys/b.py": "", "run/copy": ""})
    (file := tmp_path / "keys/a.py").chmod(file_mode)
    file.parent.chmod(folder_mode)
    assert allowed_readers(file, beside=tmp_path / "run/copy") == allowed
    assert allowed_readers(file, beside=tmp_path / "keys/b.py") == file_mode & 0o44


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file to any group")
def test_a_copy_in_another_group_is_closed_to_that_group(tmp_path):
    write(tmp_path, {"a.py": "", "copy": ""})
    (tmp_path / "a.py").chmod(0o640)
    os.chown(tmp_path / "a.py", -1, 12345)
    assert allowed_readers(tmp_path / "a.py", beside=tmp_path / "copy") == 0
