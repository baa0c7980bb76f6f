"""Puts a task's own files into its sandboxes: those of its image, its tests and its solution."""

import asyncio
import shlex
import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from orchestrator.environments.harbor.compose import COMPOSE_FILE
from orchestrator.environments.harbor.sandboxes import (
    AGENT_LOGS,
    ARTIFACTS,
    VERIFIER_LOGS,
    SandboxPlan,
)
from orchestrator.environments.harbor.tasks import HarborTask
from orchestrator.environments.harbor.without_image import Copy
from orchestrator.errors import GraderError
from orchestrator.sandbox.base import Sandbox, SandboxFileError
from orchestrator.sandbox.cache import cache_folder
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.sandbox.spec import SandboxSpec
from orchestrator.sandbox.trees import Entry, Tree, load_tree, write_tree

LOG_FOLDERS = {
    path.lstrip("/"): Entry("folder", mode=0o777) for path in (VERIFIER_LOGS, AGENT_LOGS, ARTIFACTS)
}


@asynccontextmanager
async def task_sandbox(sandboxes: SandboxPool, plan: SandboxPlan) -> AsyncIterator[Sandbox]:
    """A sandbox as the task gives it."""
    async with sandboxes.lasting(await asyncio.to_thread(staged_spec, plan)) as sandbox:
        image, files = plan.image, dict(LOG_FOLDERS)
        if layout := plan.layout:
            files |= {each.lstrip("/"): Entry("folder", mode=0o755) for each in layout.folders}
            files |= await asyncio.to_thread(_copied, layout.files)
        try:
            await write_tree(sandbox, dict(sorted(files.items())), "/")
            # Beside an image that is ready, Harbor takes the folder for the task's first files.
            is_described = image.dockerfile is not None or (image.folder / COMPOSE_FILE).exists()
            if not is_described and image.folder.is_dir():
                await write_tree(sandbox, await asyncio.to_thread(load_tree, image.folder))
        except SandboxFileError as error:
            raise GraderError(f"{error}; if the files do not fit, raise sandbox.disk_mb") from None
        yield sandbox


def _copied(files: Mapping[str, Copy]) -> Tree:
    return {path.lstrip("/"): _entry(each.source, each.mode) for path, each in files.items()}


def _entry(source: Path | bytes, mode: int | None) -> Entry:
    if isinstance(source, bytes):
        return Entry("file", source, 0o644 if mode is None else mode)
    if source.is_symlink():
        return Entry("link", bytes(source.readlink()))
    # In an image, root can write to a file whatever its mode.
    mode = source.stat().st_mode & 0o777 | 0o200 if mode is None else mode
    return (
        Entry("folder", mode=mode) if source.is_dir() else Entry("file", source.read_bytes(), mode)
    )


def staged_spec(plan: SandboxPlan) -> SandboxSpec:
    """If the tests lie in the folder that the image is built from, a copy without them is built."""
    image = plan.image
    if not (plan.spec.build_context and image.withheld):
        return plan.spec
    target = cache_folder("task-images") / plan.checksum
    if not target.exists():
        with TemporaryDirectory(dir=target.parent) as drafts:
            draft = shutil.copytree(
                image.folder,
                Path(drafts, "context"),
                symlinks=True,
                ignore=lambda folder, _: image.withheld if Path(folder) == image.folder else (),
            )
            draft.chmod(0o755)
            try:
                draft.rename(target)
            except OSError:
                if not target.exists():  # otherwise another episode has just made it
                    raise
    return replace(plan.spec, build_context=str(target))


def tests_of(task: HarborTask) -> Tree:
    return _with_script(task.folder / "tests", "test.sh", task.test_script)


def solution_of(task: HarborTask, script: Path) -> Tree:
    if task.is_older_layout:
        return {"solve.sh": Entry("file", script.read_bytes(), 0o755)}
    return _with_script(script.parent, "solve.sh", script)


def _with_script(folder: Path, name: str, script: Path) -> Tree:
    """A link to another part of the task is replaced with what it leads to."""
    tree = load_tree(folder := folder.resolve()) if folder.is_dir() else {}
    for path, entry in list(tree.items()):
        if entry.kind != "link" or not (folder / path).exists():
            continue
        if (target := (folder / path).resolve()).is_dir():
            tree[path] = Entry("folder", mode=0o755)
            tree |= {f"{path}/{inner}": each for inner, each in load_tree(target).items()}
        else:
            tree[path] = _entry(target, None)
    return tree | {name: Entry("file", script.read_bytes(), 0o755)}


def script_input(script: str, variables: Mapping[str, str]) -> bytes:
    """For `sh -s`, since other users could read the variables on a command line. As in Harbor, bash
    runs a script that names no interpreter."""
    exports = (f"export {shlex.quote(f'{name}={value}')}\n" for name, value in variables.items())
    run = f"{{ command -v bash >/dev/null && exec bash -c {script}; exec {script}; }} </dev/null\n"
    return "".join([*exports, run]).encode(errors="surrogateescape")
