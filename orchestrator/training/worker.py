"""The forward and backward passes behind a `Trainer`.

Every rank gets the same call with all of the data, computes its own share, and gathers the
results. A single process is simply a world of one rank.
"""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.profiler import record_function

from orchestrator.errors import InputError, RunError
from orchestrator.heartbeat import beat
from orchestrator.models.architecture import uses_fused_path
from orchestrator.models.device import (
    choose_dtype,
    device_kind,
    download,
    empty_cache,
    has_own_memory,
    upload,
)
from orchestrator.models.loading import trained_names, trained_weights
from orchestrator.models.profiling import EventStopwatch, Stopwatch, profiled
from orchestrator.models.sharded_weights import is_sharded, with_full_weights
from orchestrator.models.source import context_of
from orchestrator.models.text_model import Model, text_config
from orchestrator.models.tree_forward import tree_forward
from orchestrator.models.vision.features import TowerBackward
from orchestrator.records import Segment
from orchestrator.seeding import seed_global_generators
from orchestrator.training.activation_checkpointing import (
    enable_activation_checkpointing,
    enable_tower_checkpointing,
)
from orchestrator.training.chunked_logprobs import LogitTransform
from orchestrator.training.datum import (
    Datum,
    FieldValue,
    Loss,
    Metrics,
    MicroBatch,
    Output,
    Totals,
    finite_or_none,
)
from orchestrator.training.distributed import all_gather, balance_load, current_rank, world_size
from orchestrator.training.fsdp import FsdpModel
from orchestrator.training.line_search import dither_weights, move_weights
from orchestrator.training.optimizer import Optimizer, learning_rate
from orchestrator.training.output_head import logit_transform
from orchestrator.training.packing import Layout, micro_batches
from orchestrator.training.pass_size import PassSizer, memory_beside, pass_memory
from orchestrator.training.peak_memory import PeakMemory, peak_memory, reset_peak_memory
from orchestrator.training.spec import TrainerSpec
from orchestrator.training.whole_models import LocalModel, ReplicatedModel

log = logging.getLogger(__name__)

OPTIMIZER_FILE = "optimizer/state.safetensors"
UPDATE_PHASES = ("forward", "backward", "optimizer")
DUMMY_DATA = [Datum.from_segments([Segment([0], [0], [1], [0.0])])]


@dataclass(frozen=True)
class UpdateResult:
    loss: float
    grad_norm: float
    """The norm before clipping. If it is not finite, the update was skipped."""
    learning_rate: float
    stats: dict[str, float]
    """The loss function's statistics, summed over all micro-batches."""
    outputs: list[Output]
    """Each datum's logprobs under the weights from before the update."""
    seconds: dict[str, float]

    def metrics(self) -> Metrics:
        """Returns the values that go into `metrics.jsonl`."""
        return {
            "loss": finite_or_none(self.loss),
            "grad_norm": finite_or_none(self.grad_norm),
            "learning_rate": self.learning_rate,
            "skipped_updates": int(not math.isfinite(self.grad_norm)),
            **{name: finite_or_none(value) for name, value in self.stats.items()},
            **self.seconds,
        }


@dataclass
class _PassResults:
    """What the passes of an update computed, still on the device."""

    logprobs: list[Tensor] = field(default_factory=list)
    shares: list[Tensor] = field(default_factory=list)
    stats: list[tuple[str, Tensor]] = field(default_factory=list)

    def add(self, logprobs: Tensor, share: Tensor, stats: Mapping[str, Any]) -> None:
        self.logprobs.append(logprobs.detach())
        self.shares.append(share.detach())
        self.stats += [(name, _statistic(name, value)) for name, value in stats.items()]

    def read(self, norm: Tensor) -> tuple[float, float, list[tuple[str, float]], list[list[float]]]:
        """Returns the norm, the loss, the statistics and the logprobs, with one wait for a GPU."""
        scalars = [norm, *self.shares, *(value for _, value in self.stats)]
        values = download([*scalars, *self.logprobs])
        numbers = (value for (value,) in values[: len(scalars)])
        grad_norm, loss = next(numbers), sum(islice(numbers, len(self.shares)), 0.0)
        stats = [(name, value) for (name, _), value in zip(self.stats, numbers, strict=True)]
        return grad_norm, loss, stats, values[len(scalars) :]


