"""Where a model comes from, and what can be read about it without loading its weights."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

from huggingface_hub import constants
from safetensors import safe_open
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils.hub import cached_file

from orchestrator.config.graders import LocalModel
from orchestrator.config.model import ModelConfig
from orchestrator.errors import InputError, describe_error
from orchestrator.heartbeat import writing_to
from orchestrator.models.families import TOKEN_TABLE, usable_context
from orchestrator.models.hub_files import PROCESSOR_TEMPLATE_FILE, download_snapshot
from orchestrator.models.support import why_unsupported
from orchestrator.store.layout import is_adapter_folder

DEFAULT_SERVED_CONTEXT = 32_768


@dataclass(frozen=True)
class ModelSource:
    """A model on the hub, a model's folder, or a LoRA adapter's folder."""

    location: str
    """A hub id, or the absolute path of a folder."""
    revision: str | None = None
    adapted: "ModelSource | None" = None
    """An adapter's base model. It overrides the adapter's own record, as the base may have
    moved."""
    added_tokens: tuple[str, ...] = ()
    """Tokens that the tokenizer and the embeddings are given, if they lack them."""
    max_pixels: int | None = None
    """The budget that its processor is given."""

    @classmethod
    def of(cls, model: ModelConfig) -> Self:
        added = tuple(model.added_tokens or ())
        return cls(model.base, model.revision, added_tokens=added, max_pixels=model.max_pixels)

    def trained_into(self, folder: Path) -> Self:
        """The weights, or the adapter, that a run on this model has saved in a folder."""
        return replace(self, location=str(folder), revision=None, adapted=self)

    @property
    def options(self) -> dict[str, Any]:
        """Arguments for `from_pretrained`, which would otherwise prompt about running remote
        code."""
        return {"revision": self.revision, "trust_remote_code": False}

    @property
    def is_folder(self) -> bool:
        return Path(self.location).is_absolute()

    @property
    def is_adapter(self) -> bool:
        return self.is_folder and is_adapter_folder(Path(self.location))

    @property
    def base(self) -> "ModelSource":
        """An adapter's base model, or this model if it is not an adapter."""
        if not self.is_adapter:
            return self
        if self.adapted:
            return self.adapted.base
        adapter = self._adapter_config()
        location = adapter["base_model_name_or_path"]
        return ModelSource(location, adapter.get("revision"), max_pixels=self.max_pixels)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        owner = self._tokenizer_owner
        with explaining_load_errors(self):
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                owner.location, **owner.options
            )
            # Given no tokenizer files, transformers builds one with an empty vocabulary.
            if set(tokenizer.get_vocab()) <= set(tokenizer.get_added_vocab()):
                raise ValueError("it has no tokenizer files")
            # Some multimodal checkpoints keep their template only in their processor's old file.
            if not tokenizer.chat_template and (file := owner.find_file(PROCESSOR_TEMPLATE_FILE)):
                tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
        known = tokenizer.get_vocab() if self.added_tokens else {}
        if new := [token for token in self.added_tokens if token not in known]:
            if self.is_adapter:
                raise InputError(
                    f"model.added_tokens: the adapter {self.location} was trained without "
                    f"`{new[0]}`; first merge it into its base with a stage of kind `export`"
                )
            tokenizer.add_tokens(list(new), special_tokens=True)
        return tokenizer

    def processor_template(self) -> str | None:
        """The chat template that a processor prefers to its tokenizer's, if there is one."""
        owner = self._tokenizer_owner
        if owner.is_folder and not owner._has_file(PROCESSOR_TEMPLATE_FILE):
            return None  # an adapter's own template replaces both of its base's
        with explaining_load_errors(self):
            file = owner.find_file(PROCESSOR_TEMPLATE_FILE)
            return str(json.loads(file.read_bytes())["chat_template"]) if file else None

    @property
    def _tokenizer_owner(self) -> "ModelSource":
        return self if self._has_file("tokenizer_config.json") else self.base

    def added_token_ids(self) -> list[int]:
        """Those of `added_tokens`, and of any other rows that the embeddings get with them."""
        if not self.added_tokens:
            return []
        known = self.tokenizer().get_vocab()
        new_rows = range(self._stored_vocabulary_size(), self.vocabulary_size())
        return sorted({*new_rows, *(known[token] for token in self.added_tokens)})

    def config(self) -> Any:
        with explaining_load_errors(self):
            return AutoConfig.from_pretrained(self.base.location, **self.base.options)

    def causal_config(self, has_value_head: bool = False) -> Any:
        """The config, or an `InputError` that names what the model is if it cannot write text, or
        with `has_value_head` if it cannot give values."""
        with explaining_load_errors(self):
            base = self.base
            values, _ = PreTrainedConfig.get_config_dict(base.location, revision=base.revision)
            if reason := why_unsupported(values, has_value_head):
                raise ValueError(f"it {reason}")
        return self.config()

    def text_config(self) -> Any:
        return self.config().get_text_config(decoder=True)

    def context_length(self) -> int:
        return context_of(self.text_config()) or sys.maxsize

    def served_context_length(self) -> int:
        """A server needs some limit even if the model states none, or a reply might never end."""
        context = self.context_length()
        return context if context < sys.maxsize else DEFAULT_SERVED_CONTEXT

    def vocabulary_size(self) -> int:
        """The rows of the embeddings once the model has loaded. Like peft, it gives them the
        tokenizer's length if they must grow."""
        size, needed = self._stored_vocabulary_size(), list[int]()
        if self.is_adapter:
            size = self._adapter_rows() or size
            indices = self._adapter_config().get("trainable_token_indices") or []
            needed = [*chain(*indices.values())] if isinstance(indices, dict) else indices
        if not (needed or self.added_tokens):
            return size
        known = self.tokenizer().get_vocab()
        highest = max([*needed, *(known[token] for token in self.added_tokens)])
        return size if highest < size else 1 + max(highest, *known.values())

    def _adapter_config(self) -> Any:
        return json.loads(Path(self.location, "adapter_config.json").read_bytes())

    def _adapter_rows(self) -> int | None:
        """The rows of the embeddings or the head, if the adapter holds a copy of them."""
        with explaining_load_errors(self):
            shapes = _adapter_shapes(Path(self.location))
        tables = (name for name in shapes if TOKEN_TABLE.search(name) and ".lora_" not in name)
        return next((shapes[name][0] for name in tables if name.endswith(".weight")), None)

    def _stored_vocabulary_size(self) -> int:
        return getattr(self.text_config(), "vocab_size", None) or sys.maxsize

    def has_tied_head(self) -> bool:
        return bool(getattr(self.text_config(), "tie_word_embeddings", False))

    def declared_eos_ids(self) -> set[int]:
        configs = [self.text_config()]
        with suppress(OSError):  # the file is optional
            base = self.base
            configs.append(
                GenerationConfig.from_pretrained(base.location, revision=base.revision or "main")
            )
        declared = [getattr(config, "eos_token_id", None) for config in configs]
        return {
            i
            for ids in declared
            for i in (ids if isinstance(ids, list) else [ids])
            if i is not None
        }

    def commit(self) -> str | None:
        """Returns the hub commit that the revision resolves to, or None for a folder."""
        if self.base.is_folder:
            return None
        file = cached_file(self.base.location, "config.json", revision=self.base.revision)
        return Path(file).parent.name if file else None

    def download(self) -> Path:
        """Returns the model's folder. For a hub model, it downloads only the files needed to load
        it."""
        if self.is_folder:
            return Path(self.location)
        fetch = partial(download_snapshot, self.location, self.revision)
        with explaining_load_errors(self), downloading(self):
            folder = fetch("model*.safetensors")
            if not any(folder.glob("*.safetensors")):
                fetch("pytorch_model*.bin")
        return folder

    def find_file(self, name: str) -> Path | None:
        """One of the model's small files, which is downloaded if need be. An adapter falls back on
        its base's."""
        if self._has_file(name):
            return Path(self.location, name)
        file = None
        with suppress(OSError):
            file = cached_file(self.base.location, name, revision=self.base.revision)
        return Path(file) if file else None

    def _has_file(self, name: str) -> bool:
        return self.is_folder and Path(self.location, name).is_file()


