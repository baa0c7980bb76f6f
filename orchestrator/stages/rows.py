"""The base class of the stages that train on rows of their own, and not on rollouts."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import NonNegativeInt, PositiveInt

from orchestrator.config.checks import CheckContext
from orchestrator.config.issues import Issue
from orchestrator.config.section import DataSource, Fraction, ImageColumns, ImagesKey, ImportPath
from orchestrator.config.settings import Settings
from orchestrator.config.stages import RowBatch, describe_length
from orchestrator.config.training import TrainingConfig, whole_steps
from orchestrator.config.traits import Trait
from orchestrator.data.row_dataset import RowDataset, RowKind
from orchestrator.errors import InputError
from orchestrator.records import Task
from orchestrator.stages.base import TrainingStage
from orchestrator.training.datum import Datum
from orchestrator.wording import counted

if TYPE_CHECKING:
    from orchestrator.stages.resources import Resources

MESSAGE_COLUMNS = (
    *("messages", "conversations", "prompt", "question", "input", "completion", "response"),
    *("chosen", "rejected", "chosen_messages", "rejected_messages"),
)


class RowStage(TrainingStage):
    """The keys, the schedule and the checks that such stages share. A subclass declares again the
    keys that it needs to describe in its own terms."""

    data: DataSource | None = None
    map: ImportPath | None = None
    """A function, as `./file.py:name`, that takes each row of `data` and `validation_data`, and
    returns columns to add or replace, or None to drop the row."""
    images: ImagesKey = None
    """The column with a row's images, as a path, bytes or a list of them, or false for none.
    Default: `images` or `image`, if that holds images."""
    validation_data: DataSource | None = None
    """Rows to validate on. Default: rows held out of `data`."""
    validation_rows: Annotated[NonNegativeInt | None, Trait.FIXED_ONCE_BEGUN] = None
    epochs: Annotated[PositiveInt | None, Trait.LENGTH] = None
    """Passes over the data, which is shuffled for each. Default: the stage runs for
    `training.steps` or `training.epochs`."""
    batch_size: Annotated[PositiveInt, Trait.FIXED_ONCE_BEGUN] = 8
    """Rows in one optimizer step, over all devices."""
    max_tokens: PositiveInt | None = None
    warmup_ratio: Fraction | None = None
    """The share of the steps over which the learning rate warms up. Default:
    the warm-up of `[training]` applies."""

    row_kind: ClassVar[RowKind]
    row_noun: ClassVar[str] = "row"
    unused_sections = ("algorithm",)
    counts_epochs = True

    @property
    def image_columns(self) -> ImageColumns:
        return ImageColumns.of(self.images, MESSAGE_COLUMNS)._replace(are_answered=True)

    @property
    def demonstration_count(self) -> int | None:
        """How many rows an environment's solver makes, in place of `data`."""
        return None

    @property
    def validation_set(self) -> tuple[object, ...] | None:
        mapped = (self.map,) if self.map else ()
        if self.validation_data:
            return self.validation_data, *mapped
        if self.validation_rows == 0:
            return None
        return self.data, self.demonstration_count, self.validation_rows, *mapped

    def dataset(self, resources: "Resources") -> RowDataset:
        return resources.row_dataset(self)

    def row_batch(self) -> RowBatch:
        return RowBatch(self.batch_size, self.max_tokens)

    def count_steps(self, settings: Settings, rows: Mapping[str, int]) -> int | None:
        if not (epochs := self.epochs or settings.training.epochs):
            return settings.training.steps
        count = rows.get("data")
        return count and whole_steps(epochs * -(-count // self.batch_size))

    def describe(self, settings: Settings, weights: str) -> str:
        length = (
            counted(self.epochs, "epoch") if self.epochs else describe_length(settings.training)
        )
        return f"{length} on {weights}, {counted(self.batch_size, self.row_noun)} a step"

    def check(self, context: CheckContext) -> Iterator[Issue]:
        training = context.stage.overrides.get("training") or ()
        conflicts = (
            ("validation_rows", self.validation_rows is not None, "validation_data"),
            ("training.steps", "steps" in training, "epochs"),
            ("training.epochs", "epochs" in training, "epochs"),
            ("training.warmup_steps", "warmup_steps" in training, "warmup_ratio"),
            ("training.warmup_ratio", "warmup_ratio" in training, "warmup_ratio"),
        )
        for name, is_set, other in conflicts:
            if is_set and getattr(self, other) is not None:
                message = f"has no effect when `{other}` is set; remove one of them"
                yield context.error(f".{name}", message, f".{other}")
        if not self.epochs and self.warmup_ratio is None:
            yield from self._check_warmup(context)
        if self.data and self.validation_data == self.data:
            message = "is the same as `data`; remove it, and some rows are held out instead"
            yield context.warning(".validation_data", message, ".data")
        if not self.data and not self.demonstration_count:
            message = (
                f"a launch needs it; set it, or pass --set stages.{context.stage.number}.data=FILE"
            )
            yield context.warning(".data", message, blocks_launch=True)

    def schedule(self, resources: "Resources") -> TrainingConfig:
        training, data = resources.settings.training, self.dataset(resources)
        if self.warmup_ratio is not None:
            training = training.model_copy(update={"warmup_ratio": self.warmup_ratio})
        epochs = self.epochs or training.epochs
        steps = whole_steps(epochs * data.steps_per_epoch) if epochs else training.steps
        return training.scheduled(steps)


class TooLongError(InputError):
    """A row has more tokens than the stage or the model allows."""


def check_tokens(
    datum: Datum, row: Task, resources: "Resources", max_tokens: int | None = None
) -> None:
    """Raises `InputError` if the row's datum is too long, or has a token that the model lacks."""
    limit = min(max_tokens or math.inf, resources.context_length)
    for segment in datum.segments:
        parts = segment.prompt, segment.response
        ids = [token for part in parts for token in part.token_ids]
        if max(ids) >= resources.vocabulary_size:
            problem = f"the tokenizer gives id {max(ids)}, which the model lacks; "
            problem += "list its token in model.added_tokens"
            raise InputError(f"{row.origin}: {problem}")
        if len(ids) > limit:
            what = "the stage's max_tokens" if limit == max_tokens else "the model's context"
            problem = f"the row has {len(ids)} tokens, more than {what} ({limit})"
            if seen := sum(span.stop - span.start for part in parts for span in part.images):
                problem += f"; its images take {seen}, which model.max_pixels can lower"
            raise TooLongError(f"{row.origin}: {problem}")
