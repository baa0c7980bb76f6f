"""Grades a run's saved rollouts again with other graders. It writes nothing to the run folder."""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from orchestrator.config.document import read_config_file
from orchestrator.config.environment import EnvironmentConfig, PromptedConfig, RowsConfig
from orchestrator.config.graders import graders_named_as_in
from orchestrator.config.kind import Needs, input_fields
from orchestrator.config.overrides import Override
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config, GradingConfig
from orchestrator.config.section import is_python_source
from orchestrator.config.settings import Settings
from orchestrator.data.computed import ComputedRows
from orchestrator.data.readers import rows_hash
from orchestrator.environments.evaluation_sets import (
    environment_of_set,
    require_graders,
)
from orchestrator.errors import InputError, did_you_mean
from orchestrator.graders.local_models import LocalModels, device_without_policy
from orchestrator.launch.relocation import (
    apply_moves,
    find_moved_inputs,
    moved_images,
    overrides_for_moves,
)
from orchestrator.offline_grading.rollouts import RegradeSettings, regrade_rollouts
from orchestrator.planning.eval_sets import result_set_names
from orchestrator.progress import Progress
from orchestrator.reporting.rollouts import Regraded, RolloutFilter, select_rollouts
from orchestrator.runtime.signals import run_async
from orchestrator.runtime.watchdog import supervised
from orchestrator.store import files
from orchestrator.store.inputs import input_files
from orchestrator.store.outputs import require_resolved, resolve_outputs, saved_outputs
from orchestrator.store.results import Line
from orchestrator.store.run_folder import RunFolder
from orchestrator.validation.image_rules import images_of_run
from orchestrator.validation.runner import load_as

log = logging.getLogger(__name__)

GRADING_KEYS = {"graders", "overlong_penalty", "sandbox", "timeout_s", "concurrency", "compute"}


def regrade_run(
    folder: RunFolder,
    config: Path | None,
    overrides: Sequence[str],
    selection: RolloutFilter,
    progress: Progress,
    report: Callable[[Regraded], None],
) -> None:
    for override in map(Override.read, overrides):
        if not GRADING_KEYS & {*override.parts}:
            raise InputError(
                f"--set {override.text}: the tasks and replies are the run's, so this has no "
                "effect; set `graders`, `algorithm.overlong_penalty` or `sandbox`"
            )
    rollouts = select_rollouts(folder, selection)
    with TemporaryDirectory(prefix="rlrun-regrade-") as scratch:
        moves = find_moved_inputs(folder, restore_to=Path(scratch))
        moved = [] if config else overrides_for_moves(read_config_file(folder.config).data, moves)
        with graders_named_as_in(folder.settings()):
            new = load_as(GradingConfig, config or folder.config, [*moved, *overrides])
        new = resolve_outputs(new, saved_outputs(folder))
        images = moved_images(folder, moves, Path(scratch))
        if changed := next(images.changes(), None):
            raise InputError(f"{': '.join(changed)} since the run; put back what the model saw")
        regrading = _Regrading(folder, new, moves, Path(scratch))
        regrading.images.rules = regrading.images.rules.finding(images)
        hidden = [folder.path, Path(scratch), *input_files(regrading.old), *input_files(new)]
        advice = "undo that, or the rollouts would be graded against other answers"
        computed = ComputedRows(folder.run().get("computed_hashes", {}), advice)

        async def regrade() -> None:
            async with LocalModels.of_run(folder, device_without_policy(new.compute)).shared():
                await regrade_rollouts(rollouts, regrading.settings_for, hidden, report)

        with supervised(new.compute, progress), computed.shared(), regrading.images.shared():
            run_async(regrade())