class Worker:
    """Holds the models of one or more roles, or this rank's shards of them.

    With `seeds_steps` it seeds the global random generators at each new step, for a user's loss.
    Only ranks need that, because the training loop seeds the driver's.
    """

    def __init__(
        self, specs: Mapping[str, TrainerSpec], device: torch.device, seeds_steps: bool = False
    ) -> None:
        self.device = device
        self.optimizers: dict[str, Optimizer] = {}
        self._specs = specs
        self._models: dict[str, LocalModel | FsdpModel] = {}
        self._frozen_adapters: dict[str, dict[Tensor, Tensor]] = {}
        self._seeds_steps, self._seeded_step = seeds_steps, 0
        self._profile = ExitStack()

        trained = {role: spec for role, spec in specs.items() if not spec.frozen}
        for role, spec in trained.items():
            self._models[role] = self._load(spec)
        for role, spec in specs.items():
            if spec.frozen:
                self._models[role] = self._load_frozen(role, spec, trained)
        self._transforms = {role: self._check_model(role) for role in specs}
        self._forwards = {
            role: None if uses_fused_path(self.model(role)) else tree_forward(self.model(role))
            for role in specs
        }
        is_gpu = has_own_memory(device)
        memory = memory_beside(map(self.model, specs), device) if is_gpu else 0
        for role, spec in trained.items():
            self.optimizers[role] = Optimizer(trained_weights(self.model(role)), spec.training)
            if spec.training.gradient_checkpointing:
                enable_activation_checkpointing(self.model(role))
            if spec.model.train_vision:
                enable_tower_checkpointing(self.model(role))
        self._sizer = self._pass_sizer(list(trained or specs), memory) if is_gpu else None

    def model(self, role: str) -> Model:
        return self._models[role].model

    @torch.no_grad()
    def forward(self, role: str, data: Sequence[Datum], temperature: float) -> list[Output]:
        indices, budget = self._share(role, data)
        own = [data[index] for index in indices]
        with record_function("scoring"), self._using(role) as model:
            batches = self._micro_batches(role, own, budget)
            logprobs = download([_logprobs(model, layout, temperature) for layout, _ in batches])
        return _gather_outputs(indices, _outputs(own, logprobs))

    def update(
        self,
        role: str,
        data: Sequence[Datum],
        loss: Loss,
        step: int,
        totals: Totals,
        temperature: float,
    ) -> UpdateResult:
        spec, model = self._specs[role], self.model(role)
        stopwatch = EventStopwatch() if has_own_memory(self.device) else Stopwatch(self.device)
        if self._seeds_steps and step != self._seeded_step:
            seed_global_generators(*spec.seed_names, step)
            self._seeded_step = step

        indices, budget = self._share(role, data)
        own = [data[index] for index in indices]
        # The results stay on the device until the end, so that a GPU always has work queued.
        results, with_entropies = _PassResults(), getattr(loss, "needs_entropies", False)
        if with_entropies and spec.has_value_head:
            raise RunError(f"the loss needs entropies, but the {role} model has a value head")
        # FSDP reduces a gradient only within the pass that has gathered the weights.
        tower = TowerBackward(model) if spec.model.train_vision and not is_sharded(model) else None
        for layout, part in self._micro_batches(role, own, budget):
            with stopwatch.phase("forward"):
                computed = _logprobs(model, layout, temperature, with_entropies, tower)
                logprobs, entropies = computed if with_entropies else (computed, None)
                share, stats = _checked(loss(_collate(own[part], logprobs, entropies), totals))
            with stopwatch.phase("backward"):
                share.backward()
                if tower:
                    following = own[part.stop].images if part.stop else []
                    tower.finish(still_needed=following)
            results.add(logprobs, share, stats)
        with stopwatch.phase("optimizer"):
            norm = self.optimizers[role].update(step)
        grad_norm, own_loss, own_stats, own_logprobs = results.read(norm)
        if not math.isfinite(grad_norm):
            self.optimizers[role].note_skipped()

        total_loss, total_stats = 0.0, defaultdict[str, float](float)
        for rank_loss, rank_stats in all_gather((own_loss, own_stats)):
            total_loss += rank_loss
            for name, value in rank_stats:
                total_stats[name] += value
        return UpdateResult(
            loss=total_loss,
            grad_norm=grad_norm,
            learning_rate=learning_rate(spec.training, step),
            stats=dict(total_stats),
            outputs=_gather_outputs(indices, _outputs(own, own_logprobs)),
            seconds=stopwatch.phases(*UPDATE_PHASES),
        )

    def update_count(self, role: str) -> int:
        return self.optimizers[role].updates

    def move_weights(self, role: str, rate: float) -> None:
        move_weights(self.optimizers[role], self._specs[role].training, rate)

    def dither_weights(self, role: str) -> None:
        if (dtype := choose_dtype(self._specs[role].model, self.device)) != torch.float32:
            dither_weights(self.optimizers[role], dtype)

    def reset_peak_memory(self, role: str) -> None:
        reset_peak_memory(self.device)

    def peak_memory(self, role: str) -> list[PeakMemory]:
        return all_gather(peak_memory(self.device))

    def trained_parameters(self, role: str) -> int:
        return sum(each.numel() for each in trained_weights(self.model(role)).values())

    def save(self, role: str, folder: Path) -> None:
        self._models[role].save(folder, merge=False)
        self._models[role].save_optimizer(self.optimizers[role], folder / OPTIMIZER_FILE)

    def load(self, role: str, folder: Path) -> None:
        self._models[role].restore(folder)
        self.optimizers[role].load(folder / OPTIMIZER_FILE, trained_names(self.model(role)))

    def save_weights(self, role: str, folder: Path, merge: bool) -> None:
        with self._using(role):
            self._models[role].save(folder, merge)

    def empty_cache(self) -> None:
        empty_cache()

    def start_profile(self, step: int, folder: Path) -> None:
        if current_rank() == 0:
            self._profile.enter_context(profiled(step, folder, self.device))

    def finish_profile(self) -> None:
        self._profile.close()

    @torch.no_grad()
    def _check_model(self, role: str) -> LogitTransform | None:
        """Runs the checks that decide how the model is computed, and returns its transform."""
        model = self.model(role)
        if not uses_fused_path(model):
            if (transform := logit_transform(model)) is None:
                log.info("the %s's output head is unusual, so a pass holds all its logits", role)
            return transform
        if device_kind(self.device) == "gpu":  # the first pass checks the attention kernel
            ((layout, _),) = micro_batches(DUMMY_DATA, model, budget=None)
            _logprobs(model, layout, temperature=1.0)
        return LogitTransform()

    def _pass_sizer(self, roles: list[str], memory: int) -> PassSizer:
        """`memory` is what the weights leave of the GPU."""
        memory -= sum(optimizer.peak_bytes for optimizer in self.optimizers.values())
        memory -= max(each.update_bytes for each in self._models.values())
        models = [
            pass_memory(
                self.model(role),
                self._specs[role],
                has_linear_head=self._transforms[role] is not None,
                takes_trees=uses_fused_path(self.model(role)) or self._forwards[role] is not None,
            )
            for role in roles
        ]
        sizer = PassSizer(models, spare_bytes=min(all_gather(memory)))
        if not self._specs[roles[0]].training.micro_batch_tokens:
            log.info("a pass of the %s takes up to %s tokens", roles[0], f"{sizer.tokens(0):,}")
        return sizer

    def _share(self, role: str, data: Sequence[Datum]) -> tuple[list[int], int | None]:
        """Returns the indices of this rank's data, and the most tokens in a pass."""
        longest = max(len(s.prompt) + len(s.response) for datum in data for s in datum.segments)
        _check_length(role, self.model(role), longest)
        budget = self._specs[role].training.micro_batch_tokens
        if self._sizer and not budget:
            budget = self._sizer.tokens(longest)
        return balance_load(data, world_size())[current_rank()], budget

    def _load(self, spec: TrainerSpec) -> LocalModel | FsdpModel:
        if world_size() == 1:
            return LocalModel(spec.load(self.device))
        if (spec.model.lora or spec.frozen) and not spec.full_sharding:
            return ReplicatedModel(spec, self.device)
        return FsdpModel(spec, self.device)

    def _load_frozen(
        self, role: str, spec: TrainerSpec, trained: Mapping[str, TrainerSpec]
    ) -> LocalModel | FsdpModel:
        """If a trained model starts from the same weights, as the policy does for its reference,
        this one is copied from it. With LoRA only the adapter needs copying."""
        unfrozen = replace(spec, frozen=False)
        original = next((self._models[r] for r in trained if trained[r] == unfrozen), None)
        if original and isinstance(original.model, PeftModel):
            weights = trained_weights(original.model).values()
            self._frozen_adapters[role] = {each: each.detach().clone() for each in weights}
            return original
        if isinstance(original, LocalModel):
            return LocalModel(copy.deepcopy(original.model).requires_grad_(False))
        return FsdpModel(spec, self.device, original) if original else self._load(spec)

    @contextmanager
    def _using(self, role: str) -> Iterator[Model]:
        """Swaps in the role's frozen adapter, if it has one, for the duration of the block."""
        adapter = self._frozen_adapters.get(role, {})
        _swap_values(adapter)
        try:
            yield self.model(role)
        finally:
            _swap_values(adapter)

    def _micro_batches(
        self, role: str, data: Sequence[Datum], budget: int | None
    ) -> Iterator[tuple[Layout, slice]]:
        """Yields this rank's micro-batches. Where FSDP needs it in more passes than it has data
        for, it runs dummy passes, which add nothing to the gradient."""
        model, transform = self.model(role), self._transforms[role]
        own = list(micro_batches(data, model, budget, transform, self._forwards[role]))
        for number in self._models[role].passes(len(own)):
            if number < len(own):
                yield own[number]
                continue
            ((layout, _),) = micro_batches(
                DUMMY_DATA, model, budget, transform, self._forwards[role]
            )
            logprob = _logprobs(model, layout, temperature=1.0)
            if logprob.requires_grad:
                logprob.backward(torch.zeros_like(logprob))


