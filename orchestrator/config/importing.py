"""`rlrun import`: a synth-ai file as a native one."""

import os
from collections.abc import Sequence
from pathlib import Path

from orchestrator.config.diagnostics import ConfigError
from orchestrator.config.files import read_file
from orchestrator.config.synth.importing import account_lines, native_text
from orchestrator.config.synth.recognition import recognise
from orchestrator.config.synth.translation import translate
from orchestrator.errors import InputError


def import_file(source: Path, folder: Path, faults: Sequence[str]) -> tuple[str, list[str]]:
    """The text of a native file for `folder`, and what became of each key."""
    file = read_file(source)
    kind = recognise(file.data)
    if unread := file.syntax_faults():  # a line that was left out could not be accounted for
        raise ConfigError(unread)
    if kind is None:
        raise InputError(
            f"{source} is no RL, SFT or eval file of synth-ai; a native config needs no import"
        )

    def rebase(path: str) -> str:
        is_anchored = path.startswith("~") or Path(path).is_absolute()
        return path if is_anchored else os.path.relpath(source.parent / path, folder)

    translation = translate(file.data, kind)
    model = translation.native.get("model", {})
    base = model.get("base")
    if base and isinstance(base, str) and os.path.isdir(source.parent / base):  # noqa: PTH112
        model["base"] = os.path.join(".", rebase(base))  # noqa: PTH118 (Path would drop the dot)
    return native_text(translation, rebase, faults), account_lines(translation)
