"""A run from start to finish. However it ends, its folder says so."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from orchestrator.config.run import Config
from orchestrator.config.writing import to_toml
from orchestrator.errors import InputError, RunError, describe, missing_extra
from orchestrator.planning.plan import Plan
from orchestrator.processes.supervision import supervised
from orchestrator.progress import Progress
from orchestrator.reporting.markdown import render_report
from orchestrator.reporting.summary import summarize
from orchestrator.store import files
from orchestrator.store.provenance import provenance
from orchestrator.store.run_folder import RunFolder, Status

log = logging.getLogger(__name__)


def launch(
    config: Config, config_path: Path, plan: Plan, run_dir: Path | None, progress: Progress
) -> tuple[RunFolder, dict[str, Any]]:
    """The folder and the summary of a run that finished."""
    for module in ("torch", "transformers", "peft"):
        if find_spec(module) is None:
            raise missing_extra(module)
    resolved = to_toml(config)
    folder = RunFolder.create(config.name, run_dir)
    try:
        files.write_text(folder.config, resolved)
        files.write_json(folder.plan, plan.to_json())
        folder.update_run(**provenance(config, config_path))
        with _logging_to(folder.log):
            log.info("run folder: %s", folder.path)
            for notice in plan.notices:
                log.warning("%s", notice)
            with supervised(config.compute, progress, partial(_last_words, folder)):
                from orchestrator.execution.local import execute  # imports torch, which is slow

                execute(config, plan, folder, progress)
    except KeyboardInterrupt as stop:
        _conclude(folder, "interrupted", str(stop))
        raise
    except BaseException as error:  # a user's code may raise SystemExit
        if isinstance(error, InputError) and not folder.evaluations():
            folder.discard()  # nothing was spent, and the corrected command needs the name
            raise
        with folder.log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            traceback.print_exc(file=file)
        _conclude(folder, "failed", describe(error))
        raise RunError(f"{describe(error)}\nThe run failed; see {folder.log}") from error
    return folder, _conclude(folder, "succeeded")


def _last_words(folder: RunFolder, reason: BaseException) -> None:
    _conclude(folder, "failed" if isinstance(reason, RunError) else "interrupted", str(reason))


def _conclude(folder: RunFolder, status: Status, error: str | None = None) -> dict[str, Any]:
    folder.finish(status, error)
    summary = summarize(folder)
    files.write_json(folder.summary, summary)
    files.write_text(folder.report, render_report(folder, summary))
    return summary


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    package = logging.getLogger("orchestrator")
    package.setLevel(logging.INFO)
    package.addHandler(handler)
    try:
        yield
    finally:
        package.removeHandler(handler)
        handler.close()
