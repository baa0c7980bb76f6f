"""Whether the servers that a config names answer."""

from collections.abc import Iterator

from orchestrator.config.run import Config
from orchestrator.errors import InputError
from orchestrator.http import HttpClient, HttpError, read_key

DEADLINE_S = 10.0


async def service_faults(config: Config) -> list[str]:
    """For engines. An environment, a grader or a sandbox asks its own server."""
    faults = [await _fault(*service) for service in _services(config)]
    return [fault for fault in faults if fault]


def _services(config: Config) -> Iterator[tuple[str, str, str | None]]:
    topology = config.topology
    if topology.url:
        route = "/models" if topology.engine == "openai" else "/health"
        yield topology.url, route, topology.api_key_env


async def _fault(url: str, route: str, api_key_env: str | None) -> str | None:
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
