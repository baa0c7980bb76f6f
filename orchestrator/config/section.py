"""The base class of every table in a config, and the types of value that tables share."""

import os
import re
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    Tag,
    TypeAdapter,
    field_validator,
)
from pydantic_core import CoreSchema, core_schema

from orchestrator.images.class_folders import has_class_folders
from orchestrator.redaction import mark_secret

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# An endpoint's names for its models may hold a colon, as in `llama3:8b`.
MODEL_NAME = re.compile(rf"{HUB_ID.pattern}(:[\w.:/-]+)?")

PYTHON_SOURCE = re.compile(r".+\.py:\w+", re.DOTALL)
STAGE_PREFIX = "stage:"
NAME = r"\w[\w.+-]*"


class InputType(Enum):
    """Marks the types whose values name an input of the run. `Needs.of` collects those."""

    DATA = auto()
    FILE = auto()
    CODE = auto()
    MODEL = auto()


class Product(StrEnum):
    """What a stage makes. On a type of value, it marks what a `stage:NAME` there must produce."""

    POLICY = auto()
    REWARD_MODEL = auto()
    ROWS = auto()


class RowFile(StrEnum):
    """The files that a stage which produces rows writes."""

    REPLIES = auto()
    PAIRS = auto()
    TASKS = auto()

    @property
    def file_name(self) -> str:
        return f"{self}.jsonl"


