"""A writable container whose user and network can change while its files stay."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from orchestrator.errors import InputError
from orchestrator.runtime.concurrency import clean_up
from orchestrator.sandbox.base import CommandResult, Sandbox, SandboxError
from orchestrator.sandbox.container.client import ask
from orchestrator.sandbox.container.runtime import Launch, Runtime
from orchestrator.sandbox.container.sandbox import ContainerSandbox
from orchestrator.sandbox.supervision import KILLED

SAVE_DEADLINE_S = 600.0


class SwitchingSandbox(Sandbox):
    """A running container cannot be given a network. So its files are saved as an image, and
    another container is started from that."""

    def __init__(
        self,
        container: ContainerSandbox,
        runtime: Runtime,
        launch: Launch,
        open_container: Callable[[Launch], Awaitable[ContainerSandbox]],
    ) -> None:
        self._container, self._runtime, self._launch = container, runtime, launch
        self._open_container = open_container
        self._removals: list[list[str]] = []
        self._sound_image = launch.image
        self._fatal_result: CommandResult | None = None

    async def exec(
        self, command: Sequence[str], timeout_s: float, stdin: bytes = b""
    ) -> CommandResult:
        return self._fatal_result or await self._container.exec(command, timeout_s, stdin)

    async def switch(self, user: str | None, has_network: bool) -> None:
        # A container that a command has killed has no files to save, which is no outage.
        if has_network != self._launch.spec.has_network and not self._container.fatal_result:
            await self._start_again(has_network)
        self._container.user = user or self._launch.image.user

    async def close(self) -> None:
        await self._container.close()
        while self._removals:
            await ask(self._removals.pop())

    async def _start_again(self, has_network: bool) -> None:
        old, launch = self._container, self._launch
        image = f"localhost/{old.name}"
        if not (commands := self._runtime.saving_commands(old.name, image)):
            raise InputError(f"{self._runtime.name} cannot change the network of a sandbox")
        self._removals.append(commands[1])
        if error := (await ask(commands[0], SAVE_DEADLINE_S))[1]:
            raise SandboxError("runtime", f"the container's files cannot be saved: {error}")
        self._launch = replace(
            launch,
            image=replace(launch.image, name=image),
            spec=replace(launch.spec, has_network=has_network),
        )
        try:
            self._container = await self._open_container(self._launch)
        except SandboxError as error:
            # If the task's own image starts, commands have broken this one. That must count against
            # them, or they could trade a bad reward for none.
            sound = replace(self._launch, image=self._sound_image)
            self._container = await self._open_container(sound)
            self._fatal_result = CommandResult(KILLED, stderr=str(error).encode())
        await clean_up(old.close(), "a sandbox")
