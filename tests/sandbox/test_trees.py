"""Trees of files on their way into and out of sandboxes."""

import asyncio
import os

import pytest

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.errors import InputError
from orchestrator.sandbox import trees
from orchestrator.sandbox.base import CommandResult, SandboxFileError
from orchestrator.sandbox.trees import (
    Entry,
    list_tree,
    listing_of,
    load_tree,
    read_listed,
    write_tree,
)
from tests.sandbox.driving import with_sandbox
from tests.sandbox.restricted import has_namespaces

ODD_NAMES = ["-rf", "a b", "line\nbreak", "$(x) `y` 'z\"", "naïve", "\udcff", "*", "n" * 255]
TREE = {
    "tool": Entry("file", b"#!/bin/sh\necho ran", 0o755),
    "secret": Entry("file", bytes(range(256)), 0o400),
    "json.py": Entry("file", b"raise SystemExit(9)"),
    "empty": Entry("folder", mode=0o700),
    "locked": Entry("folder", mode=0o555),
    "locked/nothing": Entry("file"),
    "near": Entry("link", b"locked/nothing"),
    "far": Entry("link", b"/usr"),
} | {name: Entry("file", os.fsencode(name)) for name in ODD_NAMES}


async def read_tree(sandbox, folder=".", max_bytes=trees.MAX_TREE_BYTES):
    return await read_listed(
        sandbox, await list_tree(sandbox, folder, hashed=()), folder, max_bytes
    )


def after(command, read=read_tree):
    async def scenario(sandbox):
        assert (await sandbox.exec(["sh", "-c", command], 30)).exit_code == 0
        return await read(sandbox)

    return with_sandbox(SandboxConfig(), scenario)


def test_a_tree_comes_back_as_it_went_in(backend):
    async def scenario(sandbox):
        await write_tree(sandbox, TREE)
        assert (await sandbox.exec(["./tool"], 30)).stdout == b"ran\n"
        assert await list_tree(sandbox) == listing_of(TREE)
        return await read_tree(sandbox)

    assert with_sandbox(backend, scenario) == TREE


def test_a_file_may_be_larger_than_a_stream_and_many_files_take_one_command():
    tree = {"large": Entry("file", os.urandom(11 * 2**20), 0o444)}
    tree |= {str(n): Entry("file", b"%d" % n) for n in range(500)}
    commands = []

    async def scenario(sandbox):
        class Counted:
            def exec(self, *arguments):
                commands.append(arguments)
                return sandbox.exec(*arguments)

        await write_tree(Counted(), tree, "new/folder")
        return await read_tree(Counted(), "new/folder")

    assert with_sandbox(SandboxConfig(), scenario) == tree
    assert len(commands) == 5


@pytest.mark.soak
def test_a_listing_may_be_larger_than_a_stream():
    deep = "/".join(["n" * 250] * 15)
    tree = {f"{deep}/{n}": Entry("file") for n in range(2900)}

    async def scenario(sandbox):
        await write_tree(sandbox, tree)
        return await list_tree(sandbox)

    assert sum(map(len, tree)) > 10 * 2**20
    assert with_sandbox(SandboxConfig(), scenario) == listing_of(tree)


def test_writing_replaces_and_deletes_without_following_a_link_to_a_file():
    text = Entry("file", b"old")
    first = {
        "a": text,
        "b": Entry("link", b"a"),
        "c/d": text,
        "e/f": text,
        "e/g": text,
        "h/i": text,
    }

    async def scenario(sandbox):
        await write_tree(sandbox, first)
        new = dict.fromkeys("bc", Entry("file", b"new"))
        await write_tree(sandbox, new, deleted=["e", "e/f", "h", "h/i", "never"])
        assert await read_tree(sandbox, "missing") == {}
        return {path: each.content for path, each in (await read_tree(sandbox)).items()}

    assert with_sandbox(SandboxConfig(), scenario) == {
        "a": b"old",
        "b": b"new",
        "c": b"new",
        "e": b"",
        "e/g": b"old",
    }


def test_a_folder_of_the_host_is_read_without_following_links(tmp_path):
    (tmp_path / "outside").write_text("canary")
    (folder := tmp_path / "folder").mkdir()
    (folder / "empty").mkdir(0o700)
    (folder / "link").symlink_to("../outside")
    (folder / "file").write_text("text")
    (folder / "file").chmod(0o750)
    os.mkfifo(folder / "fifo")
    assert load_tree(folder) == {
        "empty": Entry("folder", mode=0o700),
        "link": Entry("link", b"../outside"),
        "file": Entry("file", b"text", 0o750),
    }
    with pytest.raises(InputError, match="is too large to copy"):
        load_tree(folder, max_bytes=3)
    with pytest.raises(InputError, match="missing: No such file"):
        load_tree(tmp_path / "missing")


def test_each_limit_is_named(monkeypatch):
    with pytest.raises(SandboxFileError, match=r"3 MB, and the limit is 1 MB \(the largest is b\)"):
        after("echo > a; head -c 3000000 /dev/zero > b", lambda box: read_tree(box, ".", 2**20))
    assert after(f"mkdir -p {'a/' * 65}", list_tree)["/".join("a" * 64)].kind == "too deep"
    if has_namespaces():  # under Landlock, root's sandboxes may keep CAP_DAC_OVERRIDE
        assert after("mkdir a; chmod 0 a", list_tree)["a"].kind == "unreadable"
    monkeypatch.setattr(trees, "MAX_ENTRIES", 2)
    with pytest.raises(SandboxFileError, match="more than 2 files"):
        after("touch a b c")


@pytest.mark.parametrize(
    "entry",
    ["../a file 0 0 ", "/a folder 0 0 ", "a file 0 -1 ", "a device 0 0 ", "a file x 0 ", "a"],
)
def test_what_a_sandbox_says_of_its_files_is_checked(entry):
    class Liar:
        async def exec(self, *_):
            return CommandResult(0, f"{entry} ".replace(" ", "\0").encode())

    with pytest.raises(SandboxFileError, match="is not valid"):
        asyncio.run(read_tree(Liar()))
