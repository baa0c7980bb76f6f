"""`rlrun import`: writes a synth-ai file as a native one, and lists what became of each key."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from orchestrator.config.document import read_config_file
from orchestrator.config.issues import ConfigError
from orchestrator.config.run import Config
from orchestrator.errors import InputError
from orchestrator.integrations.synth.dialect.detection import detect_synth_file
from orchestrator.integrations.synth.dialect.translation import Translation, translate_synth_file

DATA_KEYS = ("data", "validation_data")


def import_synth_file(source: Path, folder: Path, errors: Sequence[str]) -> tuple[str, list[str]]:
    """Returns the text of a native file for `folder`, and a line on each key of the source."""
    file = read_config_file(source)
    kind = detect_synth_file(file.data)
    if unread := file.syntax_errors():  # a line that was left out could not be accounted for
        raise ConfigError(unread)
    if kind is None:
        raise InputError(
            f"{source} is no RL, SFT or eval file of synth-ai; a native config needs no import"
        )

    def rebase(path: str) -> str:
        is_anchored = path.startswith("~") or Path(path).is_absolute()
        return path if is_anchored else os.path.relpath(source.parent / path, folder)

    translation = translate_synth_file(file.data, kind)
    model = translation.native.get("model", {})
    base = model.get("base")
    if base and isinstance(base, str) and os.path.isdir(source.parent / base):  # noqa: PTH112
        model["base"] = os.path.join(".", rebase(base))  # noqa: PTH118 (Path would drop the dot)
    return native_text(translation, rebase, errors), mapping_lines(translation)


def native_text(
    translation: Translation, rebase: Callable[[str], str] = str, errors: Sequence[str] = ()
) -> str:
    """`rebase` is given each data path as the source has it, and returns the one to write."""
    native = translation.native
    document = {key: native[key] for key in Config.model_fields if key in native}
    if "stages" in document:
        document["stages"] = [_rebased(stage, rebase) for stage in document["stages"]]
    comments = ["What became of each key of the synth-ai file:", *mapping_lines(translation)]
    # The file may be valid where the source was not, since a contradiction has to be settled.
    heading = ["Errors of the synth-ai file; check what was written for them:", *errors, ""]
    preamble = [f"# {_printable(line)}".rstrip() for line in heading if errors]
    return "\n".join([*preamble, tomli_w.dumps(document), *(f"# {line}" for line in comments), ""])


def mapping_lines(translation: Translation) -> list[str]:
    return [
        _printable(
            f"{mapping.key} -> {mapping.native}"
            if mapping.native
            else f"{mapping.key}: not applicable: {mapping.reason}"
        )
        for mapping in translation.mappings
    ]


def _rebased(stage: dict[str, Any], rebase: Callable[[str], str]) -> dict[str, Any]:
    return {
        key: rebase(value) if key in DATA_KEYS and isinstance(value, str) and value else value
        for key, value in stage.items()
    }


def _printable(text: str) -> str:
    """Escapes control characters, with which a key could end its comment or steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
