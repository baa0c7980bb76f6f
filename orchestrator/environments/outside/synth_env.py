"""An environment of synth-ai's hosted service, played a step at a time."""

import uuid
from typing import Any

from orchestrator.config.environments.synth import SynthEnvConfig
from orchestrator.environments.outside.service import Service
from orchestrator.environments.outside.synth_interface import Interface
from orchestrator.environments.outside.synth_seeds import held_out_seeds, training_seeds
from orchestrator.environments.outside.synth_world import Host, World
from orchestrator.environments.protocol import Environment, Opening, Outcome, Session
from orchestrator.environments.seeds import SeedList
from orchestrator.environments.tools import MAX_CALLS, TOO_MANY_CALLS
from orchestrator.errors import InputError
from orchestrator.http import HttpError
from orchestrator.processes.cleanup import clean_up
from orchestrator.records import Task, Turn


class SynthEnvironment(Environment):
    tasks_to_check = 1

    def __init__(self, config: SynthEnvConfig) -> None:
        self.name, self.capacity = config.label, config.max_episodes
        self._service = Service(config, key_header="X-API-Key")
        self._host = Host(self._service, config, run_id=f"rlrun-{uuid.uuid4()}")
        self._interface = Interface(config, self._service.redact)
        self._openings: dict[str, Opening] = {}
        held_out = held_out_seeds(self.name, config.eval, size=None, is_shared=True)
        own = training_seeds(self.name, config.train, None, held_out) if config.train else []
        self.train_tasks, self.eval_tasks = SeedList(own), SeedList(held_out)

    async def start(self) -> None:
        await self._service.start()

    async def rehearse(self, task: Task) -> None:
        session = self.open(task, group_seed=0, seed=0)
        try:
            self._openings[task.id] = await session.prepare()
        except HttpError as error:
            fix = f"check that it has the `env_name` {self._host.config.env_name}, and `env_config`"
            raise InputError(f"{error}; {fix}") from None
        finally:
            await clean_up(session.close(), "a session")

    def check(self, task: Task) -> Opening | None:
        return self._openings.get(task.id)

    def open(self, task: Task, group_seed: int, seed: int) -> Session:
        return SynthSession(World(self._host, task.row["seed"]), self._interface)

    async def close(self) -> None:
        await self._service.close()


class SynthSession(Session):
    def __init__(self, world: World, interface: Interface) -> None:
        self._world, self._interface = world, interface

    async def prepare(self) -> Opening:
        await self._world.create()
        return self._interface.opening(self._world.state.observation)

    async def advance(self, turn: Turn) -> Outcome:
        if not turn.tool_calls:
            reminder = {"role": "user", "content": self._interface.reminder}
            return Outcome([reminder], done=False, info={"tool_errors": 1})
        results, reward, is_over, errors = [], 0.0, False, 0
        notes: list[Any] = []
        for number, call in enumerate(turn.tool_calls):
            if is_over:
                results.append(call.result("The episode is over."))
            elif fault := TOO_MANY_CALLS if number >= MAX_CALLS else self._interface.fault(call):
                results.append(call.result(f"Error: {fault}"))
                errors += 1
            else:
                stepped = await self._world.step({"tool": call.name, "args": call.arguments})
                results.append(call.result(self._interface.text(stepped.observation)))
                notes.append(self._interface.notes(stepped.info))
                reward, is_over = reward + (stepped.reward or 0.0), stepped.is_over
        return Outcome(results, reward, is_over, info={"tool_errors": errors, "steps": notes})

    async def snapshot(self) -> bytes:
        return await self._world.snapshot()

    async def restore(self, snapshot: bytes) -> None:
        await self._world.restore(snapshot)

    async def close(self) -> None:
        await self._world.close()
