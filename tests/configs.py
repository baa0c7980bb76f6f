"""Configs written as text, and what `rlrun validate` says of them."""

import json
import textwrap

from orchestrator.bundled import CONFIGS
from tests.project import rlrun

MINIMAL = """
    [model]
    base = "org/model"
    [environment]
    kind = "arithmetic"
"""
# The sizes of Qwen2.5-7B.
EXAMPLES = sorted(file for file in CONFIGS.rglob("*.toml") if file.name != "task.toml")
SEVEN_B = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
}


def write(path, *texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(textwrap.dedent(text).lstrip("\n") for text in texts))
    return path


def model_folder(folder, **changes):
    write(folder / "config.json", json.dumps(SEVEN_B | changes))
    return folder


def flags(overrides):
    return [part for override in overrides for part in ("--set", str(override))]


def faults(path, *overrides):
    result = rlrun("validate", path, "--format", "json", *flags(overrides))
    found = json.loads(result.stdout)
    assert result.exit_code == (2 if any(f["severity"] == "error" for f in found) else 0)
    return found


def places(path, *overrides):
    return [(fault["line"], fault["key"]) for fault in faults(path, *overrides)]


def only_fault(path, *overrides):
    (fault,) = faults(path, *overrides)
    return f"{fault['severity']}: {fault['key']}: {fault['message']}"


def plan(path, *overrides):
    result = rlrun("plan", path, "--json", *flags(overrides))
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def settings(config):
    """What each stage runs under."""
    return [view.settings.model_dump(exclude={"stages", "sweep", "tags"}) for view in config.views]