def _check_length(role: str, model: Model, tokens: int) -> None:
    """Beyond its context, a model's logprobs are meaningless, or a GPU kernel fails."""
    context = context_of(text_config(model))
    if context and tokens - 1 > context:  # the last token is only predicted
        raise InputError(
            f"a sequence has {tokens:,} tokens, and the {role} model's context has {context:,}"
        )


def _logprobs(
    model: Model,
    layout: Layout,
    temperature: float,
    with_entropies: bool = False,
    tower: TowerBackward | None = None,
) -> Tensor:
    """Runs one forward pass, and returns the logprobs of all its data, one after another."""
    beat()
    encode = tower.encode if tower else None
    run = partial(layout.logprobs, model, temperature, with_entropies, encode)
    return with_full_weights(model, run)


def _outputs(data: Sequence[Datum], passes: list[list[float]]) -> list[Output]:
    logprobs = chain.from_iterable(passes)
    return [Output(list(islice(logprobs, datum.token_count))) for datum in data]


def _checked(result: object) -> tuple[Tensor, dict[str, Any]]:
    """The loss may be the user's, so a wrong return value gets an explanation."""
    match result:
        case (Tensor() as share, dict() as stats) if share.numel() == 1:
            return share, stats
    raise RunError("a loss must return a scalar tensor and a dict of statistics, as in `loss, {}`")


