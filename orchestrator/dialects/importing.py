"""`rlrun import`: tells whose config a file is, translates it, and checks the result."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.config.checks import Access, Purpose
from orchestrator.config.document import ConfigDocument, read_config_file
from orchestrator.config.files import ConfigFile, is_template, read_config_text
from orchestrator.config.issues import SET_OPTION, VAR_OPTION, ConfigError, Diagnostic, Location
from orchestrator.config.keys import descend, join_key, split_key
from orchestrator.config.loading import ConfigDraft
from orchestrator.config.toml_syntax import key_lines, parse_toml
from orchestrator.dialects import hydra, prime_rl, trl, verl
from orchestrator.dialects.peer import PeerKeyMap
from orchestrator.dialects.source import Source, numbered, read_yaml, refuse
from orchestrator.dialects.synth.detection import detect_synth_file
from orchestrator.dialects.synth.translation import translate_synth_file
from orchestrator.dialects.translation import Translation, translate
from orchestrator.dialects.writing import UNRESOLVED, mapping_lines, native_text
from orchestrator.errors import InputError, did_you_mean
from orchestrator.validation.context import RunContext
from orchestrator.validation.runner import VALIDATE_ACCESS, run_checks, validate_config

SYNTH = "synth-ai"
YAML_SUFFIXES = (".yaml", ".yml", ".json")
PYTHON_SUFFIXES = (".py", ".ipynb")
SCRIPT = re.compile(r"\b(?:actor_rollout_ref|trainer|data|algorithm)\.[\w.]+=|\A#!|verl\.trainer")
SECRET_ADVICE = "if the run needs it, set it in the environment"


class Imported(NamedTuple):
    text: str
    account: list[str]
    """A line on each key of the source."""
    diagnostics: list[Diagnostic]
    is_finished: bool
    """Whether the file can be used without being edited."""


class Peer(NamedTuple):
    defaults: Mapping[str, Any]
    translate: Callable[[PeerKeyMap], None]
    lists: Sequence[str] = ()
    """Its lists of tables, whose items' keys are accounted for one by one."""


PEERS = {
    "trl": Peer(trl.DEFAULTS, trl.translate_trl, trl.LISTS),
    "verl": Peer(verl.DEFAULTS, verl.translate_verl),
    "prime-rl": Peer(prime_rl.DEFAULTS, prime_rl.translate_prime_rl, prime_rl.LISTS),
}


def import_file(
    path: Path,
    folder: Path,
    dialect: str | None = None,
    overrides: Sequence[str] = (),
    variables: Sequence[str] = (),
) -> Imported:
    """Makes a native file for `folder`. `overrides` have the keys of the source, and `variables`
    are those of a shell script."""
    if path.suffix.lower() in PYTHON_SUFFIXES:
        raise InputError(
            f"{path} is Python, and only config files and verl's shell scripts can be imported. "
            "Write a config that names its rows and reward functions, as "
            "docs/how-to/from-trl-or-verl.md shows"
        )
    dialect = dialect or detect_dialect(path)
    if dialect == SYNTH:
        if overrides or variables:
            raise InputError(
                f"{SET_OPTION} and {VAR_OPTION} do not apply to a {SYNTH} file; edit it"
            )
        return _import_synth_file(path, folder)
    if dialect not in PEERS:
        raise InputError(
            f"--from: `{dialect}` is not known{did_you_mean(dialect, [*PEERS, SYNTH])}"
        )
    source = _read(path, dialect, overrides, variables)
    translation = translate(
        source.document, partial(_map_keys, PEERS[dialect], source, folder), SECRET_ADVICE
    )
    found = [
        *source.diagnostics,
        *(
            Diagnostic(
                source.locate(split_key(issue.key)), issue.key, issue.message, issue.severity
            )
            for issue in translation.issues
        ),
        *_check_native(translation, source, folder),
    ]
    found.sort(key=lambda each: each.severity != "error")
    text = native_text(translation, [f"{each.severity}: {each.statement}" for each in found])
    is_finished = all(each.severity != "error" for each in found)
    return Imported(text, mapping_lines(translation), found, is_finished)


def detect_dialect(path: Path) -> str:
    syntax = _syntax(path)
    if syntax == "script":
        return "verl"
    if syntax == "toml":
        file = read_config_file(path)
        if prime_rl.is_prime_rl(file.data):
            return "prime-rl"
        if detect_synth_file(file.data) or file.syntax_errors():
            return SYNTH
    elif hydra.is_verl(document := read_yaml(path).document):
        return "verl"
    elif trl.is_trl(document):
        return "trl"
    raise InputError(
        f"{path} is no config of TRL, of verl, of prime-rl's RL or of synth-ai. A native "
        "config needs no import; for a file that has too few keys to tell, use --from"
    )


