"""Rules for environments and graders."""

from collections.abc import Iterable, Iterator

from orchestrator.config.environment import RowsConfig
from orchestrator.config.environments.python import PythonEnvironmentConfig
from orchestrator.config.environments.synth import SynthConfig
from orchestrator.config.environments.verifiers import VerifiersConfig
from orchestrator.config.graders import LengthGraderConfig
from orchestrator.config.issues import Issue
from orchestrator.config.run import Config


def repeated(names: Iterable[tuple[str, str | None]], what: str) -> Iterator[Issue]:
    first: dict[str | None, str] = {}
    for key, name in names:
        if first.setdefault(name, key) != key:
            message = f"two {what} are named `{name}`; give each its own `name`"
            yield Issue(key, message, related=(first[name],))


def _something_to_do(config: Config) -> Iterator[Issue]:
    if not config.environment and not config.stages:
        message = 'is required; add an [environment] table, for example with kind = "arithmetic"'
        yield Issue("environment", message, related=("stages",))


def _names_differ(config: Config) -> Iterator[Issue]:
    names = [(f"environment.{n}.name", each.label) for n, each in enumerate(config.environment)]
    names += [(f"evaluation.sets.{n}.name", s.name) for n, s in enumerate(config.evaluation.sets)]
    yield from repeated(names, "environments or evaluation sets")
    for key, graders in config.grader_lists():
        yield from repeated(((f"{key}.{n}.name", g.name) for n, g in enumerate(graders)), "graders")


def _one_source_of_tasks(config: Config) -> Iterator[Issue]:
    for number, environment in enumerate(config.environment):
        key = f"environment.{number}"
        if isinstance(environment, RowsConfig) and environment.eval and environment.held_out:
            message = "has no effect where `eval` names the rows; remove one"
            yield Issue(f"{key}.held_out", message, related=(f"{key}.eval",))
        is_seeded = isinstance(environment, PythonEnvironmentConfig) and not environment.has_rows
        if is_seeded and isinstance(getattr(environment, "held_out", None), float):
            message = "a share needs rows to be a share of; give a count of seeds, or set `train`"
            yield Issue(f"{key}.held_out", message, related=(f"{key}.train",))
        if (
            isinstance(environment, VerifiersConfig)
            and environment.held_out
            and environment.eval_arguments
        ):
            message = "has no effect beside `eval_arguments`; remove one"
            yield Issue(f"{key}.held_out", message, related=(f"{key}.eval_arguments",))
        if isinstance(environment, SynthConfig):
            for side, tasks in (("train", environment.train), ("eval", environment.eval)):
                if tasks and tasks.seeds and (tasks.count or tasks.first_seed):
                    message = "leaves `first_seed` and `count` without effect; remove it or them"
                    yield Issue(f"{key}.{side}.seeds", message)


def _graders_can_reward(config: Config) -> Iterator[Issue]:
    for key, graders in config.grader_lists():
        if not any(grader.weight for grader in graders):
            message = "every grader has weight 0, so every reward is 0; give one a weight"
            yield Issue(f"{key}.0.weight", message, "warning", related=(key,))
        for number, grader in enumerate(graders):
            if not isinstance(grader, LengthGraderConfig):
                continue
            low, high = f"{key}.{number}.min", f"{key}.{number}.max"
            if grader.max is None and not grader.min:
                yield Issue(high, "any length would do; set `min`, `max` or both", related=(low,))
            if grader.max is not None and grader.min > grader.max:
                message = f"`min` ({grader.min}) is above `max` ({grader.max}); swap them"
                yield Issue(low, message, related=(high,))


def _something_is_left_to_evaluate(config: Config) -> Iterator[Issue]:
    for number, environment in enumerate(config.environment):
        count = environment.held_out_count
        if count and config.evaluation.skip >= count:
            message = f"leaves none of the {count:,} tasks of `{environment.label}`; lower it"
            yield Issue("evaluation.skip", message, related=(f"environment.{number}",))


def _options_are_free(config: Config) -> Iterator[Issue]:
    for number, environment in enumerate(config.environment):
        for name in ("task", "seed") if isinstance(environment, PythonEnvironmentConfig) else ():
            if name in getattr(environment, "options", {}):
                key = f"environment.{number}.options.{name}"
                yield Issue(key, f"`{name}` is given by the run; remove it")


RULES = (
    _something_to_do,
    _names_differ,
    _one_source_of_tasks,
    _graders_can_reward,
    _something_is_left_to_evaluate,
    _options_are_free,
)
