"""A writable container whose user and network can change while its files stay."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from orchestrator.errors import InputError
from orchestrator.runtime.concurrency import clean_up
from orchestrator.sandbox.base import CommandResult, Sandbox, SandboxError
from orchestrator.sandbox.container.client import ask
from orchestrator.sandbox.container.runtime import Launch, Runtime
from orchestrator.sandbox.container.sandbox import ContainerSandbox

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

    async def exec(
        self, command: Sequence[str], timeout_s: float, stdin: bytes = b""
    ) -> CommandResult:
        return await self._container.exec(command, timeout_s, stdin)

    async def switch(self, user: str | None, has_network: bool) -> None:
        if has_network != self._launch.spec.has_network:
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
        self._container = await self._open_container(self._launch)
        await clean_up(old.close(), "a sandbox")
