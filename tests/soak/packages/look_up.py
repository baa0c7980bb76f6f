"""Tasks with an MCP tool, for verifiers 0.4."""

import verifiers.v1 as vf

__all__ = ["LookUpTaskset"]


class Atlas(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "atlas"

    @vf.tool
    def height(self, hill: int) -> str:
        """The height of a hill."""
        return str(7 * hill)


class HillData(vf.TaskData):
    hill: int


class HillTask(vf.Task[HillData]):
    @vf.reward(weight=2.0)
    async def correct(self, trace: vf.Trace) -> float:
        return float(str(7 * self.data.hill) in trace.last_reply)


class LookUpTaskset(vf.Taskset[HillTask, vf.TasksetConfig]):
    @classmethod
    def toolsets(cls, config):
        return [Atlas(vf.SharedToolsetConfig())]

    def load(self):
        for hill in range(1, 21):
            yield HillTask(
                HillData(prompt=f"How high is hill {hill}?", hill=hill), self.config.task
            )


if __name__ == "__main__":
    Atlas.run()
