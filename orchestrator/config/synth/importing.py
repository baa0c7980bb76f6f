"""The native file that `rlrun import` writes, and its account of the source's keys."""

from collections.abc import Callable, Sequence
from typing import Any

import tomli_w

from orchestrator.config.run import Config
from orchestrator.config.synth.translation import Translation

DATA_KEYS = ("data", "validation_data")


def native_text(
    translation: Translation, rebase: Callable[[str], str] = str, faults: Sequence[str] = ()
) -> str:
    """`rebase` is given each data path as the source has it, and returns the one to write."""
    native = translation.native
    document = {key: native[key] for key in Config.model_fields if key in native}
    if "stages" in document:
        document["stages"] = [_rebased(stage, rebase) for stage in document["stages"]]
    comments = ["What became of each key of the synth-ai file:", *account_lines(translation)]
    # The file may be valid where the source was not, since a contradiction has to be settled.
    heading = ["Errors of the synth-ai file; check what was written for them:", *faults, ""]
    preamble = [f"# {_printable(line)}".rstrip() for line in heading if faults]
    return "\n".join([*preamble, tomli_w.dumps(document), *(f"# {line}" for line in comments), ""])


def account_lines(translation: Translation) -> list[str]:
    return [
        _printable(
            f"{account.key} -> {account.native}"
            if account.native
            else f"{account.key}: not applicable: {account.reason}"
        )
        for account in translation.accounts
    ]


def _rebased(stage: dict[str, Any], rebase: Callable[[str], str]) -> dict[str, Any]:
    return {
        key: rebase(value) if key in DATA_KEYS and isinstance(value, str) and value else value
        for key, value in stage.items()
    }


def _printable(text: str) -> str:
    """A key of the source must not end its comment, or steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
