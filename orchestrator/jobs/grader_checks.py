"""Tries the graders of a changed run on replies that it has saved, before a resume is accepted."""

import heapq
from collections.abc import Iterator

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.environments.prompted import PromptedConfig
from orchestrator.environments.inheritance import as_dataset
from orchestrator.errors import InputError
from orchestrator.jobs.regrade import Terms, regrade
from orchestrator.jobs.workspace import Workspace
from orchestrator.planning.plan import Job
from orchestrator.reporting.regrading import Regraded
from orchestrator.store.inputs import input_files
from orchestrator.store.results import Line
from orchestrator.store.run_folder import RunFolder
from orchestrator.wording import counted

REPLIES = 32


async def try_graders(jobs: list[tuple[Job, Workspace]], folder: RunFolder) -> None:
    """Raises `InputError` if an environment's graders can score none of the replies."""
    saved = [each for each in _latest_rollouts(folder) if each["grade"]["status"] == "ok"]
    tried: list[EnvironmentConfig] = []
    for job, workspace in jobs:
        for environment in _played(job, workspace):
            if isinstance(environment, PromptedConfig) and environment not in tried:
                tried.append(environment)
                own = (each for each in saved if each["environment"] == environment.label)
                # A sound grader may raise on a poor reply, so the best are taken.
                best = heapq.nlargest(REPLIES, own, key=lambda each: each["grade"]["reward"])
                await _try(environment.model_copy(update={"tools": []}), best, workspace)


async def _try(environment: EnvironmentConfig, replies: list[Line], workspace: Workspace) -> None:
    config, results = workspace.config, list[Regraded]()

    def terms(reply: Line) -> Terms:
        return Terms(environment, not reply["set"], config, config, penalty=None)

    hidden = [workspace.folder.path, *input_files(workspace.run_config)]
    in_batches = sorted(replies, key=lambda each: each["set"] or "")
    await regrade(iter(in_batches), terms, hidden, results.append)
    grades = [each.new for each in results if each.new]
    if grades and all(grade.status != "ok" for grade in grades):
        raise InputError(
            f"the graders of `{environment.label}` were tried on "
            f"{counted(len(grades), 'saved rollout')} that had been scored, and could score none. "
            f"The cause: {grades[0].detail}"
        )


def _played(job: Job, workspace: Workspace) -> Iterator[EnvironmentConfig]:
    config = workspace.config
    yield from (each for each in config.environment if job.kind == "rl" or each.label in job.sets)
    first = next(iter(config.environment), None)
    yield from (as_dataset(each, first) for each in config.evaluation.sets if each.name in job.sets)


def _latest_rollouts(folder: RunFolder) -> Iterator[Line]:
    """Of each stage's last step and each set's last evaluation, which this resume may have set
    aside."""
    results = folder.results
    steps = {line["stage"]: line["step"] for line in results.metrics() if line.get("rollouts")}
    for stage, step in steps.items():
        yield from ({"set": None} | each for each in results.training_rollouts(stage, step))
    if not results.evaluations():
        results = results.set_aside_in(folder.superseded / str(len(folder.run()["resumes"])))
    for name, step in {line["set"]: line["step"] for line in results.evaluations()}.items():
        yield from ({"set": name} | each for each in results.evaluation_rollouts(name, step))
