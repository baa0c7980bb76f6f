"""Which rank a failure is due to, in words for the user."""

import time
from contextlib import suppress

from orchestrator.errors import RunError
from orchestrator.heartbeat import PULSE_S
from orchestrator.processes.restarts import how_it_ended, last_lines, quoted_lines
from orchestrator.training.ranks import torchrun
from orchestrator.training.ranks.link import Link
from orchestrator.training.ranks.messages import FIRST_WORDS

FROZEN_S = 10 * PULSE_S


def loss(lost: list[Link], with_node: bool) -> RunError:
    """Once all have been stopped, since only then does torchrun say how a rank ended."""
    service, by_rank = lost[0].service, {link.rank: link for link in lost}
    for rank, ending in torchrun.endings(service).items():
        if rank in by_rank:
            return _with_last_lines(by_rank[rank], ending)
    if with_node and service.ending.result() != how_it_ended(0):
        return service.failure()
    return _with_last_lines(lost[0], "has ended")


def stall(busy: list[Link], seconds: float) -> RunError:
    quietest = min(busy, key=lambda link: link.heard_at)
    is_frozen = time.monotonic() - quietest.heard_at > min(FROZEN_S, seconds / 2)
    link, state = (quietest, "is frozen, and ") if is_frozen else (busy[0], "")
    return _with_last_lines(
        link,
        f"{state}has made no progress for {seconds:g} s (if that is only slow, raise "
        "compute.stall_timeout_s)",
    )


def _with_last_lines(link: Link, event: str) -> RunError:
    lines = ""
    with suppress(OSError), link.log.open("rb") as file:
        lines = last_lines(file.fileno())
    lines = lines[max(0, lines.rfind(FIRST_WORDS)) :]  # those before are an earlier launch's
    return RunError(f"{link.name} {event}; see {link.log}. {quoted_lines(lines)}")
