"""The base classes of the stages that train on preference pairs."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.figures import Curve, Figure
from orchestrator.config.issues import Issue
from orchestrator.config.section import DataSource, RowFile
from orchestrator.config.stages import RowBatch
from orchestrator.config.traits import Trait
from orchestrator.data.preferences import PAIR_ROWS, pair_fingerprint, read_pair
from orchestrator.data.row_dataset import MAX_SHOWN_LEFT_OUT, RowDataset
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.records import Message, Task
from orchestrator.seeding import derive_seed
from orchestrator.stages.base import (
    HeldOutRow,
    StepOutput,
    TrainingContext,
    TrainingMethod,
    Validation,
)
from orchestrator.stages.rows import RowStage, TooLongError, check_tokens
from orchestrator.training.datum import Datum, finite_or_none
from orchestrator.wording import counted

if TYPE_CHECKING:
    from orchestrator.planning.plan import Job
    from orchestrator.rollout.chat_templates import Renderer
    from orchestrator.stages.resources import Resources
    from orchestrator.training.worker import UpdateResult

log = logging.getLogger(__name__)

VALIDATION_BATCH_PAIRS = 128
ACCURACY = "The share of pairs whose chosen reply has the higher reward. A tie counts as a half."
MARGIN = "The chosen reply's reward minus the rejected one's."
BASELINES = (
    ("longer_accuracy", "always preferring the longer reply"),
    ("shorter_accuracy", "always preferring the shorter reply"),
    ("reference_accuracy", "the reference model's own logprobs"),
)


class PairStage(RowStage):
    """A stage whose rows each have a prompt, a chosen reply and a rejected one."""

    data: DataSource | None = None
    """Preference pairs, with `chosen`, `rejected` and usually `prompt`. A launch needs it."""
    validation_rows: Annotated[NonNegativeInt | None, Trait.FIXED_ONCE_BEGUN] = None
    """How many prompts to hold out, up to half; 0 trains on all. Default: about 10%, up to 500."""
    batch_size: Annotated[PositiveInt, Trait.FIXED_ONCE_BEGUN] = 8
    """Pairs in one optimizer step, over all devices."""
    max_tokens: Annotated[PositiveInt | None, Trait.FIXED_ONCE_BEGUN] = None
    """A pair is left out, with a warning, if its prompt and either reply have more tokens than
    this. Default: the model's context."""
    apply_chat_template: bool = True
    """Whether a prompt and replies that are text become messages in the chat template. `false`
    joins them as they are, as TRL does. Rows of messages always go through the template."""

    row_kind = PAIR_ROWS
    row_file = RowFile.PAIRS
    row_noun = "pair"
    curves: ClassVar[tuple[Curve, ...]] = (
        Curve("accuracy", "Accuracy", ACCURACY, is_share=True, in_progress=True),
        Curve("margin", "Margin", MARGIN, in_progress=True),
    )
    figures: ClassVar[tuple[Figure, ...]] = (
        Figure("accuracy", "Accuracy", ACCURACY, is_goal=True, baselines=BASELINES),
        # Training widens the margin of whatever it ranks correctly, so that is no goal.
        Figure("margin", "Margin", MARGIN, depends_on_loss=True),
    )

    def row_batch(self) -> RowBatch:
        return RowBatch(self.batch_size, self.max_tokens, sequences=2)

    def encode(self, row: Task, renderer: "Renderer") -> tuple[Datum, Datum]:
        """Turns a row into what the loss sees of its chosen reply and of its rejected one.
        Preflight calls this on every row, and reports each `InputError` that it raises."""
        from orchestrator.rollout.preferences import encode_pair

        chosen, rejected = encode_pair(renderer, row, self.apply_chat_template)
        return Datum.from_segments(chosen), Datum.from_segments(rejected)

    def encoder(self, resources: "Resources") -> Callable[[Task], tuple[Datum, Datum]]:
        """Override this in place of `encode`, if a row's data depend on more than the renderer."""
        return partial(self.encode, renderer=resources.renderer)

    def dataset(self, resources: "Resources") -> RowDataset:
        return super().dataset(resources).usable(partial(self._fitting, resources))

    def _fitting(self, resources: "Resources", rows: Sequence[Task]) -> Iterator[int]:
        """A pair is never cut short, since what was cut off may be why one reply was chosen."""
        errors, too_long, encode = [], [], self.encoder(resources)
        for position, row in enumerate(rows):
            beat()
            try:
                for datum in encode(row):
                    check_tokens(datum, row, resources, self.max_tokens)
            except TooLongError as error:
                too_long.append(str(error))
            except InputError as error:
                errors.append(str(error))
                if len(errors) == MAX_SHOWN_LEFT_OUT:
                    break
            else:
                yield position
        if errors:
            raise InputError("\n".join(errors))
        share = f"{len(too_long):,} of {counted(len(rows), 'pair')}"
        if 2 * len(too_long) > len(rows):
            raise InputError(f"{too_long[0]}; {share} are too long, and at most half are left out")
        if too_long:
            log.warning("left out %s for their length, such as %s", share, too_long[0])

    @requires(Access.TOKENIZER)
    def check_rows(
        self, context: CheckContext, job: "Job", resources: "Resources"
    ) -> Iterator[Issue]:
        if not context.trains:
            return
        data = self.dataset(resources)
        count = counted(len(data.train), "pair")
        log.info("%s: %s to train on, %d to validate on", job.name, count, len(data.validation))
        if not data.validation and self.validation_rows != 0:
            message = (
                "has too few prompts to hold any out, so the stage's gain is not measured; add "
                "rows, or set `validation_rows` or `validation_data`"
            )
            yield context.warning(".data", message)


