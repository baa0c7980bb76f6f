"""A launch's first job: the checks that `runner` lacked the access for, before any weights load.

The checks run in order, the quick ones first, and the first that finds an error ends the launch.
A SLURM login node runs those that do not need the cluster before it submits the run. The
checks that need a stage's output run as soon as that stage has finished.
"""

import heapq
import logging
import shutil
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Iterable,
    Iterator,
)
from dataclasses import dataclass, field, replace
from functools import cached_property

from orchestrator.cluster.local import LocalCluster
from orchestrator.config.checks import Access, CheckContext, Purpose, required_access, requires
from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.issues import Issue
from orchestrator.config.kind import Kind
from orchestrator.config.rollout import EndpointConfig
from orchestrator.environments.agent.environment import AgentEnvironment
from orchestrator.environments.base import Environment
from orchestrator.environments.evaluation_sets import environment_of_set
from orchestrator.environments.grading import start_with_graders
from orchestrator.errors import InputError
from orchestrator.inference.server import ServerKind
from orchestrator.offline_grading.rollouts import RegradeSettings, regrade_rollouts
from orchestrator.planning.plan import Job
from orchestrator.planning.planner import PREFLIGHT
from orchestrator.plugins import load_function, load_object
from orchestrator.records import Slice
from orchestrator.reporting.rollouts import Regraded
from orchestrator.rollout.round_trip import check_round_trip
from orchestrator.stages.grader_models import grader_models
from orchestrator.stages.hub_push import check_pushes, planned_pushes
from orchestrator.stages.resources import Resources, RunResources
from orchestrator.store.inputs import input_files
from orchestrator.store.results import Line
from orchestrator.store.run_folder import RunFolder
from orchestrator.tracking.trackers import missing_tracker_requirements
from orchestrator.validation.agents import try_agent
from orchestrator.validation.data import ALSO_TRAINED_ON, computed_row_issues
from orchestrator.validation.fixed_seats import try_fixed_seat
from orchestrator.validation.held_out import (
    Jobs,
    pin_new_rows,
    pin_run,
    samples_tasks,
    withhold_from_training,
)
from orchestrator.validation.model import context_length_issues
from orchestrator.validation.nodes import start_and_check_cluster
from orchestrator.validation.preflight_gaming import warn_of_gameable_rewards
from orchestrator.validation.preflight_tasks import (
    MAX_ERRORS,
    NOT_ALL_CHECKED,
    LeftOut,
    TaskChecker,
)
from orchestrator.validation.quantization import check_quantized_checkpoint
from orchestrator.validation.row_issues import IS_LEFT_OUT
from orchestrator.validation.runner import PLAN_ACCESS, is_due, kind_checks
from orchestrator.validation.slices import slices_of_run
from orchestrator.wording import counted, size

log = logging.getLogger(__name__)

LOGIN_NODE_ACCESS = PLAN_ACCESS | Access.USER_CODE | Access.TOKENIZER
FULL_ACCESS = LOGIN_NODE_ACCESS | Access.CLUSTER
TRIED_REPLIES = 32


@dataclass
class Preflight:
    """What a check is given at preflight."""

    resources: Resources
    """Those of the stage that this process has the hardware for."""
    access: Access
    left_out: list[LeftOut] = field(default_factory=list)
    """The rows with unreadable golds, once `check_tasks` has found them."""
    slices: dict[str, list[Slice]] = field(default_factory=dict)
    """Those of each evaluation set, once `check_slices` has made them."""
    stages: list[str] | None = None
    """After a stage has made its output, the stages that name it. Only they are checked again."""

    @property
    def folder(self) -> RunFolder:
        return self.resources.folder

    @cached_property
    def jobs(self) -> Jobs:
        """The jobs that are still to run, each with the resources of its stage."""
        run, finished = self.resources.run, self.folder.finished_jobs()
        jobs = (job for job in run.plan.in_order() if job.kind != "preflight")
        due = (job for job in jobs if self.stages is None or job.stage in self.stages)
        return [(job, run.for_stage(job.stage)) for job in due if job.name not in finished]

    @cached_property
    def has_changed_grading(self) -> bool:
        """Whether this is a resume that changed a file, an environment or an evaluation set."""
        resumes = self.folder.run()["resumes"] if self.stages is None else []
        keys = [change.partition(": ")[0] for change in resumes[-1]["changes"]] if resumes else []
        tables = {"environment", "sets", "sandbox"}
        return any(key.startswith("/") or not tables.isdisjoint(key.split(".")) for key in keys)


