"""Explains a full disk or a lack of memory, with the job that hit it and how to fix it."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import InputError, describe_error
from orchestrator.plugins.importing import with_plain_names
from orchestrator.progress import Progress

MEMORY_ADVICE = {
    "training": "lower training.micro_batch_tokens or turn on training.gradient_checkpointing "
    "(a resume needs --force for that), or launch again with model.lora",
    "validating": "lower training.micro_batch_tokens",
    "loading weights": "choose a smaller model, model.lora or bfloat16",
}
# Libraries in Rust and C++ pass on only the words.
DISK_FULL = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)))
NO_MEMORY = (
    "can't allocate memory",
    "out of memory",
    "bad_alloc",
    "MemoryError",
    os.strerror(errno.ENOMEM),
)


def explain_failure(error: BaseException, progress: Progress, folder: Path) -> str:
    where = f"in {progress.stage}" + f" while {progress.activity}" * bool(progress.activity)
    causes = list(_causes(error))
    if lack := next((words for words in DISK_FULL for e in causes if words in str(e)), None):
        return (
            f"the disk is full {where} ({lack}); what was saved before is whole. Free some space "
            f"or move {folder} to a larger disk"
        )
    if any(isinstance(e, MemoryError) or any(w in str(e) for w in NO_MEMORY) for e in causes):
        remedy = MEMORY_ADVICE.get(progress.activity, "lower rollout.concurrency")
        return f"out of memory {where}; {remedy}"
    return describe_error(error)


@contextmanager
def explaining_write_errors(folder: Path) -> Iterator[None]:
    """For what is written before any job begins."""
    try:
        yield
    except OSError as error:
        remedy = "; the disk is full, so free some space" * (error.strerror in DISK_FULL)
        raise InputError(f"can't write in {folder}: {error.strerror}{remedy}") from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Not rlrun's own errors, which may quote a grader's."""
    while error:
        if not with_plain_names(type(error).__module__).startswith("orchestrator."):
            yield error
        error = error.__cause__
