"""Where weights wait for the replicas, and that they are gone afterwards."""

import asyncio
import logging
import shutil
import subprocess
import sys

import pytest

from orchestrator.planning.placement import syncs_in_memory
from orchestrator.runtime import shared_memory
from orchestrator.training.weight_sync import PublishedWeights
from tests import tiny
from tests.killing import wait_until
from tests.project import ROOT

OWNER = """
import pathlib, sys
from orchestrator.runtime import shared_memory

shared_memory.SHARED_MEMORY, shared_memory.RESERVED_BYTES = pathlib.Path(sys.argv[1]), 0
folder = shared_memory.SharedMemoryFolder()
(folder.with_room_for(1) / "weights").touch()
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def memory(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_memory, "SHARED_MEMORY", tmp_path / "shm")
    monkeypatch.setattr(shared_memory, "RESERVED_BYTES", 0)
    (tmp_path / "shm").mkdir()
    return tmp_path / "shm"


@pytest.fixture
def published(tmp_path, memory):
    published = PublishedWeights(tmp_path / "published")
    yield published
    asyncio.run(published.close())


def test_two_versions_are_kept_in_a_private_folder_until_the_end(published, memory, tmp_path):
    folders = [published.new_folder(name, 100, is_local=True) for name in "abc"]
    (own,) = memory.iterdir()
    assert sorted(own.iterdir()) == folders[1:]
    assert own.stat().st_mode & 0o777 == 0o700
    asyncio.run(published.close())
    assert [*memory.iterdir(), *tmp_path.glob("published")] == []


@pytest.mark.parametrize("lack", ["shared memory", "room in it", "host memory"])
def test_the_run_folder_is_the_fallback(published, memory, tmp_path, monkeypatch, caplog, lack):
    caplog.set_level(logging.INFO, "orchestrator")
    first = published.new_folder("a", 100, is_local=True)
    if lack == "shared memory":
        shutil.rmtree(memory)
    elif lack == "room in it":
        small = shutil.disk_usage(memory)._replace(free=99)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: small)
    else:
        monkeypatch.setattr(shared_memory, "available_memory", lambda: 199)
    later = [published.new_folder(name, 100, is_local=True) for name in "bc"]
    assert sorted((tmp_path / "published").iterdir()) == later
    assert not first.exists()
    assert caplog.text.count("go through the run folder") == 1


def test_a_folder_that_the_system_has_removed_is_made_again(published, memory):
    shutil.rmtree(published.new_folder("a", 1, is_local=True).parent)
    for name in "bc":
        folder = published.new_folder(name, 1, is_local=True)
        assert (folder.parent.parent, folder.parent.stat().st_mode & 0o777) == (memory, 0o700)


@pytest.mark.parametrize(
    ("sections", "is_local"),
    [
        ({"topology": {"type": "single_node_split"}}, True),
        ({"topology": {"engine": "vllm"}}, True),
        ({"topology": {"engine": "vllm", "url": "http://127.0.0.1:8000"}}, False),
        ({"topology": {"engine": "vllm"}, "compute": {"executor": "ray"}}, False),
        ({"topology": {"type": "multi_node"}, "compute": {"executor": "slurm", "nodes": 2}}, False),
    ],
)
def test_only_replicas_on_this_machine_read_shared_memory(published, memory, sections, is_local):
    folder = published.new_folder("a", 1, syncs_in_memory(tiny.config(**sections)))
    assert folder.is_relative_to(memory) == is_local


def test_a_killed_owners_folder_goes_and_a_living_ones_stays(published, memory):
    (abandoned := memory / f"{shared_memory.PREFIX}abandoned" / "weights").mkdir(parents=True)
    command, pipe = [sys.executable, "-c", OWNER, memory], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe) as owner:
        assert owner.stdout.readline()
        assert not abandoned.parent.exists()
        (theirs,) = memory.iterdir()
        published.new_folder("a", 1, is_local=True)
        assert (theirs / "weights").exists()
        owner.kill()
    wait_until(lambda: not theirs.exists())
