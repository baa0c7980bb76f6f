"""Writes a batch script, in which whatever came from a user stays text."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import jinja2

import orchestrator
from orchestrator.bundled import TEMPLATES
from orchestrator.config.directives import Directive
from orchestrator.config.run import Config
from orchestrator.execution.slurm.downloads import uses_hub
from orchestrator.execution.slurm.requests import Request
from orchestrator.store.inputs import input_files

PLAIN = re.compile(r"[\w@%+=:,./-]+", re.ASCII)


def render_script(
    request: Request,
    configs: Sequence[Config],
    folders: Sequence[Path],
    downloads: Iterable[Path],
    is_array: bool = False,
) -> str:
    """An array's task N carries out run N."""
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.filters |= {"shell": shell_word, "sbatch": sbatch_word}
    inputs = [path for config in configs for path in _inputs(config)]
    return jinja.get_template("slurm.sh.j2").render(
        request=request,
        python=sys.executable,
        folders=folders,
        is_array=is_array,
        shared=dict.fromkeys([sys.executable, *orchestrator.__path__, *inputs, *downloads]),
        is_offline=any(map(uses_hub, configs)),
    )


def _inputs(config: Config) -> list[Path]:
    paths = [*input_files(config), Path(config.model.base)]
    return [path for path in paths if path.is_absolute() and os.access(path, os.R_OK)]


def shell_word(value: str | Path) -> str:
    """sbatch refuses a script with a carriage return in it, so that is written as a code."""
    text = str(value)
    if text.replace("\n", "").replace("\t", "").isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def sbatch_word(directive: Directive) -> str:
    """sbatch splits its lines itself, and knows only quotes and backslashes."""
    if directive.value is None or PLAIN.fullmatch(directive.value):
        return str(directive)
    escaped = re.sub(r"""(["'\\#])""", r"\\\1", directive.value)
    return f'--{directive.name}="{escaped}"'


def log_pattern(folder: Path, name: str) -> str:
    """`name` may hold SLURM's `%a`. One backslash in a path turns all such patterns off."""
    text = str(folder)
    literal = text.replace("\\", "\\\\") if "\\" in text else text.replace("%", "%%")
    return f"{literal}/{name}"


def log_file(folder: Path, name: str, task: int) -> Path:
    """Where `log_pattern` sends a task's output."""
    return folder / (name if "\\" in str(folder) else name.replace("%a", str(task)))