async def run_preflight(job: Job, run: RunResources, without: Collection[object] = ()) -> None:
    """Raises `InputError` if the run cannot go ahead. Otherwise pins its model and its split. The
    checks in `without` are left out."""
    stage = run.stages_here[0] if run.stages_here else job.stage
    preflight = Preflight(run.for_stage(stage), FULL_ACCESS)
    await _run_checks(preflight, without)
    pin_run(preflight.jobs, preflight.resources, left_out=preflight.left_out)
    run.folder.results.save_slices(preflight.slices)


async def check_new_outputs(job: Job, run: RunResources) -> None:
    """Is called before each later job. Runs the checks that have waited for a stage's output."""
    if stages := run.take_new_outputs():
        run.progress.begin_activity("checking what an earlier stage produced")
        preflight = Preflight(run.for_stage(job.stage), FULL_ACCESS, stages=stages)
        async with grader_models(PREFLIGHT, run.for_stage(PREFLIGHT.stage)):
            for check in (check_kinds, check_environments_start, check_tasks):
                await check(preflight)
        remaining = Preflight(preflight.resources, FULL_ACCESS).jobs
        pin_new_rows(remaining, preflight.resources, left_out=preflight.left_out)
    for producer in filter(None, map(run.plan.job_named, job.inputs)):
        if not run.has_output(producer):
            folder = run.folder.path / producer.output
            raise InputError(f"`{job.name}` needs {folder}, which is gone; put it back")


async def check_on_login_node(run: RunResources) -> None:
    """Raises `InputError` for whatever can be refused before the run waits in SLURM's queue."""
    run.cluster = LocalCluster(gpus=[])  # the run's own nodes, and their Ray, do not exist yet
    async with run:
        await _run_checks(Preflight(run.for_stage(""), LOGIN_NODE_ACCESS))


async def _run_checks(preflight: Preflight, without: Collection[object] = ()) -> None:
    for check in CHECKS:
        if check not in without and is_due(check, preflight.access, done=PLAN_ACCESS):
            await check(preflight)


@requires(Access.CLUSTER)
async def check_cluster(preflight: Preflight) -> None:
    run = preflight.resources.run
    await start_and_check_cluster(run.cluster, run.placed_stages, run.folder.path)
    if device := preflight.resources.device_type():
        log.info("running on %s", device)
    if missing := list(missing_tracker_requirements(run.config.tracking)):
        raise InputError("\n".join(missing))


@requires(Access.CLUSTER)
async def check_engines(preflight: Preflight) -> None:
    for job, resources in preflight.jobs:
        if resources.settings.topology.is_remote:
            settings = resources.settings
            table = settings.rollout if samples_tasks(job, resources) else settings.evaluation
            await resources.remote_model.check(resources.episode_limits(table).sampling)
        elif resources.is_here:
            resources.device_type()  # raises if the stage's GPUs are missing
            _check_own_servers(job, resources)
        if resources.settings.rollout.endpoint != EndpointConfig():
            await resources.recording_proxy.start()


def _check_own_servers(job: Job, resources: Resources) -> None:
    """Raises `InputError` if the job could not start its inference servers, or update them."""
    settings, kind = resources.settings, resources.settings.topology.engine_kind
    samples = job.sets or samples_tasks(job, resources)
    if settings.topology.url or not samples or not isinstance(kind, ServerKind):
        return
    kind.find_program()
    on_gpus = any(each.gpus for each in resources.replica_devices())
    sends_full_weights = job.trains and not settings.model.lora
    if (
        sends_full_weights
        and not kind.can_reload_tied_head(on_gpus)
        and resources.base.has_tied_head()
    ):
        raise InputError(
            f"topology.engine: on a {'GPU' if on_gpus else 'CPU'}, `{settings.topology.engine}` "
            "cannot update an output head that is tied to the embeddings, as this model's is; "
            "set model.lora, or use another engine"
        )


