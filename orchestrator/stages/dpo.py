"""The `dpo` stage: direct preference optimization, and its variants IPO and SimPO."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.figures import Figure
from orchestrator.config.issues import Issue
from orchestrator.config.settings import Settings
from orchestrator.config.stages import POLICY, REFERENCE, ModelRole
from orchestrator.data.preferences import read_pair
from orchestrator.stages.base import TrainingContext
from orchestrator.stages.pairs import PairMethod, PairStage
from orchestrator.training.datum import Datum

if TYPE_CHECKING:
    from orchestrator.planning.plan import Job
    from orchestrator.stages.resources import Resources
    from orchestrator.training.worker import UpdateResult

METHOD_NAMES = {"sigmoid": "DPO", "ipo": "IPO", "simpo": "SimPO"}
# SimPO's reward is a mean over tokens and not their sum, so it needs a larger scale.
DEFAULT_BETA, DEFAULT_SIMPO_BETA, DEFAULT_SIMPO_GAMMA = 0.1, 2.0, 0.5
DEFAULT_LEARNING_RATE, DEFAULT_LORA_LEARNING_RATE = 1e-6, 1e-5
ROWS_SEARCHED_FOR_MARGIN = 100


class DpoStage(PairStage):
    """Direct preference optimization on pairs of a chosen and a rejected reply. Unless
    `training.learning_rate` is set, it is 1e-6 here, or 1e-5 with LoRA."""

    kind: Literal["dpo"]
    loss: Literal["sigmoid", "ipo", "simpo"] = "sigmoid"
    """`sigmoid` is DPO's own loss. It and `ipo` compare the model with the weights that the stage
    started from, which without LoRA takes a second copy. `simpo` needs none."""
    beta: PositiveFloat | None = None
    """The scale of the rewards. The higher it is, the closer the model stays to where it started.
    Default: 0.1, or 2 with `simpo`."""
    simpo_gamma: NonNegativeFloat | None = None
    """The margin that `simpo` aims for between the two rewards. Default: 0.5."""

    figures = (
        replace(
            PairStage.figures[0],
            qualifier="measured on given replies, not on what the model writes",
            caveat="Even a tiny shift towards the chosen replies raises the accuracy. Only an "
            "evaluation set can show that the model writes better ones",
        ),
        *PairStage.figures[1:],
        Figure(
            "ranking_accuracy",
            "Ranking accuracy",
            "The share of pairs whose chosen reply has the higher mean logprob.",
        ),
        Figure(
            "chosen_logprob",
            "Chosen logprob",
            "The mean over a chosen reply's tokens.",
            warning="The chosen replies became less likely, so read what the model now writes",
        ),
        Figure("rejected_logprob", "Rejected logprob", "The same for a rejected reply.", sign=-1),
    )

    @model_validator(mode="after")
    def _fill_in_defaults(self) -> Self:
        is_simpo = self.loss == "simpo"
        self.beta = self.beta or (DEFAULT_SIMPO_BETA if is_simpo else DEFAULT_BETA)
        if is_simpo and self.simpo_gamma is None:
            self.simpo_gamma = DEFAULT_SIMPO_GAMMA
        return self

    @property
    def loss_settings(self) -> tuple[object, ...]:
        return self.loss, self.beta, self.simpo_gamma

    def default_learning_rate(self, settings: Settings) -> float:
        return DEFAULT_LORA_LEARNING_RATE if settings.model.lora else DEFAULT_LEARNING_RATE

    def roles(self, settings: Settings) -> tuple[ModelRole, ...]:
        return (POLICY,) if self.loss == "simpo" else (POLICY, REFERENCE)

    def method_name(self, settings: Settings) -> str:
        return METHOD_NAMES[self.loss] if type(self) is DpoStage else self.label

    def describe(self, settings: Settings, weights: str) -> str:
        return f"{self.method_name(settings)}, {super().describe(settings, weights)}"

    def check(self, context: CheckContext) -> Iterator[Issue]:
        yield from super().check(context)
        if self.simpo_gamma is not None and self.loss != "simpo":
            message = 'has no effect unless loss = "simpo"; set that, or remove this'
            yield context.warning(".simpo_gamma", message, ".loss")

    @requires(Access.TOKENIZER)
    def check_rows(
        self, context: CheckContext, job: "Job", resources: "Resources"
    ) -> Iterator[Issue]:
        yield from super().check_rows(context, job, resources)
        rows = self.dataset(resources).train[:ROWS_SEARCHED_FOR_MARGIN] if context.trains else ()
        if any(read_pair(row).margin for row in rows):
            yield context.note(".data", "the column `margin` is not used, as in TRL's DPO")

    def build(self, context: TrainingContext) -> "DpoMethod":
        return DpoMethod(self, context)


class DpoMethod(PairMethod):
    def __init__(self, stage: DpoStage, context: TrainingContext) -> None:
        from orchestrator.algorithms.preference import DpoLoss

        super().__init__(stage, context)
        assert stage.beta
        self._loss = DpoLoss(stage.loss, stage.beta, stage.simpo_gamma or 0.0)
        self._policy, self._reference = context.policy, context.trainers.get(REFERENCE.name)

    async def train(self, data: list[Datum], step: int) -> "UpdateResult":
        if self._reference:
            scored = zip(data, await self._reference.forward(data), strict=True)
            data = [datum.with_fields(reference=output.logprobs) for datum, output in scored]
        return await self._policy.update(data, self._loss, step)

    async def measure(self, data: list[Datum]) -> list[dict[str, float]]:
        reference = await self._reference.forward(data) if self._reference else None
        return self._loss.measure(await self._policy.forward(data), reference)
