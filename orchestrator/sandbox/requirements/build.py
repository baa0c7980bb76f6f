"""Builds a virtual environment once for each lock file, and keeps it in the user's cache folder."""

import asyncio
import json
import logging
import os
import platform
import re
import shutil
import sys
import sysconfig
from asyncio.subprocess import DEVNULL, PIPE, STDOUT
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Protocol

from orchestrator.config.requirements_file import (
    ARCHIVES,
    VARIABLE,
    Requirements,
    parse_requirements,
    without_logins,
)
from orchestrator.errors import InputError
from orchestrator.runtime.reaper import kill_group
from orchestrator.sandbox.cache import cache_folder, cached, holding_one_of
from orchestrator.sandbox.requirements import installer, own_pytest
from orchestrator.sandbox.requirements.files import has_secret
from orchestrator.sandbox.requirements.pip_settings import (
    named_paths,
    pip_folder,
    pip_variables,
    without_credentials,
)
from orchestrator.sandbox.spec import SandboxSpec

log = logging.getLogger(__name__)

CACHE = "environments"
LAYOUT = 2
"""Raise it when an environment that was built earlier must no longer be used."""
BUILDS_AT_ONCE = 4
BUILD_DEADLINE_S = 3600.0
REASON_CHARACTERS = 1500
PIP_INSTALL = (
    *("install", "--no-input", "--no-color", "--disable-pip-version-check"),
    *("--no-warn-script-location", "--progress-bar=off"),
)
FIRST_ERROR = re.compile(r"(?im)^\s*error:")
NETWORK_FAULT = re.compile(r"(?m)^\s*(?:WARNING: Retrying|Could not fetch URL).*")
LEFT_BY_BUILDS = ("__pycache__", "*.egg-info", ".venv", ".tox")
TRUST = "if you trust the data, set sandbox.trust_row_requirements = true"


@dataclass(frozen=True)
class PythonEnvironment:
    """A virtual environment that everyone can read, and that works wherever it is mounted."""

    folder: Path

    @property
    def bin(self) -> Path:
        return self.folder / "bin"

    @property
    def python(self) -> Path:
        return self.bin / "python"


class ForeignPython(Protocol):
    """An image's Python. Its own packages stay importable, behind those of the environment."""

    @property
    def identity(self) -> str:
        """Differs between Pythons that cannot share an environment."""

    @property
    def is_trusted(self) -> bool:
        """Whether it may see the user's passwords. A task's own image may come from a stranger."""

    async def run(
        self,
        arguments: Sequence[str],
        writable: Path,
        readable: Sequence[Path],
        variables: Mapping[str, str],
    ) -> tuple[int, bytes]:
        """Runs it with the host's network, and with these folders and files at the same paths.
        Returns the exit code and the output. `variables` may hold passwords."""


async def install_requirements(
    spec: SandboxSpec, python: ForeignPython | None = None
) -> PythonEnvironment | None:
    """The environment of `spec.requirements`, for rlrun's own Python unless `python` is given.
    Raises `InputError` with pip's reason."""
    if spec.requirements is None:
        return None
    try:
        read = await asyncio.to_thread(parse_requirements, spec.requirements, Path())
        build = _Build(read, spec.trusts_requirements, python)
        return PythonEnvironment(await cached(CACHE, await asyncio.to_thread(build.key), build.run))
    except (InputError, OSError) as error:
        raise InputError(f"the requirements cannot be installed: {error}") from None


