"""Runs and reports `rlrun burst`. It is apart from the command because its imports are slow."""

import json
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.cli.progress import showing_progress
from orchestrator.config.document import ConfigDocument
from orchestrator.config.files import ConfigFile
from orchestrator.config.issues import SET_OPTION, ConfigError
from orchestrator.config.loading import ConfigDraft
from orchestrator.config.overrides import Override, is_variable
from orchestrator.config.run import GradingConfig
from orchestrator.config.sandbox import SandboxConfig
from orchestrator.config.toml_syntax import parse_toml
from orchestrator.errors import InputError
from orchestrator.runtime.signals import run_async
from orchestrator.sandbox.burst import BurstResult, Lifecycle, histogram, percentile, run_burst
from orchestrator.wording import counted

log = logging.getLogger(__name__)
log.setLevel(logging.INFO)

PERCENTILES = (10, 25, 50, 75, 90, 95, 99, 100)
PHASE_PERCENTILES = (50, 90)
BUCKETS = 11
BAR_WIDTH = 40
LONGEST_SILENCE_S = 5.0


def load_sandbox(path: Path | None, overrides: Sequence[str], **options: object) -> SandboxConfig:
    """Loads only `[sandbox]`. A command-line option takes precedence over `--set`."""
    given = [
        f"sandbox.{key}={json.dumps(value, ensure_ascii=False)}"
        for key, value in options.items()
        if value is not None
    ]
    variables = [text for text in overrides if is_variable(text)]
    if variables and not path:
        raise InputError("--var needs a template; name one")
    changes = [Override.read(text) for text in (*overrides, *given) if not is_variable(text)]
    if other := next((each for each in changes if each.parts[0] != "sandbox"), None):
        raise InputError(f"--set {other.text}: a burst reads only keys that begin with `sandbox.`")
    blank = ConfigFile(Path(SET_OPTION), "", parse_toml(""))
    document = ConfigDocument.read(path, variables) if path else ConfigDocument([blank])
    # Unknown sections stay, so that a misspelt [sandbox] is reported.
    unread = GradingConfig.model_fields.keys() - {"sandbox"}
    document.data = {key: value for key, value in document.data.items() if key not in unread}
    document.overrides = [each.apply(document.data) for each in changes]
    draft = ConfigDraft(document, GradingConfig)
    from orchestrator.validation.runner import config_errors

    if errors := [
        each for each in config_errors(draft) if each.key.partition(".")[0] not in unread
    ]:
        raise ConfigError(errors)
    if not draft.config:
        raise ConfigError(document.errors)
    return draft.config.sandbox


def run_with_progress(config: SandboxConfig, n: int, code: str | None) -> BurstResult:
    with showing_progress() as progress:
        progress.begin_stage("burst")
        progress.begin_activity("lifecycles", n)
        report = _progress_lines()

        def advance(burst: BurstResult) -> None:
            progress.rollouts_done += 1
            report(burst)

        return run_async(run_burst(config, n, code, advance))


def _progress_lines() -> Callable[[BurstResult], None]:
    """Returns a callback that logs progress, for when stderr is not a terminal."""
    last_heard = time.monotonic()

    def report(burst: BurstResult) -> None:
        nonlocal last_heard
        done = len(burst.successes) + burst.failed
        if done == burst.n or time.monotonic() - last_heard > LONGEST_SILENCE_S:
            last_heard = time.monotonic()
            log.info("burst  lifecycles %d/%d  %d failed", done, burst.n, burst.failed)

    return report


def to_json(burst: BurstResult) -> dict[str, Any]:
    return {
        "backend": burst.backend,
        "n": burst.n,
        "ok": len(burst.successes),
        "concurrency": burst.concurrency,
        "startup_s": burst.startup_s,
        "elapsed_s": burst.elapsed_s,
        "lifecycles_per_s": burst.lifecycles_per_s,
        "latency_ms": _percentiles(_totals_ms(burst), PERCENTILES),
        "phases_ms": _phases_ms(burst),
        "errors": {kind: asdict(failures) for kind, failures in burst.errors.items()},
    }


def burst_lines(burst: BurstResult) -> Iterator[str]:
    yield (
        f"{len(burst.successes):,} of {counted(burst.n, 'lifecycle')} ok on {burst.backend}, "
        f"{burst.concurrency} at once, in {burst.elapsed_s:.2f} s: "
        f"{burst.lifecycles_per_s:,.1f} per second"
    )
    yield f"Start-up, which is not in that rate: {burst.startup_s:.2f} s"
    if totals := _totals_ms(burst):
        yield "\nMilliseconds for a lifecycle"
        buckets = histogram(totals, BUCKETS)
        fullest = max(count for _, _, count in buckets)
        for low, high, count in buckets:
            bar = "#" * -(-count * BAR_WIDTH // fullest)
            yield f"  {low:8.1f} to {high:8.1f} {count:7,} {bar}".rstrip()
        yield f"\n  {_in_a_row(_percentiles(totals, PERCENTILES))}"
        yield "\nMilliseconds for a phase"
        for phase, values in _phases_ms(burst).items():
            yield f"  {phase:8}{_in_a_row(values)}"
    if burst.errors:
        yield "\nErrors"
        for kind, failures in sorted(burst.errors.items(), key=lambda item: -item[1].count):
            yield f"  {failures.count:,} {kind}, such as: {' '.join(failures.example.split())}"


def _totals_ms(burst: BurstResult) -> list[float]:
    return sorted(1000 * sum(each) for each in burst.successes)


def _phases_ms(burst: BurstResult) -> dict[str, dict[str, float]]:
    return {
        phase: _percentiles(sorted(1000 * each[i] for each in burst.successes), PHASE_PERCENTILES)
        for i, phase in enumerate(Lifecycle._fields)
    }


def _percentiles(ordered: Sequence[float], percents: Sequence[int]) -> dict[str, float]:
    return {f"p{each}": percentile(ordered, each) for each in percents} if ordered else {}


def _in_a_row(values: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.1f}" for name, value in values.items())