def pinned_source(model: LocalModel, commits: dict[str, str]) -> ModelSource:
    """Adds to `commits` that of a model on the hub, unless it has one. An adapter on the hub is
    read from its folder in the cache."""
    name = f"{model.location}@{model.revision or 'main'}"
    source = ModelSource(model.location, commits.get(name, model.revision))
    if source.is_folder:
        return source
    if not (file := source.find_file("config.json") or source.find_file("adapter_config.json")):
        return source  # loading it will say why
    commit = commits.setdefault(name, file.parent.name)
    if file.name == "config.json":
        return ModelSource(model.location, commit)
    with explaining_load_errors(source), downloading(source):
        folder = download_snapshot(model.location, commit, "adapter_model*")
    return ModelSource(str(folder.absolute()))


def _adapter_shapes(folder: Path) -> dict[str, Sequence[int]]:
    if (file := folder / "adapter_model.safetensors").is_file():
        with safe_open(file, framework="numpy") as tensors:
            return {name: tensors.get_slice(name).get_shape() for name in tensors.offset_keys()}
    if (file := folder / "adapter_model.bin").is_file():
        from transformers.modeling_utils import load_state_dict  # only this format needs torch

        pickled = load_state_dict(str(file), map_location="meta", weights_only=True)
        return {name: each.shape for name, each in pickled.items()}
    return {}


def downloading(source: ModelSource) -> AbstractContextManager[None]:
    """Counts a growing download as progress, so that the watchdog does not see a stall."""
    return writing_to(Path(constants.HF_HUB_CACHE, f"models--{source.location.replace('/', '--')}"))


@contextmanager
def explaining_load_errors(source: ModelSource) -> Iterator[None]:
    """Turns any failure to load a model into one `InputError`."""
    if source.is_folder and not Path(source.location).is_dir():
        raise InputError(f"cannot load the model {source.location}: no such folder")
    if source.is_folder and Path(source.location, "run.json").is_file():
        raise InputError(f"{source.location} is a run folder; its weights are in model/")
    try:
        yield
    except (MemoryError, InputError):
        raise
    except Exception as error:
        # A line that ends in a colon only announces the cause, so the next belongs to it.
        reason = re.sub(r":\s*\n\s*", ": ", describe_error(error).strip()).partition("\n")[0]
        where = "" if source.is_folder else " from the hub (no folder has that name)"
        raise InputError(f"cannot load the model {source.location}{where}: {reason}") from error


def context_of(config: Any) -> int | None:
    """The most tokens that a sequence may have, given the text decoder's config."""
    return usable_context(vars(config), getattr(config, "max_position_embeddings", None))
