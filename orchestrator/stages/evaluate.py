"""The `evaluate` stage, and every other evaluation of a model on held-out sets."""

import logging

from orchestrator.config.run import Config
from orchestrator.config.settings import grader_weights
from orchestrator.data.fingerprints import content_id, hash_texts
from orchestrator.data.prompts import prompt_messages
from orchestrator.data.tasks import SeedList, TaskList
from orchestrator.errors import RunError
from orchestrator.planning.placement import samples_in_driver
from orchestrator.planning.plan import Job
from orchestrator.reporting.evaluations import evaluation_record, evaluation_score
from orchestrator.reporting.findings import TRUNCATED_RATE
from orchestrator.reporting.metrics import commonest_error
from orchestrator.reporting.text import score_line
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.seeding import derive_seed, seed_global_generators
from orchestrator.stages.resources import Resources
from orchestrator.store.results import Line
from orchestrator.wording import counted

log = logging.getLogger(__name__)

RETRY_DELAYS_S = (0.5, 2.0)


async def run_evaluation(job: Job, resources: Resources) -> None:
    await evaluate_sets(job, resources, await _runner_for(job, resources))
    record_seen_openings(job, resources)


async def _runner_for(job: Job, resources: Resources) -> RolloutRunner:
    if resources.config.topology.is_remote:
        return resources.remote_runner()
    version = len(resources.folder.results.metrics(job.weights)) if job.weights else 0
    if samples_in_driver(resources.config):
        await resources.run.inference_pool.close()  # an earlier stage's servers may hold the GPU
        return resources.runner(resources.builtin_engine(resources.load_model(job), version))
    return resources.runner(await resources.server_engine(resources.initial_weights(job), version))


def is_evaluation_due(step: int, config: Config) -> bool:
    every = config.evaluation.every
    return every is not None and step > 0 and step % every == 0


async def evaluate_sets(
    job: Job, resources: Resources, player: RolloutRunner, own_steps: int = 0
) -> None:
    """The job's sets, but for those that these weights already have a score on. Training goes on
    past an evaluation in which every rollout fails."""
    results = resources.folder.results
    earlier = resources.plan.before(job)
    step = own_steps + sum(line["stage"] in earlier for line in results.metrics())
    done = {e["set"] for e in results.evaluations() if e["step"] == step and e["error_rate"] < 1}
    for held_out in resources.eval_sets:
        label, measurement = held_out.name, held_out.measurement
        if (name := job.sets.get(label)) is None or name in done:
            continue
        # No step in the seed: the same luck before and after narrows the paired interval, and
        # evaluating a saved model again gives the same score.
        seed = measurement.seed(resources.config.seed)
        seed_global_generators(seed, "eval", label)
        draws = [
            GroupRequest(held_out.environment, task, derive_seed(seed, "eval", label, task.id))
            for task in held_out.tasks
        ]
        resources.progress.begin_activity(f"evaluating {name}", len(draws) * measurement.samples)
        rules = resources.episode_limits(measurement)
        groups = await player.run(draws, measurement.samples, rules, RETRY_DELAYS_S)

        weights = grader_weights(resources.config, label)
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


def record_seen_openings(job: Job, resources: Resources) -> None:
    """After an evaluation. Different seeds may give one task, which shows only once they have been
    played. Where an episode is a single turn, its opening is all that the model is given."""
    results, overlap = resources.folder.results, resources.folder.run().get("overlap", {})
    latest = {each["set"]: each["step"] for each in results.evaluations()}
    for held_out in resources.eval_sets:
        if not isinstance(held_out.tasks, SeedList) or job.sets.get(held_out.name) not in latest:
            continue
        name = job.sets[held_out.name]
        played = [each for each in results.evaluation_rollouts(name, latest[name]) if each["turns"]]
        openings = {each["task_id"]: _opening(each) for each in played}
        # Tasks that all open alike differ in what they hide.
        if len(set(openings.values())) < 2 or any(len(each["turns"]) > 1 for each in played):
            continue
        trained = {
            _opening(rollout)
            for line in results.metrics()
            if line["rollouts"]
            for rollout in results.training_rollouts(line["stage"], line["step"])
        }
        if seen := [task for task, opening in openings.items() if opening in trained]:
            log.warning("%s of %s open as a trained one did", counted(len(seen), "task"), name)
            overlap[name] = list(dict.fromkeys([*overlap.get(name, ()), *seen]))
            resources.folder.update_run(overlap=overlap)


def _opening(rollout: Line) -> int:
    return hash(repr(prompt_messages(rollout["messages"])))
