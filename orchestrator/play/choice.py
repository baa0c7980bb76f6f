"""Finds the stage, the environment and the task that the options of `rlrun play` name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.evaluation import Measurement
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config
from orchestrator.config.settings import Settings
from orchestrator.data.tasks import SeedList, TaskList
from orchestrator.environments.base import Environment
from orchestrator.environments.evaluation_sets import environment_of_set
from orchestrator.errors import InputError, closest_match, did_you_mean
from orchestrator.records import Task

Split = Literal["train", "eval"]


@dataclass(frozen=True)
class Choice:
    stage: str | None = None
    environment: str | None = None
    split: Split | None = None
    task: str | None = None
    index: int | None = None
    seed: int | None = None
    seat: str | None = None
    episodes: int = 1


def choose_stage(config: Config, name: str | None) -> ResolvedStage:
    """By default the last stage of RL, or else the first that has an environment."""
    if name is None:
        stages = config.last_rl_stage, *config.views
        return next((each for each in stages if each.settings.environment), stages[0])
    by_name = {each.name: each for each in config.resolved_stages}
    if name not in by_name:
        raise InputError(f"--stage must name a stage{did_you_mean(name, by_name)}")
    return by_name[name]


def choose_environment(
    settings: Settings, name: str | None
) -> tuple[EnvironmentConfig, Measurement]:
    """An environment or a named evaluation set, with the settings that evaluate it."""
    own = {each.label: each for each in settings.environment}
    sets = {each.name: each for each in settings.evaluation.sets}
    if not (names := [*own, *sets]):
        raise InputError("the config has no environment to play; add an `[environment]`")
    if (name := name or names[0]) in own:
        return own[name], settings.evaluation
    if name not in sets:
        hint = did_you_mean(name, names)
        raise InputError(f"--environment must name an environment or an evaluation set{hint}")
    return environment_of_set(sets[name], next(iter(own.values()), None)), sets[name]


def choose_task(environment: Environment, choice: Choice) -> tuple[Task, Split]:
    sides: dict[Split, Sequence[Task]] = {
        "train": environment.train_tasks,
        "eval": environment.eval_tasks,
    }
    sides = {name: own for name, own in sides.items() if own and choice.split in (None, name)}
    among = f"`{environment.name}`" + (f" under --split {choice.split}" if choice.split else "")
    if not sides:
        raise InputError(f"{among} has no tasks")
    if choice.task is not None:
        return _with_id(sides, choice.task, among)
    split, tasks = next(iter(sides.items()))
    if choice.seed is not None and choice.index is None and isinstance(tasks, SeedList):
        return _with_seed(sides, choice.seed, among)
    held_out = sides.get("eval")
    is_one_file = isinstance(tasks, TaskList) and getattr(held_out, "store", None) is tasks.store
    if isinstance(tasks, TaskList) and is_one_file and not choice.split:
        tasks = TaskList.whole(
            tasks.store
        )  # a script is written for a row, whichever side it is on
    if (index := choice.index or 0) >= len(tasks):
        raise InputError(f"--index is at most {len(tasks) - 1:,} for {among}")
    if isinstance(tasks, TaskList) and isinstance(held_out, TaskList) and is_one_file:
        split = "eval" if tasks.indices[index] in held_out.indices else "train"
    return tasks[index], split


def _with_id(sides: dict[Split, Sequence[Task]], wanted: str, among: str) -> tuple[Task, Split]:
    ids = []
    for split, tasks in sides.items():
        for task in _candidates(tasks, wanted):
            if task.id == wanted:
                return task, split
            ids.append(task.id)
    meant = closest_match(wanted, ids[:10_000], cutoff=0.8)
    example = next(iter(sides.values()))[0].id
    hint = f"did you mean `{meant}`?" if meant else f"ids look like `{example}`"
    raise InputError(f"{among} has no task `{wanted}`; {hint} (--index takes a position)")


def _candidates(tasks: Sequence[Task], wanted: str) -> Iterator[Task]:
    """There may be too many seeds to go through, but their ids end in their numbers."""
    if not isinstance(tasks, SeedList):
        yield from tasks
    elif (number := wanted.rpartition("-")[2][:30]).isdecimal() and int(number) in tasks.seeds:
        yield tasks[tasks.seeds.index(int(number))]


def _with_seed(sides: dict[Split, Sequence[Task]], seed: int, among: str) -> tuple[Task, Split]:
    for split, tasks in sides.items():
        if isinstance(tasks, SeedList) and seed in tasks.seeds:
            return tasks[tasks.seeds.index(seed)], split
    raise InputError(f"the tasks of {among} are seeds, and {seed} is none of them; use --index")


def check_seat(environment: Environment, seat: str) -> None:
    seating = environment.seating
    if not seating:
        raise InputError(f"--seat needs `seats`, which `{environment.name}` does not have")
    if seat not in seating.trained_seats:
        hint = did_you_mean(seat, seating.trained_seats)
        raise InputError(f"--seat must name one of the model's seats{hint}")
    if len(seating.trained_seats) > 1 and not seating.evaluation_opponent:
        raise InputError(
            '--seat leaves the other seats to `opponent`, which is "self"; set another'
        )
