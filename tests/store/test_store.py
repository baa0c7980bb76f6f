import hashlib
import os
from pathlib import Path

import pytest

from orchestrator.errors import InputError
from orchestrator.store import files
from orchestrator.store.run_folder import RunFolder
from orchestrator.store.snapshots import Snapshots


def test_a_snapshot_is_stored_once_under_its_hash_and_listed_with_its_parent(tmp_path):
    store = Snapshots(tmp_path / "snapshots")
    first = store.put(b"one", "board")
    second = store.put(b"two", "board", parent=first)
    (tmp_path / "file").write_bytes(b"one")
    assert Snapshots(tmp_path / "snapshots").put_file(tmp_path / "file", "board") == first
    assert first == hashlib.sha256(b"one").hexdigest()
    assert (tmp_path / "snapshots" / first[:2] / first).read_bytes() == store.get(first) == b"one"
    assert [(e["id"], e["parent"]) for e in store.entries()] == [(first, None), (second, first)]


def test_a_damaged_snapshot_is_refused_and_can_be_put_again(tmp_path):
    store = Snapshots(tmp_path)
    snapshot = store.put(b"one", "board")
    store.path(snapshot).write_bytes(b"eno")
    with pytest.raises(InputError, match="damaged"):
        store.get(snapshot)
    assert store.get(store.put(b"one", "board")) == b"one"
    with pytest.raises(InputError, match="not the id"):
        store.get("../index.jsonl")


def test_a_write_that_fails_leaves_the_old_folder(tmp_path):
    def write(text):
        with files.atomically(tmp_path / "model") as draft:
            draft.mkdir()
            (draft / text).write_text(text)
            assert text != "bad"

    write("old")
    write("new")
    with pytest.raises(AssertionError):
        write("bad")
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "new"]


def test_a_line_is_never_appended_to_a_torn_one(tmp_path):
    (file := tmp_path / "lines.jsonl").write_text('1\n{"a')
    assert list(files.read_lines(file)) == [1]
    files.append_line(file, 2)
    assert file.read_text() == "1\n2\n"
    file.write_text("1\n{\n3\n")
    with pytest.raises(InputError, match=r"lines.jsonl:2"):
        list(files.read_lines(file))


def test_a_kill_between_the_record_and_the_config_file_is_no_change(tmp_path, monkeypatch):
    folder = RunFolder.claim("run", tmp_path)
    folder.save_config("seed = 1\n")

    def replace_all_but_the_config(draft, target):
        if target == folder.config:
            raise KeyboardInterrupt
        os.rename(draft, target)  # noqa: PTH104

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_all_but_the_config)
        with pytest.raises(KeyboardInterrupt):
            folder.save_config("seed = 2\n")
    assert folder.config.read_text() == "seed = 1\n"
    folder.lock.release()
    folder.recover_from_kill()
    assert folder.config.read_text() == "seed = 2\n"


def test_a_launch_that_was_killed_before_it_began_leaves_the_name_free(tmp_path):
    folder = RunFolder.claim("run", tmp_path)
    folder.snapshots.put(b"rows", "train.jsonl")
    with pytest.raises(InputError, match="in use"):
        RunFolder.claim("run", tmp_path)
    folder.lock.release()
    RunFolder.claim("run", tmp_path).lock.release()
