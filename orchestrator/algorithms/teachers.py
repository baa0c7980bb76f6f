"""The teachers of distillation, in the run or on a server, and the checks that one fits the
student."""

import math
import time
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress, islice
from typing import Any, NamedTuple

from orchestrator.errors import InputError, RunError
from orchestrator.models.source import ModelSource
from orchestrator.openai_api.client import ConfigKeys, Endpoint, EndpointError, OpenAIClient
from orchestrator.records import ImageSpan, Rollout, Segment
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.runtime.concurrency import map_concurrently
from orchestrator.runtime.retries import retry
from orchestrator.training.datum import Datum
from orchestrator.training.trainer import Trainer
from orchestrator.wording import counted

MIN_LOGPROB = -50.0
"""Stands for a probability of 0, so that one token cannot make the gradient infinite."""

KEYS = ConfigKeys(
    "teacher.url", "teacher.model", "teacher.api_key_env", "teacher.concurrency", extra_body=""
)
ECHO = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 1.0}
"""SGLang echoes no logprobs with `logprobs = 0`, and vLLM samples a token even if asked not to."""
OUTAGE_PAUSE_S = 1.0
CHECKED_IDS, IDS_PER_CHECK = 1024, 128
EXCHANGE = [{"role": "user", "content": "Say hello, and nothing else."}], "Hello!"
SURE_END = 0.8
"""A special token with this probability after that reply is taken to end the teacher's turn."""
SAME_VOCABULARY = "distillation needs the same token ids, so choose a teacher of the same family"
SERVER_TAKES_NO_IMAGES = (
    "a teacher on a server cannot be shown images, since the completions API takes only tokens; "
    "name a model that the run loads"
)


class Teacher(ABC):
    def __init__(self, vocabulary_size: int) -> None:
        self._vocabulary_size = vocabulary_size

    async def logprobs(self, rollouts: Sequence[Rollout]) -> list[list[float]]:
        """Returns the logprob of each trained token.

        A student can sample the padding of its embeddings, which the teacher's may lack. Such an id
        stands for no text, so the teacher reads on without it, and gives it the lowest logprob."""
        readable = [self._readable(each) for rollout in rollouts for each in rollout.segments]
        values = chain.from_iterable(await self._score([s for s in readable if any(s.loss_mask)]))

        def logprob(token: int) -> float:
            value = next(values) if token < self._vocabulary_size else MIN_LOGPROB
            if math.isnan(value):
                raise RunError('the teacher computes NaN; try teacher.dtype = "float32"')
            return max(value, MIN_LOGPROB)

        return [[*map(logprob, trained_tokens(rollout))] for rollout in rollouts]

    @abstractmethod
    async def _score(self, segments: list[Segment]) -> list[list[float]]: ...

    def _readable(self, segment: Segment) -> Segment:
        is_known = [token < self._vocabulary_size for token in segment.response_token_ids]
        unknown = [n for n, token in enumerate(segment.token_ids) if token >= self._vocabulary_size]

        def moved(span: ImageSpan) -> ImageSpan:
            shift = bisect(unknown, span.start)
            return ImageSpan(span.image, span.start - shift, span.stop - shift)

        return Segment(
            [token for token in segment.prompt_token_ids if token < self._vocabulary_size],
            [*compress(segment.response_token_ids, is_known)],
            [*compress(segment.loss_mask, is_known)],
            images=[*map(moved, segment.images)],
        )


def trained_tokens(rollout: Rollout) -> list[int]:
    return [
        t for each in rollout.segments for t in compress(each.response_token_ids, each.loss_mask)
    ]


class LocalTeacher(Teacher):
    """A frozen model beside the student, in this process or on the ranks."""

    def __init__(self, trainer: Trainer, vocabulary_size: int) -> None:
        super().__init__(vocabulary_size)
        self._trainer = trainer

    async def _score(self, segments: list[Segment]) -> list[list[float]]:
        try:
            outputs = await self._trainer.forward([Datum.from_segments([s]) for s in segments])
        except InputError as error:
            raise InputError(f"the teacher cannot score the student's replies: {error}") from None
        return [output.logprobs for output in outputs]


