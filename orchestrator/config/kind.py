"""What all kinds have in common: their base classes, their needs, and how `kind` picks a class."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import cache, reduce
from operator import or_
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, get_args

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler, TypeAdapter, ValidationInfo
from pydantic.fields import FieldInfo
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import CoreSchema, PydanticCustomError, PydanticKnownError, core_schema

from orchestrator.config.keys import join_key, leaves
from orchestrator.config.registry import load_kind
from orchestrator.config.section import (
    STAGE_PREFIX,
    HubData,
    InputType,
    Product,
    RowFile,
    Section,
    is_python_source,
    referenced_stage,
    resolve_import_path,
)
from orchestrator.errors import InputError

PluginLoader = Callable[[str], object]
"""Imports the user's code: takes an import path, and returns what it names."""
LOAD_PLUGIN = "load_plugin"
"""The key of a `PluginLoader` in Pydantic's validation context."""


class OutputReference(NamedTuple):
    """A value of the form `stage:NAME`."""

    stage: str
    products: tuple[Product, ...]
    """What its key can use."""
    rows: RowFile | None = None
    """Which of the stage's files it reads, if its key takes rows."""

    def __str__(self) -> str:
        return STAGE_PREFIX + self.stage


class Script(NamedTuple):
    """A file of code that a command names."""

    path: str
    cwd: str
    """The folder that the command runs in, and finds it from."""


@dataclass(frozen=True)
class Needs:
    """What part of a config needs in order to run. Each dict is by the key that names the input.

    The inputs are checked before a launch, and are hashed and copied into the run folder.
    """

    data: dict[str, str | HubData] = field(default_factory=dict)
    """Files of rows, and data sets on the hub."""
    files: dict[str, str] = field(default_factory=dict)
    """Other files."""
    import_paths: dict[str, str] = field(default_factory=dict)
    """The user's code."""
    sandbox: bool = False
    models: dict[str, str] = field(default_factory=dict)
    """Models besides `model.base`, as folders or hub ids."""
    outputs: dict[str, OutputReference] = field(default_factory=dict)
    """What the run's own stages produce."""
    scripts: tuple[Script, ...] = ()

    @classmethod
    def of(cls, section: Section, sandbox: bool = False, rows: RowFile = RowFile.TASKS) -> Self:
        """Finds the inputs by their fields' types, such as `DataSource`, `FilePath` and
        `ImportPath`. A bare `stage:NAME` in a `DataSource` stands for the file `rows`."""
        outputs: dict[str, OutputReference] = {}
        found: dict[InputType, dict[str, Any]] = {each: {} for each in InputType}
        for name, input_type in input_fields(type(section)).items():
            for parts, value in leaves(getattr(section, name), (name,)):
                if (stage := referenced_stage(value)) and (made := _products(section, name)):
                    file = (
                        RowFile(value.partition("/")[2] or rows) if Product.ROWS in made else None
                    )
                    outputs[join_key(parts)] = OutputReference(stage, made, file)
                elif input_type is InputType.DATA and is_python_source(value):
                    found[InputType.CODE][join_key(parts)] = value
                # Some keys take either an import path or something else, such as a built-in name.
                elif value and (input_type is not InputType.CODE or _is_import_path(value)):
                    found[input_type][join_key(parts)] = value
        data, files, code, models = (found[each] for each in InputType)
        return cls(data, files, code, sandbox, models, outputs)

    @classmethod
    def union(cls, parts: Iterable["Needs"]) -> Self:
        parts = list(parts)
        return cls(
            {key: value for each in parts for key, value in each.data.items()},
            {key: value for each in parts for key, value in each.files.items()},
            {key: value for each in parts for key, value in each.import_paths.items()},
            any(each.sandbox for each in parts),
            {key: value for each in parts for key, value in each.models.items()},
            {key: value for each in parts for key, value in each.outputs.items()},
            tuple(script for each in parts for script in each.scripts),
        )

    def with_keys(self, rename: Callable[[str], str]) -> Self:
        return type(self)(
            {rename(key): value for key, value in self.data.items()},
            {rename(key): value for key, value in self.files.items()},
            {rename(key): value for key, value in self.import_paths.items()},
            self.sandbox,
            {rename(key): value for key, value in self.models.items()},
            {rename(key): value for key, value in self.outputs.items()},
            self.scripts,
        )

    def under(self, table: str) -> Self:
        """The same needs, with `table` in front of each key."""
        return self.with_keys(lambda key: f"{table}.{key}")


@cache
def input_fields(section: type[Section]) -> dict[str, InputType]:
    marks = {name: _marks(info) for name, info in section.model_fields.items()}
    return {name: each for name in marks for each in reversed(InputType) if each in marks[name]}


def _is_import_path(value: object) -> bool:
    return isinstance(value, str) and ":" in value and value.rpartition(":")[2].isidentifier()


def _products(section: Section, name: str) -> tuple[Product, ...]:
    marks = _marks(type(section).model_fields[name])
    return tuple(each for each in Product if each in marks)


def _marks(info: FieldInfo) -> list[Enum]:
    """The members of enums that are found anywhere in the field's annotation."""
    parts = [info.annotation, *info.metadata]
    for part in parts:
        parts += get_args(part)
    return [each for each in parts if isinstance(each, Enum)]


