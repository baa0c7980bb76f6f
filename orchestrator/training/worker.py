"""The forward and backward passes behind a `Trainer`.

Every rank gets the same call with all of the data, computes its own share, and gathers the
results. A single process is simply a world of one rank.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.profiler import record_function

from orchestrator.errors import RunError
from orchestrator.heartbeat import beat
from orchestrator.models.device import seed_global_generators
from orchestrator.models.loading import (
    Model,
    merge_adapter,
    restore_weights,
    save_model,
    trained_weights,
)
from orchestrator.models.profiling import Stopwatch, profiled
from orchestrator.models.sharded_weights import with_full_weights
from orchestrator.records import Segment
from orchestrator.training.activation_checkpointing import enable_activation_checkpointing
from orchestrator.training.datum import Datum, FieldValue, Loss, Metrics, MicroBatch, Output, Totals
from orchestrator.training.distributed import all_gather, balance_load, current_rank, world_size
from orchestrator.training.fsdp import FsdpModel
from orchestrator.training.optimizer import Optimizer, finite_or_none, learning_rate
from orchestrator.training.packing import Layout, micro_batches
from orchestrator.training.spec import TrainerSpec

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


class LocalModel:
    """A model that one process holds whole. It writes the same files as an `FsdpModel`."""

    def __init__(self, model: Model) -> None:
        self.model = model

    def save(self, folder: Path, merge: bool) -> None:
        save_model(merge_adapter(self.model) if merge else self.model, folder)

    def save_optimizer(self, optimizer: Optimizer, file: Path) -> None:
        optimizer.save(file)

    def restore(self, checkpoint: Path) -> None:
        restore_weights(self.model, checkpoint)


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
        for role, spec in trained.items():
            self.optimizers[role] = Optimizer(trained_weights(self.model(role)), spec.training)
            if spec.training.gradient_checkpointing:
                enable_activation_checkpointing(self.model(role))

    def model(self, role: str) -> Model:
        return self._models[role].model

    @torch.no_grad()
    def forward(self, role: str, data: Sequence[Datum], temperature: float) -> list[Output]:
        indices = balance_load(data, world_size())[current_rank()]
        own, outputs = [data[index] for index in indices], []
        with record_function("scoring"), self._using(role) as model:
            for layout, part in self._micro_batches(role, own):
                logprobs = _logprobs(model, layout, own[part], temperature)
                outputs += [Output(row.tolist()) for row in logprobs]
        return _gather_outputs(indices, outputs)

    def update(
        self,
        role: str,
        data: Sequence[Datum],
        loss: Loss,
        step: int,
        totals: Totals,
        temperature: float,
    ) -> UpdateResult:
        spec, model, stopwatch = self._specs[role], self.model(role), Stopwatch(self.device)
        if self._seeds_steps and step != self._seeded_step:
            seed_global_generators(*spec.seed_names, step)
            self._seeded_step = step

        indices = balance_load(data, world_size())[current_rank()]
        own, outputs = [data[index] for index in indices], []
        own_loss, own_stats = 0.0, []
        for layout, part in self._micro_batches(role, own):
            with stopwatch.phase("forward"):
                logprobs = _logprobs(model, layout, own[part], temperature)
                share, stats = _checked(loss(_collate(own[part], logprobs), totals))
            with stopwatch.phase("backward"):
                share.backward()
            own_loss += share.item()
            own_stats += [(name, float(value)) for name, value in stats.items()]
            outputs += [Output(row.tolist()) for row in logprobs]
        with stopwatch.phase("optimizer"):
            grad_norm = float(self.optimizers[role].update(step))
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
            outputs=_gather_outputs(indices, outputs),
            seconds=stopwatch.phases(*UPDATE_PHASES),
        )

    def update_count(self, role: str) -> int:
        return self.optimizers[role].updates

    def trained_parameters(self, role: str) -> int:
        return sum(each.numel() for each in trained_weights(self.model(role)).values())

    def save(self, role: str, folder: Path) -> None:
        self._models[role].save(folder, merge=False)
        self._models[role].save_optimizer(self.optimizers[role], folder / OPTIMIZER_FILE)

    def load(self, role: str, folder: Path) -> None:
        self._models[role].restore(folder)
        self.optimizers[role].load(folder / OPTIMIZER_FILE)

    def save_weights(self, role: str, folder: Path, merge: bool) -> None:
        with self._using(role):
            self._models[role].save(folder, merge)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def start_profile(self, step: int, folder: Path) -> None:
        if current_rank() == 0:
            self._profile.enter_context(profiled(step, folder, self.device))

    def finish_profile(self) -> None:
        self._profile.close()

    def _load(self, spec: TrainerSpec) -> LocalModel | FsdpModel:
        if world_size() > 1:
            return FsdpModel(spec, self.device)
        return LocalModel(spec.load(self.device))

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
        return self._load(spec)

    @contextmanager
    def _using(self, role: str) -> Iterator[Model]:
        """Swaps in the role's frozen adapter, if it has one, for the duration of the block."""
        adapter = self._frozen_adapters.get(role, {})
        _swap_values(adapter)
        try:
            yield self.model(role)
        finally:
            _swap_values(adapter)

    def _micro_batches(self, role: str, data: Sequence[Datum]) -> Iterator[tuple[Layout, slice]]:
        """Yields this rank's micro-batches. FSDP needs every rank in every pass, so a rank that
        has run out of data runs dummy passes, which add nothing to the gradient."""
        model, budget = self.model(role), self._specs[role].training.micro_batch_tokens
        own = micro_batches(data, model, budget)
        while any(all_gather((batch := next(own, None)) is not None)):
            if batch:
                yield batch
                continue
            ((layout, _),) = micro_batches(DUMMY_DATA, model, budget)
            (logprob,) = _logprobs(model, layout, DUMMY_DATA, temperature=1.0)
            if logprob.requires_grad:
                logprob.backward(torch.zeros_like(logprob))


def _logprobs(
    model: Model, layout: Layout, data: Sequence[Datum], temperature: float
) -> list[Tensor]:
    """Runs one forward pass, and returns a tensor for each datum."""
    beat()
    logprobs = with_full_weights(model, lambda: layout.logprobs(model, temperature))
    return list(logprobs.split([datum.token_count for datum in data]))


def _checked(result: object) -> tuple[Tensor, dict[str, Any]]:
    """The loss may be the user's, so a wrong return value gets an explanation."""
    match result:
        case (Tensor() as share, dict() as stats) if share.numel() == 1:
            return share, stats
    raise RunError("a loss must return a scalar tensor and a dict of statistics, as in `loss, {}`")


def _collate(data: Sequence[Datum], logprobs: list[Tensor]) -> MicroBatch:
    def stack(values: list[FieldValue]) -> Tensor:
        rows = [torch.as_tensor(value, dtype=torch.float32) for value in values]
        if not any(row.ndim for row in rows):
            return torch.stack(rows)[:, None]
        rows = [row.expand(len(own)) for row, own in zip(rows, logprobs, strict=True)]
        return pad_sequence(rows, batch_first=True)

    masks = [torch.ones_like(row, dtype=torch.bool) for row in logprobs]
    return MicroBatch(
        logprobs=pad_sequence(logprobs, batch_first=True),
        mask=pad_sequence(masks, batch_first=True),
        fields={
            name: stack([datum.fields[name] for datum in data]).to(logprobs[0].device)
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
