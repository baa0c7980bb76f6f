"""Writes the summary and the reports into the run folder."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError, describe_error
from orchestrator.reporting.html.run_report import render_run_page
from orchestrator.reporting.markdown import render_report
from orchestrator.reporting.summary import summarize
from orchestrator.store import files
from orchestrator.store.permissions import write_restricted
from orchestrator.store.run_folder import RunFolder

log = logging.getLogger(__name__)


def write_reports(folder: RunFolder) -> dict[str, Any]:
    """Writes the reports from the run's own process.

    That process may be killed within a second, so the slow HTML page comes last.
    """
    summary = summarize(folder)
    files.write_json(folder.summary, summary)
    files.write_text(folder.report, render_report(folder, summary))
    try:
        _write(folder, folder.page, render_run_page(folder, summary))
    except Exception as error:  # the results are safe, and must not be called a failure
        name = folder.page.name
        log.warning("%s could not be written (%s); try `rlrun report`", name, describe_error(error))
    return summary


def rebuild_reports(folder: RunFolder) -> dict[str, Any]:
    """Writes the reports from another process, without taking the run's lock.

    A run records its end or its resume before it writes its reports. If that record is unchanged
    after our last write, we have not overwritten a newer report. Otherwise we start again.
    """
    while True:
        phase, summary = _phase(folder), summarize(folder)
        try:
            for path, text in list(_documents(folder, summary)):
                if _phase(folder) == phase:
                    _write(folder, path, text, is_shared=True)
        except OSError as error:
            raise InputError(f"can't write a report in {folder.path}: {error.strerror}") from None
        if _phase(folder) == phase:
            return summary


def _write(folder: RunFolder, path: Path, text: str, is_shared: bool = False) -> None:
    """The page has thumbnails, so it is no more readable than the images."""
    if path == folder.page and (images := folder.results.images.one_of_each_access()):
        write_restricted(path, text, images, is_shared)
    else:
        files.write_text(path, text, is_shared)


def _documents(folder: RunFolder, summary: dict[str, Any]) -> Iterator[tuple[Path, str]]:
    yield folder.summary, files.json_text(summary)
    yield folder.report, render_report(folder, summary)
    yield folder.page, render_run_page(folder, summary)


def _phase(folder: RunFolder) -> tuple[str, int]:
    run = folder.run()
    return run["status"], len(run["resumes"])
