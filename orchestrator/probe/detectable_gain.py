"""Works out how small a gain each evaluation could show, by the verdict's own test."""

import random
from bisect import bisect_left
from statistics import fmean
from typing import Any

from orchestrator.config.environment import RowsConfig
from orchestrator.config.figures import validation_name
from orchestrator.data.tasks import SeedList
from orchestrator.environments.evaluation_sets import EvalSet
from orchestrator.probe.stage import StageProbe
from orchestrator.reporting.evaluations import TaskScores
from orchestrator.reporting.verdict import Change
from orchestrator.stages.pairs import PairStage
from orchestrator.wording import counted

LOST_SHARE = 0.05
"""Training also turns some right replies into wrong ones. The usual figure assumes this share."""
LARGE_GAIN = 0.3
"""An evaluation is too small if it would miss a gain of this size even with no reply lost."""
WANTED_TASKS = 128
MOST_ROLLOUTS = 20_000
"""A larger set is counted as this large, which overstates a gain that is already tiny."""


def smallest_gain(tasks: int, samples: int = 1, lost: float = 0, goals: int = 1) -> float | None:
    """The least rise in the pass rate that the verdict would call better, if the share `lost` of
    the replies go from right to wrong meanwhile. None if no rise would do. `goals` counts the sets
    that can show a gain, since the verdict allows for their number."""
    tasks = min(tasks, max(MOST_ROLLOUTS // samples, 2))
    total = tasks * samples
    replies, losses = random.Random(0).sample(range(total), total), int(lost * total)

    def scores(passing: list[int]) -> TaskScores:
        by_task = dict.fromkeys(map(str, range(tasks)), 0.0)
        for reply in passing:
            by_task[str(reply // samples)] += 1 / samples
        return TaskScores(fmean(by_task.values()), by_task)

    def is_clear(gain: int) -> bool:
        before, after = scores(replies[:losses]), scores(replies[losses : 2 * losses + gain])
        return Change(None, None, [before], [after]).direction(goals) > 0

    gains = range(1, total - 2 * losses + 1)
    first = bisect_left(gains, True, key=is_clear)
    return gains[first] / total if first < len(gains) else None


def check_sets(stage: StageProbe, names: dict[str, str], goals: int) -> list[dict[str, Any]]:
    """Returns the figures of these sets, which are given by their names in the config and in the
    results. Reports those that are too small."""
    overlap, found = stage.resources.folder.run().get("overlap", {}), []
    for each in (each for each in stage.resources.eval_sets if each.name in names):
        name, seating = names[each.name], each.environment.seating
        shared = len(overlap.get(name, ()))
        seats = seating.policy_seat_count if seating and seating.evaluation_opponent else 1
        figures = _figures(name, len(each.tasks) - shared, each.measurement.samples * seats, goals)
        found.append(figures)
        if seating and seating.policy_seat_count > seats:
            stage.not_probed.append(
                f"On {name}, the model plays against itself. If its seats compete, that set can't "
                "show any gain; give the environment a fixed `opponent`."
            )
        note = f" Its other {shared:,} are also trained on." if shared else ""
        _report(stage, figures, "task", note, _larger_set(stage, each))
    return found


def check_held_out_pairs(stage: StageProbe) -> list[dict[str, Any]]:
    """Without an evaluation set, the accuracy on a stage's held-out pairs gives the verdict."""
    spec, resources = stage.resources.stage, stage.resources
    if not isinstance(spec, PairStage) or resources.is_waiting:
        return []
    data = spec.dataset(resources)
    held_out = len(data.validation) - len(data.validation_overlap())
    figures = _figures(validation_name(stage.job.name), held_out, samples=1, goals=1)
    size = min(WANTED_TASKS, (len(data.train) + held_out) // 4)
    is_split = not spec.validation_data and size > held_out
    _report(stage, figures, "pair", "", {"stages.0.validation_rows": size} if is_split else {})
    return [figures]


def _figures(name: str, tasks: int, samples: int, goals: int) -> dict[str, Any]:
    best, usual = (
        smallest_gain(tasks, samples, lost, goals) if tasks else None for lost in (0, LOST_SHARE)
    )
    return {
        "set": name,
        "tasks": tasks,
        "samples": samples,
        "smallest_gain": best,
        "smallest_gain_with_losses": usual,
    }


def _report(
    stage: StageProbe, figures: dict[str, Any], noun: str, note: str, suggested: dict[str, int]
) -> None:
    """It only warns, since the model learns all the same, and can be evaluated again later."""
    if (gain := figures["smallest_gain"]) is not None and gain <= LARGE_GAIN:
        return
    outcome = f"a gain in the pass rate below {gain:.2f}" if gain else "any gain"
    stage.report(
        "small_evaluation",
        "Too few held-out tasks",
        f"{figures['set']} has {counted(figures['tasks'], f'held-out {noun}')}, so {outcome} "
        f"would leave the verdict unclear.{note}",
        f"Evaluate on more {noun}s{'' if suggested else ', which takes more data'}.",
        environment=figures["set"],
        suggested=suggested,
    )


def _larger_set(stage: StageProbe, own: EvalSet) -> dict[str, int]:
    """The settings that give the set more tasks. Three quarters of the rows stay in training."""
    settings, environment, measurement = stage.settings, own.environment, own.measurement
    table = next(k for k, each in settings.evaluation.measurements() if each is measurement)
    available, suggested = len(environment.eval_tasks), {}
    for number, config in enumerate(settings.environment):
        is_split = isinstance(config, RowsConfig) and config.train and not config.eval
        is_seeds = isinstance(environment.eval_tasks, SeedList) and hasattr(config, "held_out")
        size = min(WANTED_TASKS, (len(environment.train_tasks) + available) // 4)
        if config.label == own.name and (is_split or is_seeds) and size > available:
            available = suggested[f"environment.{number}.held_out"] = size
    size = min(WANTED_TASKS, available - measurement.skip)
    if measurement.instances and size > measurement.instances:
        suggested[f"{table}.instances"] = size
    return suggested
