"""The files that a sandbox with namespaces sees: what is read-only, and what is its own."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.sandbox.local import guest
from orchestrator.sandbox.local.guest.settings import DISK, GUEST_ROOT, SCRATCH, UID
from orchestrator.sandbox.local.isolation import DEVICES, ServerPlan, is_within

ROOT, TMP = Path("/"), Path("/tmp")
LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/shm": "/tmp",
}
WORKSPACE_FILES = {
    "/etc/passwd": (
        "root:x:0:0::/root:/bin/sh\n"
        f"user:x:{UID}:{UID}::{SCRATCH}:/bin/sh\n"
        "nobody:x:65534:65534::/:/bin/false\n"
    ),
    "/etc/group": f"root:x:0:\nuser:x:{UID}:\nnogroup:x:65534:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    "/etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "/etc/gitconfig": "[user]\nname = user\nemail = user@sandbox\n",
}
RESERVED = tuple(map(Path, ("/proc", "/dev", GUEST_ROOT, *WORKSPACE_FILES)))


class View:
    """Raises `InputError` if the spec asks for a folder that cannot be the sandbox's own."""

    def __init__(self, plan: ServerPlan) -> None:
        self._plan, self._visible = plan, plan.visible_paths()
        self._links = {path: path.resolve() for path in self._visible if self._is_alias(path)}
        self._files = WORKSPACE_FILES if plan.is_workspace else {}
        self.mounts: dict[str, list[str]] = {}
        self.subfolders: list[str] = []
        wanted = {*plan.spec.folders, *{plan.spec.workdir or "/"} - {"/"}}
        folders = {TMP, *map(self._checked, wanted), *[Path("/var/tmp")] * plan.is_workspace}
        for folder in sorted(folders):
            self._add(folder)

    def options(self, as_file: Callable[[bytes], str]) -> Iterator[str]:
        """Bubblewrap's options. `as_file` gives the number of a descriptor with that content."""
        yield from ("--dir", "/dev", "--proc", "/proc")
        for path in self._visible:
            # Parent folders that bubblewrap makes by itself are closed to other users.
            yield from ("--dir", str(path.parent))
            if path in self._links:
                yield from ("--symlink", str(self._links[path]), str(path))
            else:
                yield from ("--ro-bind", str(path), str(path))
        yield from self._mount_points()
        yield from self._covers()
        inside = f"{GUEST_ROOT}/{guest.__name__.replace('.', '/')}"
        yield from ("--dir", inside, "--ro-bind", str(Path(guest.__file__).parent), inside)
        for device in DEVICES:
            yield from ("--dev-bind", f"/dev/{device}", f"/dev/{device}")
        for link, target in LINKS.items():
            yield from ("--symlink", target, link)
        if self._plan.is_workspace:
            yield from ("--dir", DISK, "--dir", "/etc", "--dir", "/dev/pts")
            yield from ("--symlink", "pts/ptmx", "/dev/ptmx")
        for name, text in self._files.items():
            yield from ("--file", as_file(text.encode()), name)
        yield from ("--remount-ro", "/")

    def _is_alias(self, path: Path) -> bool:
        """Whether it only links to another, as /bin does. Each mount makes a sandbox dearer."""
        return path.is_symlink() and path.resolve() in self._visible

    def _checked(self, name: str) -> Path:
        folder = Path(os.path.normpath(name))
        for link, target in self._links.items():
            if folder.is_relative_to(link):
                folder = target / folder.relative_to(link)
        if folder.root != "/" or "\0" in name:
            raise InputError(f"a task's folder must be an absolute path, and {name!r} is not")
        is_taken = self._is_visible(folder) and os.path.lexists(folder)
        if folder == ROOT or is_taken or is_within(folder, RESERVED):
            raise InputError(
                f"the `local` sandbox cannot make `{name}` writable, since it shows this machine's "
                'own; use another folder, or set sandbox.backend to "container"'
            )
        return folder

    def _is_visible(self, folder: Path) -> bool:
        return is_within(folder, self._visible)

    def _add(self, folder: Path) -> None:
        outer = next((each for each in folder.parents if str(each) in self.mounts), None)
        if outer and folder.relative_to(outer).parts[0] not in self.mounts[str(outer)]:
            self.subfolders.append(str(folder))
            return
        shown = (*self._visible, *map(Path, (GUEST_ROOT, *self._files)))
        below = (path.relative_to(folder) for path in shown if is_within(path, [folder]))
        self.mounts[str(folder)] = sorted({path.parts[0] for path in below})

    def _mount_points(self) -> Iterator[str]:
        """To add one to a folder of the machine, that folder is put together from its entries."""
        inside = filter(self._is_visible, map(Path, self.mounts))
        parents = sorted({next(filter(Path.exists, folder.parents)) for folder in inside})
        for parent in parents:
            yield from ("--tmpfs", str(parent))
            for entry in parent.iterdir():
                is_link = entry.is_symlink()
                yield from (
                    ("--symlink", str(entry.readlink())) if is_link else ("--ro-bind", str(entry))
                )
                yield str(entry)
        for folder in self.mounts:
            yield from ("--dir", folder)
        for parent in parents:
            yield from ("--remount-ro", str(parent))

    def _covers(self) -> Iterator[str]:
        """Hides each secret under every name that it has."""
        secrets = sorted(set(self._plan.secrets()))
        for path in set(self._visible) - self._links.keys():
            real, covered = path.resolve(), list[Path]()
            for secret in secrets:
                if secret != real and is_within(secret, [real]) and not is_within(secret, covered):
                    covered.append(secret)
                    place = str(path / secret.relative_to(real))
                    if secret.is_dir():
                        yield from ("--tmpfs", place, "--remount-ro", place)
                    elif secret.exists():
                        yield from ("--ro-bind", "/dev/null", place)
