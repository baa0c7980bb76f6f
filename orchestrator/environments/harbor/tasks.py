"""Reads one task folder, in Harbor's layout or in Terminal-Bench's older one."""

import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from orchestrator.environments.harbor.compose import COMPOSE_FILE, Service, read_service
from orchestrator.environments.harbor.files import (
    TaskError,
    checksum,
    file_hashes,
    read_text,
    require_inside,
)
from orchestrator.environments.harbor.schema import EnvironmentTable, Table, TaskToml, TaskYaml
from orchestrator.sandbox.dockerfile import Instruction, last_stage, parse_dockerfile

TableT = TypeVar("TableT", bound=Table)

TASK_FILES = ("task.toml", "task.yaml")
PRIVATE_NAMES = ("tests", "solution.sh", "solution.yaml", "run-tests.sh", "task.yaml")
"""In the older layout, these lie in the folder that the image is built from."""
CANARY = re.compile(
    r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\Z))*(?:[ \t]*\n)*", re.IGNORECASE
)
NO_SERVERS = "and no process outlives its command here"
PLAIN_ENTRYPOINT = re.compile(r'(\[\s*)?("?(/usr)?(/bin/)?(ba)?sh"?\s*(,\s*"-l?c?"\s*)?|"")?\]?')


@dataclass(frozen=True)
class TaskImage:
    """What the model's sandbox, or a separate verifier's, starts from."""

    settings: EnvironmentTable
    folder: Path
    """What it is built from. It need not exist if the settings name an image."""
    dockerfile: list[Instruction] | None
    withheld: frozenset[str] = frozenset()
    """The names in `folder` that the build must not see."""


@dataclass(frozen=True)
class HarborTask:
    name: str
    folder: Path
    instruction: str
    settings: TaskToml
    image: TaskImage
    verifier_image: TaskImage | None
    """Set if the verifier has a sandbox of its own."""
    has_tests_in_image: bool
    is_older_layout: bool
    checksum: str
    image_checksum: str

    @property
    def test_script(self) -> Path:
        return self.folder / ("run-tests.sh" if self.is_older_layout else "tests/test.sh")

    @property
    def solution_script(self) -> Path | None:
        script = self.folder / ("solution.sh" if self.is_older_layout else "solution/solve.sh")
        return script if script.is_file() else None

    @property
    def has_changed(self) -> bool:
        try:
            return checksum(file_hashes(self.folder)) != self.checksum
        except (OSError, TaskError):
            return True


def read_task(name: str, folder: Path) -> HarborTask:
    """Raises `TaskError` if no sandbox could run it. `folder` has no links in its path."""
    try:
        return _read_task(name, folder)
    except OSError as error:
        raise TaskError(f"{error.filename} cannot be read: {error.strerror}") from None


def _read_task(name: str, folder: Path) -> HarborTask:
    is_older = not (folder / "task.toml").exists() and (folder / "task.yaml").exists()
    if is_older:
        older = _read_table(folder / "task.yaml", yaml.safe_load, TaskYaml)
        settings, instruction = older.as_toml(), older.instruction
    else:
        settings = _read_table(folder / "task.toml", tomllib.loads, TaskToml)
        _check_settings(settings)
        instruction = read_text(folder / "instruction.md", folder)
    if not (instruction := CANARY.sub("", instruction)).strip():
        raise TaskError("its instruction is empty")
    image = _read_image(folder, folder / ("" if is_older else "environment"), settings.environment)
    verifier_image, has_tests = _read_verifier_image(folder, settings, image)
    hashes, context = file_hashes(folder), image.folder.relative_to(folder).parts
    image_files = [
        (parts[len(context) :], value)
        for path, value in hashes.items()
        if (parts := tuple(path.split("/")))[: len(context)] == context
        and parts[0] not in image.withheld
    ]
    task = HarborTask(
        name,
        folder,
        instruction,
        settings,
        image,
        verifier_image,
        has_tests,
        is_older,
        checksum(hashes),
        checksum([image.settings.docker_image, image_files]),
    )
    if not has_tests and not task.test_script.is_file():
        raise TaskError(f"it has no {task.test_script.relative_to(folder)}")
    for script in filter(None, [None if has_tests else task.test_script, task.solution_script]):
        with script.open("rb") as file:
            if file.readline(1024).endswith(b"\r\n"):
                name = script.relative_to(folder).as_posix()
                raise TaskError(f"{name} has Windows line endings, which a shell cannot run")
    for path in hashes:
        if path.partition("/")[0] in ("solution", *PRIVATE_NAMES):
            require_inside(folder / path, folder)
    return task


