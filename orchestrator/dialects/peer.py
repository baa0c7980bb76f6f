"""What the translators of other RL trainers share: typed values with that trainer's defaults,
settings that have no equal, paths, and the placement on GPUs."""

import fnmatch
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.config.issues import Severity
from orchestrator.config.keys import join_key, leaves, split_key
from orchestrator.config.section import HUB_ID
from orchestrator.dialects.key_map import KeyMap, KeyMapping, same_value, show_value
from orchestrator.dialects.source import Source, Unresolved, as_number
from orchestrator.dialects.translation import table_leaves
from orchestrator.dialects.writing import UNRESOLVED
from orchestrator.errors import closest_match

LARGEST = 2**53
UNUSED = "the other settings leave it unused"
NO_DROPOUT = "dropout is always off"
VISION_MODEL = re.compile(r"(?i)(?<![a-z])vl(?![a-z])|vlm|vision|llava|idefics|paligemma|pixtral")
"""Matches the names of models that are used for images. Qwen3.5 and Gemma 3 often are not."""
NO_TOP_K = "the sampler draws from all tokens, or cuts by top_p"
NO_LR_FLOOR = "the learning rate decays to 0"
LONG_PROMPTS = (
    "a longer prompt is neither cut nor dropped, and preflight refuses it by name; raise "
    "rollout.max_prompt_tokens, or drop such rows with `map`"
)


class NoEqual(NamedTuple):
    """A setting that rlrun has only at the `neutral` values. It is a warning if the method stays
    the same without it, and otherwise an error."""

    instead: str
    neutral: Collection[Any] = (False, 0)
    severity: Severity = "warning"


