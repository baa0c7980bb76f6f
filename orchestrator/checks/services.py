"""Whether the servers that a config names answer."""

import os
from collections.abc import Iterator

import httpx

from orchestrator.config.environment import SynthTaskAppConfig
from orchestrator.config.run import Config

DEADLINE_S = 10.0


def service_faults(config: Config) -> Iterator[str]:
    topology = config.topology
    if topology.url:
        route = "models" if topology.engine == "openai" else "health"
        yield from _probe(topology.url, route, topology.api_key_env)
    for environment in config.environment:
        if isinstance(environment, SynthTaskAppConfig) and environment.url:
            yield from _probe(environment.url, "health", environment.api_key_env)


def _probe(base: str, route: str, api_key_env: str | None) -> Iterator[str]:
    """Neither the body nor the library's message is shown: either may hold the key."""
    url, headers = f"{base.rstrip('/')}/{route}", {}
    if api_key_env:
        if not (key := os.environ.get(api_key_env, "").strip()):
            yield f"{base} needs a key, and the variable {api_key_env} is not set"
            return
        headers["Authorization"] = f"Bearer {key}"
    try:
        with httpx.stream("GET", url, headers=headers, timeout=DEADLINE_S) as response:
            status = response.status_code
    except httpx.TimeoutException:
        yield f"{url} gave no answer within {DEADLINE_S:g} s"
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        yield f"{url} does not answer ({type(error).__name__}); start it, or correct the URL"
    else:
        if status in (400, 401, 403):
            yield f"{url} answers {status}; check the key in {api_key_env or '`api_key_env`'}"
        elif not httpx.codes.is_success(status):
            yield f"{url} answers {status}; check the URL and the server's log"