def _read_table(file: Path, parse: Callable[[str], Any], table: type[TableT]) -> TableT:
    try:
        return table.model_validate(parse(read_text(file, file.parent)))
    except ValidationError as error:
        first = error.errors()[0]
        key = f", `{'.'.join(map(str, first['loc']))}`" * bool(first["loc"])
        raise TaskError(f"{file.name}{key}: {first['msg'].removeprefix('Value error, ')}") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise TaskError(f"{file.name}: {' '.join(str(error).split()):.200}") from None


def _check_settings(settings: TaskToml) -> None:
    verifier = settings.verifier
    if settings.steps:
        raise TaskError("it has several steps, which is not supported")
    if verifier.environment and verifier.environment_mode == "shared":
        raise TaskError('task.toml has a [verifier.environment] with environment_mode = "shared"')
    services = {each.service for each in settings.artifacts} | {e.service for e in verifier.collect}
    if others := sorted(services - {"main"}):
        raise TaskError(f"it collects from the service `{others[0]}`, and a sandbox has no others")
    for table in filter(None, (settings.environment, verifier.environment)):
        if table.os.lower() != "linux":
            raise TaskError(f"it needs {table.os}, and sandboxes run Linux")
        if table.gpus or table.tpu:
            raise TaskError(f"it needs a {'GPU' if table.gpus else 'TPU'}, and sandboxes have none")
        if table.mcp_servers:
            raise TaskError("it gives the model MCP servers, which is not supported")
        if table.healthcheck:
            raise TaskError(f"it has a healthcheck, which waits for a server, {NO_SERVERS}")


def _read_image(task: Path, folder: Path, settings: EnvironmentTable) -> TaskImage:
    service = Service()
    if (folder / COMPOSE_FILE).exists():
        service = read_service(read_text(folder / COMPOSE_FILE, task))
    context = (folder / service.context).resolve()
    if not context.is_relative_to(folder):
        raise TaskError(f"its image would be built from {context}, which is outside {folder}")
    own = {
        "docker_image": settings.docker_image or service.image,
        "workdir": settings.workdir or service.workdir,
        "env": service.variables | settings.env,
    }
    settings, file = settings.model_copy(update=own), context / "Dockerfile"
    if settings.docker_image and not file.exists():
        return TaskImage(settings, context, None)
    dockerfile = parse_dockerfile(read_text(file, task))
    if not any(each.keyword == "FROM" for each in dockerfile):
        raise TaskError("its Dockerfile has no FROM")
    entrypoints = [each for each in last_stage(dockerfile) if each.keyword == "ENTRYPOINT"]
    if entrypoints and not PLAIN_ENTRYPOINT.fullmatch(entrypoints[-1].arguments):
        raise TaskError(f"its Dockerfile starts a program at {entrypoints[-1]}, {NO_SERVERS}")
    image = TaskImage(settings, context, dockerfile)
    if context != task:
        return image
    # As in Harbor, the build gets `tests` or the solution only if it asks for them by name.
    copies = (each.arguments for each in dockerfile if each.keyword in ("COPY", "ADD"))
    sources = (word.strip('[",') for text in copies for word in text.split()[:-1])
    named = {source.removeprefix("./").partition("/")[0] for source in sources}
    return replace(image, withheld=frozenset(PRIVATE_NAMES) - named)


def _read_verifier_image(
    task: Path, settings: TaskToml, image: TaskImage
) -> tuple[TaskImage | None, bool]:
    """The image of a separate verifier, and whether that holds the tests already."""
    own, tests = settings.verifier.environment, task / "tests"
    if not own and settings.verifier.environment_mode != "separate":
        return None, False
    if own and own.docker_image:
        return _read_image(task, tests, own), True
    if (tests / "Dockerfile").exists() or (tests / COMPOSE_FILE).exists():
        table = (own or settings.environment).model_copy(update={"docker_image": None})
        return _read_image(task, tests, table), True
    if own:
        name = {"docker_image": image.settings.docker_image}
        image = replace(image, settings=own.model_copy(update=name))
    return image, False
