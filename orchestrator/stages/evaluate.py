"""The `evaluate` stage, and every other evaluation of a model on held-out sets."""

import logging
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

from orchestrator.config.checks import CheckContext, Purpose
from orchestrator.config.graders import ADD_A_MEASURE
from orchestrator.config.issues import Issue
from orchestrator.config.settings import grader_weights, graders_of_set
from orchestrator.data.fingerprints import content_id, hash_texts
from orchestrator.data.tasks import TaskList
from orchestrator.errors import RunError, describe_error
from orchestrator.graders.gold import shown_golds
from orchestrator.images.messages import images_in
from orchestrator.images.nested import images_within
from orchestrator.planning.placement import samples_in_driver
from orchestrator.planning.plan import Job
from orchestrator.records import Group, Rollout, TrainerState
from orchestrator.reporting.best_checkpoint import log_collapse
from orchestrator.reporting.evaluations import evaluation_record, evaluation_score
from orchestrator.reporting.findings import TRUNCATED_RATE
from orchestrator.reporting.gain import MORE_ROOM
from orchestrator.reporting.metrics import commonest_error
from orchestrator.reporting.seats import seats_record
from orchestrator.reporting.text import score_line
from orchestrator.reporting.verdict import NO_MEASURE
from orchestrator.seeding import derive_seed, seed_global_generators
from orchestrator.stages import more_room
from orchestrator.stages.base import StandaloneStage, TrainingStage
from orchestrator.stages.outputs import starting_step
from orchestrator.store.results import Line
from orchestrator.wording import counted

if TYPE_CHECKING:
    from orchestrator.environments.base import Environment
    from orchestrator.environments.evaluation_sets import EvalSet
    from orchestrator.rollout.episode import EpisodeLimits
    from orchestrator.rollout.runner import RolloutRunner
    from orchestrator.stages.resources import Resources

log = logging.getLogger(__name__)

AGAINST_ITSELF = (
    "On %s, the model played against a copy of itself, so the score does not show how strong it "
    "is; name another player as the environment's `opponent`"
)

RETRY_DELAYS_S = (0.5, 2.0)


class EvaluateStage(StandaloneStage):
    """Measures the weights so far, for example on sets that only this stage names."""

    kind: Literal["evaluate"]

    unused_sections = ("algorithm", "training")

    def check(self, context: CheckContext) -> Iterator[Issue]:
        if context.purpose is Purpose.TRAIN and not context.settings.set_names:
            message = "there is nothing to evaluate on; add an [environment] or [[evaluation.sets]]"
            yield context.error(".kind", message, "environment")

    async def run(self, job: Job, resources: "Resources") -> None:
        await run_evaluation(job, resources)


async def run_evaluation(job: Job, resources: "Resources") -> None:
    """Evaluates saved weights, the base model or a remote model on the job's sets."""
    from orchestrator.stages.seen_prompts import record_seen_prompts

    async with open_runner(job, resources) as runner:
        await evaluate_sets(job, resources, runner)
    del runner  # it holds the weights
    record_seen_prompts(job, resources)
    await _explain_cut_off_gains(job, resources)


@asynccontextmanager
async def open_runner(
    job: Job, resources: "Resources", **server_options: int
) -> AsyncIterator["RolloutRunner"]:
    """Samples from the job's weights, in a job that does not train."""
    if resources.settings.topology.is_remote:
        yield resources.remote_runner()
        return
    version = len(resources.folder.results.metrics(job.weights)) if job.weights else 0
    if not samples_in_driver(resources.settings):
        yield resources.runner(
            await resources.server_engine(resources.initial_weights(job), version, **server_options)
        )
        return
    await resources.run.inference_pool.close()  # an earlier stage's servers may hold the GPU
    engine = resources.builtin_engine(resources.load_model(job), version)
    yield resources.runner(engine)
    await engine.sleep()  # torch would keep the KV cache's memory from a later stage's processes