def _statistic(name: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(float(value), dtype=torch.float64)
    if value.numel() != 1:
        raise RunError(f"a loss's statistic `{name}` must be one number, not {value.numel():,}")
    return value.detach().clone()  # the loss may go on changing it


def _collate(data: Sequence[Datum], logprobs: Tensor, entropies: Tensor | None) -> MicroBatch:
    """Everything but the logprobs is laid out on the host, so a GPU gets a few large copies."""
    counts, device = [datum.token_count for datum in data], logprobs.device

    def stack(values: list[FieldValue]) -> Tensor:
        rows = [torch.as_tensor(value, dtype=torch.float32) for value in values]
        if not any(row.ndim for row in rows):
            return torch.stack(rows)[:, None]
        rows = [row.expand(count) for row, count in zip(rows, counts, strict=True)]
        return pad_sequence(rows, batch_first=True)

    mask = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    places = upload(mask.flatten().nonzero()[:, 0], device)

    def padded(values: Tensor) -> Tensor:
        return values.new_zeros(mask.numel()).index_copy(0, places, values).view(mask.shape)

    return MicroBatch(
        logprobs=padded(logprobs),
        entropies=None if entropies is None else padded(entropies),
        mask=upload(mask, device),
        fields={
            name: upload(stack([datum.fields[name] for datum in data]), device)
            for name in data[0].fields
        },
    )


def _gather_outputs(indices: list[int], outputs: list[Output]) -> list[Output]:
    """Collects the outputs of all ranks, in the order of the data."""
    by_index: dict[int, Output] = {}
    for own in all_gather(dict(zip(indices, outputs, strict=True))):
        by_index |= own
    return [by_index[index] for index in range(len(by_index))]


@torch.no_grad()
def _swap_values(pairs: Mapping[Tensor, Tensor]) -> None:
    """Copies rather than rebinds, because FSDP keeps using a parameter's original storage."""
    for parameter, other in pairs.items():
        before = parameter.clone()
        parameter.copy_(other)
        other.copy_(before)