def _syntax(path: Path) -> str:
    if path.suffix.lower() == ".toml" or is_template(path):
        return "toml"
    if path.suffix.lower() in YAML_SUFFIXES:
        return "yaml"
    text = read_config_text(path)
    if path.suffix.lower() == ".sh" or SCRIPT.search(text):
        return "script"
    return "yaml" if parse_toml(text).errors else "toml"


def _read(path: Path, dialect: str, overrides: Sequence[str], variables: Sequence[str]) -> Source:
    is_script = dialect == "verl" and _syntax(path) != "yaml"
    if variables and not is_script:
        raise InputError(f"only a shell script has variables, so use {SET_OPTION} for {VAR_OPTION}")
    if dialect == "verl":
        source = hydra.read_script(path, variables) if is_script else hydra.read_config(path)
    else:
        source = read_yaml(path) if dialect == "trl" else _read_toml(path)
    for key in PEERS[dialect].lists:
        *outer, name = split_key(key)
        table = source.document
        for part in outer:
            table = descend(table, part)
        if isinstance(items := descend(table, name), list):
            table[name] = numbered(items)
    for text in overrides:
        if not hydra.apply_override(source, text, Location(SET_OPTION)):
            refuse(Location(SET_OPTION), "write it as KEY=VALUE, with a key of the imported file")
    if dialect == "verl":
        hydra.resolve_interpolations(source, verl.DEFAULTS)
    return source


def _read_toml(path: Path) -> Source:
    text = read_config_text(path)
    file = ConfigFile(path, text, parse_toml(text))
    if unread := file.syntax_errors():  # a line that was left out could not be accounted for
        raise ConfigError(unread)
    lines = {parts: Location(str(path), line) for parts, line in key_lines(text).items()}
    return Source(path, prime_rl.with_nulls(file.data), lines)


def _map_keys(peer: Peer, source: Source, folder: Path, document: dict[str, Any]) -> PeerKeyMap:
    key_map = PeerKeyMap(document, source, peer.defaults, folder)
    for each in source.diagnostics:
        if each.severity == "error":
            key_map.native.setdefault(UNRESOLVED, {})[f"line {each.location.line}"] = each.message
    peer.translate(key_map)
    return key_map


def _check_native(translation: Translation, source: Source, folder: Path) -> Iterator[Diagnostic]:
    """Validates the native file, and points at the source. What depends on other files is only a
    warning, since those may be on the machine that will run it."""
    native: dict[str, Any] = {"model": {}} | translation.native
    native.pop(UNRESOLVED, None)
    text = native_text(replace(translation, native=native))
    file = ConfigFile(folder / "imported.toml", text, parse_toml(text))
    document = ConfigDocument([file], file.data, reported_keys=translation.reported_keys)
    draft = ConfigDraft(document)
    in_config = with_files = draft.diagnostics()
    if draft.config:
        run = RunContext(draft.config, file.path, Purpose.TRAIN)
        in_config = with_files = draft.diagnostics(issues := list(run_checks(run)))
        if all(each.severity != "error" for each in in_config):
            more = run_checks(replace(run, access=VALIDATE_ACCESS), done=Access.CONFIG)
            with_files = draft.diagnostics([*issues, *more])
    for each in (each for each in with_files if each.severity != "note"):
        parts, location = split_key(each.key), each.location
        if location.file == str(file.path):
            outers = (join_key(parts[:length]) for length in range(len(parts), 0, -1))
            key = next(filter(None, map(translation.sources.get, outers)), "")
            location = source.locate(split_key(key))
        severity = each.severity if each in in_config else "warning"
        yield Diagnostic(location, each.key, each.message, severity)


def _import_synth_file(source: Path, folder: Path) -> Imported:
    """Such a file can also be launched as it is, so `validate` already finds its problems."""
    file = read_config_file(source)
    kind = detect_synth_file(file.data)
    if unread := file.syntax_errors():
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
    for stage in translation.native.get("stages", ()):
        for key in ("data", "validation_data"):
            if stage.get(key) and isinstance(stage[key], str):
                stage[key] = rebase(stage[key])
    found = validate_config(source, (), "validate").diagnostics
    problems = [each for each in found if each.severity != "note"]
    text = native_text(translation, [d.statement for d in problems if d.severity == "error"])
    return Imported(text, mapping_lines(translation), problems, is_finished=True)
