"""Judges a task by what its reference solution earns, and by what doing nothing does."""

import re
from dataclasses import dataclass

from orchestrator.environments.harbor.sandboxes import Network, TaskPlan
from orchestrator.records import Grade

FULL_MARKS = 1 - 1e-9
NO_NETWORK = re.compile(
    r"(?i)could not resolve|temporary failure (in name resolution|resolving)|network is unreachable"
    r"|name or service not known|failed to (lookup address|establish a new connection)|dns error"
    r"|EAI_AGAIN|ENOTFOUND|unable to resolve host"
)
NO_PYTEST = re.compile(r"\b(pytest|uvx?): (command )?not found|No module named '?pytest")
STARTS_SERVER = re.compile(r"(?m)^[^#\n]*(\bnohup\b|\bservice \S+ (re)?start|systemctl|[^&]&\s*$)")
LEAVE_OUT = "list it in `exclude`"


@dataclass(frozen=True)
class Attempt:
    grade: Grade
    solution_output: str
    verifier_output: str
    has_run_tests: bool
    """Whether the verifier got as far as starting pytest or unittest."""

    @property
    def has_full_marks(self) -> bool:
        return (self.grade.reward or 0) >= FULL_MARKS


def refusal(plan: TaskPlan, network: Network, idle: Attempt, solved: Attempt | None) -> str | None:
    """Why the task is not fit to train or evaluate on, if it is not."""
    if idle.has_full_marks:
        return f"doing nothing earns full marks; make its tests check the task, or {LEAVE_OUT}"
    if solved and not solved.has_full_marks:
        earned = f"its reference solution earns {solved.grade.reward:g} ({solved.grade.detail})"
        return f"{earned}; {_advice(plan, network, solved)}"
    if not solved and not idle.has_run_tests and NO_PYTEST.search(idle.verifier_output):
        advice = _advice(plan, network, idle)
        return f"its verifier cannot start pytest ({idle.grade.detail}); {advice}"
    return None


def _advice(plan: TaskPlan, network: Network, attempt: Attempt) -> str:
    container = 'sandbox.backend = "container" and ' * bool(plan.agent.layout)
    if network != "all" and NO_NETWORK.search(attempt.solution_output):
        return f'the solution wants a network, so set {container}environment.network = "all"'
    if not attempt.has_run_tests:
        if network == "none" and NO_NETWORK.search(attempt.verifier_output):
            setting = 'environment.network = "verifier"'
            return f"its verifier wants a network, so set {container}{setting}"
        if container and NO_PYTEST.search(attempt.verifier_output):
            return "the image is not used, so name what the tests need in sandbox.requirements"
    script = plan.task.solution_script
    if script and STARTS_SERVER.search(script.read_text("utf-8", "replace")):
        return (
            f"it seems to need a server, and no process outlives its command here, so {LEAVE_OUT}"
        )
    if "were undone" in attempt.grade.detail:
        return f"if the task needs those changes, name the files in `editable`; or {LEAVE_OUT}"
    fix = 'set sandbox.backend = "container"' if container else "fix the task"
    return f"{fix}, or {LEAVE_OUT}"
