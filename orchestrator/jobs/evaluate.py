"""Measures a model on every held-out set."""

import logging

from orchestrator.errors import RunError
from orchestrator.jobs.workspace import Workspace
from orchestrator.planning.plan import Job
from orchestrator.reporting.metrics import commonest_error
from orchestrator.reporting.scores import evaluation_record, score
from orchestrator.reporting.wording import score_line
from orchestrator.rollout.player import Draw, Player
from orchestrator.seeding import derive_seed

log = logging.getLogger(__name__)


async def run(job: Job, workspace: Workspace) -> None:
    await evaluate(workspace, workspace.player(workspace.load_weights(job), job.step), job.step)


async def evaluate(
    workspace: Workspace, player: Player, step: int, must_score: bool = True
) -> None:
    for held_out in workspace.held_out_sets:
        name, measurement = held_out.name, held_out.measurement
        # No step in the seed: the same luck before and after narrows the paired interval, and
        # evaluating a saved model again gives the same score.
        draws = [
            Draw(
                held_out.environment,
                task,
                derive_seed(workspace.config.seed, "eval", name, task.id),
            )
            for task in held_out.tasks
        ]
        workspace.progress.begin_activity(f"evaluating {name}", len(draws) * measurement.samples)
        groups = await player.play(draws, measurement.samples, workspace.rules(measurement))

        record = evaluation_record(name, step, groups, measurement.pass_reward)
        workspace.folder.add_evaluation(record, groups)
        if must_score and record["error_rate"] == 1:
            raise RunError(
                f"no rollout on `{name}` got a reward. The cause: {commonest_error(groups)}"
            )
        log.info("%s", score_line(score(record)))
        if record["errors"]:
            log.warning("the commonest error on %s: %s", name, commonest_error(groups))