@requires(Access.USER_CODE)
async def check_imports(preflight: Preflight) -> None:
    for job, resources in preflight.jobs:
        for key, import_path in resources.settings.table_needs.import_paths.items():
            if key.endswith((".train", ".eval", ".data")):
                load_object(import_path)
            elif samples_tasks(job, resources) or not key.startswith("algorithm."):
                load_function(import_path)


@requires(Access.USER_CODE)
async def check_computed_rows(preflight: Preflight) -> None:
    """Runs the checks of rows that validation skipped, since the user's code makes those rows."""
    run, errors = preflight.resources.run, []
    trains = any(job.trains for job in run.plan.jobs)
    for issue in computed_row_issues(run.written_config, run.history, trains):
        place = ":".join(str(each) for each in (issue.file, issue.line) if each) or issue.key
        if issue.severity == "error":
            errors.append(f"{place}: {issue.message}")
        elif IS_LEFT_OUT not in issue.message and ALSO_TRAINED_ON not in issue.message:
            # Later checks report those two.
            level = logging.INFO if issue.severity == "note" else logging.WARNING
            log.log(level, "%s: %s", place, issue.message)
    if errors:
        raise InputError("\n".join(dict.fromkeys(errors)))


@requires(Access.TOKENIZER)
async def check_model(preflight: Preflight) -> None:
    """Tries the settings on the real model's config and architecture."""
    if preflight.resources.settings.topology.is_remote:
        return
    from orchestrator.validation.meta_model import MetaModels  # imports torch

    models = MetaModels()
    for job, resources in preflight.jobs:
        if resources.settings.topology.is_remote:
            continue
        config, base = resources.settings, resources.base
        # `runner` may not have had the model's config.json.
        context = replace(_context(job, resources), model_json=base.causal_config().to_dict())
        await _report(context_length_issues(context, resources.context_length), context)
        await _report(check_quantized_checkpoint(context), context)
        if job.trains or config.topology.engine_kind.runs_in_driver:
            models.check(base, config, job)


@requires(Access.USER_CODE)
async def check_kinds(preflight: Preflight) -> None:
    """Runs the remaining checks of each job's stage, engine, environments and graders."""
    await _check_kinds(preflight, preflight.access, done=PLAN_ACCESS)


async def _check_kinds(preflight: Preflight, access: Access, done: Access) -> None:
    for job, resources in preflight.jobs:
        for check, context in kind_checks(_context(job, resources), access, done):
            kind = getattr(check, "__self__", None)
            if isinstance(kind, Kind) and resources.run.awaits(kind.needs):
                continue
            takes_resources = required_access(check) & (Access.TOKENIZER | Access.CLUSTER)
            issues = check(context, job, resources) if takes_resources else check(context)
            await _report(issues, context)


@requires(Access.CLUSTER)
async def check_environments_start(preflight: Preflight) -> None:
    """Some environments only know their tasks once they have started."""
    for job, resources in preflight.jobs:
        if samples_tasks(job, resources) or job.sets:
            for environment in resources.environments:
                await start_with_graders(environment)


@requires(Access.CLUSTER)
async def check_slices(preflight: Preflight) -> None:
    preflight.slices = await slices_of_run(preflight.resources.run)


@requires(Access.CLUSTER)
async def check_disk(preflight: Preflight) -> None:
    disk, path = preflight.resources.plan.disk, preflight.folder.path
    if not disk or "preflight" in preflight.folder.finished_jobs():
        return  # a run that has begun may need only a little more room
    needed, free = disk.model_bytes + disk.checkpoint_bytes, shutil.disk_usage(path).free
    if needed > free:
        raise InputError(
            f"the model and its checkpoints take about {size(needed)}, and {size(free)} is free "
            f"in {path.parent}; choose another --run-dir, or lower training.keep_checkpoints"
        )


@requires(Access.TOKENIZER | Access.USER_CODE)
async def check_tasks(preflight: Preflight) -> None:
    """Tries every task, and removes from the environments those that the run must not use."""
    has_cluster = Access.CLUSTER in preflight.access
    if has_cluster:
        withhold_from_training(preflight.jobs, preflight.resources)
    earlier = [] if preflight.has_changed_grading else preflight.folder.run().get("left_out", [])
    checker = TaskChecker(earlier, has_cluster)
    for job, resources in preflight.jobs:
        await checker.check(job, resources)
    preflight.left_out = checker.finish(preflight.resources.plan.notices)
    await _check_kinds(preflight, preflight.access | Access.PROMPTS, done=preflight.access)


