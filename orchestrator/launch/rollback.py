"""Restores a run folder when a resume is refused.

A resume writes its config before preflight has passed, since preflight may run in another process
or on another machine. So it first captures the folder's state, and keeps that in a file until
preflight has passed.
"""

import json
import os
import stat
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from orchestrator.errors import InputError
from orchestrator.store import files
from orchestrator.store.files import explaining_write_errors
from orchestrator.store.layout import LOCK_FILE, RUN_CONTENTS
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import printable

NOT_REWRITTEN = (LOCK_FILE, "metrics.jsonl", "evaluations.jsonl")
REWRITTEN = (*(name for name in RUN_CONTENTS if name not in NOT_REWRITTEN), "snapshots/index.jsonl")
ADDED_TO = ("snapshots", "inputs", "logs")
RESTRICTED = (".", "rollouts")
POLL_S, RESTORE_DEADLINE_S = 0.05, 30.0


@dataclass(frozen=True)
class Rollback:
    folder: RunFolder
    contents: dict[str, tuple[str, int]]
    """The text and the mode of each file that a resume rewrites."""
    sizes: dict[str, int]
    """The size of everything in the folders that a resume adds to."""
    modes: dict[str, int]
    """The mode of each folder that a resume restricts if its new data is private."""
    resumes: int
    is_inherited: bool = False
    """Whether another process captured it. The user is watching that process, not this one."""

    @classmethod
    def capture(cls, folder: RunFolder) -> Self:
        """Reads the folder's state without writing anything. Call it before the first change."""
        found = {name: file for name in REWRITTEN if (file := folder.path / name).is_file()}
        contents = {
            name: (file.read_bytes().decode("latin-1"), stat.S_IMODE(file.stat().st_mode))
            for name, file in found.items()
        }
        sizes = {name: path.lstat().st_size for name, path in _added_to(folder).items()}
        return cls(folder, contents, sizes, _modes(folder), len(folder.run()["resumes"]))

    @classmethod
    def inherited(cls, folder: RunFolder) -> Self | None:
        """Loads the state that another process has saved, if there is one."""
        try:
            saved = json.loads(folder.before_resume.read_bytes())
        except FileNotFoundError:
            return None
        contents = {name: (text, mode) for name, (text, mode) in saved["contents"].items()}
        sizes, modes, resumes = saved["sizes"], saved["modes"], saved["resumes"]
        return cls(folder, contents, sizes, modes, resumes, is_inherited=True)

    @property
    def superseded_folder(self) -> Path:
        """Where the resume puts the evaluations that its changes make obsolete."""
        return self.folder.superseded / str(self.resumes + 1)

    @property
    def is_pending(self) -> bool:
        """True from `save` until preflight has passed or the folder is restored."""
        return self.folder.before_resume.exists()

    def save(self) -> None:
        saved = {key: getattr(self, key) for key in ("contents", "sizes", "modes", "resumes")}
        with files.atomically(self.folder.before_resume) as draft:
            draft.touch(0o600)
            draft.write_text(json.dumps(saved))

    def refuse(self, cause: object) -> InputError:
        """Restores the folder, and returns the error to raise."""
        message = f"{cause}\nThe run is as it was before this resume"
        with explaining_write_errors(self.folder.path):
            if self.is_inherited:
                files.write_text(self.folder.refusal, f"{printable(message)}\n")
            self.restore()
        return InputError(message)

    def restore(self) -> None:
        """Deletes first, to free space on a full disk. The old evaluations come back last, so that
        a kill cannot leave them under the new config."""
        folder = self.folder
        for name, path in sorted(_added_to(folder).items(), reverse=True):
            if name not in self.sizes and not folder.refusal.is_relative_to(path):
                with suppress(OSError):  # NFS keeps a batch job's output while that is open
                    files.remove(path)
            elif path.is_file() and path.stat().st_size > self.sizes.get(name, float("inf")):
                os.truncate(path, self.sizes[name])
        for name in REWRITTEN:
            if name in self.contents:
                _restore_file(folder.path / name, *self.contents[name])
            elif (folder.path / name).is_file():
                files.remove(folder.path / name)
        for name, mode in _modes(folder).items():
            if self.modes.get(name, mode) != mode:
                if folder.refusal.exists():  # it may quote the private data
                    folder.refusal.chmod(0o600)
                (folder.path / name).chmod(self.modes[name])
        if self.superseded_folder.exists():
            folder.results.take_evaluations_back(self.superseded_folder)
        files.remove(folder.before_resume)


def raise_if_refused(folder: RunFolder) -> None:
    """Raises the `InputError` with which another process has refused the resume, if it did."""
    with suppress(FileNotFoundError):
        message = folder.refusal.read_text(encoding="utf-8").strip()
        deadline = time.monotonic() + RESTORE_DEADLINE_S
        while folder.before_resume.exists() and time.monotonic() < deadline:
            time.sleep(POLL_S)
        folder.refusal.unlink()
        raise InputError(message)


def _added_to(folder: RunFolder) -> dict[str, Path]:
    roots = [root for name in ADDED_TO if (root := folder.path / name).exists()]
    paths = (path for root in roots for path in (root, *root.rglob("*")))
    return {str(path.relative_to(folder.path)): path for path in paths}


def _modes(folder: RunFolder) -> dict[str, int]:
    found = (name for name in RESTRICTED if (folder.path / name).exists())
    return {name: stat.S_IMODE((folder.path / name).stat().st_mode) for name in found}


def _restore_file(file: Path, text: str, mode: int) -> None:
    content = text.encode("latin-1")
    if not file.is_file() or file.read_bytes() != content:
        with files.atomically(file) as draft:
            draft.touch()
            with suppress(OSError):  # some file systems have no permissions
                draft.chmod(mode | stat.S_IWUSR)
            draft.write_bytes(content)
