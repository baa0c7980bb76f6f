"""Gathers the files of a shell task, and says what it needs of its sandboxes."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from posixpath import normpath

from orchestrator.environments.shell.git import GitError
from orchestrator.environments.shell.repositories import Checkout, Repositories
from orchestrator.environments.shell.tasks import ShellTask
from orchestrator.environments.shell.workspace import Changes, installed_modules, tree_of_texts
from orchestrator.errors import InputError
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.sandbox.requirements.files import FILE_NAME, row_requirements
from orchestrator.sandbox.spec import SandboxSpec
from orchestrator.sandbox.trees import Listing, Tree, listing_of


@dataclass(frozen=True)
class LoadedTask:
    settings: ShellTask
    spec: SandboxSpec
    verifier_spec: SandboxSpec
    files: Tree
    """The repository and the `task_files`."""
    listing: Listing
    """Of `files`."""
    verifier_files: Changes
    checkout: Checkout | None

    async def solution_patch(self) -> Changes:
        return await _patched(self.checkout, "patch", self.settings.patch)


@dataclass(frozen=True)
class TaskLoader:
    sandboxes: SandboxPool
    task_files: Tree
    verifier_files: Tree
    """The config's, which every task gets."""
    _repositories: Repositories = field(default_factory=Repositories)
    _requirements: dict[tuple[str, Path, str | None], str] = field(default_factory=dict)
    """Each file is read once, so that an edit during the run changes nothing."""
    _installed: dict[SandboxSpec, frozenset[str]] = field(default_factory=dict)

    async def load(self, settings: ShellTask, folder: Path) -> LoadedTask:
        """`folder` is that of the row's file. Raises `InputError` if the row is at fault."""
        files, checkout = {**self.task_files, **tree_of_texts(settings.task_files)}, None
        listing, spec = listing_of(files), SandboxSpec(settings.image, is_workspace=True)
        if settings.repository:
            name = settings.commit or "HEAD"
            checkout = await self._repositories.checkout(settings.repository, name)
            files, listing = {**checkout.tree, **files}, {**checkout.listing, **listing}
            spec = self._with_room_for(checkout, spec)
        if settings.requirements is not None:
            text = self._read_requirements(settings.requirements, folder, checkout)
            spec = replace(spec, requirements=text)
        tests = await _patched(checkout, "test_patch", settings.test_patch)
        own = {**self.verifier_files, **tests.written, **tree_of_texts(settings.verifier_files)}
        verifier_spec = replace(spec, image=settings.verifier_image or settings.image)
        return LoadedTask(
            settings, spec, verifier_spec, files, listing, Changes(own, tests.deleted), checkout
        )

    async def installed_modules(self, spec: SandboxSpec) -> frozenset[str]:
        if spec not in self._installed:
            async with self.sandboxes.fresh(spec) as sandbox:
                self._installed[spec] = await installed_modules(sandbox)
        return self._installed[spec]

    def _with_room_for(self, checkout: Checkout, spec: SandboxSpec) -> SandboxSpec:
        """A power of two is added, since each different spec starts a backend of its own."""
        config, needed_mb = self.sandboxes.config, checkout.disk_bytes / 2**20
        if needed_mb <= config.disk_mb / 16:
            return spec
        added_mb = 2 ** int(needed_mb).bit_length()
        # A container's files count as its memory.
        memory_mb = config.memory_mb + added_mb if config.backend == "container" else None
        return replace(spec, disk_mb=config.disk_mb + added_mb, memory_mb=memory_mb)

    def _read_requirements(
        self, written: str | list[str], folder: Path, checkout: Checkout | None
    ) -> str:
        cell = written.strip() if isinstance(written, str) else "\n".join(written)
        if (key := (cell, folder, checkout.commit if checkout else None)) not in self._requirements:
            try:
                self._requirements[key] = _requirements_text(cell, folder, checkout)
            except ValueError as error:
                raise InputError(f"`requirements`: {error}") from None
        return self._requirements[key]


def _requirements_text(cell: str, folder: Path, checkout: Checkout | None) -> str:
    if not (checkout and FILE_NAME.fullmatch(cell)) or cell.startswith("./"):
        return row_requirements(cell, folder)
    if normpath(cell) not in checkout.tree:
        if not os.path.exists(folder / cell):  # noqa: PTH110 (never raises)
            raise ValueError(f"there is no file {folder / cell}; nor has the repository that file")
        return row_requirements(cell, folder)
    copy = checkout.requirements_folder(normpath(cell))
    try:
        return row_requirements(cell, copy)
    except ValueError as error:
        raise ValueError(str(error).replace(f"{copy}/", "the repository's ")) from None


async def _patched(checkout: Checkout | None, column: str, patch: str | None) -> Changes:
    if not (checkout and patch):
        return Changes()
    try:
        return await checkout.patched(patch)
    except GitError as error:
        raise InputError(f"`{column}` does not apply to {checkout.commit:.12}: {error}") from None