async def evaluate_sets(
    job: Job, resources: "Resources", runner: "RolloutRunner", steps_done: int = 0
) -> None:
    """Evaluates each of the job's sets that these weights have no score on yet. `steps_done`
    counts the job's own training steps."""
    results = resources.folder.results
    step = steps_done + starting_step(job, resources.plan, resources.folder)
    done = {e["set"] for e in results.evaluations() if e["step"] == step and e["error_rate"] < 1}
    for eval_set in resources.eval_sets:
        if (name := job.sets.get(eval_set.name)) is None or name in done:
            continue
        tasks, measurement = eval_set.tasks, eval_set.measurement
        seating = eval_set.environment.seating
        rollouts = len(tasks) * measurement.samples * (seating.policy_seat_count if seating else 1)
        resources.progress.begin_activity(f"evaluating {name}", rollouts)
        groups = await _sample(eval_set, resources, runner, resources.episode_limits(measurement))

        graders = graders_of_set(resources.settings, eval_set.name)
        for task, group in zip(tasks, groups, strict=True):
            gold = shown_golds(task, graders)
            for rollout in group.rollouts:
                rollout.gold = gold
        weights = grader_weights(resources.settings, eval_set.name)
        record = evaluation_record(name, step, groups, measurement.pass_reward, weights)
        if seating:
            record |= seats_record(groups, seating)
        own = eval_set.environment.graders
        if own and not own.has_own_reward and all(g.tells_unreadable for g in graders if g.weight):
            record["tells_unreadable"] = True
        record["stage"] = job.name if job.trains else job.weights
        if exploitable := _trained_against(resources, eval_set.name):
            record["trained_against"] = exploitable
        if _has_only_relative_rewards(eval_set.environment, groups, weights):
            record["only_relative"] = True
        if isinstance(tasks, TaskList):
            rows = sorted(f"{content_id(task.row)} {task.id}" for task in tasks)
            record["rows_hash"] = f"{hash_texts(rows):016x}"
            if any(images_in(group.rollouts[0].messages) for group in groups):
                record["image_hashes"] = _image_hashes(tasks)
        if resources.settings.topology.is_remote:
            sampling = resources.episode_limits(measurement).sampling
            if dropped := resources.remote_model.dropped_settings(sampling):
                record["dropped_settings"] = dropped
        results.add_evaluation(record, groups)
        # An outage during one evaluation is no reason to end training.
        if record["error_rate"] == 1 and not job.trains:
            raise RunError(
                f"no rollout on `{name}` got a reward. The cause: {commonest_error(groups)}"
            )
        _log_score(record, groups)
        log_collapse(resources.folder, name)
        opponent = seating.evaluation_opponent if seating else None
        if (
            opponent
            and opponent.is_starting_model
            and not any(j.trains for j in resources.plan.jobs)
        ):
            log.warning(AGAINST_ITSELF, name)


def _image_hashes(tasks: TaskList) -> dict[str, str]:
    """One hash for the images of each row that has any. Those of a rollout would not do, since
    they may depend on its seed."""
    hashes = {}
    for task in tasks:
        if found := [each.sha256 for each in images_within(task.row)]:
            hashes[task.id] = f"{hash_texts(found):016x}"
    return hashes


async def _explain_cut_off_gains(job: Job, resources: "Resources") -> None:
    """Loads the earlier weights again for each set that needs their score with more room."""
    if not (due := list(more_room.sets_to_measure(job, resources))):
        return
    for eval_set, first, earlier in due:
        try:
            await _measure_with_more_room(eval_set, first, earlier, resources)
        except Exception as error:  # the run's results are whole without it
            message = "the score of %s with more room could not be measured: %s"
            log.warning(message, first["set"], describe_error(error))
    if resources.settings.topology.url:  # the user's own server is left with the trained weights
        try:
            await resources.run.inference_pool.close()
            async with open_runner(job, resources):
                pass
        except Exception as error:
            message = "the server may still have the earlier weights, and not the trained ones: %s"
            log.warning(message, describe_error(error))


