"""Reads a task's Compose file, if all that it describes is one plain container."""

import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from orchestrator.environments.harbor.files import TaskError

COMPOSE_FILE = "docker-compose.yaml"
READ_KEYS = ("build", "image", "environment", "working_dir", "command", "volumes")
KEYS_WITHOUT_EFFECT = (
    "container_name", "deploy", "expose", "ports", "platform", "pull_policy", "restart",
    "stdin_open", "tty", "init", "hostname",
)  # fmt: skip
"""These concern the container's host, or a process that only keeps it alive."""
IDLE_COMMAND = re.compile(r"((/bin/)?(ba)?sh -c )?['\"]?(sleep infinity|tail -f /dev/null)['\"]?")
LOG_VOLUME = re.compile(r"\$\{(T_BENCH_TASK|HOST)_\w*(LOGS|ARTIFACTS)_PATH\}:.*")
HARNESS_VARIABLE = re.compile(r"\$\{(T_BENCH_\w+|TEST_DIR|CONTEXT_DIR|\w+_IMAGE_NAME)\}")


@dataclass(frozen=True)
class Service:
    context: str = "."
    """Relative to the Compose file."""
    image: str | None = None
    workdir: str | None = None
    variables: dict[str, str] = field(default_factory=dict)


def read_service(text: str) -> Service:
    try:
        services = (yaml.safe_load(text) or {}).get("services") or {}
        if len(services) > 1 or set(services).difference(("main", "client")):
            names = ", ".join(map(str, services))
            raise TaskError(f"{COMPOSE_FILE} has services beside the task's own ({names})")
        return _service(services.get("main") or services.get("client") or {})
    except (yaml.YAMLError, RecursionError) as error:
        reason = " ".join(str(error).split())
        raise TaskError(f"{COMPOSE_FILE} is not valid YAML: {reason:.200}") from None
    except (AttributeError, TypeError):
        raise TaskError(f"{COMPOSE_FILE} does not have the form of a Compose file") from None


def _service(table: dict[str, Any]) -> Service:
    build, command = table.get("build") or {}, table.get("command") or "sleep infinity"
    build = {"context": build} if isinstance(build, str) else build
    others = [key for key in table if key not in (*READ_KEYS, *KEYS_WITHOUT_EFFECT)]
    others += [f"build.{key}" for key in build if key not in ("context", "dockerfile")]
    if build.get("dockerfile", "Dockerfile").removeprefix("./") != "Dockerfile":
        others.append("build.dockerfile")
    if not all(map(LOG_VOLUME.fullmatch, table.get("volumes") or ())):
        others.append("volumes")
    if "reservations" in (table.get("deploy") or {}).get("resources", {}):
        others.append("deploy.resources.reservations")
    if others:
        raise TaskError(f"{COMPOSE_FILE} sets `{others[0]}`, which a sandbox cannot follow")
    if not IDLE_COMMAND.fullmatch(command if isinstance(command, str) else " ".join(command)):
        raise TaskError(f"{COMPOSE_FILE} has a `command`, and no process outlives its command here")
    return Service(
        _own(build.get("context")) or ".",
        None if build else _own(table.get("image")),
        _own(table.get("working_dir")),
        _variables(table.get("environment") or {}),
    )


def _own(value: str | None) -> str | None:
    """None for a value that the task leaves to the program that runs it."""
    return None if value is None or HARNESS_VARIABLE.search(value) else value


def _variables(given: dict[str, Any] | list[str]) -> dict[str, str]:
    if isinstance(given, list):
        pairs = (each.partition("=") for each in given)
        given = {name: value if equals else None for name, equals, value in pairs}
    variables = {}
    for name, value in given.items():
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if _own(text) is not None:
            variables[str(name)] = f"${{{name}:-}}" if value is None else text
    return variables