class Kind(Section):
    """The base class of every stage, environment and grader in a config.

    A subclass declares `kind: Literal["its_name"]` and its other keys, and has a line in
    `registry.py`. Validation calls its method `check`, as `checks.py` describes.
    """

    kind: str

    uses_sandbox: ClassVar[bool] = False
    has_own_images: ClassVar[bool] = False
    """Whether every task names its image, so that `[sandbox]` need not."""
    row_file: ClassVar[RowFile] = RowFile.TASKS
    """Which of an earlier stage's files it reads, where `stage:NAME` names its rows."""

    @property
    def needs(self) -> Needs:
        return Needs.of(self, self.uses_sandbox, self.row_file)


class EngineKind:
    """A value of `topology.engine`. Engines have no table of their own, and share `[topology]`."""

    is_remote: ClassVar[bool] = False
    """Whether it is only an endpoint, so that this machine has no model and no tokenizer."""
    runs_in_driver: ClassVar[bool] = False
    """Whether it can sample from the trainer's own copy of the model, in the same process."""
    matches_trainer: ClassVar[bool] = True
    """Whether its logprobs equal the trainer's. If not, importance weights are on by default."""
    has_paged_cache: ClassVar[bool] = False
    """Whether it reserves a share of the GPU and queues what its KV cache cannot hold."""
    has_tensor_parallel: ClassVar[bool] = False
    """Whether one copy of its model can span several GPUs."""
    health_route: ClassVar[str | None] = None
    """A route under `topology.url` that shows whether its server is up. None if it takes no URL."""

    def find_program(self) -> Path | None:
        """Returns the program that it runs, if any. Raises `InputError` if it is missing."""
        return None


def kind_of(section: type[Section]) -> str | None:
    """The value of `kind` that selects a built-in class."""
    info = section.model_fields.get("kind")
    return next(iter(get_args(info.annotation)), None) if info else None


@dataclass(frozen=True, eq=False)
class ByKind:
    """A Pydantic annotation that validates a table with the class that its `kind` names.

    It behaves like a discriminated union, but imports only the classes that a config uses.
    """

    kinds: Mapping[str, str]
    unloaded_plugin: type[Kind] | None = None
    """If given, `kind` may also be an import path. The user's class is imported only if the
    validation context has a `LOAD_PLUGIN`. Otherwise this class takes its place."""
    plugin_base: str = ""
    """The import path of the class that a user's class must derive from."""

    @property
    def classes(self) -> list[type[Kind]]:
        return [load_kind(import_path) for import_path in self.kinds.values()]

    def __get_pydantic_core_schema__(self, base: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.with_info_plain_validator_function(
            lambda table, info: self._validate(base, table, info),
            serialization=core_schema.simple_ser_schema("any"),
        )

    def __get_pydantic_json_schema__(
        self, schema: CoreSchema, handler: GetJsonSchemaHandler
    ) -> JsonSchemaValue:
        union: Any = reduce(or_, self.classes)
        described = handler(TypeAdapter(union).core_schema)
        if self.unloaded_plugin:
            kind = {"type": "string", "pattern": "^.+:\\w+$"}
            plugin = {"type": "object", "properties": {"kind": kind}, "required": ["kind"]}
            described["anyOf"].append(plugin)
        return described

    def _validate(self, base: type[Kind], table: Any, info: ValidationInfo) -> Kind:
        if isinstance(table, base):
            return table
        if not isinstance(table, dict) or "kind" not in table:
            raise PydanticKnownError("union_tag_not_found", {"discriminator": "'kind'"})
        kind = table["kind"]
        if isinstance(kind, str) and kind in self.kinds:
            return _validate_as(load_kind(self.kinds[kind]), kind, table, info)
        if isinstance(kind, str) and self.unloaded_plugin and (":" in kind or ".py" in kind):
            return _validate_plugin(load_kind(self.plugin_base), self.unloaded_plugin, table, info)
        expected = ", ".join(map(repr, self.kinds))
        details = {"discriminator": "'kind'", "tag": str(kind), "expected_tags": expected}
        raise PydanticKnownError("union_tag_invalid", details)


def _validate_plugin(
    base: type[Kind], unloaded: type[Kind], table: dict[str, Any], info: ValidationInfo
) -> Kind:
    load = (info.context or {}).get(LOAD_PLUGIN)
    try:
        path = resolve_import_path(table["kind"])
        section = load(path) if load else unloaded
        if not (isinstance(section, type) and issubclass(section, base if load else Kind)):
            raise ValueError(f"must name a subclass of `{base.__module__}.{base.__name__}`")
        if missing := sorted(section.__abstractmethods__):
            raise ValueError(f"`{section.__name__}` must define the method `{missing[0]}`")
    except (ValueError, InputError) as error:
        raise PydanticCustomError("union_tag_plugin", "{error}", {"error": str(error)}) from None
    # A subclass of a built-in kind inherits a `kind` field that accepts only that kind's name.
    plugin = _validate_as(section, path, table | {"kind": kind_of(section) or path}, info)
    plugin.kind = path
    return plugin


def _validate_as(section: type[Kind], kind: str, table: Any, info: ValidationInfo) -> Kind:
    # Wrapping the table puts its kind in the location of each error, as a union would.
    return _adapter(section).validate_python({kind: table}, context=info.context)[kind]


@cache
def _adapter(section: Any) -> TypeAdapter[dict[str, Kind]]:
    section.model_rebuild()  # its serializer must exist before the config is dumped
    return TypeAdapter(dict[str, section])
