"""The folder's lock, on a file system without `flock`."""

import errno
import json
import os
import socket
import subprocess
import sys
import time
from unittest.mock import Mock

import pytest

from orchestrator.errors import InputError
from orchestrator.store import lock
from orchestrator.store.lock import FileLock


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", Mock(side_effect=OSError(errno.ENOLCK, "No locks")))
    return tmp_path / "run.lock"


@pytest.fixture
def other():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        yield process
        process.kill()


def age(file, seconds):
    os.utime(file, (time.time() - seconds,) * 2)


def is_free(file):
    probe = FileLock(file)
    try:
        return probe.try_acquire()
    finally:
        probe.release()


def test_a_second_owner_waits_for_the_first(file):
    (first := FileLock(file)).acquire()
    assert not is_free(file)
    assert FileLock(file).owner().pid == os.getpid()
    first.release()
    assert FileLock(file).owner() is None
    assert is_free(file)


def test_a_lock_that_is_handed_over_is_held_until_that_process_ends(file, other):
    (first := FileLock(file)).acquire()
    first.record_owner(other.pid)
    first.release()
    age(file, 3600)  # as when it is suspended
    with pytest.raises(InputError, match=f"in use by process {other.pid}"):
        FileLock(file).acquire(wait_s=0)
    other.kill()
    other.wait()
    assert FileLock(file).owner() is None
    assert is_free(file)


def test_the_process_that_inherits_a_lock_takes_it(file, other):
    file.write_text(json.dumps({"pid": other.pid, "host": socket.gethostname()}))
    (heir := FileLock(file)).acquire(os.open(file, os.O_RDWR), wait_s=0)
    assert heir.owner().pid == os.getpid()
    heir.release()


def test_an_owner_on_another_machine_counts_while_it_renews_the_lock(file):
    file.write_text(json.dumps({"pid": 1, "host": "another-node"}))
    assert not is_free(file)
    age(file, 121)
    assert is_free(file)


def test_the_owner_renews_the_lock(file, monkeypatch):
    monkeypatch.setattr(lock, "RENEWAL_S", 0.01)
    (first := FileLock(file)).acquire()
    age(file, 3600)
    deadline = time.monotonic() + 20
    while file.stat().st_mtime < time.time() - 60:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    first.release()
