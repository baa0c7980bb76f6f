"""Rules over several keys. They are not Pydantic validators, because those stop at their first
fault, don't run beside a faulty key, and can't point at a line."""

from collections.abc import Iterator

from orchestrator.config.issues import Issue
from orchestrator.config.rules import (
    evaluation,
    placement,
    sandbox,
    slurm,
    stages,
    tasks,
    training,
    vllm,
)
from orchestrator.config.run import Config


def broken_rules(config: Config) -> Iterator[Issue]:
    for rule in stages.RULES:
        yield from rule(config)
    for view in config.views:
        for topic in (tasks, training, evaluation, placement, slurm, vllm, sandbox):
            for rule in topic.RULES:
                yield from map(view.located, rule(view.config))
