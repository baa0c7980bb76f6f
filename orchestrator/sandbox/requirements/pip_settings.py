"""The user's settings for pip, as variables that also work in a container."""

import ast
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

from orchestrator.config.requirements_file import without_logins
from orchestrator.errors import InputError
from orchestrator.sandbox.base import last_line

# These say where packages come from. Others, such as `target` and `user`, say where they go.
KEPT = """index-url extra-index-url find-links no-index trusted-host cert client-cert proxy timeout
    default-timeout retries constraint keyring-provider cache-dir no-cache-dir"""
NETWORK = re.compile(r"(?i)(https?|all|no)_proxy|ssl_cert_(file|dir)|(requests|curl)_ca_bundle")
SETTING = re.compile(r"(?m)^(global|install|:env:)\.([\w-]+)=(.*)$")
LOGIN = re.compile(r"(?:(?<=://)|^)[^\s/]+@")  # a proxy may have no scheme
SECTIONS = ("global", "install", ":env:")
"""Each overrides those before it."""
DEADLINE_S = 120


def pip_folder() -> Path:
    if not (found := find_spec("pip")) or not found.origin:
        raise InputError("rlrun's Python has no pip; install it with `python -m ensurepip`")
    return Path(found.origin).parent


def pip_variables() -> dict[str, str]:
    """The indexes, proxies and certificates that pip would use here. They may hold passwords."""
    own = {name: value for name, value in os.environ.items() if NETWORK.fullmatch(name)}
    if (netrc := Path(os.environ.get("NETRC", "~/.netrc")).expanduser()).is_file():
        own["NETRC"] = str(netrc)
    names = (name for name in os.environ if name.startswith(("PIP_", "XDG_CONFIG", "HOME")))
    settings = _configured(frozenset((name, os.environ[name]) for name in names))
    return own | settings | {"PIP_CONFIG_FILE": os.devnull}


def without_credentials(variables: Mapping[str, str]) -> dict[str, str]:
    kept = (name for name in variables if name not in ("NETRC", "PIP_CLIENT_CERT"))
    return {name: LOGIN.sub("", variables[name]) for name in kept}


def named_paths(variables: Mapping[str, str]) -> Iterator[Path]:
    """The files and folders of this machine that pip will read because of these variables."""
    for name, value in variables.items():
        for word in () if name in ("PIP_CONFIG_FILE", "PIP_CACHE_DIR") else value.split():
            path = Path(unquote(word.removeprefix("file://")))
            if path.is_absolute() and os.path.exists(path):  # noqa: PTH110 (never raises)
                # The pages of an index link to files beside its folder.
                is_index = name.endswith("INDEX_URL") and len(path.parts) > 3
                yield path.parent if is_index else path


@cache
def _configured(_variables: frozenset[tuple[str, str]]) -> dict[str, str]:
    """Asks pip, which knows where its files are. The argument is only the cache's key."""
    command = [sys.executable, "-I", str(pip_folder() / "__pip-runner__.py"), "config", "list"]
    try:
        listed = subprocess.run(
            command, capture_output=True, env=os.environ | {"PIP_QUIET": "0"}, timeout=DEADLINE_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"pip does not start: {error}") from None
    if listed.returncode:
        reason = without_logins(last_line(listed.stdout + listed.stderr))
        raise InputError(f"`pip config list` fails: {reason}")
    found = SETTING.findall(os.fsdecode(listed.stdout))
    return {
        f"PIP_{key.upper().replace('-', '_')}": ast.literal_eval(value)
        for _, key, value in sorted(found, key=lambda each: SECTIONS.index(each[0]))
        if key in KEPT.split()
    }
