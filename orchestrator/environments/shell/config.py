"""The schema, checks and factory of the `shell` environment."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, PositiveInt

from orchestrator.config.checks import CheckContext
from orchestrator.config.environment import OriginalRows, RowsConfig
from orchestrator.config.issues import Issue
from orchestrator.config.sandbox import IMAGE_KEYS, NEEDS_IMAGES
from orchestrator.config.section import FilePath, HubData, ImageColumns, Text
from orchestrator.config.traits import Trait
from orchestrator.data.prompts import PROMPT_COLUMNS, PromptBuilder
from orchestrator.data.tasks import row_tasks
from orchestrator.environments.base import Environment
from orchestrator.environments.shell.sources import has_login
from orchestrator.environments.shell.tasks import (
    SHELL_COLUMNS,
    SWE_BENCH_TEST_COLUMNS,
    ShellSettings,
    ShellTaskReader,
)

if TYPE_CHECKING:
    from orchestrator.sandbox.pool import SandboxPool


class ShellConfig(ShellSettings, RowsConfig):
    """Tasks that are done with a shell in one sandbox, and verified in another."""

    kind: Literal["shell"]
    prompt: Text | None = None
    """The user's message, as a Jinja template that can use the row's columns. Default: the row's
    `messages` or `prompt`."""
    system: Text | None = None
    """A system message, as a Jinja template that can use the row's columns."""
    task_files: list[FilePath] = []
    """Copied into every task's working folder, beside the row's own."""
    verifier_files: Annotated[list[FilePath], Trait.GRADING] = []
    """Copied into the verifier's working folder. The task's sandbox never holds them."""
    max_output_bytes: Annotated[int, Field(ge=16, le=2**20)] = 2048
    """How much of the end of a command's stdout, and of its stderr, the model is shown."""
    capacity: PositiveInt | None = None
    """The most concurrent episodes. Default: 32 with `container`, 24 with
    `collimate` or `prime`, and else 256, or `sandbox.concurrency` if that is more."""

    _first_source: str | HubData | None = None

    uses_sandbox = True

    def follow(self, original: OriginalRows) -> None:
        """The paths in a stage's rows still start at the file that it chose them from."""
        super().follow(original)
        self._first_source = original.train or self.eval

    @property
    def prompt_templates(self) -> tuple[str | None, str | None]:
        return self.prompt, self.system

    def check(self, context: CheckContext) -> Iterator[Issue]:
        for key in ("image", "verifier_image"):
            if getattr(self, key) and context.settings.sandbox.backend not in IMAGE_KEYS:
                yield context.error(f".{key}", NEEDS_IMAGES, "sandbox.backend")
        if has_login(self.repository or ""):
            yield context.error(
                ".repository",
                "holds a login, which would be saved in the run folder; give it to a credential "
                "helper of git's",
            )

    def own_image_columns(self) -> ImageColumns:
        """No column is used unasked, since a row's `image` is that of its container."""
        return ImageColumns.of(self.images or False, () if self.prompt else PROMPT_COLUMNS)

    def expected_columns(self) -> list[str]:
        columns = PromptBuilder(self.prompt, self.system).columns
        return [*columns, *SHELL_COLUMNS, *SWE_BENCH_TEST_COLUMNS, *super().expected_columns()]

    def row_validator(self, sandbox_backend: str) -> ShellTaskReader:
        return ShellTaskReader(
            self.model_dump_json(include=set(ShellSettings.model_fields)),
            tuple(Path(file).name for file in self.task_files),
            tuple(Path(file).name for file in self.verifier_files),
            has_images=sandbox_backend in IMAGE_KEYS,
            sources=self._row_files,
        )

    @property
    def _row_files(self) -> tuple[str, ...]:
        sources = [self._first_source] if self._first_source else [self.train, self.eval]
        return tuple(each.partition(".py:")[0] for each in sources if isinstance(each, str))

    def build(self, sandboxes: "SandboxPool") -> Environment:
        from orchestrator.environments.shell.environment import ShellEnvironment, default_capacity
        from orchestrator.environments.shell.loading import TaskLoader
        from orchestrator.environments.shell.verifier import Verifier
        from orchestrator.environments.shell.workspace import load_files

        return ShellEnvironment(
            self.label,
            *row_tasks(self),
            capacity=self.capacity or default_capacity(sandboxes),
            sandboxes=sandboxes,
            images=(self.image, self.verifier_image),
            prompt_builder=PromptBuilder(self.prompt, self.system, self.continue_final_message),
            read_task=self.row_validator(sandboxes.backend),
            loader=TaskLoader(
                sandboxes, load_files(self.task_files), load_files(self.verifier_files)
            ),
            verifier=Verifier(sandboxes),
            max_output_bytes=self.max_output_bytes,
        )
