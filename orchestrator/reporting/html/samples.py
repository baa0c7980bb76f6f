"""Samples as many rollouts as fit on a page: by position, apart from the tasks that were lost."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple, TypeVar

from markupsafe import escape

from orchestrator.images.messages import Piece
from orchestrator.records import Image
from orchestrator.reporting.evaluations import read_evaluations
from orchestrator.reporting.html.pictures import Pictures
from orchestrator.reporting.rollouts import is_cut, replies, reply_pieces, shown_pieces, turn_credit
from orchestrator.reporting.verdict import reply_comparer
from orchestrator.store.results import Line, ResultFiles
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import clipped, counted, printable

T = TypeVar("T")

MOST_CHARACTERS, MOST_MESSAGES, MOST_IMAGES = 6000, 30, 60
"""These limits apply to each conversation."""
MOST_REPLY_IMAGES = 6
MOST_TRACEBACK_CHARACTERS = MOST_TURN_CHARACTERS = 2000
MARKUP_BYTES, IMAGE_MARKUP_BYTES = 500, 200
"""The approximate size of the HTML around one rollout, and around one image."""


@dataclass(frozen=True)
class PageBudget:
    """The most that one section of the page may hold."""

    rollouts: int
    size: int
    """The size in bytes, with the thumbnails."""
    steps: int = 1
    """If steps must be left out, at least this many are kept."""


TRAINING = PageBudget(rollouts=1500, size=3_000_000, steps=40)
EVALUATION = PageBudget(rollouts=800, size=1_500_000, steps=10)
ANSWERS = PageBudget(rollouts=600, size=1_500_000)
MOST_LOST_TASKS, LOST_TASK_THUMBNAIL_BYTES = 4, 50_000


@dataclass(frozen=True)
class RolloutSample:
    rollouts: list[Line]
    total: int
    steps: int
    total_steps: int


class AnswerPair(NamedTuple):
    before: Line
    after: Line
    change: str
    worse: list[str]
    """The graders whose score got worse."""
    was_trained_on: bool


def training_sample(
    results: ResultFiles, metrics: Sequence[Line], pictures: Pictures
) -> RolloutSample:
    return _sample(
        results,
        [(line, line["rollouts"]) for line in metrics if line.get("rollouts")],
        lambda line: results.training_rollouts(line["stage"], line["step"]),
        lambda line: f"training: {line['stage']}",
        TRAINING,
        pictures,
    )


def evaluation_sample(results: ResultFiles, pictures: Pictures) -> RolloutSample:
    return _sample(
        results,
        [(line, len(line["rewards"]) * line["samples"]) for line in results.evaluations()],
        lambda line: results.evaluation_rollouts(line["set"], line["step"]),
        lambda line: f"held-out: {line['set']}",
        EVALUATION,
        pictures,
    )


def answer_pairs(folder: RunFolder, change: dict[str, Any], pictures: Pictures) -> list[AnswerPair]:
    """Pairs the first sample of each of the set's first tasks, before and after training."""
    name, steps = change["set"], (change["from_step"], change["to_step"])
    both = [e for e in read_evaluations(folder) if e["set"] == name and e["step"] in steps]
    trained = set(both[0]["overlap"])

    def first_samples(step: int) -> dict[str, Line]:
        rollouts = folder.results.evaluation_rollouts(name, step)
        views = (_view(each, name) for each in rollouts if each["sample"] == 0)
        fitting = _fitting(views, ANSWERS.rollouts // 2, ANSWERS.size // 2, pictures)
        return {each["task_id"]: each for each in fitting}

    before, after = map(first_samples, steps)
    compare = reply_comparer(both)
    return [
        AnswerPair(
            early, after[task], *compare(early["grade"], after[task]["grade"]), task in trained
        )
        for task, early in before.items()
        if task in after
    ]


def lost_answers(
    folder: RunFolder, summary: dict[str, Any], pictures: Pictures
) -> list[tuple[Line, Line, Line]]:
    """For the tasks that fell most: the fall, the best earlier reply and the worst later one."""
    if not (details := summary["gain_details"]) or not details["lost_tasks"]:
        return []
    falls = {each["task_id"]: each for each in details["lost_tasks"][:MOST_LOST_TASKS]}

    def best(step: int, sign: int) -> dict[str, Line]:
        rollouts = folder.results.evaluation_rollouts(details["set"], step)
        own = (r for r in rollouts if r["task_id"] in falls and r["grade"]["reward"] is not None)
        ranked = sorted(own, key=lambda each: sign * each["grade"]["reward"])
        return {each["task_id"]: _view(each, details["set"]) for each in ranked}

    change = summary["improvement"]
    before, after = best(change["from_step"], 1), best(change["to_step"], -1)
    lost = [(fall, before[t], after[t]) for t, fall in falls.items() if t in before and t in after]
    for _, early, late in lost:
        pictures.add([*early["images"], *late["images"]], LOST_TASK_THUMBNAIL_BYTES)
    return lost


def evenly_spaced(items: Sequence[T], most: int) -> list[T]:
    """Picks evenly spaced items, including the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[round(number * (len(items) - 1) / (most - 1))] for number in range(most)]


def _sample(
    results: ResultFiles,
    steps: Sequence[tuple[Line, int]],
    read: Callable[[Line], Iterator[Line]],
    source: Callable[[Line], str],
    budget: PageBudget,
    pictures: Pictures,
) -> RolloutSample:
    """Takes the first rollouts of evenly spaced steps, so groups stay whole and little is read."""
    total = sum(count for _, count in steps)
    fitting = len(steps) * budget.rollouts // max(1, total)
    # Among more steps, each would have no room for a thumbnail.
    chosen = evenly_spaced(steps, max(budget.steps, fitting if results.images.is_empty() else 0))
    rollouts: list[Line] = []
    for line, count in chosen:
        most = count if total <= budget.rollouts else budget.rollouts // len(chosen)
        views = (_view(each, source(line)) for each in read(line))
        rollouts += _fitting(views, most, budget.size // len(chosen), pictures)
    return RolloutSample(rollouts, total, len(chosen), len(steps))


def _fitting(views: Iterable[Line], most: int, size: int, pictures: Pictures) -> Iterator[Line]:
    """The first is always taken, with those of its thumbnails that fit."""
    for number, view in enumerate(islice(views, most)):
        used, has_all = pictures.add(view["images"], size)
        if number and not has_all:
            return
        yield view
        size -= used + IMAGE_MARKUP_BYTES * len(view["images"])
        texts = [p for _, pieces in view["messages"] for p in pieces if isinstance(p, str)] + [
            view["detail"],
            view["traceback"],
            view["task"],
            view["turns"],
            *view["gold"].values(),
        ]
        size -= MARKUP_BYTES + sum(len(escape(printable(text)).encode()) + 60 for text in texts)
        if size <= 0:
            return


def _view(rollout: Line, source: str) -> Line:
    messages, turns, grade = rollout["messages"], rollout["turns"], rollout["grade"]
    if (extra := len(messages) - MOST_MESSAGES) > 0:
        gap = {"role": "...", "content": f"[{extra} messages left out]"}
        messages = [*messages[: MOST_MESSAGES // 2], gap, *messages[-MOST_MESSAGES // 2 :]]
    each = MOST_CHARACTERS // max(1, len(messages))
    images = MOST_IMAGES // max(1, sum("images" in message for message in messages))
    shown = [(str(m["role"]), _clipped(shown_pieces(m), each, images)) for m in messages]
    prompt = next((pieces for role, pieces in shown if role == "user"), [])
    # Tasks may differ only in an image that another message of the prompt has.
    opening = takewhile(lambda message: message[0] != "assistant", shown)
    prompt = [*prompt, *_images_of(pieces for _, pieces in opening if pieces is not prompt)]
    most = each * min(2, len(turns))
    reply = _clipped(reply_pieces(rollout), most, MOST_REPLY_IMAGES) if turns else []
    ending = "truncated" if is_cut(rollout) else "finished"
    return {
        "source": source,
        "step": rollout["step"],
        "task": clipped(rollout["task_id"], 200),
        "task_id": rollout["task_id"],
        "grade": grade,
        "gold": rollout.get("gold", {}),
        "messages": shown,
        "prompt": prompt,
        "reply": reply,
        "excerpt": clipped(replies(rollout), most)[:100] if turns else "",
        "images": _images_of([*(pieces for _, pieces in shown), reply]),
        "reward": grade["reward"],
        "components": grade["components"],
        "detail": clipped(grade["detail"], 600),
        "traceback": clipped(grade.get("traceback", ""), MOST_TRACEBACK_CHARACTERS),
        "advantage": rollout["advantage"],
        "turns": clipped("\n".join(filter(None, chain(*turn_credit(turns)))), MOST_TURN_CHARACTERS),
        "tokens": sum(turn["token_count"] for turn in turns),
        "ending": ending if grade["status"] == "ok" else grade["status"],
    }


def _clipped(pieces: list[Piece], most: int, most_images: int) -> list[Piece]:
    """Drops the middle of too many images, with the text between them, and of each long text."""
    places = [n for n, each in enumerate(pieces) if isinstance(each, Image)]
    if (extra := len(places) - most_images) > 0:
        first, last = places[most_images // 2], places[most_images // 2 + extra - 1]
        pieces = [*pieces[:first], f" [{counted(extra, 'image')} left out] ", *pieces[last + 1 :]]
    texts = [each for each in pieces if isinstance(each, str)]
    room = most if sum(map(len, texts)) <= most else max(most // len(texts), min(most, 40))
    return [clipped(each, room) if isinstance(each, str) else each for each in pieces]


def _images_of(texts: Iterable[list[Piece]]) -> list[Image]:
    return [each for pieces in texts for each in pieces if isinstance(each, Image)]
