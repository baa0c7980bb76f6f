"""Where a task's repository comes from: a path, or a URL that git may fetch."""

import os
import re
from pathlib import Path

from orchestrator.config.section import resolve_path
from orchestrator.redaction import learn_secret

PROTOCOLS = ("https", "http", "ssh", "git", "file")
URL = re.compile(r"(?P<protocol>[\w+.-]+)://(?P<rest>.*)")
SSH_ADDRESS = re.compile(r"(\w[\w.-]*@)?\w[\w.-]*:[^:-].*")
HOSTED_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def repository_source(value: object) -> object:
    """A URL as it is, or else an absolute path."""
    if not isinstance(value, str) or not value:
        return value
    text = value.strip()
    if has_login(text):
        learn_secret("repository", text, is_marked=False)
    if not text.isprintable() or text.startswith("-") or re.match(r"[^/]*::", text):
        raise ValueError("is neither a path nor a git URL")
    if url := URL.fullmatch(text):
        if url["protocol"] not in PROTOCOLS or re.match(r"([^/]*@)?-", url["rest"]):
            raise ValueError(f"is not a URL that rlrun fetches; use {', '.join(PROTOCOLS)}")
        if re.match(r"[^/@:]*:(?!\d*/)[^@]*/.*@", url["rest"]):
            raise ValueError("has a `/` in its password; write that as `%2F`")
        return text
    return text if SSH_ADDRESS.fullmatch(text) else resolve_path(text, value)


def has_login(source: str) -> bool:
    """Whether a URL holds a password, or a user's name that may be a token."""
    return bool(re.match(r"https?://[^/]*@|\w+://[^/:]*:[^/]*@", source))


def without_login(text: str) -> str:
    return re.sub(r"(?<=://)[^/\n]*@", "", text)


def swe_bench_source(repo: object, folder: Path) -> object:
    """SWE-bench writes `owner/name` for a repository on GitHub. A clone in `folder` comes first."""
    is_name = isinstance(repo, str) and HOSTED_NAME.fullmatch(repo)
    is_here = os.path.isdir(folder / str(repo))  # noqa: PTH112 (never raises)
    return f"https://github.com/{repo}" if is_name and not is_here else repo
