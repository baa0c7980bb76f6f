"""The part of preflight that needs no GPU, sandbox or service, and so can run before a run is
submitted to SLURM."""

from orchestrator.config.environments.prompted import PromptedConfig
from orchestrator.config.environments.python import PythonEnvironmentConfig
from orchestrator.environments.prompted import PromptedEnvironment
from orchestrator.heartbeat import beat
from orchestrator.jobs.players import episode_rules
from orchestrator.jobs.subjects import subject_of
from orchestrator.jobs.workspace import Workspace
from orchestrator.planning.plan import Job
from orchestrator.plugins import load_function
from orchestrator.store.inputs import import_paths
from orchestrator.training.algorithms.surrogates import surrogate


async def check_on_login_node(workspace: Workspace) -> None:
    """Raises `InputError` for the first fault in the user's code or rows."""
    for path in import_paths(workspace.run_config):
        load_function(path)
    finished = workspace.folder.finished_jobs()
    async with workspace.shared:
        for job in (each for each in workspace.plan.jobs if each.name not in finished):
            _check(job, workspace.of_stage(job.stage))


def _check(job: Job, workspace: Workspace) -> None:
    config, played = workspace.config, []
    if job.kind == "rl":
        surrogate(config.algorithm)
    if not all(isinstance(e, PromptedConfig | PythonEnvironmentConfig) for e in config.environment):
        return  # the other kinds may need what only a compute node has
    for environment in workspace.environments if job.kind == "rl" else ():
        played.append(
            (environment, environment.train_tasks, episode_rules(workspace, config.rollout))
        )
    for each in workspace.held_out_sets if job.sets else ():
        played.append((each.environment, each.tasks, episode_rules(workspace, each.measurement)))
    for environment, tasks, rules in played:
        if isinstance(environment, PromptedEnvironment):
            require_fit = subject_of(workspace).prompt_check(rules)
            for task in tasks:
                beat()
                require_fit(environment.check(task), task)
