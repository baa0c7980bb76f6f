"""Bakes a template on Collimate's gateway, from an image and perhaps requirements."""

import logging
import re
import time

from orchestrator.errors import InputError
from orchestrator.integrations.collimate.client import CollimateNode
from orchestrator.runtime.http import HttpError
from orchestrator.runtime.retries import pause
from orchestrator.sandbox.remote.installing import content_hash
from orchestrator.sandbox.remote.sandbox import MAX_SCRIPT_BYTES

log = logging.getLogger(__name__)

POLL_S = 1.0


def is_image(name: str) -> bool:
    """Whether it is a container image's name. A template's has none of these characters."""
    return bool(re.search("[/:@]", name))


async def bake(
    gateway: CollimateNode, image: str, script: str | None, has_network: bool, timeout_s: float
) -> str:
    """Returns the id of a template in which `script` has run.

    Its name comes from its content, and the gateway bakes a name only once.
    """
    if script and len(script.encode()) > MAX_SCRIPT_BYTES:
        limit = f"{MAX_SCRIPT_BYTES // 2**10} KiB"
        raise InputError(f"Collimate takes requirements of up to {limit}; put these in an image")
    ready: dict[str, object] = {"cmd": script} if script else {}
    if script or has_network:
        ready["network"] = True
    try:
        template = await gateway.bake(f"rlrun-{content_hash(image, ready)}", image, ready)
        await _wait(gateway, template, image, timeout_s)
    except HttpError as error:
        reason = f" ({error.server_message})" if error.server_message else ""
        fix = "; check the key, whose tier must allow baking" * (error.status in (401, 403))
        raise InputError(f"Collimate cannot bake {image}: {error}{reason}{fix}") from None
    return template


async def image_of(gateway: CollimateNode, template: str) -> str:
    try:
        image = (await gateway.template(template)).get("image")
    except HttpError as error:
        raise InputError(f"Collimate cannot find the template `{template}`: {error}") from None
    if not (image and isinstance(image, str)):
        raise InputError(f"Collimate names no image for `{template}`; set `sandbox.image` instead")
    return image


async def _wait(gateway: CollimateNode, template: str, image: str, timeout_s: float) -> None:
    deadline, shown = time.monotonic() + timeout_s, None
    while (status := await gateway.template(template)).get("converge_state") != "converged":
        phase, error = (gateway.quote(status.get(key) or "") for key in ("phase", "error"))
        if phase == "Failed":
            reason = error or "it gives no reason"
            raise InputError(f"Collimate failed to bake {image} as `{template}`: {reason}")
        if time.monotonic() >= deadline:
            raise InputError(
                f"Collimate has not baked {image} as `{template}` within {timeout_s:g} s "
                f"({f'{phase}: {error}' if error else phase}); try again later, or raise "
                "`sandbox.build_timeout_s`"
            )
        if phase != shown:
            log.info("sandbox: Collimate is baking %s (%s)", image, shown := phase)
        await pause(POLL_S)