@requires(Access.CLUSTER | Access.USER_CODE)
async def check_fixed_seats(preflight: Preflight) -> None:
    tried: set[Environment] = set()
    for job, resources in preflight.jobs:
        is_used = samples_tasks(job, resources) or job.sets
        for number, environment in enumerate(resources.environments if is_used else ()):
            if environment.seating and environment not in tried:
                tried.add(environment)
                for key, config in environment.seating.fixed_players():
                    await try_fixed_seat(
                        f"environment.{number}.{key}", config, environment, resources
                    )


@requires(Access.CLUSTER | Access.USER_CODE)
async def check_agents(preflight: Preflight) -> None:
    """Starts each agent once."""
    offers_tools: dict[Environment, bool] = {}
    for job, resources in preflight.jobs:
        trained = resources.environments if samples_tasks(job, resources) else ()
        used = [(each, each.train_tasks) for each in trained]
        used += [(each.environment, each.tasks) for each in resources.measured_sets(job).values()]
        for environment, tasks in used:
            if not isinstance(environment, AgentEnvironment) or not tasks:
                continue
            if environment not in offers_tools:
                settings, proxy = resources.settings, resources.recording_proxy
                resources.progress.begin_activity(f"trying the agent `{environment.name}`")
                limits = resources.episode_limits(settings.rollout)
                request = await try_agent(environment, tasks, limits, proxy, settings.model.base)
                offers_tools[environment] = bool(request.tools)
            resources.has_tools |= offers_tools[environment]
            resources.has_unseen_prompts = True


@requires(Access.CLUSTER | Access.USER_CODE)
async def check_changed_graders(preflight: Preflight) -> None:
    """Refuses a resume whose changed graders cannot score any reply that the run has scored."""
    if not preflight.folder.before_resume.exists() or not preflight.has_changed_grading:
        return
    saved = [each for each in _latest_rollouts(preflight.folder) if each["grade"]["status"] == "ok"]
    tried: list[EnvironmentConfig] = []
    for job, resources in preflight.jobs:
        for environment in _environments_of(job, resources):
            if not environment.graders or environment in tried:
                continue
            if not any(resources.run.awaits(e.needs) for e in (environment, *environment.graders)):
                tried.append(environment)
                own = (each for each in saved if each["environment"] == environment.label)
                # A working grader may raise on a poor reply, so the best ones are used.
                best = heapq.nlargest(TRIED_REPLIES, own, key=lambda each: each["grade"]["reward"])
                await _try_graders(environment.without_relative_graders(), best, resources)


@requires(Access.TOKENIZER)
async def check_chat_template(preflight: Preflight) -> None:
    warnings, learned = [], []
    for resources in dict.fromkeys(resources for _, resources in preflight.jobs):
        if resources.settings.topology.is_remote:
            continue
        if not (template := resources.renderer.tokenizer.chat_template):
            warnings.append(
                "the model has no chat template, so it continues the prompts as plain text"
            )
        check_round_trip(resources.renderer, with_tools=False)
        if resources.has_tools:
            check_round_trip(resources.renderer, with_tools=True)
        elif resources.has_unseen_prompts:
            try:
                check_round_trip(resources.renderer, with_tools=True)
            except InputError as error:
                warnings.append(f"{error}; that matters if the harness offers tools")
        learned.append(resources.renderer.describe(resources.has_tools))
        for name in resources.settings.model.chat_template_kwargs:
            if name not in str(template):
                warnings.append(
                    f"model.chat_template_kwargs: the chat template never uses `{name}`"
                )
    for line in dict.fromkeys(learned):
        log.info("chat format: %s", line)
    for warning in dict.fromkeys(warnings):
        log.warning("%s", warning)


@requires(Access.CLUSTER | Access.USER_CODE)
async def check_rewards(preflight: Preflight) -> None:
    """A resume has been warned already."""
    if "preflight" not in preflight.folder.finished_jobs():
        await warn_of_gameable_rewards(preflight.jobs)


