"""Whether the servers that a config names answer."""

from typing import Any

from orchestrator.config.environments.remote import RemoteConfig
from orchestrator.config.graders import JudgeGraderConfig
from orchestrator.config.placement import TopologyConfig
from orchestrator.config.run import Config
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.environments.building import build_environment
from orchestrator.errors import InputError
from orchestrator.grading.judge import JudgeGrader
from orchestrator.http import HttpClient, HttpError, read_key
from orchestrator.sandbox.pool import Sandboxes

DEADLINE_S = 10.0


async def service_faults(config: Config) -> list[str]:
    faults = [await _engine_fault(config.topology)]
    faults += [await _remote_fault(e) for e in config.environment if isinstance(e, RemoteConfig)]
    graders = (each for _, listed in config.grader_lists() for each in listed)
    faults += [await _judge_fault(each) for each in graders if isinstance(each, JudgeGraderConfig)]
    return [fault for fault in faults if fault]


async def _engine_fault(topology: TopologyConfig) -> str | None:
    url, api_key_env = topology.url, topology.api_key_env
    if not url:
        return None
    route = "/models" if topology.engine == "openai" else "/health"
    try:
        client = HttpClient(url, 1, read_key(api_key_env))
    except InputError as error:
        return f"{url} needs a key, and {error}"
    try:
        await client.request("GET", route, timeout_s=DEADLINE_S)
    except HttpError as error:
        if error.status in (400, 401, 403):
            return f"{error}; check the key in {api_key_env or '`api_key_env`'}"
        if error.kind != "malformed":  # it need not answer in JSON
            return f"{error}; check the URL, and that the server is up"
    finally:
        await client.close()
    return None


async def _remote_fault(config: RemoteConfig) -> str | None:
    impatient: Any = config.model_copy(update={"health_timeout_s": min(config.health_timeout_s, 3)})
    try:
        environment = build_environment(impatient, Sandboxes(SandboxConfig()))
        try:
            await environment.start()
        finally:
            await environment.close()
    except InputError as error:
        return str(error)
    return None


async def _judge_fault(config: JudgeGraderConfig) -> str | None:
    judge = JudgeGrader(config, render_rubric=str)
    try:
        await judge.start()
    except InputError as error:
        return str(error)
    finally:
        await judge.close()
    return None
