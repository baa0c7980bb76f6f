"""Loads a sequence classifier, and computes its logits in batches."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model

from orchestrator.config.graders import LocalModel
from orchestrator.config.model import ModelConfig
from orchestrator.errors import InputError, NoScoreError
from orchestrator.models.adapters import Adapter, load_adapter, read_adapter
from orchestrator.models.device import (
    choose_dtype,
    download,
    named_device,
    set_up_libraries,
    upload,
)
from orchestrator.models.quantization import finish_loading, loading_options
from orchestrator.models.source import (
    ModelSource,
    context_of,
    downloading,
    explaining_load_errors,
    pinned_source,
)
from orchestrator.models.support import why_not_classifier
from orchestrator.models.text_model import PEFT_PREFIX
from orchestrator.models.value_head import classifier_class, pad_token_id
from orchestrator.reward_models.encoding import Encoded

HEADS = ("score", "classifier", "classifier.out_proj")
"""What transformers calls a classifier's last layer."""
PROBE, PROBE_PADDING = "a b", 8
PADDING_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


class Classifier:
    def __init__(
        self, model: LocalModel, default_device: str | None, commits: dict[str, str]
    ) -> None:
        """Raises `InputError` unless all of the model, with its head, has trained weights."""
        set_up_libraries()
        self.source = pinned_source(model, commits)
        self.tokenizer = self.source.tokenizer()
        self._device = named_device(model.device or default_device)
        dtype = choose_dtype(ModelConfig(base=model.location, dtype=model.dtype), self._device)
        # Layers are given random values before their weights are read.
        with torch.random.fork_rng(devices=[]), explaining_load_errors(self.source):
            self._model = _load(self.source, self._device, dtype)
        self.config = self._model.config
        self._text_config = self.config.get_text_config()
        self._text_config.use_cache = False
        self._pad_id: int | None = getattr(self._text_config, "pad_token_id", None)
        if self.source.is_adapter:  # it has no config of its own to record this in
            self._pad_id = pad_token_id(self.source)
        with explaining_load_errors(self.source):
            self._may_pad = self._ignores_padding(PADDING_TOLERANCE[dtype])

    @property
    def labels(self) -> list[str]:
        return [str(name) for _, name in sorted(self.config.id2label.items())]

    @property
    def context_length(self) -> int:
        """RoBERTa and its kin number their positions from after the id of their padding."""
        tables = (m for n, m in self._model.named_modules() if n.endswith(".position_embeddings"))
        padding = getattr(next(tables, None), "padding_idx", None)
        stated = context_of(self._text_config) or sys.maxsize
        return stated if padding is None else stated - int(padding) - 1

    def passes(self, inputs: Sequence[Encoded], max_tokens: int) -> Iterator[list[Encoded]]:
        """Divides the inputs by length, whatever their order. Equal ones are scored only once,
        since a difference in their rounding would become an advantage."""
        rows: list[Encoded] = []
        for each in sorted(set(inputs), key=lambda each: (-len(each.token_ids), each)):
            width = len((rows[0] if rows else each).token_ids)
            can_join = self._may_pad or len(each.token_ids) == width
            if rows and (not can_join or width * (len(rows) + 1) > max_tokens):
                yield rows
                rows = []
            rows.append(each)
        if rows:
            yield rows

    @torch.no_grad()
    def logits(self, rows: Sequence[Encoded], width: int = 0) -> list[list[float]]:
        """One list for each row, with a logit for each label."""
        width = max(width, *(len(each.token_ids) for each in rows))
        # On a GPU, an id beyond the embeddings would break every later call too.
        highest = max(max(each.token_ids) for each in rows)
        if highest >= getattr(self._text_config, "vocab_size", sys.maxsize):
            raise NoScoreError(f"the tokenizer gives id {highest}, which the model lacks")
        # A causal model scores the last token that is not padding. If it has no pad token, any
        # that ends no row will do.
        ends = {each.token_ids[-1] for each in rows}
        pad_id = next(n for n in count() if n not in ends) if self._pad_id is None else self._pad_id
        self._text_config.pad_token_id = pad_id

        def padded(lists: Iterator[Sequence[int]], filler: int) -> torch.Tensor:
            return upload(
                [[*each, *[filler] * (width - len(each))] for each in lists], self._device
            )

        inputs = {
            "input_ids": padded((each.token_ids for each in rows), pad_id),
            "attention_mask": padded(([1] * len(each.token_ids) for each in rows), 0),
        }
        if any(each.type_ids for each in rows):
            inputs["token_type_ids"] = padded((each.type_ids for each in rows), 0)
        return download(self._model(**inputs).logits.float().unbind())

    def _ignores_padding(self, tolerance: float) -> bool:
        """Some models do not, such as XLNet and those with convolutions."""
        probe = Encoded(tuple(self.tokenizer.encode(PROBE)))
        widths = (0, len(probe.token_ids) + PROBE_PADDING)
        alone, padded = (torch.tensor(self.logits([probe], width)) for width in widths)
        return torch.allclose(alone, padded, rtol=tolerance, atol=tolerance)


def _load(source: ModelSource, device: torch.device, dtype: torch.dtype) -> Any:
    base, config = source.base, source.config()
    adapter = read_adapter(Path(source.location)) if source.is_adapter else None
    if adapter:
        _set_labels(config, adapter)
    elif reason := why_not_classifier(config.to_dict()):
        raise InputError(f"{source.location} {reason}")
    options = base.options | loading_options(source, device, dtype, None, lambda: list(HEADS))
    with downloading(base):
        model, report = classifier_class(config).from_pretrained(
            base.location,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,
            **options,
        )
    finish_loading(model, dtype, options)
    untrained = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    untrained -= {name.removeprefix(PEFT_PREFIX) for name in adapter.tensors} if adapter else set()
    if untrained:
        raise InputError(
            f"{source.location} has no weights for {min(untrained)}, so its scores would be random"
        )
    if adapter:
        rows = source.vocabulary_size()
        if rows != config.get_text_config().vocab_size:
            model.resize_token_embeddings(rows, mean_resizing=False)
        with warnings.catch_warnings(action="ignore"):  # of what peft corrects
            model = get_peft_model(model, adapter.config)
        load_adapter(model, adapter)
    return model.to(device).eval()


def _set_labels(config: Any, adapter: Adapter) -> None:
    """An adapter shows the number of its labels only by the shape of its head."""
    heads = (adapter.tensors.get(f"{PEFT_PREFIX}{name}.weight") for name in HEADS)
    if (head := next((each for each in heads if each is not None), None)) is not None:
        config.num_labels = len(head)
