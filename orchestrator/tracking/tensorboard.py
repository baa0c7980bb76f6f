"""Writes a run's results as TensorBoard event files."""

import textwrap
import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from orchestrator.config.keys import join_key, leaves
from orchestrator.redaction import redact_settings
from orchestrator.store.run_folder import RunFolder
from orchestrator.tracking.history import TrackedPoint

FLUSH_S = 2


class TensorBoard:
    """Deletes the earlier event files, since TensorBoard's readers disagree about a repeated
    step."""

    def __init__(self, folder: RunFolder) -> None:
        for earlier in folder.tensorboard.glob("events.out.tfevents.*"):
            earlier.unlink()
        self._writer = EventFileWriter(str(folder.tensorboard), flush_secs=FLUSH_S)
        saved = folder.settings()
        config = redact_settings(folder.saved_config(), saved)
        settings = {
            join_key(key): value
            for key, value in leaves(redact_settings(saved, saved))
            if isinstance(value, str | int | float)
        }
        self._add(text_pb("config", textwrap.indent(config, "    ")), 0)  # a Markdown code block
        self._add(hparams_pb(settings, trial_id=str(folder.path)), 0)

    def log(self, point: TrackedPoint) -> None:
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in point.values.items()]
        self._add(Summary(value=values), point.step)

    def close(self, succeeded: bool) -> None:
        self._writer.close()

    def _add(self, summary: Any, step: int) -> None:
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary=summary))
