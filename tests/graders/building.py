"""Graders and environments, each with sandboxes of its own."""

from contextlib import asynccontextmanager

from pydantic import TypeAdapter

from orchestrator.config.graders import Graders
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.graders.weighted import WeightedGraders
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
    return config.build(SandboxPool(SandboxConfig()))
