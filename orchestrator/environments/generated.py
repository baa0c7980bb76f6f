"""The environments that make their own tasks."""

from collections.abc import Iterator

from orchestrator.config.environments.prompted import ArithmeticConfig, GeneratedConfig
from orchestrator.environments import arithmetic, coding
from orchestrator.records import Task

MAX_EVAL_TASKS = 512


def generated_tasks(config: GeneratedConfig) -> tuple[list[Task], list[Task]]:
    """Training and evaluation tasks."""
    tasks, (_, held_out) = list(generate_tasks(config)), split_sizes(config)
    return tasks[held_out:], tasks[:held_out]


def generate_tasks(config: GeneratedConfig) -> Iterator[Task]:
    if isinstance(config, ArithmeticConfig):
        return arithmetic.arithmetic_tasks(config)
    return coding.coding_tasks()


def split_sizes(config: GeneratedConfig) -> tuple[int, int]:
    count = (
        arithmetic.arithmetic_task_count(config)
        if isinstance(config, ArithmeticConfig)
        else coding.CODING_TASK_COUNT
    )
    held_out = min(MAX_EVAL_TASKS, count // 4)
    return count - held_out, held_out
