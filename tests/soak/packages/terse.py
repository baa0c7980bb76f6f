"""Attempts that are compared with each other, for verifiers 0.4."""

import asyncio

import verifiers.v1 as vf

__all__ = ["TerseEnv", "TerseTaskset"]


class HillData(vf.TaskData):
    answer: str


class HillTask(vf.Task[HillData]):
    @vf.reward(weight=2)
    async def correct(self, trace: vf.Trace) -> float:
        return float(self.data.answer in trace.last_reply)


class TerseTaskset(vf.Taskset[HillTask, vf.TasksetConfig]):
    def load(self):
        for hill in range(1, 25):
            data = HillData(prompt=f"How high is hill {hill}?", answer="7")
            yield HillTask(data, self.config.task)


class TerseEnvConfig(vf.EnvConfig):
    speaker: vf.AgentConfig = vf.AgentConfig()


class TerseEnv(vf.Env[TerseEnvConfig]):
    async def run(self, task, agents):
        await asyncio.gather(*(agents.speaker.run(task) for _ in range(2)))

    async def finalize(self, task, episode):
        least = min(len(trace.last_reply) for trace in episode.traces)
        for trace in episode.traces:
            trace.record_reward("shortest", float(len(trace.last_reply) == least), 0.25)