class PeerKeyMap(KeyMap):
    """A value that is missing, null or of the wrong type reads as the peer's default, or else as
    None. A wrong type is also reported."""

    def __init__(
        self, document: dict[str, Any], source: Source, defaults: Mapping[str, Any], folder: Path
    ) -> None:
        """`folder` is that of the native file."""
        super().__init__(document, ())
        self.origin, self._folder, self._defaults = source, folder, dict(defaults)

    # Reading

    def add_defaults(self, defaults: Mapping[str, Any]) -> None:
        self._defaults |= defaults

    def spelling(self, *keys: str) -> str:
        """The first of a setting's names that the source has. The first name holds the default."""
        used, *others = [*self.given(*keys)] or [keys[0]]
        self.ignore(others, f"`{used}` is used instead")
        self._defaults[used] = self._defaults.get(keys[0])
        return used

    def is_null(self, key: str) -> bool:
        *table, name = split_key(key)
        values = self.get(join_key(table)) if table else self.source
        return isinstance(values, dict) and values.get(name, True) is None

    def number(self, key: str) -> Any:
        return self._typed(key, "a number", _number)

    def whole(self, key: str) -> Any:
        return self._typed(key, "a whole number", _whole)

    def positive(self, key: str) -> Any:
        def convert(value: Any) -> int | None:
            return number if (number := _whole(value)) and number > 0 else None

        return self._typed(key, "a whole number of 1 or more", convert)

    def flag(self, key: str) -> Any:
        return self._typed(key, "true or false", _flag)

    def text(self, key: str) -> Any:
        return self._typed(key, "text", _text)

    def texts(self, key: str) -> Any:
        return self._typed(key, "text, or a list of it", lambda value: _each(value, _text))

    def numbers(self, key: str) -> Any:
        return self._typed(key, "a list of numbers", lambda value: _each(value, _number))

    def table(self, key: str) -> Any:
        """A table whose keys the user chooses, without those that are null."""
        return self._typed(key, "a table", _table) or None

    def label(self, key: str) -> str | None:
        """A name, which can do without a part that is unknown, such as a date."""
        value = self.get(key)
        text = str(value).strip("_-/. ") if isinstance(value, Unresolved) else self.text(key)
        self.ignore([key] * (not text), "it gives no name")
        return text[:200] if text else None

    def choice(self, key: str, equals: Mapping[Any, Any], what: str) -> Any:
        """What `equals` has for the key's value. Any other value is an error, and gives None."""
        value = self._typed(key, "a name", lambda v: v if isinstance(v, str | bool) else None)
        if value is not None and value not in equals:
            names = [each for each in equals if isinstance(each, str)]
            meant = closest_match(str(value), names, cutoff=0.85)
            known = f"did you mean `{meant}`?" if meant else f"it takes {', '.join(names)}"
            self.unsupported(key, f"rlrun has no such {what}; {known}", "error")
        return equals.get(value)

    def _typed(self, key: str, expected: str, convert: Callable[[Any], Any]) -> Any:
        if (value := self.get(key)) is None:
            return self._defaults.get(key)
        if needs := [each.needs for _, each in leaves(value) if isinstance(each, Unresolved)]:
            fix = "give a variable with --var NAME=VALUE, or the value with --set KEY=VALUE"
            self.reject(key, f"depends on {needs[0]}, which is not known; {fix}")
        elif (converted := convert(value)) is None:
            self.reject(key, f"is {show_value(value)}; write {expected}")
        else:
            return converted
        return self._defaults.get(key)

    # Writing

    def write(self, native: str, value: Any, *keys: str) -> None:
        """Writes a value, unless it is None. If the source has none of the keys that it comes from,
        it is recorded as the default of the first."""
        if value is None:
            return
        given = self.given(*keys)
        self.put(native, value, *given)
        if keys and not given:
            self.defaults.append(KeyMapping(f"{keys[0]} (its default)", native))

    def need(self, native: str, value: Any, key: str, fix: str) -> None:
        self.write(native, value, key)
        if value is None and key in self.native.get(UNRESOLVED, ()):
            self.mark_reported(native)
        elif value is None:
            self.report_missing(key, native, fix)

    def every(self, native: str, steps: int | None, key: str) -> None:
        """Writes an interval, unless the run ends before it has passed."""
        if steps and 0 < steps <= (self.native_value("training.steps") or steps):
            self.write(native, steps, key)
        self.ignore(key, "a run always evaluates and saves at its end, and saves every 10 minutes")

    def path(self, path: str) -> str:
        """A path of the source, as the native file must write it."""
        if path.startswith("~") or Path(path).is_absolute():
            return path
        found = self.origin.find(path) or self.origin.working_folder / path
        relative = os.path.relpath(found, self._folder)
        return relative if relative.startswith("../") else f"./{relative}"

    def model(self, name: str | None) -> str | None:
        if not name or (HUB_ID.fullmatch(name) and not _is_model(self.origin.find(name))):
            return name or None
        return self.path(name)

    # Accounting

    def reject(self, key: str, message: str) -> None:
        """Reports an error that the native file must not hide."""
        self.mark_unsupported(key, message)
        if key not in self.native.setdefault(UNRESOLVED, {}):
            self.native[UNRESOLVED][key] = message
            self.report(key, message)

    def unsupported(self, key: str, instead: str, severity: Severity = "warning") -> None:
        """Reports that the key's value, or else its default, has no equal."""
        value, default = self.get(key), self._defaults.get(key)
        if value is not None:
            shown = "" if isinstance(value, dict | Unresolved) else show_value(value)
        else:
            shown = "its default" if default is None else f"its default, {show_value(default)},"
        message = f"{shown} is unsupported: {instead}".lstrip()
        if severity == "error":
            self.reject(key, message)
        else:
            self.report(key, message, severity)
        self.mark_unsupported(key, instead)
        if value is None:
            self.defaults.append(KeyMapping(f"{key} (its default)", None, instead, "unsupported"))

    def check_equals(self, settings: Mapping[str, NoEqual]) -> None:
        """Each entry is for one key, or for several with spaces between them."""
        for keys, (instead, neutral, severity) in settings.items():
            for key, value in self.given(*keys.split()).items():
                is_empty = isinstance(value, dict | list) and not _table({"": value}).get("")
                if is_empty or any(_is_same(as_number(value), each) for each in neutral):
                    self.ignore(key, "this value changes nothing")
                else:
                    self.unsupported(key, instead, severity)

    def ignore_rest(self, reasons: Mapping[str, str]) -> None:
        """Takes the keys for each reason, in which `*` is any text. A table stands for its keys."""
        matchers = []
        for reason, text in reasons.items():
            patterns = text.split()
            self.given(*(each for each in patterns if "*" not in each))
            either = "|".join(fnmatch.translate(p + tail) for p in patterns for tail in ("", ".*"))
            matchers.append((re.compile(either), reason))
        for parts, value in table_leaves(self.source):
            if self.mapping_of(parts):
                continue
            key = join_key(parts)
            found = next((reason for pattern, reason in matchers if pattern.match(key)), None)
            if value is None:
                self.mark_not_applicable(key, "it is not set")
            elif found or (parts in self.known and parts not in self.tables):
                self.mark_not_applicable(key, found or UNUSED)

    # Settings that all of these trainers have

    def lora_modules(self, native: str, key: str) -> None:
        names = self.texts(key)
        if names and not all(re.fullmatch(r"[\w.]+|all-linear", each) for each in names):
            self.unsupported(key, f"list the layers' names in {native}, not a pattern", "error")
        elif names and names != ["all-linear"]:
            self.write(native, names, key)
        else:
            self.ignore(
                key, "by default, an adapter is on every linear layer, and is all that trains"
            )

    @property
    def names_vision_model(self) -> bool:
        name = self.native_value("model.base") or ""
        return bool(VISION_MODEL.search(name.rstrip("/").rpartition("/")[2]))

    def environments(self, tables: list[dict[str, Any]], names: Iterable[str]) -> list[str]:
        """Writes the environments, and returns the key of each. Several are given names."""
        if len(tables) == 1:
            self.put("environment", tables[0])
            return ["environment"]
        named = zip(distinct_names(names), tables, strict=True)
        self.put("environment", [{"name": name} | table for name, table in named])
        return [f"environment.{number}" for number in range(len(tables))]

    def use_vllm(self, *keys: str) -> None:
        needs_builtin = {
            "rollout.top_p": (self.native_value("rollout.top_p") or 1) < 1,
            "model.quantization": self.native_value("model.quantization"),
            "model.lora.modules_to_save": self.native_value("model.lora.modules_to_save"),
        }
        if setting := next((name for name, is_set in needs_builtin.items() if is_set), None):
            self.ignore(keys, f"the built-in engine samples, since only it trains with {setting}")
        else:
            self.write("topology.engine", "vllm", *keys)

    def share_gpus(self, nodes: int, per_node: int, nodes_key: str, per_node_key: str) -> None:
        """Places a run that samples and trains on the same GPUs."""
        self.write("compute.gpu_count", per_node, per_node_key)
        if nodes == 1:
            self.ignore(nodes_key, "a run has one node by default")
            return
        total = nodes * per_node
        self.split_gpus(total - total // 2, total // 2, per_node, nodes_key)
        instead = "on several nodes, half of the GPUs sample and half train; adjust [topology]"
        self.unsupported(nodes_key, instead)

    def split_gpus(self, training: int, inference: int, per_node: int, *keys: str) -> None:
        """Places a run whose sampler has GPUs of its own."""
        total = training + inference
        is_one_node = total <= per_node
        self.write("topology.type", "single_node_split" if is_one_node else "multi_node", *keys)
        self.write("topology.gpus_for_training", training)
        self.write("topology.gpus_for_inference", inference)
        self.write("compute.gpu_count", min(total, per_node))
        if not is_one_node:
            self.write("compute.nodes", -(-total // per_node))
            self.write("compute.executor", "ray")
            self.write("compute.ray.address", "auto")

    def tensor_parallel(self, key: str) -> None:
        degree, per_node = self.positive(key), self.native_value("compute.gpu_count") or 1
        gpus = self.native_value("topology.gpus_for_inference") or per_node
        has_vllm = self.native_value("topology.engine") == "vllm"
        if degree and has_vllm and degree <= per_node and gpus % degree == 0:
            self.write("topology.tensor_parallel", degree, key)
        self.ignore(key, "a replica here is vLLM's, and within the sampling GPUs of one node")


def distinct_names(names: Iterable[str]) -> list[str]:
    """Valid names of environments or sets, with a number after any that repeats."""
    distinct: list[str] = []
    for name in (re.sub(r"[^\w.+-]+", "-", each)[:50].strip(".+-") or "tasks" for each in names):
        distinct.append(f"{name}-{len(distinct) + 1}" if name in distinct else name)
    return distinct


def file_label(path: str) -> str:
    """Data is often kept as `gsm8k/train.parquet`, so the name has its folder too."""
    file = Path(path)
    return f"{file.parent.name}-{file.name.partition('.')[0]}"


def _is_model(folder: Path | None) -> bool:
    return bool(folder and any(folder.glob("*config.json")))


def _is_same(value: Any, neutral: Any) -> bool:
    flag = _flag(value) if isinstance(neutral, bool) else None
    return same_value(value if flag is None else flag, neutral)


def _number(value: Any) -> float | None:
    value = as_number(value)
    return value if type(value) in (int, float) and abs(value) < LARGEST else None


def _whole(value: Any) -> int | None:
    number = _number(value)
    return int(number) if number is not None and number == int(number) else None


def _flag(value: Any) -> bool | None:
    return {"true": True, "1": True, "false": False, "0": False}.get(str(value).lower())


def _text(value: Any) -> str | None:
    return str(value) if type(value) in (str, int, float) else None


def _each(value: Any, convert: Callable[[Any], Any]) -> list[Any] | None:
    items = [convert(each) for each in (value if isinstance(value, list) else [value])]
    return None if None in items else items


def _table(value: Any) -> Any:
    if not isinstance(value, dict):
        return None
    kept = {key: item for key, item in value.items() if item is not None}
    return {key: _table(item) if isinstance(item, dict) else item for key, item in kept.items()}
