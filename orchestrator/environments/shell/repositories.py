"""Fetches a task's repository once, and makes a sandbox's copy of one of its commits.

The cache holds a bare repository for each source. Nothing is checked out from it, so none of a
repository's attributes, filters or hooks applies on the host.
"""

import asyncio
import logging
import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from posixpath import basename

from orchestrator.environments.shell.git import GitError, git
from orchestrator.environments.shell.sources import without_login
from orchestrator.environments.shell.workspace import Changes
from orchestrator.errors import InputError
from orchestrator.heartbeat import expected_wait
from orchestrator.sandbox.cache import cache_folder, holding_one_of
from orchestrator.sandbox.trees import (
    FOLDER_MODE,
    MAX_ENTRIES,
    MAX_TREE_BYTES,
    Entry,
    Listing,
    Tree,
    is_inner_path,
    listing_of,
    printable,
)
from orchestrator.sandbox.trees_guest import MAX_DEPTH, decoded

log = logging.getLogger(__name__)

FULL_HASH = re.compile(r"[0-9a-fA-F]{40}")
FETCHED_HEAD = "refs/fetched/head"
BRANCHES_AND_TAGS = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
LOCK_WAIT_S = 3600.0
MAX_REMEMBERED_BYTES = 2**29
PAGE_BYTES = 4096
LINK, SUBMODULE, PROGRAM = b"120000", b"160000", b"100755"
LFS_POINTER = b"version https://git-lfs"
GIT_FILES = {
    "HEAD": "ref: refs/heads/main\n",
    "config": "[core]\nrepositoryformatversion = 0\n[user]\nname = user\nemail = user@localhost\n",
    # The files are as git stores them, so no conversion may be applied when they are compared.
    "info/attributes": "* -text -filter -ident -working-tree-encoding\n",
    # The working folder is also the home folder and the temporary folder.
    "info/exclude": "__pycache__/\n/.cache/\n/pytest-of-*/\n",
}


@dataclass(frozen=True)
class Checkout:
    repository: Path
    """In the cache."""
    commit: str
    tree: Tree
    """The commit's files, and a `.git` that holds only this commit."""
    _patched: dict[str, Changes] = field(default_factory=dict)

    @cached_property
    def listing(self) -> Listing:
        return listing_of(self.tree)

    @cached_property
    def disk_bytes(self) -> int:
        return sum(len(entry.content) + PAGE_BYTES for entry in self.tree.values())

    async def patched(self, patch: str) -> Changes:
        """What a patch would change. Raises `GitError` if it does not apply."""
        if patch not in self._patched:
            self._patched[patch] = await self._apply(patch)
        return self._patched[patch]

    async def _apply(self, patch: str) -> Changes:
        with tempfile.TemporaryDirectory() as scratch:
            own = _scratch_store(Path(scratch), self.repository)

            async def run(*arguments: str, stdin: bytes = b"") -> bytes:
                return await git(self.repository, *arguments, stdin=stdin, variables=own)

            await run("read-tree", self.commit)
            text = patch.removesuffix("\n") + "\n"
            await run("apply", "--cached", "--whitespace=nowarn", stdin=text.encode())
            fields = (await run("diff-index", "--cached", "-z", self.commit)).split(b"\0")
            written, deleted = list[_Object](), list[str]()
            for line, path in zip(fields[::2], fields[1::2], strict=False):
                _, mode, _, name, status = line.split()
                if status == b"D":
                    deleted.append(decoded(path))
                else:
                    written.append((decoded(path), mode, name))
            return Changes(await _read(self.repository, written, own), deleted)

    def requirements_folder(self, path: str) -> Path:
        """A folder of the host with this file, the files that it names, and any wheels."""
        folder = self.repository / "requirements" / self.commit
        files = {
            path: entry.content
            for path, entry in self.tree.items()
            if entry.kind == "file" and not path.startswith(".git/")
        }
        pending = [path, *(each for each in files if each.endswith(".whl"))]
        while pending:
            if (content := files.pop(path := pending.pop(), None)) is None:
                continue
            if not (file := folder / path).exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as draft:
                    draft.write(content)
                Path(draft.name).chmod(0o644)
                Path(draft.name).replace(file)
            if not path.endswith(".whl"):
                named = set(re.split(r"[\s/=]|\B-[rc]", content.decode(errors="replace")))
                pending += [each for each in files if basename(each) in named]
        return folder


