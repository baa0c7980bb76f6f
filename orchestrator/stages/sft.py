"""The `sft` stage: supervised fine-tuning on the assistant's replies.

A method that differs from it only in its data or its loss can subclass `SftStage`, and override
`encode` or `loss`. It then inherits the keys, the validation split and the checks of the rows.
"""

import logging
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from orchestrator.config.checks import Access, CheckContext, Purpose, requires
from orchestrator.config.issues import Issue
from orchestrator.config.section import DataSource
from orchestrator.config.settings import Settings
from orchestrator.config.traits import Trait
from orchestrator.data.sft import MAX_DEMONSTRATIONS, SFT_ROWS
from orchestrator.errors import InputError
from orchestrator.heartbeat import beat
from orchestrator.records import Task
from orchestrator.seeding import derive_seed
from orchestrator.stages.base import StepOutput, TrainingContext, TrainingMethod
from orchestrator.stages.rows import RowStage, check_tokens
from orchestrator.training.datum import Datum, Loss
from orchestrator.wording import counted

if TYPE_CHECKING:
    from orchestrator.planning.plan import Job
    from orchestrator.rollout.chat_templates import Renderer
    from orchestrator.stages.resources import Resources

log = logging.getLogger(__name__)


class SftStage(RowStage):
    """Supervised fine-tuning on the assistant's replies in chat rows."""

    kind: Literal["sft"]
    data: DataSource | None = None
    """Conversations, as `messages`, ShareGPT, Alpaca, or prompt and completion. A launch needs
    either this or `demonstrations`."""
    demonstrations: Annotated[int, Field(ge=1, le=MAX_DEMONSTRATIONS)] | None = None
    """In place of `data`: how many games the solver of `wordle` or `sokoban` plays to make rows."""
    validation_rows: Annotated[NonNegativeInt | None, Trait.FIXED_ONCE_BEGUN] = None
    """How many prompts to hold out, up to half; 0 trains on all. Default: about 5%, up to 200."""
    max_tokens: PositiveInt | None = None
    """Preflight refuses a row with more tokens than this. Default: the model's context."""

    row_kind = SFT_ROWS

    @property
    def demonstration_count(self) -> int | None:
        return self.demonstrations

    def method_name(self, settings: Settings) -> str:
        return "supervised fine-tuning" if type(self) is SftStage else self.label

    def check(self, context: CheckContext) -> Iterator[Issue]:
        if self.demonstrations is not None and self.data is not None:
            message = "has no effect when `data` is set; remove one of them"
            yield context.error(".demonstrations", message, ".data")
        yield from super().check(context)
        for key in ("map", "images"):
            if getattr(self, key) and self.demonstrations and not self.validation_data:
                message = "has no effect on `demonstrations`; remove it"
                yield context.error(f".{key}", message, ".demonstrations")
        has_solver = any(each.has_solver for each in context.settings.environment)
        if self.demonstrations and not has_solver and context.purpose is not Purpose.READ:
            message = "needs an environment with a solver, `wordle` or `sokoban`; or set `data`"
            yield context.error(".demonstrations", message, "environment")

    def encode(self, row: Task, renderer: "Renderer") -> Datum:
        """Turns a row into what the loss sees. Preflight calls this on every row, and reports
        each `InputError` that it raises."""
        from orchestrator.rollout.demonstrations import encode_demonstration

        return Datum.from_segments(encode_demonstration(renderer, row).segments)

    def loss(self) -> Loss:
        """Returns the training loss. The validation loss is always the cross-entropy."""
        from orchestrator.algorithms.losses import cross_entropy

        return cross_entropy

    @requires(Access.TOKENIZER)
    def check_rows(
        self, context: CheckContext, job: "Job", resources: "Resources"
    ) -> Iterator[Issue]:
        if not context.trains:
            return
        data = self.dataset(resources)
        validation_key = ".validation_data" if self.validation_data else ".data"
        for key, rows in ((".data", data.train), (validation_key, data.validation)):
            for row in rows:
                beat()
                try:
                    datum = self.encode(row, resources.renderer)
                    check_tokens(datum, row, resources, self.max_tokens)
                except InputError as error:
                    yield context.error(key, str(error))
        count = counted(len(data.train), "row")
        log.info("%s: %s to train on, %d to validate on", job.name, count, len(data.validation))

    def build(self, context: TrainingContext) -> "SftMethod":
        return SftMethod(self, context)


class SftMethod(TrainingMethod[list[Datum]]):
    def __init__(self, stage: SftStage, context: TrainingContext) -> None:
        self._stage, self._policy, self._resources = stage, context.policy, context.resources
        self._dataset, self._loss = stage.dataset(context.resources), stage.loss()
        self._seed = derive_seed(context.settings.seed, context.job.name)

    async def batch(self, step: int) -> list[Datum]:
        self._resources.progress.begin_activity("training")
        return self._encode(self._dataset.batch(step, self._seed))

    async def update(self, batch: list[Datum], step: int) -> StepOutput:
        result = await self._policy.update(batch, self._loss, step)
        tokens = sum(datum.token_count for datum in batch)
        return StepOutput(result.metrics() | {"rows": len(batch), "completion_tokens": tokens})

    async def validation_loss(self) -> float | None:
        from orchestrator.algorithms.supervised import validation_loss

        self._resources.progress.begin_activity("validating")
        return await validation_loss(self._policy, self._encode(self._dataset.validation))

    def _encode(self, rows: Iterable[Task]) -> list[Datum]:
        return [self._stage.encode(row, self._resources.renderer) for row in rows]
