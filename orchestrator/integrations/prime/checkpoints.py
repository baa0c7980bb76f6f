"""Runs an installation once, and keeps the resulting disk on Prime for sandboxes to start from."""

import json
import logging
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.integrations.prime.machine import PrimeMachine
from orchestrator.integrations.prime.service import PrimeService
from orchestrator.sandbox.base import SandboxError
from orchestrator.sandbox.cache import cache_folder, holding_one_of
from orchestrator.sandbox.remote.installing import content_hash
from orchestrator.sandbox.remote.sandbox import GuestError, describe_exit

log = logging.getLogger(__name__)

SAVE_DEADLINE_S = 600
# Prime bills for storage, so a checkpoint expires. A run never starts from one that soon will.
KEPT, REUSED = timedelta(days=30), timedelta(days=10)
FOLDER = '"${TMPDIR:-/tmp}"/rlrun-install'


async def checkpoint_after(
    script: str,
    what: str,
    base: object,
    service: PrimeService,
    open_machine: Callable[[], AbstractAsyncContextManager[PrimeMachine]],
    timeout_s: int,
) -> str:
    """The id of a checkpoint in which `script` has installed `what`.

    `base` is all else that decides the disk's content, such as the image.
    """
    account = service.client.client.config
    name = content_hash(account.base_url, account.team_id, base, script)
    record = cache_folder("prime") / f"{name}.json"
    async with holding_one_of(record.with_suffix(".lock")):
        if checkpoint := await _recorded(record, service):
            return checkpoint
        log.info("sandbox: installing %s on Prime", what)
        async with open_machine() as machine:
            await _install(machine, script, what, timeout_s)
            client, seconds = service.client, int(KEPT.total_seconds())
            checkpoint = (await service.call(client.checkpoint(machine.id, seconds))).id
            saving = client.wait_for_checkpoint(checkpoint, SAVE_DEADLINE_S)
            await service.call(saving, SAVE_DEADLINE_S)
        with suppress(OSError):  # then the next run installs again
            record.write_text(json.dumps({"id": checkpoint, "made": datetime.now(UTC).isoformat()}))
        return checkpoint


async def _recorded(record: Path, service: PrimeService) -> str | None:
    try:
        fields = json.loads(record.read_bytes())  # noqa: ASYNC240
        checkpoint, age = fields["id"], datetime.now(UTC) - datetime.fromisoformat(fields["made"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
    if age > REUSED:
        return None
    try:
        found = await service.call(service.client.get_checkpoint(checkpoint))
    except SandboxError as error:
        if error.kind in ("http_403", "http_404"):  # deleted, or another account's
            return None
        raise
    return found.id if found.state == "DURABLE" else None


async def _install(machine: PrimeMachine, script: str, what: str, timeout_s: int) -> None:
    try:
        await machine.upload(FOLDER, "install.sh", script.encode())
    except GuestError as error:
        raise InputError(f"installing {what} on Prime failed: {error}") from None
    command = f"sh {FOLDER}/install.sh < /dev/null 2>&1 && rm -r {FOLDER} && sync -f /"
    exit_code, text = await machine.run(command, timeout_s)
    if exit_code != 0:
        ending = describe_exit(exit_code, text, max_characters=600)
        raise InputError(f"installing {what} on Prime ended with {ending}")