class Repositories:
    """Keeps the latest checkouts in memory, since a task's episodes come together."""

    def __init__(self) -> None:
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._fetched: set[tuple[str, ...]] = set()
        self._commits: dict[tuple[str, str], str] = {}
        self._checkouts: dict[tuple[Path, str], Checkout] = {}
        self._warnings: set[str] = set()

    async def checkout(self, source: str, name: str) -> Checkout:
        """Raises `InputError`, without the credentials that a URL may hold."""
        shown = without_login(source)
        repository = cache_folder("repositories") / f"{sha256(shown.encode()).hexdigest()[:32]}.git"
        async with self._locks[shown]:
            if (shown, name) not in self._commits:
                with expected_wait(LOCK_WAIT_S):
                    async with holding_one_of(repository.with_suffix(".lock")):
                        self._commits[shown, name] = await self._find(repository, source, name)
            key = repository, self._commits[shown, name]
            if not (checkout := self._checkouts.pop(key, None)):
                try:
                    checkout = await _check_out(*key)
                except GitError as error:
                    raise InputError(
                        f"`commit` {name} of {shown} cannot be used: {error}"
                    ) from None
                self._warn_of_missing_files(shown, checkout)
            self._checkouts[key] = checkout
        for oldest in list(self._checkouts)[:-1]:
            if sum(each.disk_bytes for each in self._checkouts.values()) > MAX_REMEMBERED_BYTES:
                del self._checkouts[oldest]
        return checkout

    async def _find(self, repository: Path, source: str, name: str) -> str:
        """A full hash that the cache has needs no fetch. Any other name may have moved."""
        if not (repository / "HEAD").exists():
            await _create(repository)
        is_hash = FULL_HASH.fullmatch(name)
        if is_hash and (commit := await _resolved(repository, name)):
            return commit
        wanted = [f"+HEAD:{FETCHED_HEAD}"] if re.match(r"HEAD($|[~^])", name) else BRANCHES_AND_TAGS
        try:
            await self._fetch(repository, source, wanted)
        except GitError as error:
            raise InputError(
                f"`repository` {without_login(source)} cannot be fetched: {error}"
            ) from None
        if is_hash and not await _resolved(repository, name):  # it is on no branch
            with suppress(GitError):
                await self._fetch(repository, source, [f"{name}:refs/fetched/{name}"])
        if not (commit := await _resolved(repository, name)):
            raise InputError(
                f"`commit`: {without_login(source)} has no commit, branch or tag `{name}`"
            )
        return commit

    async def _fetch(self, repository: Path, source: str, refs: Sequence[str]) -> None:
        if (key := (without_login(source), *refs)) not in self._fetched:
            log.info("fetching %s", key[0])
            options = (
                "--quiet",
                "--prune",
                "--no-tags",
                "--update-shallow",
                "--no-recurse-submodules",
            )
            await git(repository, "fetch", *options, "--no-write-fetch-head", "--", source, *refs)
            self._fetched.add(key)

    def _warn_of_missing_files(self, source: str, checkout: Checkout) -> None:
        files = checkout.tree
        lacks = {
            "its submodules are empty folders": ".gitmodules" in files,
            "its Git LFS files hold only their pointers": any(
                entry.content.startswith(LFS_POINTER) for entry in files.values()
            ),
        }
        for warning in (f"{source}: in a sandbox, {what}" for what in lacks if lacks[what]):
            if warning not in self._warnings:
                self._warnings.add(warning)
                log.warning("%s", warning)


_Object = tuple[str, bytes, bytes]
"""A path, its mode and its object's hash."""