async def _measure_with_more_room(
    eval_set: "EvalSet", first: Line, earlier: Job, resources: "Resources"
) -> None:
    from orchestrator.models.device import empty_cache
    from orchestrator.rollout.failure_review import FailureReviewer
    from orchestrator.runtime.hardware import release_memory

    results, pool = resources.folder.results, resources.run.inference_pool
    saved = list(map(Rollout.from_saved, results.evaluation_rollouts(first["set"], first["step"])))
    if not (episodes := more_room.cut_off_episodes(saved)):
        raise RunError(f"its rollouts of step {first['step']} are gone")
    count = sum(each.sample in episodes.get(each.task_id, ()) for each in saved)
    log.info(
        "most of the gain on %s came from replies that had been cut off, so %s of step %d will be "
        "sampled and graded again with more room",
        first["set"],
        counted(count, "rollout"),
        first["step"],
    )
    await pool.close()  # servers take only later versions of the weights
    release_memory()
    empty_cache()
    async with open_runner(earlier, resources, room=MORE_ROOM) as runner:
        context_length = min(resources.context_length, await pool.context_length())
        limits = resources.episode_limits(eval_set.measurement)
        limits = more_room.with_more_room(limits, context_length)
        resources.progress.begin_activity(f"evaluating {first['set']} with more room", count)
        # What the run's reviewer has seen decides how it treats later failures.
        own_runner = replace(runner, reviewer=FailureReviewer())
        again = await _sample(eval_set, resources, own_runner, limits, episodes)
    if not any(group.scored for group in again):
        raise RunError(f"no rollout got a reward. The cause: {commonest_error(again)}")
    results.add_more_room(more_room.more_room_record(first, saved, again, limits), again)


def _has_only_relative_rewards(
    environment: "Environment", groups: list[Group], weights: dict[str, float]
) -> bool:
    """Whether nothing was left to reward these rollouts. An agent or a package shows only as it
    runs whether it has a reward of its own."""
    graders = environment.graders
    if any(weights.values()) or not (
        environment.has_group_rewards or (graders and graders.has_relative)
    ):
        return False
    own = [r.own_grade for group in groups for r in group.scored if r.grade.status == "ok"]
    return (graders and not graders.has_own_reward) or all(g and g.is_skipped for g in own)


def _trained_against(resources: "Resources", set_name: str) -> list[str]:
    """The set's graders whose models also give rewards, or choose rows, in this run."""
    stages = {job.stage for job in resources.plan.jobs if job.kind not in ("preflight", "evaluate")}
    trained = {
        model.location
        for own in map(resources.run.for_stage, stages)
        if own.stage.samples_tasks
        for key, grader, model in own.settings.grader_models()
        if key.startswith("environment.") and grader.weight
    }
    return [
        grader.name or grader.kind
        for grader in graders_of_set(resources.settings, set_name)
        if grader.local_model and grader.local_model.location in trained
    ]


async def _sample(
    eval_set: "EvalSet",
    resources: "Resources",
    runner: "RolloutRunner",
    limits: "EpisodeLimits",
    only: Mapping[str, Collection[int]] | None = None,
) -> list[Group]:
    """`only` has the numbers of the episodes to run, by task."""
    from orchestrator.rollout.runner import GroupRequest

    # The seed does not depend on the step. Using the same random numbers before and after training
    # narrows the paired interval, and evaluating a saved model again gives the same score.
    label, measurement = eval_set.name, eval_set.measurement
    seed = measurement.seed(resources.settings.seed)
    seed_global_generators(seed, "eval", label)
    is_told = (graders := eval_set.environment.graders) and graders.grades_groups
    state = TrainerState.for_evaluation(_steps_of_last_rl_stage(resources) if is_told else 0)
    requests = [
        GroupRequest(
            eval_set.environment,
            task,
            derive_seed(seed, "eval", label, task.id),
            state,
            is_evaluation=True,
            only=only[task.id] if only else None,
        )
        for task in eval_set.tasks
        if not only or task.id in only
    ]
    return await runner.run(requests, measurement.samples, limits, RETRY_DELAYS_S)


def _steps_of_last_rl_stage(resources: "Resources") -> int:
    stage = resources.run.config.last_rl_stage
    is_trained = any(job.trains and job.name == stage.name for job in resources.plan.jobs)
    if is_trained and isinstance(stage.spec, TrainingStage):
        return stage.spec.schedule(resources.run.for_stage(stage.name)).steps
    return stage.settings.training.steps


def _log_score(record: Line, groups: list[Group]) -> None:
    log.info("%s", score_line(evaluation_score(record)))
    if record.get("only_relative"):
        log.warning("%s. %s", NO_MEASURE.format(record["set"]), ADD_A_MEASURE)
    if (rate := record["truncated_rate"]) > TRUNCATED_RATE:
        log.info(
            "%.0f%% of those replies were cut off by a token limit and graded unfinished; "
            "to give them room, raise max_new_tokens",
            100 * rate,
        )
    if record["errors"]:
        log.warning("the commonest error on %s: %s", record["set"], commonest_error(groups))
