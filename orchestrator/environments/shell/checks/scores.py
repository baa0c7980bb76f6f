"""Scores a shell task from what its checks gave, and says at preflight what is wrong with them."""

import re
from collections.abc import Sequence

from orchestrator.environments.shell.checks.run import UNPROTECTED, CheckResult
from orchestrator.environments.shell.tasks import ShellTask
from orchestrator.records import Grade
from orchestrator.wording import clipped, counted

NOT_FOUND, WARNING = "tests not found", "verifier warning"
"""Keys in a grade's `extras`."""
DO_NOT_FIT = "the outputs do not fit beside the verifier"
NO_PYTEST = "no pytest reported a result"
# pytest runs nothing if one path is missing. It gets paths, since ids could overflow its arguments.
RUN_NAMED_TESTS = """
for path do shift; [ -e "$path" ] && set -- "$@" "./$path"; done
command -v python > /dev/null && python=python || python=python3
exec $python -m pytest --rootdir=. --continue-on-collection-errors --maxfail=0 --tb=short -q "$@"
"""


def grade_commands(task: ShellTask, results: Sequence[CheckResult]) -> Grade:
    """The share of the commands that passed."""
    failed = [each for each in zip(task.verify, results, strict=True) if not each[1].has_passed]
    extras = {WARNING: UNPROTECTED} if any(each.is_unprotected for each in results) else {}
    if not failed:
        return Grade(1.0, detail="passed", extras=extras)
    count, (command, result) = len(results), failed[0]
    passed, why = count - len(failed), result.describe()
    score = f"passed {passed} of {count}; " * (count > 1)
    if not why.startswith(DO_NOT_FIT):
        why = f"`{command:.60}`" + (why.removeprefix("it") if why.startswith("it ") else f": {why}")
    if count > 1:
        extras |= {
            f"{key} of check {number}": text
            for number, each in enumerate(results, 1)
            if not each.has_passed
            for key, text in each.extras.items()
        }
    else:
        extras |= result.extras
    reward = passed / count if task.partial_credit else 0.0
    return Grade(reward, detail=score + why, extras=extras)


def grade_named_tests(task: ShellTask, result: CheckResult) -> Grade:
    """The share of `fail_to_pass` that passed, if all of `pass_to_pass` did."""
    if result.fault:
        return Grade(0.0, detail=f"no test counts: {result.describe()}", extras=result.extras)
    if not result.sessions:
        why = UNPROTECTED if result.is_unprotected else CheckResult(result.command).describe()
        return Grade(0.0, detail=f"{NO_PYTEST}: {why}", extras=result.extras)
    outcomes = dict(zip(task.named_tests, result.outcomes, strict=True))
    wanted, kept = set(task.fail_to_pass), set(task.pass_to_pass)
    passed = sum(outcomes[name] == "passed" for name in wanted)
    broken = sum(outcomes[name] != "passed" for name in kept)
    if passed == len(wanted) and not broken:
        return Grade(1.0, detail="passed")
    score = f"passed {passed:,} of {counted(len(wanted), 'test')}"
    if broken:
        score += f", and failed {broken:,} of the {len(kept):,} that must keep passing"
    extras = result.extras
    if missing := [name for name, outcome in outcomes.items() if outcome == "missing"]:
        extras[NOT_FOUND] = clipped(", ".join(f"`{name}`" for name in missing), 500)
    reward = passed / len(wanted) if task.partial_credit and not broken else 0.0
    return Grade(reward, detail=f"{score}; {result.describe()}", extras=extras)


def verifier_mistake(task: ShellTask, idle: Grade, solved: Grade | None) -> str | None:
    """What the grades of doing nothing and of the solution show to be wrong with the verifier."""
    best = solved or idle
    if re.search(r"exit code 1: \S+: No module named pytest\b", best.detail):
        return "its sandbox has no pytest; add it to the image, or set `sandbox.requirements`"
    if not task.fail_to_pass:
        return None
    if NO_PYTEST in best.detail:
        return best.detail
    if NOT_FOUND in best.extras:
        return f"pytest finds no test named {best.extras[NOT_FOUND]}; correct the id, or remove it"
    if idle.reward:
        return (
            f"doing nothing earns {idle.reward:.3g}; "
            "move the tests that already pass from `fail_to_pass` to `pass_to_pass`"
        )
    return None
