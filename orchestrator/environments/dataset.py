"""The `dataset` environment: a task for each row of the user's files or hub data sets."""

from typing import TYPE_CHECKING, Literal

from orchestrator.config.environment import PromptedConfig, RowsConfig
from orchestrator.config.graders import Graders
from orchestrator.config.section import Text
from orchestrator.data.fingerprints import Fingerprint, prompt_fingerprint, row_fingerprint
from orchestrator.data.prompts import PromptBuilder, RowError
from orchestrator.data.tasks import row_tasks
from orchestrator.environments.base import Environment
from orchestrator.records import Task

if TYPE_CHECKING:
    from orchestrator.sandbox.pool import SandboxPool


class DatasetConfig(PromptedConfig, RowsConfig):
    """Your own rows. Each is asked once, unless there are tools."""

    kind: Literal["dataset"]
    prompt: Text | None = None
    """Jinja over the row. Default: the row's `messages` or `prompt`."""
    system: Text | None = None
    """Jinja over the row, for a system message."""
    graders: Graders
    """The reward is their weighted sum."""

    def expected_columns(self) -> list[str]:
        golds = (name for each in self.graders for names in each.columns.values() for name in names)
        return [*PromptBuilder(self.prompt, self.system).columns, *golds]

    def build(self, sandboxes: "SandboxPool") -> Environment:
        from orchestrator.environments.prompted import PromptedEnvironment

        prompt_builder = PromptBuilder(self.prompt, self.system)

        def fingerprint(task: Task) -> Fingerprint:
            try:
                return prompt_fingerprint(task, prompt_builder)
            except RowError:
                if not self.eval:  # a split needs every row's prompt
                    raise
                return row_fingerprint(task)  # preflight reports the row, if the run uses it

        return PromptedEnvironment(self, *row_tasks(self, fingerprint), sandboxes)