def check_local_teacher(teacher: ModelSource, student: Renderer, student_rows: int) -> None:
    """Raises `InputError` unless the teacher reads each of the student's tokens as the student
    does, and ends its turn with one that the student stops at. It loads no weights."""
    renderer = Renderer(teacher.tokenizer(), {}, teacher.declared_eos_ids())
    theirs = _tokens_by_id(renderer, teacher.vocabulary_size())
    ours = _tokens_by_id(student, student_rows)
    if different := [token for token, text in ours.items() if theirs.get(token) != text]:
        first = _disagreement(different[0], ours[different[0]], theirs.get(different[0]))
        raise InputError(
            f"has another vocabulary: {first} ({len(different):,} of "
            f"{counted(len(ours), 'id')} differ); {SAME_VOCABULARY}"
        )
    _check_end(renderer.format.answer_end or renderer.decode(renderer.default_ending), student)


class _Echo(NamedTuple):
    """What a server says of each token of a prompt but the first."""

    logprobs: list[float]
    likeliest: Mapping[str, float]
    """The likeliest tokens at the last position."""


class ServerTeacher(Teacher):
    """A model behind OpenAI's completions API, which echoes a prompt of token ids with their
    logprobs. vLLM, SGLang and `rlrun serve` all answer the same request.

    Each answer also spells its tokens, so every token that is trained on is checked to mean the
    same to the server. A request that cannot be answered raises `RunError`, and is never skipped.
    """

    def __init__(
        self, endpoint: Endpoint, outage_timeout_s: float, student: Renderer, student_rows: int
    ) -> None:
        self._tokens, self._student = _tokens_by_id(student, student_rows), student
        # A server does not say how far its embeddings are padded.
        super().__init__(max(self._tokens) + 1)
        self._client = OpenAIClient(endpoint, KEYS, route="/completions")
        self._outage_timeout_s = outage_timeout_s
        self._agreed: set[tuple[int, str]] = set()

    async def identify(self) -> tuple[str, int | None]:
        """Returns the model's name, which is by default the only one that the server lists, and its
        context if the server states that. Raises `InputError`."""
        client, cards = self._client, await self._client.served_models()
        names = [str(card.get("id")) for card in cards]
        name = client.endpoint.model or (names[0] if len(names) == 1 else "")
        # Some servers answer to any name, which would hide that they have another model.
        if not name or (names and name not in names):
            listed = f" ({client.redact(', '.join(names)):.200})" * bool(names)
            count, wanted = counted(len(names), "model"), f", and not `{name}`" * bool(name)
            raise InputError(f"the server lists {count}{listed}{wanted}; name one in {KEYS.model}")
        client.endpoint = replace(client.endpoint, model=name)
        own = next((card for card in cards if card.get("id") == name), {})
        context = own.get("max_model_len")
        return name, context if isinstance(context, int) else None

    async def check(self, context: int | None) -> None:
        """Raises `InputError` unless the server reads a sample of the vocabulary and every added
        token as the student does, and ends its turn with one that the student stops at."""
        ids, student = list(self._tokens), self._student
        added = self._tokens.keys() & student.tokenizer.get_added_vocab().values()
        # In ascending order, so that another vocabulary shows before an id that the server lacks.
        tried = sorted({*ids[:: math.ceil(len(ids) / CHECKED_IDS)], *added, ids[-1]})
        size = max(1, min(IDS_PER_CHECK, context - 2)) if context else IDS_PER_CHECK
        for start in range(0, len(tried), size):
            await self._echo([ids[0], *tried[start : start + size]])

        # A server does not say how its model ends a turn, so it is shown the end of one.
        prompt = student.render(EXCHANGE[0], [])
        turn = [*student.encode_prompt(prompt), *student.encode_after(prompt, EXCHANGE[1]), ids[0]]
        if len(turn) < (context or math.inf) and self._tokens.keys() >= set(turn):
            marks = {
                t.content for t in student.tokenizer.added_tokens_decoder.values() if t.special
            }
            for text, logprob in (await self._echo(turn)).likeliest.items():
                if text in marks and logprob > math.log(SURE_END):
                    _check_end(text, student)

    async def close(self) -> None:
        await self._client.close()

    async def _score(self, segments: list[Segment]) -> list[list[float]]:
        if any(each.images for each in segments):
            raise InputError(SERVER_TAKES_NO_IMAGES)

        async def score(segment: Segment) -> list[float]:
            echo = await self._echo(segment.token_ids, self._outage_timeout_s)
            of_response = echo.logprobs[len(segment.prompt_token_ids) - 1 :]
            return [*compress(of_response, segment.loss_mask)]

        try:
            return await map_concurrently(score, segments, self._client.endpoint.concurrency)
        except InputError as error:
            raise RunError(f"the teacher cannot score the student's replies: {error}") from None

    async def _echo(self, ids: list[int], outage_timeout_s: float = 0.0) -> _Echo:
        body = ECHO | {"prompt": ids}
        deadline = time.monotonic() + outage_timeout_s

        def pause_after(error: EndpointError) -> float | None:
            may_pass = error.kind not in ("too_long", "refused")
            return OUTAGE_PAUSE_S if may_pass and time.monotonic() < deadline else None

        request = partial(self._client.complete, body, partial(_read_echo, len(ids)))
        try:
            texts, echo = await retry(request, EndpointError, pause_after)
        except EndpointError as error:
            raise InputError(str(error)) from None
        for pair in dict.fromkeys(islice(zip(ids, texts, strict=True), 1, None)):
            if pair not in self._agreed:
                self._check_text(*pair)
                self._agreed.add(pair)
        return echo

    def _check_text(self, token: int, text: str) -> None:
        """Servers differ in how they write a token's spaces, and a part of a character."""
        own = self._student.decode([token])
        is_alike = "".join(own.split()) == "".join(text.split()) or text == self._tokens.get(token)
        if not is_alike and "\N{REPLACEMENT CHARACTER}" not in own:
            difference = _disagreement(token, own, self._client.redact(text) or None)
            raise InputError(f"the server has another vocabulary: {difference}; {SAME_VOCABULARY}")


