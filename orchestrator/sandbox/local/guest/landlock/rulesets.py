"""Which files a command may open: those that both of two Landlock rulesets allow.

Landlock only allows, and a rule covers all that is beneath it. To leave out a secret, one ruleset
allows each of its neighbours. That takes hundreds of rules, so it is made once and shared. The
other is a sandbox's own, and has a rule for each readable folder and one for its scratch folder.
"""

import fcntl
import os
import resource
import stat

from orchestrator.sandbox.local.guest.landlock import calls
from orchestrator.sandbox.local.guest.landlock.settings import (
    ABI_WITH_MOVES,
    ABI_WITH_SIGNALS,
    ABI_WITH_TRUNCATE,
    LandlockSettings,
)

EXECUTE, WRITE, READ, LIST, MOVE, TRUNCATE = 1, 1 << 1, 1 << 2, 1 << 3, 1 << 13, 1 << 14
FIRST_RIGHTS, MAKE_DEVICES = MOVE - 1, 1 << 6 | 1 << 11


class Rulesets:
    def __init__(self, settings: LandlockSettings) -> None:
        move = MOVE * (settings.abi >= ABI_WITH_MOVES)
        self._all = FIRST_RIGHTS | move | TRUNCATE * (settings.abi >= ABI_WITH_TRUNCATE)
        self._scopes = calls.SCOPE_SIGNALS * (settings.abi >= ABI_WITH_SIGNALS)
        self._secrets = settings.secrets
        self._shared, self._own = calls.create_ruleset(EXECUTE | READ | move), -1
        self._rules: list[tuple[int, int]] = []
        self._pins = range(settings.open_files, settings.open_files)
        ceiling = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (ceiling, ceiling))
        for path in (*settings.readable, *settings.devices):
            rights = EXECUTE | READ | LIST * os.path.isdir(path)
            self._rules.append(
                (os.open(path, os.O_PATH), rights | WRITE * (path in settings.devices))
            )
            self._allow_all_but_secrets(path)
        folder = os.open(settings.folder, os.O_PATH)
        calls.allow(self._shared, folder, EXECUTE | READ | move)
        os.close(folder)

    def add_scratch(self, folder: int) -> None:
        """Called in a sandbox's supervisor."""
        self._own = calls.create_ruleset(self._all, self._scopes)
        calls.allow(self._own, folder, self._all & ~MAKE_DEVICES)
        for descriptor, rights in self._rules:
            calls.allow(self._own, descriptor, rights)
            os.close(descriptor)
        os.closerange(self._pins.start, self._pins.stop)

    def enforce(self) -> None:
        calls.restrict(self._shared)
        calls.restrict(self._own)

    def _allow_all_but_secrets(self, path: str) -> None:
        if any(secret.startswith(f"{path}/") for secret in self._secrets):
            for entry in os.scandir(path):
                if entry.path not in self._secrets and not entry.is_symlink():
                    self._allow_all_but_secrets(entry.path)
            return
        try:
            descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except FileNotFoundError:  # it has just been deleted
            return
        calls.allow(self._shared, descriptor, EXECUTE | READ)
        if stat.S_ISREG((status := os.fstat(descriptor)).st_mode) and status.st_nlink > 1:
            self._pin(descriptor)
        os.close(descriptor)

    def _pin(self, descriptor: int) -> None:
        """A rule belongs to an inode. In a container's overlay, a file with hard links, as conda
        and uv make, gets a new inode whenever it has left the cache, unless it is open."""
        try:
            last = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, self._pins.stop)
        except OSError:  # the hard limit on open files is lower than any container's
            return
        self._pins = range(self._pins.start, last + 1)
