"""Tells of findings while a stage of RL runs."""

import logging
from dataclasses import asdict

from orchestrator.reporting.findings import LASTING, SUDDEN, WINDOW, Finding, Stretch, held_out_flat
from orchestrator.reporting.stages import stage_histories
from orchestrator.reporting.wording import finding_line
from orchestrator.store.results import Line
from orchestrator.store.run_folder import RunFolder

log = logging.getLogger(__name__)

REMINDER_STEPS = 25


class Lookout:
    def __init__(self, folder: RunFolder, stage: str) -> None:
        self._folder, self._stage = folder, stage
        self._steps = folder.results.metrics(stage)
        self._told_at: dict[str, int] = {}

    def after_step(self, metrics: Line) -> None:
        self._steps.append(metrics)
        recent = Stretch(self._steps[-WINDOW:], self._steps[:WINDOW], self._folder.results)
        for rule in (*SUDDEN, *LASTING) if len(self._steps) >= WINDOW else SUDDEN:
            if self._is_due(rule.__name__):
                self._tell(rule(recent))

    def after_evaluation(self) -> None:
        if self._is_due(held_out_flat.__name__):
            stage = stage_histories(self._folder)[self._stage]
            self._tell(held_out_flat(stage, self._folder.results))

    def _is_due(self, kind: str) -> bool:
        return len(self._steps) - self._told_at.get(kind, -REMINDER_STEPS) >= REMINDER_STEPS

    def _tell(self, finding: Finding | None) -> None:
        if finding:
            self._told_at[finding.kind] = len(self._steps)
            log.warning("%s", finding_line(asdict(finding)))