def _scratch_store(scratch: Path, repository: Path) -> dict[str, str]:
    """Variables with which git reads the repository's objects, and writes only to `scratch`."""
    (scratch / "info").mkdir()
    (scratch / "pack").mkdir()
    (scratch / "info/alternates").write_bytes(bytes(repository / "objects"))
    return {"GIT_INDEX_FILE": f"{scratch}/index", "GIT_OBJECT_DIRECTORY": str(scratch)}


async def _create(repository: Path) -> None:
    with tempfile.TemporaryDirectory(dir=repository.parent) as scratch:
        (draft := Path(scratch, "draft")).mkdir(0o700)  # a repository may be private
        await git(draft, "init", "--quiet", "--bare", "--template=")
        await git(draft, "symbolic-ref", "HEAD", FETCHED_HEAD)
        os.replace(draft, repository)  # noqa: PTH105


async def _resolved(repository: Path, name: str) -> str | None:
    try:
        found = await git(
            repository, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"
        )
    except GitError:
        return None
    return found.decode().strip()


async def _check_out(repository: Path, commit: str) -> Checkout:
    objects, size = list[_Object](), 0
    for line in (await git(repository, "ls-tree", "-r", "-z", "-l", commit)).split(b"\0")[:-1]:
        facts, _, path = line.partition(b"\t")
        mode, _, name, length = facts.split()
        objects.append((decoded(path), mode, name))
        size += int(length) if length.isdigit() else 0
    if size > MAX_TREE_BYTES or len(objects) > MAX_ENTRIES // 2:
        raise GitError(
            f"it has {len(objects):,} files and {size // 2**20:,} MB, and the limits are "
            f"{MAX_ENTRIES // 2:,} and {MAX_TREE_BYTES // 2**20:,}"
        )
    return Checkout(
        repository,
        commit,
        await _read(repository, objects, {}) | await _git_folder(repository, commit),
    )


async def _read(
    repository: Path, objects: Sequence[_Object], variables: dict[str, str]
) -> dict[str, Entry]:
    names = b"".join(name + b"\n" for _, mode, name in objects if mode != SUBMODULE)
    data = await git(
        repository,
        "cat-file",
        "--batch",
        stdin=names,
        max_bytes=2 * MAX_TREE_BYTES,
        variables=variables,
    )
    tree, position = dict[str, Entry](), 0
    for path, mode, _ in objects:
        if not is_inner_path(path) or ".git" in path.lower().split("/"):
            raise GitError(
                f"the path {printable(path):.200} is unsafe, or more than {MAX_DEPTH} folders deep"
            )
        if mode == SUBMODULE:
            tree[path] = Entry("folder", mode=FOLDER_MODE)
            continue
        start = data.index(b"\n", position) + 1
        if not (length := data[position:start].split()[-1]).isdigit():
            raise GitError(f"the content of {printable(path):.200} is missing")
        position = start + int(length) + 1
        content = data[start : position - 1]
        if mode == LINK:
            tree[path] = Entry("link", content)
        else:
            tree[path] = Entry("file", content, 0o755 if mode == PROGRAM else 0o644)
    return tree


async def _git_folder(repository: Path, commit: str) -> dict[str, Entry]:
    """A shallow repository whose one pack is made from a list of the commit's own objects."""
    texts = GIT_FILES | {"shallow": f"{commit}\n", "refs/heads/main": f"{commit}\n"}
    files = {path: text.encode() for path, text in texts.items()}
    listed = await git(
        repository, "rev-list", "--objects", "--no-object-names", f"{commit}^{{tree}}"
    )
    with tempfile.TemporaryDirectory() as name:
        scratch, names = Path(name), f"{commit}\n".encode() + listed
        own = _scratch_store(scratch, repository)
        await git(repository, "read-tree", commit, variables=own)
        packing = "pack-objects", "--quiet", "--window=0", f"{scratch}/pack/pack"
        await git(repository, *packing, stdin=names, variables=own)
        files["index"] = (scratch / "index").read_bytes()
        for file in (scratch / "pack").iterdir():
            files[f"objects/pack/{file.name}"] = file.read_bytes()
    return {f".git/{path}": Entry("file", content) for path, content in files.items()}