@dataclass
class _Build:
    requirements: Requirements
    is_trusted: bool
    python: ForeignPython | None

    @property
    def is_in_untrusted_image(self) -> bool:
        return bool(self.python and not self.python.is_trusted)

    def key(self) -> str:
        read = self.requirements
        if self.is_in_untrusted_image and has_secret(read.text):
            raise InputError(f"a task's own image gets no password or variable; {TRUST}")
        if not self.is_trusted:
            _refuse_untrusted(read)
        own = os.path.realpath(sys.base_prefix), sys.version, sysconfig.get_platform()
        python = self.python.identity if self.python else (*own, platform.libc_ver())
        # A variable in a URL is a password, which may change. Elsewhere it may be a version.
        plain = "\n".join(line for line in read.text.splitlines() if "://" not in line)
        values = [os.environ.get(name) for name in VARIABLE.findall(plain)]
        files = [(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in _local_files(read)]
        pytest = own_pytest.pytest_identity()
        return repr((LAYOUT, read.text, values, sorted(files), self.is_trusted, python, pytest))

    async def run(self, scratch: Path) -> Path:
        pytest = await cached(CACHE, own_pytest.pytest_identity(), _copy_pytest)
        slots = (scratch.with_name(f"build-{n}.lock") for n in range(BUILDS_AT_ONCE))
        async with holding_one_of(*slots):
            log.info("building a Python environment in %s", scratch.parent)
            # Through a link, an image could change the pytest of every other environment.
            place = shutil.copytree if self.python else own_pytest.link_files
            await asyncio.to_thread(place, pytest, scratch / "pytest")
            program = await asyncio.to_thread(self._write_job, scratch)
            try:
                async with asyncio.timeout(BUILD_DEADLINE_S):
                    code, output = await self._run_installer(program, scratch)
            except TimeoutError:
                raise InputError(f"pip did not finish within {BUILD_DEADLINE_S:g} s") from None
        if code:
            raise InputError(self._reason(code, output, scratch))
        if (scratch / "environment").is_symlink():  # it would mount any folder of this machine
            raise InputError("the image's Python left a link in place of the environment")
        if not (scratch / "environment/bin/pytest").exists():
            log.warning("sandbox: the image has no pytest; to run it, add it to the requirements")
        return scratch / "environment"

    def _write_job(self, scratch: Path) -> Path:
        read, text = self.requirements, "\n".join(self.requirements.lines)
        folders = sorted(filter(Path.is_dir, set(read.packages)), reverse=True)
        for number, folder in enumerate(folders):  # a build writes into its source
            copy = scratch / f"source-{number}" / folder.name
            shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(*LEFT_BY_BUILDS))
            text = text.replace(folder.as_uri(), copy.as_uri()).replace(f"{folder}[", f"{copy}[")
        arguments = list(PIP_INSTALL)
        for option, content in (("requirement", text), ("constraint", "\n".join(read.constraints))):
            (scratch / f"{option}s.txt").write_text(content, "utf-8-sig")
            arguments.append(f"--{option}={scratch}/{option}s.txt")
        caches = []
        if not self.is_trusted:
            arguments.append("--only-binary=:all:")
        if self.python:
            arguments.append("--no-cache-dir")
        elif not self.is_trusted:  # it may write there, so it is not given the user's own
            caches.append(str(cache_folder("pip")))
            arguments.append(f"--cache-dir={caches[0]}")
        job = {
            "pip": str(pip_folder() / "__pip-runner__.py"),
            "arguments": arguments if text else [],
            "is_trusted": self.is_trusted,
            "caches": caches,
            "keeps_own_packages": bool(self.python),
            "pytest_needs": own_pytest.OLDEST_PYTHON,
        }
        (scratch / "tmp").mkdir()
        (scratch / "job.json").write_text(json.dumps(job))
        return Path(shutil.copy(installer.__file__, scratch))

    async def _run_installer(self, program: Path, scratch: Path) -> tuple[int, bytes]:
        read, arguments = self.requirements, ["-I", str(program), str(scratch)]
        variables = await asyncio.to_thread(pip_variables) if read.lines else {}
        searched = read.searched
        if self.is_in_untrusted_image:  # it has a network, and could send on whatever it sees
            variables = without_credentials(variables)
            searched = [f for f in _archives(searched) if self.is_trusted or f.suffix == ".whl"]
        readable = [pip_folder(), *read.packages, *searched, *named_paths(variables)]
        for name in VARIABLE.findall(read.text):
            if not os.environ.get(name):
                raise InputError(f"they use the variable {name}, which is not set")
            variables[name] = os.environ[name]
        if self.python:
            return await self.python.run(arguments, scratch, sorted(set(readable)), variables)
        return await _run_own_python(arguments, variables)

    def _reason(self, code: int, output: bytes, scratch: Path) -> str:
        text = without_logins(output.decode(errors="replace")).replace(f"{scratch}/", "")
        start = found.start() if (found := FIRST_ERROR.search(text)) else 0
        # pip ends with "No matching distribution" even if it could not reach the index.
        lines = [*text[start:].splitlines(), *NETWORK_FAULT.findall(text[:start])[-1:]]
        reason = "\n".join(filter(None, map(str.strip, lines)))[-REASON_CHARACTERS:]
        reason = re.sub(r" \(line \d+\)", "", reason)  # of the file that pip was given
        if not self.is_trusted and installer.SOURCE_BUILD in text:
            return f"a package needs a source build, which runs its code on this machine; {TRUST}"
        if not self.is_trusted and "No matching distribution" in text:
            reason += f"\nA row gets only wheels. For a source build, {TRUST}"
        if self.is_in_untrusted_image and re.search("No matching distribution|40[137]", text):
            reason += f"\nA task's own image gets no password or local index; {TRUST}"
        return reason or f"pip ended with code {code}"


async def _copy_pytest(scratch: Path) -> Path:
    await asyncio.to_thread(own_pytest.copy_pytest, scratch / "pytest")
    return scratch / "pytest"


async def _run_own_python(arguments: list[str], variables: dict[str, str]) -> tuple[int, bytes]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "PYTHON"))}
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        *arguments,
        stdin=DEVNULL,
        stdout=PIPE,
        stderr=STDOUT,
        env=inherited | variables,
        start_new_session=True,  # git then cannot ask for a password at the terminal
    )
    try:
        output, _ = await process.communicate()
    except asyncio.CancelledError:
        kill_group(process.pid)
        await process.wait()
        raise
    return await process.wait(), output


def _refuse_untrusted(read: Requirements) -> None:
    """The installer enforces the rule on source builds too. This says so before pip starts."""
    if found := VARIABLE.search(read.text):
        raise InputError(f"a row may not use {found[0]}, since it could send it anywhere; {TRUST}")
    sources = [str(each) for each in read.packages if each.suffix != ".whl" or each.is_dir()]
    sources += [line for line in read.lines if line.startswith("--no-binary")]
    if sources:
        raise InputError(
            f"`{sources[0]}` needs a source build, which runs its code on this machine; {TRUST}"
        )


def _archives(places: Sequence[Path]) -> Iterator[Path]:
    for place in places:
        beside = place.iterdir() if place.is_dir() else [place]
        yield from (each for each in beside if each.name.endswith(ARCHIVES) and each.is_file())


def _local_files(read: Requirements) -> Iterator[Path]:
    """The files of this machine that decide what is installed."""
    yield from _archives(read.searched)
    for package in read.packages:
        if package.is_file():
            yield package
        for parent, folders, names in os.walk(package):
            skipped = (".git", *LEFT_BY_BUILDS)
            folders[:] = [f for f in folders if not any(fnmatch(f, each) for each in skipped)]
            yield from filter(Path.is_file, (Path(parent, name) for name in names))
