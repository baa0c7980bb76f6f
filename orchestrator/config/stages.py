from typing import Literal

from pydantic import PositiveInt

from orchestrator.config.data import DataSource
from orchestrator.config.section import Fraction, Section


class SftStage(Section):
    """Supervised fine-tuning on chat rows, with the settings of `[model]` and `[training]`."""

    kind: Literal["sft"]
    data: DataSource | None = None
    """Rows of `messages`. A launch needs it."""
    validation_data: DataSource | None = None
    """Rows for the validation loss, which is measured every `evaluation.every` steps."""
    epochs: PositiveInt | None = None
    """Passes over the data. Left out: `training.steps` batches."""
    batch_size: PositiveInt = 8
    """Rows in an optimiser step, over all devices."""
    max_tokens: PositiveInt = 2048
    """The longest row."""
    warmup_ratio: Fraction | None = None
    """The share of the steps that warm up. Left out: `training.warmup_steps`."""