class Section(BaseModel):
    """A table of a config. The string under each field is its description in the JSON Schema and
    the config reference."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        defer_build=True,  # most sections are only ever validated as part of the whole
    )

    @field_validator("api_key_env", check_fields=False)
    @classmethod
    def _mark_key_as_secret(cls, variable: str | None) -> str | None:
        if variable:
            mark_secret(variable)
        return variable

    @property
    def is_changed(self) -> bool:
        """Whether any value differs from its default."""
        return bool(self.model_fields_set) and self.model_dump() != type(self)().model_dump()


class _BuiltOnUse:
    """A Pydantic annotation that builds a table's schema only when a config has that table."""

    def __get_pydantic_core_schema__(self, section: Any, _: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.with_info_plain_validator_function(
            lambda table, info: section.model_validate(table, context=info.context),
            serialization=core_schema.simple_ser_schema("any"),
            metadata={"section": section},
        )

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Any:
        listed: Any = GenericAlias(list, schema["metadata"]["section"])  # or it is not a `$ref`
        return handler(TypeAdapter(listed).core_schema)["items"]


_SectionT = TypeVar("_SectionT", bound=BaseModel)
Deferred = Annotated[_SectionT, _BuiltOnUse()]
"""A table that most configs lack. Building schemas is the largest part of a `validate`."""


def empty_table() -> Any:
    """A field default that behaves as if the table were written with no keys. Calling the table's
    class instead would build its schema a second time."""
    return Field(default_factory=dict, validate_default=True)


def lone_table_as_list(value: Any) -> Any:
    return [value] if isinstance(value, dict) else value


class SourcedStr(str):
    """A string that remembers the folder of the file it was written in, so that a relative path can
    be resolved after files have been merged."""

    folder: Path

    def __new__(cls, text: str, folder: Path = Path()) -> Self:
        sourced = super().__new__(cls, text)
        sourced.folder = folder
        return sourced


def resolve_path(path: str, written_as: object) -> str:
    """The absolute path, relative to the folder that `written_as` came from."""
    folder = written_as.folder if isinstance(written_as, SourcedStr) else Path()
    return os.path.realpath(folder / os.path.expanduser(path))  # noqa: PTH111 (never raises)


def _file_path(value: object) -> object:
    return resolve_path(value, value) if isinstance(value, str) and value else value


def is_python_source(source: object) -> bool:
    """Whether a `DataSource` names a function or a variable, as in `./script.py:rows`."""
    return isinstance(source, str) and bool(PYTHON_SOURCE.fullmatch(source))


def referenced_stage(value: object) -> str | None:
    """The name in `stage:NAME` or `stage:NAME/FILE`, or None for any other value."""
    if isinstance(value, str) and value.startswith(STAGE_PREFIX):
        return value.removeprefix(STAGE_PREFIX).partition("/")[0] or None
    return None


def _reference(value: str, files: tuple[str, ...] = ()) -> str:
    name, slash, file = value.removeprefix(STAGE_PREFIX).partition("/")
    if not re.fullmatch(NAME, name) or (slash and file not in files):
        endings = f", which may end in {', '.join(f'/{each}' for each in files)}" * bool(files)
        raise ValueError(f'must look like "stage:NAME"{endings}; for a path, write "./{value}"')
    return str(value)


def _model_or_stage(value: object) -> object:
    if isinstance(value, str) and value.startswith(STAGE_PREFIX):
        return _reference(value)
    return folder_or_hub_id(value)


def _row_source(value: object) -> object:
    if isinstance(value, str) and value.startswith(STAGE_PREFIX):
        return _reference(value, tuple(RowFile))
    return _import_path(value) if is_python_source(value) else _file_path(value)


def is_saved_data_set(folder: Path) -> bool:
    """Whether `save_to_disk` of `datasets` wrote it."""
    return any(os.path.isfile(folder / name) for name in ("state.json", "dataset_dict.json"))  # noqa: PTH113 (never raises)


def _rows_in_folder(value: object) -> object:
    """An image folder stands for its file of rows. Other data sets are read as the hub's are."""
    if not isinstance(value, str) or not value or "\0" in value:
        return value
    if not os.path.isdir(folder := resolve_path(value, value)):  # noqa: PTH112 (never raises)
        return value
    if os.path.isfile(Path(folder, "state.json")) or has_class_folders(Path(folder)):  # noqa: PTH113
        return {"hub": folder, "split": "train"}
    listed = (f"{folder}/metadata.{suffix}" for suffix in ("jsonl", "csv", "parquet"))
    return next(filter(os.path.isfile, listed), value)


def _folders_or_stage(value: object) -> object:
    if isinstance(value, list):
        return list(map(_file_path, value))
    return _row_source(value) if referenced_stage(value) else _file_path(value)


def folder_or_hub_id(value: object) -> object:
    if not isinstance(value, str) or not value:
        return value
    folder = resolve_path(value, value)
    is_name = MODEL_NAME.fullmatch(value) and not os.path.isdir(folder)  # noqa: PTH112 (as above)
    return value if is_name else folder


def resolve_import_path(value: str) -> str:
    module, _, name = value.rpartition(":")
    if not module or not name.isidentifier():
        raise ValueError('must look like "./file.py:name" or "package.module:name"')
    return f"{resolve_path(module, value)}:{name}" if module.endswith(".py") else str(value)


def _import_path(value: object) -> object:
    return resolve_import_path(value) if isinstance(value, str) else value


def _preset_or_import_path(value: object) -> object:
    return _import_path(value) if isinstance(value, str) and ":" in value else value


def http_url(value: str) -> str:
    try:
        parts = urlsplit(value)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("is not a URL; write it like http://localhost:8000")
    if parts.password:
        raise ValueError(
            "contains a password, which would be saved in the run folder; use `api_key_env`"
        )
    return value


def _variable_name(value: str) -> str:
    if not (value.isascii() and value.isidentifier()):
        raise ValueError(
            "must name an environment variable, such as API_KEY, and not contain the secret itself"
        )
    return value


Text = Annotated[str, Field(min_length=1)]
Name = Annotated[str, Field(pattern=f"^{NAME}$", max_length=60)]
"""A name that is safe to use in a file name."""
FilePath = Annotated[Text, BeforeValidator(_file_path), InputType.FILE]
OutputPath = Annotated[Text, BeforeValidator(_file_path)]
ModelSource = Annotated[Text, BeforeValidator(folder_or_hub_id)]
_ExtraModel = Annotated[Text, BeforeValidator(_model_or_stage), InputType.MODEL]
PolicySource = Annotated[_ExtraModel, Product.POLICY]
"""A model besides `model.base`: a hub id, a folder, or `stage:NAME`."""
RewardModelSource = Annotated[_ExtraModel, Product.REWARD_MODEL]
TrainedModelSource = Annotated[_ExtraModel, Product.POLICY, Product.REWARD_MODEL]
ImportPath = Annotated[str, BeforeValidator(_import_path), InputType.CODE]
NameOrImportPath = Annotated[str, BeforeValidator(_preset_or_import_path), InputType.CODE]
Url = Annotated[str, AfterValidator(http_url)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
Fraction = Annotated[float, Field(ge=0, le=1)]
TopP = Annotated[float, Field(gt=0, le=1)]


class HubData(Section):
    """A data set on the Hugging Face hub."""

    hub: Text
    """Its id, such as `openai/gsm8k`."""
    subset: Text | None = None
    """Its configuration name, if it has several."""
    split: Text
    """The split, such as `train` or `test[:500]`."""
    revision: Text | None = None
    """A branch, tag or commit."""

    def __str__(self) -> str:
        return "/".join(filter(None, (self.hub, self.subset, self.split)))

    @property
    def is_folder(self) -> bool:
        return Path(self.hub).is_absolute()

    @property
    def has_class_folders(self) -> bool:
        return self.is_folder and has_class_folders(Path(self.hub))

    @property
    def place(self) -> str:
        return "in a data set's folder" if self.is_folder else "on the hub"


DataSource = Annotated[
    Annotated[Text, BeforeValidator(_row_source), Tag("<file>")] | Annotated[HubData, Tag("<hub>")],
    Discriminator(lambda value: "<hub>" if isinstance(value, dict | HubData) else "<file>"),
    BeforeValidator(_rows_in_folder),
    InputType.DATA,
    Product.ROWS,
]
DataFolders = Annotated[
    Annotated[Text, Tag("<folder>")] | Annotated[list[Text], Field(min_length=1), Tag("<list>")],
    Discriminator(lambda value: "<list>" if isinstance(value, list) else "<folder>"),
    BeforeValidator(_folders_or_stage),
    InputType.DATA,
    Product.ROWS,
]


ImagesKey = Text | Literal[False] | None
USUAL_IMAGE_COLUMNS = ("images", "image")


class ImageColumns(NamedTuple):
    """Where to look for the images of a row."""

    named: str | None = None
    usual: tuple[str, ...] = ()
    """Columns that are used if they turn out to hold images."""
    of_messages: tuple[str, ...] = ()
    """Columns of messages, whose parts may carry images."""
    are_shown: bool = False
    """Whether rlrun puts them into the messages. Otherwise the user's code is given them."""
    are_answered: bool = False
    """Whether the rows have replies to learn, which make no sense without their images."""

    @classmethod
    def of(cls, images: ImagesKey, of_messages: tuple[str, ...]) -> Self:
        usual = USUAL_IMAGE_COLUMNS if images is None else ()
        return cls(images or None, usual, of_messages, are_shown=True)

    def inherited(self) -> Self:
        """An evaluation set need not have the column that an environment names."""
        if not self.named:
            return self
        others = USUAL_IMAGE_COLUMNS * self.are_shown
        return self._replace(named=None, usual=tuple(dict.fromkeys((self.named, *others))))


NO_IMAGES = ImageColumns()


@dataclass(frozen=True)
class ListedRows:
    """Rows that a kind of environment has made itself, each from a folder."""

    name: str
    origins: tuple[str, ...] = field(repr=False)
    texts: tuple[str, ...] = field(repr=False)
    """Each row as JSON."""

    def __str__(self) -> str:
        return self.name
