"""The `reward_model` grader: a sequence classifier in this process scores each reply."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveInt

from orchestrator.config.checks import CheckContext
from orchestrator.config.graders import GraderConfig, LocalModel
from orchestrator.config.issues import Issue
from orchestrator.config.section import RewardModelSource, Text
from orchestrator.config.traits import Trait
from orchestrator.errors import InputError, RunError, describe_error, did_you_mean, require_extra
from orchestrator.graders.base import BatchGrader, TaskAttempt
from orchestrator.graders.local_models import LocalModels, models_of_job
from orchestrator.heartbeat import beat
from orchestrator.images.messages import images_in
from orchestrator.models.support import why_not_classifier
from orchestrator.records import Attempt, Grade

if TYPE_CHECKING:
    from orchestrator.reward_models.classifier import Classifier
    from orchestrator.reward_models.encoding import Encoded
    from orchestrator.sandbox.pool import SandboxPool

EMPTY = "the reply is empty"
NO_IMAGES = (
    'a reward model cannot read images; set `input = "reply"` to score the reply alone, or use a '
    "`judge`"
)
REPLIES_AT_ONCE = 1024
"""The more replies are sorted by length together, the less padding their passes have."""


class RewardModelGraderConfig(GraderConfig):
    """A reward model, or any other sequence classifier, scores the reply."""

    kind: Literal["reward_model"]
    model: RewardModelSource
    """A hub id, a folder, or `stage:NAME`. It may be a peft adapter with a classifier's head."""
    revision: Text | None = None
    """A branch, tag or commit on the hub. A run keeps to the commit that it first loads."""
    label: Text | None = None
    """The label to reward, for a classifier that has several."""
    score: Literal["logit", "probability"] | None = None
    """Default: the logit of a model with one output, or else the probability of `label`."""
    input: Literal["conversation", "text", "pair", "reply"] | None = None
    """What the model reads: the `conversation` in its chat template, the prompt and the reply as
    one `text` or as a `pair` of texts, or the `reply` alone. Default: `conversation` if it has a
    template, and otherwise `text`."""
    max_tokens: PositiveInt | None = None
    """The most tokens that it reads at once. Default: its context."""
    batch_tokens: Annotated[PositiveInt, Trait.PLACEMENT] = 4096
    """The most tokens in one forward pass, unless one conversation has more."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a GPU that supports it, and otherwise float32."""
    device: Annotated[
        Annotated[str, Field(pattern=r"^(cpu|cuda(:(0|[1-9]\d?))?)$")] | None, Trait.PLACEMENT
    ] = None
    """`cpu`, `cuda`, or a GPU such as `cuda:1`. Default: the policy's GPU if that trains in the
    run's main process, and otherwise the CPU."""

    checks_answer = False

    @property
    def local_model(self) -> LocalModel:
        return LocalModel(self.model, self.revision, self.dtype, self.device, self.batch_tokens)

    @property
    def why_no_images(self) -> str | None:
        return None if self.input == "reply" else NO_IMAGES

    def check(self, context: CheckContext) -> Iterator[Issue]:
        if self.revision and not self.local_model.is_on_hub:
            message = "has no effect, since `model` is not on the hub; remove it"
            yield context.error(".revision", message, ".model")

    def model_problems(self, config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        if reason := why_not_classifier(config):
            yield "model", reason
        elif isinstance(labels := config.get("id2label"), dict) and labels:
            try:
                _label_index(self, list(map(str, labels.values())))
            except InputError as error:
                yield "label", str(error)

    def build(self, sandboxes: "SandboxPool") -> "RewardModelGrader":
        return RewardModelGrader(self)


class RewardModelGrader(BatchGrader):
    batch_size = REPLIES_AT_ONCE
    is_serial = True

    def __init__(self, config: RewardModelGraderConfig) -> None:
        self._config = config
        self._own_models = LocalModels()

    async def start(self) -> None:
        try:
            require_extra("train", "torch", "transformers", "peft")
            models = models_of_job() or self._own_models
            await models.call(self._scorer, models)
        except InputError as error:
            raise InputError(f"grader `{self._config.name}`: {error}") from None

    async def grade_batch(self, batch: Sequence[TaskAttempt]) -> list[Grade]:
        try:
            await self.start()
        except InputError as error:  # no retry would help
            raise RunError(str(error)) from None
        models = models_of_job() or self._own_models
        scorer = self._scorer(models)
        inputs = [await models.call(scorer.encode, attempt) for _, attempt in batch]
        readable = [each[0] for each in inputs if not isinstance(each, Grade)]
        scores: dict[Encoded, float] = {}
        for rows in scorer.classifier.passes(readable, self._config.batch_tokens):
            scores |= zip(rows, await models.call(scorer.scores, rows), strict=True)
            beat()
        return [
            each if isinstance(each, Grade) else _grade(scores[each[0]], each[1]) for each in inputs
        ]

    async def close(self) -> None:
        await self._own_models.close()

    def _scorer(self, models: LocalModels) -> "_Scorer":
        """Graders that differ only in how they read a model share its weights."""
        from orchestrator.reward_models.classifier import Classifier

        model = self._config.local_model
        classifier = models.get(
            model.weights, lambda: Classifier(model, models.device, models.commits)
        )
        return models.get(repr(self._config), lambda: _Scorer(self._config, classifier, models))


def _grade(score: float, cut: int) -> Grade:
    if not math.isfinite(score):
        return Grade.failed(f"the model's score is {score}")
    return Grade(score, detail=f"the prompt's first {cut} characters did not fit" if cut else "")


class _Scorer:
    """A loaded classifier, with a grader's choice of its input and its output."""

    def __init__(
        self, config: RewardModelGraderConfig, classifier: "Classifier", models: LocalModels
    ) -> None:
        from orchestrator.reward_models.encoding import SHORTEST_REPLY, RewardEncoder
        from orchestrator.rollout.chat_templates import Renderer

        tokenizer, context = classifier.tokenizer, classifier.context_length
        if config.input == "conversation" and not tokenizer.chat_template:
            raise InputError(f'{config.model} has no chat template; set `input = "text"`')
        if (config.max_tokens or 0) > context:
            raise InputError(f"`max_tokens` is more than the context of {config.model} ({context})")
        self.classifier, self._label = classifier, _label_index(config, classifier.labels)
        self._limit = config.max_tokens or min(context, int(tokenizer.model_max_length))
        self._encoder = RewardEncoder(Renderer(tokenizer, {}, now=models.now), config.input)
        try:
            self._encoder.encode([{"role": "user", "content": "a"}], SHORTEST_REPLY, is_chat=True)
        except Exception as error:
            reason = describe_error(error)
            raise InputError(f"the chat template of {config.model} fails: {reason}") from None
        problem, has_several = classifier.config.problem_type, len(classifier.labels) > 1
        is_classes = has_several and problem != "regression"
        self._is_probability = config.score == "probability" if config.score else is_classes
        self._is_exclusive = is_classes and problem != "multi_label_classification"

    def encode(self, attempt: Attempt) -> "tuple[Encoded, int] | Grade":
        """The tokens, and how much of the prompt they lack. A reply that cannot be read fails."""
        messages = attempt.messages or [{"role": "assistant", "content": attempt.completion}]
        prompt, reply = messages[: attempt.prompt_length], messages[attempt.prompt_length :]
        if images_in(reply):
            raise RunError("a reward model cannot read the images of observations; use a `judge`")
        if images_in(prompt) and self._encoder.form != "reply":
            raise RunError(NO_IMAGES)
        if not prompt and self._encoder.form in ("conversation", "pair"):
            raise RunError(
                "the reward model reads the prompt, and this row has none; give it the prompt's "
                'columns, or set `input = "reply"`'
            )
        try:
            encoded, cut = self._encoder.encode_within(
                self._limit, prompt, reply, attempt.is_conversational
            )
        except Exception:
            if attempt.answer:
                raise
            return Grade.failed(EMPTY)  # which some templates refuse
        if (tokens := len(encoded.token_ids)) > self._limit:
            limit = f"the reward model reads at most {self._limit}"
            return Grade.failed(f"the reply is too long: it makes {tokens} tokens, and {limit}")
        return (encoded, cut) if tokens else Grade.failed(EMPTY)

    def scores(self, rows: "Sequence[Encoded]") -> list[float]:
        import torch

        # In float32, a confident classifier would give many replies exactly 1.
        logits = torch.tensor(self.classifier.logits(rows), dtype=torch.float64)
        if self._is_probability:
            logits = logits.softmax(-1) if self._is_exclusive else logits.sigmoid()
        return logits[:, self._label].tolist()


def _label_index(config: RewardModelGraderConfig, labels: list[str]) -> int:
    if config.label is None and len(labels) > 1:
        raise InputError(
            f"{config.model} has {len(labels)} labels, so set `label` to the one to reward: "
            + ", ".join(labels)
        )
    if config.label is not None and config.label not in labels:
        hint = did_you_mean(config.label, labels)
        raise InputError(f"{config.model} has no label `{config.label}`{hint}")
    return labels.index(config.label) if config.label else 0
