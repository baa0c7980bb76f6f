import os
import secrets

import wandb

from orchestrator.config.tracking import WandbConfig
from orchestrator.store import files
from orchestrator.store.run_folder import RunFolder
from orchestrator.tracking.protocol import Point
from orchestrator.tracking.requirements import wandb_mode

# W&B's own step can't serve: it takes each once, and an evaluation shares a training step's.
AXIS = "global_step"
MAX_TAG_LENGTH = 64


class Wandb:
    """Offline, the run's log is written afresh. A server takes nothing back, so there the points
    that its summary already has are left out."""

    def __init__(self, folder: RunFolder) -> None:
        config = folder.settings()
        settings = WandbConfig(**config["tracking"]["wandb"])
        run_id = _run_id(folder)
        os.environ["WANDB_MODE"] = mode = wandb_mode(settings)
        if mode == "online":
            os.environ["WANDB_API_KEY"] = os.environ[settings.api_key_env].strip()
        else:
            os.environ["WANDB_ERROR_REPORTING"] = "false"  # which would reach the network
            for earlier in folder.wandb.glob(f"offline-run-*-{run_id}"):
                files.remove(earlier)
        self._run = wandb.init(
            dir=folder.path,
            id=run_id,
            resume="allow" if mode == "online" else None,
            entity=settings.entity,
            project=settings.project,
            group=settings.group,
            name=config["name"],
            tags=[f"{key}={value}"[:MAX_TAG_LENGTH] for key, value in config["tags"].items()],
            # Its figures on the system and the program would be those of this helper process.
            settings=wandb.Settings(
                console="off", disable_git=True, x_disable_meta=True, x_disable_stats=True
            ),
        )
        self._run.config.update(config, allow_val_change=True)
        self._run.define_metric("*", step_metric=AXIS)
        self._sent = dict(self._run.summary)

    def log(self, point: Point) -> None:
        if point.step > self._sent.get(marker := f"{point.series}/step", -1):
            self._run.log({AXIS: point.step, marker: point.step, **point.values})

    def close(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)


def _run_id(folder: RunFolder) -> str:
    if not (file := folder.wandb / "run-id").exists():
        files.write_text(file, secrets.token_hex(8))
    return file.read_text().strip()
