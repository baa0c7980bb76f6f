"""The `dataset` environment: a task for each row of the user's files or hub data sets."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from orchestrator.config.checks import CheckContext
from orchestrator.config.environment import PromptedConfig, RowsConfig
from orchestrator.config.graders import OptionalGraders
from orchestrator.config.issues import Issue
from orchestrator.config.section import ImageColumns, Text
from orchestrator.data.fingerprints import Fingerprint, prompt_fingerprint, row_fingerprint
from orchestrator.data.prompts import PROMPT_COLUMNS, PromptBuilder, RowError
from orchestrator.data.tasks import row_tasks
from orchestrator.records import Task

if TYPE_CHECKING:
    from orchestrator.environments.base import Environment


class DatasetConfig(PromptedConfig, RowsConfig):
    """Your own data set. Each row is a prompt that gets one reply, or several turns if there are
    tools."""

    kind: Literal["dataset"]
    prompt: Text | None = None
    """The user's message, as a Jinja template that can use the row's columns. Default: the row's
    `messages` or `prompt`."""
    system: Text | None = None
    """A system message, as a Jinja template that can use the row's columns."""
    graders: OptionalGraders = []
    """The reward functions. The reward is the weighted sum of their scores. Only a stage that needs
    no rewards, such as `distill`, can do without."""
    row_tools: bool | None = None
    """Whether the JSON schemas in a row's `tools` column are offered to the model. Default: only if
    there is a `call_tool` to run them."""

    @property
    def offers_row_tools(self) -> bool | None:
        if self.row_tools is None and self.call_tool:
            return True
        return self.row_tools

    def own_image_columns(self) -> ImageColumns:
        return ImageColumns.of(self.images, () if self.prompt else PROMPT_COLUMNS)

    def check(self, context: CheckContext) -> Iterator[Issue]:
        if not self.graders and context.needs_rewards:
            message = 'is required; add [[environment.graders]], for example with kind = "math"'
            yield context.error(".graders", message, "stages")

    def expected_columns(self) -> list[str]:
        return [*PromptBuilder(self.prompt, self.system).columns, *super().expected_columns()]

    def build(self, sandboxes: object) -> "Environment":
        from orchestrator.environments.prompted import PromptedEnvironment

        prompt_builder = PromptBuilder(self.prompt, self.system, self.continue_final_message)

        def fingerprint(task: Task) -> Fingerprint:
            try:
                return prompt_fingerprint(task, prompt_builder)
            except RowError:
                if not self.eval:  # a split needs every row's prompt
                    raise
                return row_fingerprint(task)  # preflight reports the row, if the run uses it

        return PromptedEnvironment(self, *row_tasks(self, fingerprint))
