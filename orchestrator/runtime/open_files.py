"""The limit on open files, against which every socket counts."""

import errno
import resource
from contextlib import suppress

WANTED_LIMITS = (65_536, 10_240)
"""The second is for macOS, whose ceiling may be lower than the hard limit that it states."""


def raise_open_file_limit() -> None:
    """Raises the soft limit, which is usually only 1,024. Children inherit it. They start with few
    files open, so their descriptors stay within the range that `select` accepts."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in WANTED_LIMITS:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with suppress(ValueError, OSError):
            if 0 <= soft < allowed:
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return


def open_file_limit() -> int:
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(WANTED_LIMITS) if soft == resource.RLIM_INFINITY else soft


def is_out_of_files(error: BaseException | None) -> bool:
    """Whether EMFILE or ENFILE caused the error, however deeply libraries have wrapped it."""
    if isinstance(error, BaseExceptionGroup):
        return any(map(is_out_of_files, error.exceptions))
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return True
    return error is not None and is_out_of_files(error.__cause__ or error.__context__)


def describe_out_of_files() -> str:
    return (
        f"this process has too many open files (EMFILE), with a limit of {open_file_limit():,}; "
        "raise `ulimit -Hn`, or close the files that your code opens"
    )
