"""The run's placement group, in the agent."""

import asyncio
import os
import uuid

from ray.util import placement_group, placement_group_table, remove_placement_group

from orchestrator.cluster.ray.fitting import Size
from orchestrator.cluster.ray.variables import SWEEP_VARIABLE


class Reservation:
    """Ray frees it when the agent dies."""

    def __init__(self, bundles: list[Size]) -> None:
        self._family = f"rlrun-{os.environ.get(SWEEP_VARIABLE) or uuid.uuid4().hex}-"
        self.group = placement_group(
            [{"CPU": cpus} | ({"GPU": gpus} if gpus else {}) for cpus, gpus in bundles],
            strategy="STRICT_SPREAD",
            name=self._family + uuid.uuid4().hex[:8],
        )

    async def standing(self, seconds: float) -> str:
        """`granted` as soon as it is. After the wait, `queued` if other trials of its sweep hold
        places, and else `busy`."""
        if await asyncio.to_thread(self.group.wait, seconds):
            return "granted"
        held = (each for each in placement_group_table().values() if each["state"] == "CREATED")
        return "queued" if any(each["name"].startswith(self._family) for each in held) else "busy"

    def node_ids(self) -> list[str]:
        nodes = placement_group_table(self.group)["bundles_to_node_id"]
        return [nodes[number] for number in sorted(nodes)]

    def release(self) -> None:
        remove_placement_group(self.group)
