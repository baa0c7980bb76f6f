from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.compute import ComputeConfig, TopologyConfig
from orchestrator.config.environment import Environments
from orchestrator.config.evaluation import EvaluationConfig
from orchestrator.config.model import ModelConfig
from orchestrator.config.rollout import RolloutConfig
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.config.section import DataSource, Fraction, Name, Section
from orchestrator.config.training import TrainingConfig

USUAL_VALIDATION_SHARE = 20
MAX_USUAL_VALIDATION_ROWS = 200
MAX_DEMONSTRATIONS = 100_000


class StageSection(Section):
    kind: str
    name: Name | None = None
    """Names its job, files and results. Left out: the kind, numbered from the second on."""
    model: ModelConfig | None = None
    """Overrides `[model]`, but for `base` and `revision`. `lora = false` trains all weights."""
    algorithm: AlgorithmConfig | None = None
    """Overrides `[algorithm]`. Another `name` brings its own preset."""
    environment: Environments = []
    """Overrides `[environment]`."""
    rollout: RolloutConfig | None = None
    """Overrides `[rollout]`."""
    training: TrainingConfig | None = None
    """Overrides `[training]`."""
    evaluation: EvaluationConfig | None = None
    """Overrides `[evaluation]`. A `gate` here judges this stage."""
    sandbox: SandboxConfig | None = None
    """Overrides `[sandbox]`."""
    compute: ComputeConfig | None = None
    """Overrides `[compute]`."""
    topology: TopologyConfig | None = None
    """Overrides `[topology]`."""


class SftStage(StageSection):
    """Supervised fine-tuning on the assistant's replies in chat rows."""

    kind: Literal["sft"]
    data: DataSource | None = None
    """Rows of `messages`. A launch needs it, or `demonstrations`."""
    demonstrations: Annotated[int, Field(ge=1, le=MAX_DEMONSTRATIONS)] | None = None
    """In place of `data`: how many games the solver of `wordle` or `sokoban` plays for it."""
    validation_data: DataSource | None = None
    """Rows for the validation loss. Left out: rows held out of `data`."""
    validation_rows: NonNegativeInt | None = None
    """How many prompts to hold out, up to half; 0 trains on all. Left out: about 5%, up to 200."""
    epochs: PositiveInt | None = None
    """Passes over the data. Left out: `training.steps` batches."""
    batch_size: PositiveInt = 8
    """Rows in an optimiser step, over all devices."""
    max_tokens: PositiveInt | None = None
    """A longer row is refused at preflight. Left out: the model's context."""
    warmup_ratio: Fraction | None = None
    """The share of the steps that warm up. Left out: `training.warmup_steps`."""

    def held_out(self, prompts: int) -> int:
        if self.validation_data:
            return 0
        if self.validation_rows is None:
            return min(prompts // USUAL_VALIDATION_SHARE, MAX_USUAL_VALIDATION_ROWS)
        return min(self.validation_rows, prompts // 2)

    def steps_per_epoch(self, training_rows: int) -> int:
        return -(-training_rows // self.batch_size)


class RlStage(StageSection):
    """Reinforcement learning on the environment's tasks."""

    kind: Literal["rl"]


class EvaluateStage(StageSection):
    """Measures the weights so far, for example on sets that only this stage names."""

    kind: Literal["evaluate"]


class ExportStage(StageSection):
    """Writes the weights so far to `exports/`, with LoRA merged, a tokenizer and a model card."""

    kind: Literal["export"]


StageConfig = Annotated[
    SftStage | RlStage | EvaluateStage | ExportStage, Field(discriminator="kind")
]
STAGE_SECTIONS = tuple(key for key in StageSection.model_fields if key not in ("kind", "name"))
"""What a stage may override."""