class _Regrading:
    """Combines the tasks of the run's own config with the graders of the new one."""

    def __init__(
        self, folder: RunFolder, new: Config, moves: dict[str, str], scratch: Path
    ) -> None:
        self.old = resolve_outputs(Config.model_validate(folder.settings()), saved_outputs(folder))
        self.images = images_of_run(self.old, folder)
        self._folder, self._new, self._moves, self._scratch = folder, new, moves, scratch

    def settings_for(self, rollout: Line) -> RegradeSettings | None:
        view, label, is_training = rollout["stage"], rollout["environment"], not rollout["set"]
        if not is_training:
            named = result_set_names(self.old).items()
            view = next((name for name, sets in named if rollout["set"] in sets.values()), "")
        old, new = (config.stage_named(view).settings for config in (self.old, self._new))
        tasks, grading = _environment(old, label), _environment(new, label)
        if not tasks.has_own_reward:
            require_graders(grading)
        elif not (tasks.graders or grading.graders):
            return None
        tasks, grading = (
            each.for_training() if is_training else each.for_evaluation()
            for each in (tasks, grading)
        )
        require_resolved(Needs.union(each.needs for each in (tasks, *grading.graders)))
        inputs = {key: getattr(tasks, key) for key in input_fields(type(tasks))}
        keys = apply_moves(inputs, self._moves) | self._original_rows(tasks, grading)
        if isinstance(tasks, PromptedConfig):
            # No tool is called, so none need still exist.
            keys |= {"tools": [], "call_tool": None, "mcp": []}
        environment = tasks.model_copy(update=keys | {"graders": grading.graders})
        # A config of graders alone says nothing about the penalty.
        algorithm = (new if "algorithm" in new.model_fields_set else old).algorithm
        stage = self.old.stage_named(view) if is_training else self.old.last_rl_stage
        penalty = algorithm.overlong_penalty if is_training and stage.trains else None
        return RegradeSettings(
            environment, is_training, old, new, penalty, self._count_steps(stage), self._read_step
        )

    def _read_step(self, rollout: Line) -> Iterator[Line]:
        steps = range(rollout["step"], rollout["step"] + 1)
        return select_rollouts(self._folder, RolloutFilter(stage=rollout["stage"], steps=steps))

    def _count_steps(self, stage: ResolvedStage) -> int:
        """A length in epochs depends on the data, so the steps that were taken stand for it."""
        training = stage.settings.training
        taken = len(self._folder.results.metrics(stage.name)) if training.epochs else 0
        return taken or training.steps

    def _original_rows(
        self, tasks: EnvironmentConfig, grading: EnvironmentConfig
    ) -> dict[str, Any]:
        rows, hub_hashes = dict[str, Any](), self._folder.run().get("hub_hashes", {})
        task_checksums = self._folder.run().get("task_checksums", {})
        for key in ("train", "eval", "map") if isinstance(tasks, RowsConfig) else ():
            path, other = getattr(tasks, key, None), getattr(grading, key, None)
            if isinstance(path, list) or str(path) in task_checksums:
                rows[key] = apply_moves(path, self._moves)
                self._require_same_tasks(tasks.model_copy(update={key: rows[key]}), task_checksums)
            elif path and (key == "map" or is_python_source(path)):
                rows[key] = apply_moves(path, self._moves)
            elif isinstance(path, str):
                rows[key] = self._original_file(path)
                if other and other not in (path, self._moves.get(path)):
                    log.warning("the rows are the run's own, from %s, and not %s", path, other)
            elif path:
                rows[key] = path.model_copy(update={"hub": self._moves.get(path.hub, path.hub)})
                if (was := hub_hashes.get(str(path))) and rows_hash(rows[key]) != was:
                    raise InputError(
                        f"the rows of {path} {path.place} have changed since the run, so its "
                        "rollouts would be graded against other answers"
                    )
        return rows

    def _require_same_tasks(
        self, tasks: EnvironmentConfig, checksums: dict[str, dict[str, str]]
    ) -> None:
        earlier = {self._moves.get(path, path): own for path, own in checksums.items()}
        for path, own in tasks.folder_checksums().items():
            if changed := [n for n, now in own.items() if earlier.get(path, {}).get(n, now) != now]:
                raise InputError(
                    f"the task `{changed[0]}` in {path} has changed since the run, which has no "
                    "snapshot of it; put back the task that the rollouts were sampled from"
                )

    def _original_file(self, path: str) -> str:
        """A file with the content that the run saw: the one at `path`, or else its snapshot."""
        checksum = self._folder.run()["data_hashes"].get(path)
        file, snapshots = Path(self._moves.get(path, path)), self._folder.snapshots
        if checksum is None or (file.is_file() and files.sha256(file) == checksum):
            return str(file)
        if not snapshots.has(checksum):
            raise InputError(
                f"{path} has changed or gone since the run, which has no snapshot of it; put "
                "back the rows that the rollouts were sampled from"
            )
        if not (copy := self._scratch / checksum / file.name).exists():
            log.warning("%s has changed since the run, so its snapshot is used", path)
            snapshots.restore(checksum, copy)
        self.images.add_copy(copy, str(file))
        return str(copy)


def _environment(config: Settings, label: str) -> EnvironmentConfig:
    first = next(iter(config.environment), None)
    for each in config.evaluation.sets:
        if each.name == label:
            return environment_of_set(each, first)
    by_label = {each.label: each for each in config.environment}
    if label not in by_label:
        raise InputError(
            f"the config has no environment or evaluation set named `{label}`, which these "
            f"rollouts are of{did_you_mean(label, by_label)}"
        )
    return by_label[label]