@requires(Access.CLUSTER)
async def check_image_cost(preflight: Preflight) -> None:
    """Whoever has set a budget has chosen the cost, and a resume can no longer change it."""
    run, images = preflight.resources.run, preflight.resources.plan.images
    if run.config.model.max_pixels or "preflight" in preflight.folder.finished_jobs():
        return
    if images and images.one_tile_advice and (images.in_prompt or images.in_later_turn):
        log.warning("an image becomes %d tiles. %s", images.tiles, images.one_tile_advice)


@requires(Access.CLUSTER)
async def check_hub_access(preflight: Preflight) -> None:
    """It comes last, since it creates the repositories. Under SLURM the login node has done it."""
    if not (run := preflight.resources.run).stages_here:
        await check_pushes(planned_pushes(run.config, run.plan))


CHECKS: tuple[Callable[[Preflight], Awaitable[None]], ...] = (
    check_cluster,
    check_engines,
    check_imports,
    check_computed_rows,
    check_model,
    check_kinds,
    check_environments_start,
    check_slices,
    check_disk,
    check_tasks,
    check_fixed_seats,
    check_agents,
    check_changed_graders,
    check_chat_template,
    check_rewards,
    check_image_cost,
    check_hub_access,
)


def _context(job: Job, resources: Resources) -> CheckContext:
    purpose = Purpose.TRAIN if job.produces else Purpose.EVALUATE
    return CheckContext(resources.run.config, resources.resolved, purpose)


async def _report(issues: Iterable[Issue] | AsyncIterable[Issue], context: CheckContext) -> None:
    """Logs a check's warnings, and raises `InputError` with its first few errors."""
    errors: list[str] = []
    async for issue in issues if isinstance(issues, AsyncIterable) else _asynchronous(issues):
        statement = f"{context.stage.written_key(issue.key)}: {issue.message}"
        if issue.severity != "error" and not issue.blocks_launch:
            log.log(logging.INFO if issue.severity == "note" else logging.WARNING, "%s", statement)
            continue
        errors.append(statement)
        if len(errors) == MAX_ERRORS:
            errors.append(NOT_ALL_CHECKED)
            break
    if errors:
        raise InputError("\n".join(dict.fromkeys(errors)))


async def _asynchronous(issues: Iterable[Issue]) -> AsyncIterator[Issue]:
    for issue in issues:
        yield issue


def _environments_of(job: Job, resources: Resources) -> Iterator[EnvironmentConfig]:
    """Yields the environments that the job trains or evaluates on, including its named sets."""
    config, trains = resources.settings, samples_tasks(job, resources)
    yield from (each for each in config.environment if trains or each.label in job.sets)
    first = next(iter(config.environment), None)
    yield from (
        environment_of_set(each, first) for each in config.evaluation.sets if each.name in job.sets
    )


def _latest_rollouts(folder: RunFolder) -> Iterator[Line]:
    """Yields the rollouts of each stage's last step, and of each set's last evaluation."""
    results = folder.results
    steps = {line["stage"]: line["step"] for line in results.metrics() if line.get("rollouts")}
    for stage, step in steps.items():
        yield from ({"set": None} | each for each in results.training_rollouts(stage, step))
    if not results.evaluations():  # this resume may have set them aside
        results = results.set_aside_in(folder.superseded / str(len(folder.run()["resumes"])))
    for name, step in {line["set"]: line["step"] for line in results.evaluations()}.items():
        yield from ({"set": name} | each for each in results.evaluation_rollouts(name, step))


async def _try_graders(
    environment: EnvironmentConfig, replies: list[Line], resources: Resources
) -> None:
    config, results = resources.settings, list[Regraded]()

    def settings(reply: Line) -> RegradeSettings:
        steps = max(config.training.steps, reply["step"])
        return RegradeSettings(environment, not reply["set"], config, config, None, steps)

    hidden = [resources.folder.path, *input_files(resources.run.written_config)]
    by_set = sorted(replies, key=lambda each: each["set"] or "")
    await regrade_rollouts(iter(by_set), settings, hidden, results.append)
    grades = [each.new for each in results if each.new]
    if grades and all(grade.status != "ok" for grade in grades):
        raise InputError(
            f"the graders of `{environment.label}` were tried on "
            f"{counted(len(grades), 'saved rollout')} that had been scored, and could score none. "
            f"The cause: {grades[0].detail}"
        )
