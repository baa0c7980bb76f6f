"""Graders and environments, each with sandboxes of its own."""

import asyncio
from contextlib import asynccontextmanager

from pydantic import TypeAdapter

from orchestrator.config.graders import Graders
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.environments import grading
from orchestrator.graders.weighted import WeightedGraders
from orchestrator.records import Attempt, Task
from orchestrator.sandbox.pool import SandboxPool


def rubric(*graders, sandboxes=None):
    configs = TypeAdapter(Graders).validate_python(list(graders))
    return WeightedGraders(configs, sandboxes or SandboxPool(SandboxConfig()))


@asynccontextmanager
async def running(*graders, sandbox=None):
    sandboxes = SandboxPool(sandbox or SandboxConfig())
    graders = rubric(*graders, sandboxes=sandboxes)
    try:
        await graders.start()
        yield graders
    finally:
        await graders.close()
        await sandboxes.close()


def build_environment(config):
    return grading.build_environment(config, SandboxPool(SandboxConfig()))


def grade_together(grader, row, *replies):
    async def run():
        async with running(grader) as graders:
            task = Task("t", row)
            return await asyncio.gather(*(graders.grade(task, Attempt(r)) for r in replies))

    return asyncio.run(run())
