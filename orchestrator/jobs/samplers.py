"""The run's sampling servers, which last from job to job."""

from typing import TYPE_CHECKING

from orchestrator.inference.protocol import Engine
from orchestrator.models.source import ModelSource

if TYPE_CHECKING:
    from orchestrator.jobs.workspace import Workspace


class Samplers:
    async def engine(self, workspace: "Workspace", weights: ModelSource, version: int) -> Engine:
        """Awake, with these weights, under the settings of the workspace's stage."""
        raise NotImplementedError

    async def make_room(self, workspace: "Workspace") -> None:
        """Before the stage's trainer loads: what has its devices sleeps or ends."""

    async def close(self) -> None:
        """`engine` may start them again."""
