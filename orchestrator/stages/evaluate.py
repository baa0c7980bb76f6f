"""The `evaluate` stage, and every other evaluation of a model on held-out sets."""

import logging

from orchestrator.config.run import Config, grader_weights
from orchestrator.data.fingerprints import content_id, hash_texts
from orchestrator.data.tasks import TaskList
from orchestrator.errors import RunError
from orchestrator.jobs.randomness import seed_global_generators
from orchestrator.jobs.subjects import subject_of
from orchestrator.planning.plan import Job
from orchestrator.reporting.alerts import TRUNCATED_RATE
from orchestrator.reporting.evaluations import evaluation_record, evaluation_score
from orchestrator.reporting.metrics import commonest_error
from orchestrator.reporting.text import score_line
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.seeding import derive_seed
from orchestrator.stages.resources import Resources, episode_rules
from orchestrator.validation.held_out import record_seen_openings

log = logging.getLogger(__name__)

RETRY_DELAYS_S = (0.5, 2.0)


async def run_evaluation(job: Job, workspace: Resources) -> None:
    await evaluate_sets(job, workspace, await subject_of(workspace).player(job))
    record_seen_openings(job, workspace)


def is_evaluation_due(step: int, config: Config) -> bool:
    every = config.evaluation.every
    return every is not None and step > 0 and step % every == 0


async def evaluate_sets(
    job: Job, workspace: Resources, player: RolloutRunner, own_steps: int = 0
) -> None:
    """The job's sets, but for those that these weights already have a score on. Training goes on
    past an evaluation in which every rollout fails."""
    results = workspace.folder.results
    earlier = workspace.plan.before(job)
    step = own_steps + sum(line["stage"] in earlier for line in results.metrics())
    done = {e["set"] for e in results.evaluations() if e["step"] == step and e["error_rate"] < 1}
    for held_out in workspace.held_out_sets:
        label, measurement = held_out.name, held_out.measurement
        if (name := job.sets.get(label)) is None or name in done:
            continue
        # No step in the seed: the same luck before and after narrows the paired interval, and
        # evaluating a saved model again gives the same score.
        seed = measurement.seed(workspace.config.seed)
        seed_global_generators(seed, "eval", label)
        draws = [
            GroupRequest(held_out.environment, task, derive_seed(seed, "eval", label, task.id))
            for task in held_out.tasks
        ]
        workspace.progress.begin_activity(f"evaluating {name}", len(draws) * measurement.samples)
        rules = episode_rules(workspace, measurement)
        groups = await player.play(draws, measurement.samples, rules, RETRY_DELAYS_S)

        weights = grader_weights(workspace.config, label)
        record = evaluation_record(name, step, groups, measurement.pass_reward, weights)
        record["stage"] = job.name if job.trains else job.weights
        if isinstance(held_out.tasks, TaskList):
            rows = sorted(f"{content_id(draw.task.row)} {draw.task.id}" for draw in draws)
            record["rows_hash"] = f"{hash_texts(rows):016x}"
        results.add_evaluation(record, groups)
        if record["error_rate"] == 1 and not job.trains:
            raise RunError(
                f"no rollout on `{name}` got a reward. The cause: {commonest_error(groups)}"
            )
        log.info("%s", score_line(evaluation_score(record)))
        if (rate := record["truncated_rate"]) > TRUNCATED_RATE:
            log.info(
                "%.0f%% of those replies were cut off by a token limit and graded unfinished; "
                "to give them room, raise max_new_tokens",
                100 * rate,
            )
        if record["errors"]:
            log.warning("the commonest error on %s: %s", name, commonest_error(groups))