def _read_echo(length: int, reply: Any) -> tuple[list[str], _Echo]:
    """Raises `ValueError` unless the reply has a logprob in the right place for each token."""
    match reply:
        case {"choices": [{"logprobs": {"tokens": list(texts), "token_logprobs": [None, *rest]}}]}:
            logprobs, others = (
                rest[: length - 1],
                reply["choices"][0]["logprobs"].get("top_logprobs"),
            )
            is_whole = len(texts) == len(rest) + 1 in (length, length + 1)
            if is_whole and all(map(_is_logprob, logprobs)) and {*map(type, texts)} == {str}:
                last = others[length - 1 : length] if isinstance(others, list) else []
                return texts[:length], _Echo(logprobs, dict(_alternatives(*last)))
    raise ValueError("the prompt's logprobs are missing")


def _is_logprob(value: object) -> bool:
    """A server can be set to return logits in their place, and the likely ones are positive."""
    return isinstance(value, int | float) and value <= 1e-3


def _alternatives(listed: object = None) -> Iterator[tuple[str, float]]:
    if isinstance(listed, dict):
        yield from ((text, value) for text, value in listed.items() if _is_logprob(value))


def _tokens_by_id(renderer: Renderer, rows: int) -> dict[int, str]:
    """The tokens that the embeddings have a row for, in ascending order."""
    vocabulary = renderer.tokenizer.get_vocab().items()
    return dict(sorted((token, text) for text, token in vocabulary if token < rows))


def _disagreement(token: int, ours: str, theirs: str | None) -> str:
    other = "the teacher lacks it" if theirs is None else f"{theirs!r:.60} to the teacher"
    return f"id {token} is {ours!r:.60} to the student, and {other}"


def _check_end(end: str, student: Renderer) -> None:
    if end and not any(own in end for own in student.end_texts):
        own = " or ".join(map(repr, student.end_texts)) or "no token"
        raise InputError(
            f"ends its turn with {end!r:.60}, and the student with {own}, so the student would "
            "learn never to stop; set model.chat_template to the teacher's template, or choose "
            "another teacher"
        )