class PairMethod(TrainingMethod[list[Datum]]):
    """Its data are pairs: a chosen reply and then the rejected one, which form a unit."""

    def __init__(self, stage: PairStage, context: TrainingContext) -> None:
        self._encoder, self._resources = stage.encoder(context.resources), context.resources
        self._dataset = stage.dataset(context.resources)
        self._seed = derive_seed(context.settings.seed, context.job.name)

    @abstractmethod
    async def train(self, data: list[Datum], step: int) -> "UpdateResult":
        """Makes one update. The statistics of its loss should have `accuracy` and `margin`."""

    @abstractmethod
    async def measure(self, data: list[Datum]) -> list[dict[str, float]]:
        """Returns each pair's `loss` and `margin`, and any other figures of the stage."""

    async def batch(self, step: int) -> list[Datum]:
        self._resources.progress.begin_activity("training")
        return self._encode(self._dataset.batch(step, self._seed))

    async def update(self, batch: list[Datum], step: int) -> StepOutput:
        result = await self.train(batch, step)
        counts = {"rows": len(batch) // 2, "completion_tokens": sum(d.token_count for d in batch)}
        return StepOutput(result.metrics() | counts)

    async def validate(self, step: int) -> Validation:
        self._resources.progress.begin_activity("validating")
        rows, overlap = self._dataset.validation, self._dataset.validation_overlap()
        measured: list[dict[str, float]] = []
        for start in range(0, len(rows), VALIDATION_BATCH_PAIRS):
            measured += await self.measure(self._encode(rows[start:][:VALIDATION_BATCH_PAIRS]))
        held_out = [
            HeldOutRow(f"{pair_fingerprint(row).key:016x}", _figures(row, own), n in overlap)
            for n, (row, own) in enumerate(zip(rows, measured, strict=True))
        ]
        loss = fmean(own["loss"] for own in measured) if measured else None
        return Validation(finite_or_none(loss), held_out)

    def _encode(self, rows: Iterable[Task]) -> list[Datum]:
        return [
            replace(datum, unit=unit)
            for unit, row in enumerate(rows)
            for datum in self._encoder(row)
        ]


def _figures(row: Task, measured: dict[str, float]) -> dict[str, float]:
    pair = read_pair(row)
    longer = _preference(_length(pair.chosen) - _length(pair.rejected))
    return {
        "accuracy": _preference(measured["margin"]),
        **measured,
        "longer_accuracy": longer,
        "shorter_accuracy": 1 - longer,
    }


def _preference(margin: float) -> float:
    """A tie is as good as a coin, and a margin that is not a number is wrong."""
    return 1.0 if margin > 0 else 0.5 if margin == 0 else 0.0


def _length(reply: list[Message]) -> int:
    own = (message for message in reply if message["role"] == "assistant")
    parts = ("content", "reasoning_content", "tool_calls")
    return sum(len(str(message.get(part, ""))) for message in own for part in parts)
