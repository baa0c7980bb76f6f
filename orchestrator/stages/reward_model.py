"""The `reward_model` stage: trains a model to score the chosen reply above the rejected one."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import NonNegativeFloat

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.issues import Issue
from orchestrator.config.section import Product
from orchestrator.config.settings import Settings
from orchestrator.config.stages import POLICY, ModelRole
from orchestrator.data.preferences import Pair, read_pair
from orchestrator.data.prompts import RowError
from orchestrator.images.messages import images_in
from orchestrator.records import Task
from orchestrator.redaction import redact, redact_data
from orchestrator.stages.base import StepOutput, TrainingContext, Validation
from orchestrator.stages.pairs import PairMethod, PairStage
from orchestrator.training.datum import Datum
from orchestrator.wording import counted

if TYPE_CHECKING:
    from orchestrator.planning.plan import Job
    from orchestrator.stages.resources import Resources
    from orchestrator.training.worker import UpdateResult

DEFAULT_LEARNING_RATE = 1e-4


class RewardModelStage(PairStage):
    """Trains a Bradley-Terry reward model from the policy so far, which stays as it was. A later
    grader names it as `stage:NAME`. Unless `training.learning_rate` is set, it is 1e-4 here."""

    kind: Literal["reward_model"]
    center_coef: NonNegativeFloat = 0.0
    """Adds this times the square of the sum of a pair's scores to the loss, which keeps the scores
    around 0. TRL calls it `center_rewards_coefficient`, and recommends 0.01."""

    produces = Product.REWARD_MODEL

    @property
    def loss_settings(self) -> tuple[object, ...]:
        return self.kind, self.center_coef

    def default_learning_rate(self, settings: Settings) -> float:
        return DEFAULT_LEARNING_RATE

    def roles(self, settings: Settings) -> tuple[ModelRole, ...]:
        return (POLICY._replace(has_value_head=True),)

    def method_name(self, settings: Settings) -> str:
        return "reward modelling" if type(self) is RewardModelStage else self.label

    def describe(self, settings: Settings, weights: str) -> str:
        return f"a reward model, {super().describe(settings, weights)}"

    def encoder(self, resources: "Resources") -> Callable[[Task], tuple[Datum, Datum]]:
        return _PairEncoder(self, resources)

    @requires(Access.TOKENIZER)
    def check_rows(
        self, context: CheckContext, job: "Job", resources: "Resources"
    ) -> Iterator[Issue]:
        yield from super().check_rows(context, job, resources)
        if not context.trains:
            return
        from orchestrator.models.loading import load_meta_model

        load_meta_model(
            resources.base, has_value_head=True
        )  # raises if the family has no such head
        encoder, plain, unread = _PairEncoder(self, resources), 0, 0
        for pair in map(read_pair, rows := self.dataset(resources).train):
            plain += encoder.is_plain(pair)
            unread += bool(pair.tools or pair.template_kwargs)
        if 0 < plain < len(rows):
            message = (
                f"{counted(plain, 'pair')} of {len(rows):,} are plain text and the rest go through "
                "the chat template, which a grader will use; give all rows one form"
            )
            yield context.warning(".data", message)
        if unread or context.settings.model.chat_template_kwargs:
            message = "a reward model reads neither `tools` nor `chat_template_kwargs`"
            yield context.note(".data", message)

    def tokenizer_saver(self, resources: "Resources") -> Callable[[Path], object]:
        """A model that has seen only plain text is saved without a chat template, so that whatever
        loads it gives it plain text too."""
        encoder, tokenizer = (
            _PairEncoder(self, resources),
            copy.deepcopy(resources.renderer.tokenizer),
        )
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(encoder.pad_id)
        if all(encoder.is_plain(read_pair(row)) for row in self.dataset(resources).train):
            tokenizer.chat_template = None
        return tokenizer.save_pretrained

    def build(self, context: TrainingContext) -> "RewardModelMethod":
        return RewardModelMethod(self, context)


class _PairEncoder:
    """Gives each side of a pair the tokens that the `reward_model` grader would."""

    def __init__(self, stage: RewardModelStage, resources: "Resources") -> None:
        from orchestrator.models.value_head import pad_token_id
        from orchestrator.reward_models.encoding import RewardEncoder

        self._renderer = resources.renderer.for_reward_model()
        self._applies_template = stage.apply_chat_template
        self._chat, self._text = (RewardEncoder(self._renderer, form) for form in (None, "text"))
        self.pad_id = pad_token_id(resources.base)

    def __call__(self, row: Task) -> tuple[Datum, Datum]:
        from orchestrator.rollout.demonstrations import blaming_row

        pair = read_pair(row)
        if images_in([*pair.prompt, *pair.chosen, *pair.rejected]):
            raise RowError(row, "a reward model cannot read images, and this pair has one")
        with blaming_row(row):
            chosen, rejected = (
                Datum.at_last_token(tokens, self.pad_id, {"margin": pair.margin or 0.0})
                for tokens in self._tokens(pair)
            )
        return chosen, rejected

    def is_plain(self, pair: Pair) -> bool:
        from orchestrator.rollout.preferences import is_plain_text

        is_joined = is_plain_text(self._renderer, pair, self._applies_template)
        return self._chat.form == "text" or (is_joined and not self._is_formatted(pair))

    def _is_formatted(self, pair: Pair) -> bool:
        prompt = pair.text.prompt.lstrip() if pair.text else ""
        return self._chat.form != "text" and self._renderer.starts_with_special_token(prompt)

    def _tokens(self, pair: Pair) -> list[tuple[int, ...]]:
        if not (text := pair.text) or not (self.is_plain(pair) or self._is_formatted(pair)):
            prompt, *replies = redact_data([pair.prompt, pair.chosen, pair.rejected])
            return [self._chat.encode(prompt, each, is_chat=True).token_ids for each in replies]
        start, ends = (
            redact(text.prompt),
            [self._without_end(text.chosen), self._without_end(text.rejected)],
        )
        if self._is_formatted(pair):
            return [self._chat.encode_after_template(start, each).token_ids for each in ends]
        prompt = [{"role": "user", "content": start}]
        replies = [[{"role": "assistant", "content": each}] for each in ends]
        return [self._text.encode(prompt, each, is_chat=False).token_ids for each in replies]

    def _without_end(self, reply: str) -> str:
        """A sampled reply reaches the grader without the mark that ended it."""
        end = next((each for each in self._renderer.end_texts if reply.rstrip().endswith(each)), "")
        return redact(reply.rstrip().removesuffix(end) if end else reply)


class RewardModelMethod(PairMethod):
    def __init__(self, stage: RewardModelStage, context: TrainingContext) -> None:
        from orchestrator.algorithms.preference import BradleyTerryLoss

        super().__init__(stage, context)
        self._model, self._loss = context.policy, BradleyTerryLoss(stage.center_coef)
        self._is_untrained = False

    async def train(self, data: list[Datum], step: int) -> "UpdateResult":
        return await self._model.update(data, self._loss, step)

    async def update(self, batch: list[Datum], step: int) -> StepOutput:
        output = await super().update(batch, step)
        # Only one position of each text is trained, so the speed is given in the tokens read.
        tokens = sum(len(datum.prompt) for datum in batch)
        return replace(output, metrics={**output.metrics, "completion_tokens": tokens})

    async def validate(self, step: int) -> Validation:
        self._is_untrained = step == 0
        return await super().validate(step)

    async def measure(self, data: list[Datum]) -> list[dict[str, float]]:
        # A new head is random, and may rank far worse than chance. Undoing that would look like a
        # gain, so the gain is measured from a model that gives every reply the same score.
        if self._is_untrained:
            return self._loss.measure([0.0] * len(data), data)
        scores = [each.values[0] for each in await self._model.forward(data)]
        return self._loss.measure(scores, data)
