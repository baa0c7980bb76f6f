"""Where a model comes from, and what can be read about it without loading its weights."""

import json
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedTokenizerBase
from transformers.utils.hub import cached_file

from orchestrator.errors import InputError, describe_error
from orchestrator.heartbeat import writing_to
from orchestrator.store.layout import is_adapter_folder

MODEL_FILES = ["*.json", "*.jinja", "*.model", "*.txt", "model*.safetensors"]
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
            return self.adapted
        adapter = json.loads(Path(self.location, "adapter_config.json").read_bytes())
        return ModelSource(adapter["base_model_name_or_path"], adapter.get("revision"))

    def tokenizer(self) -> PreTrainedTokenizerBase:
        owner = self if self._has_file("tokenizer_config.json") else self.base
        with explaining_load_errors(self):
            tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
                owner.location, **owner.options
            )
            # Given no tokenizer files, transformers builds one with an empty vocabulary.
            if set(tokenizer.get_vocab()) <= set(tokenizer.get_added_vocab()):
                raise ValueError("it has no tokenizer files")
        return tokenizer

    def config(self) -> Any:
        with explaining_load_errors(self):
            return AutoConfig.from_pretrained(self.base.location, **self.base.options)

    def text_config(self) -> Any:
        return self.config().get_text_config(decoder=True)

    def context_length(self) -> int:
        return getattr(self.text_config(), "max_position_embeddings", None) or sys.maxsize

    def served_context_length(self) -> int:
        """A server needs some limit even if the model states none, or a reply might never end."""
        context = self.context_length()
        return context if context < sys.maxsize else DEFAULT_SERVED_CONTEXT

    def vocabulary_size(self) -> int:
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
        fetch = partial(snapshot_download, self.location, revision=self.revision)
        with explaining_load_errors(self), downloading(self):
            folder = Path(fetch(allow_patterns=MODEL_FILES, ignore_patterns="*/*"))
            if not any(folder.glob("*.safetensors")):
                fetch(allow_patterns="pytorch_model*.bin")
        return folder

    def _has_file(self, name: str) -> bool:
        return self.is_folder and Path(self.location, name).is_file()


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
    except MemoryError:
        raise
    except Exception as error:
        reason = describe_error(error).strip().partition("\n")[0]
        where = "" if source.is_folder else " from the hub (no folder has that name)"
        raise InputError(f"cannot load the model {source.location}{where}: {reason}") from error
