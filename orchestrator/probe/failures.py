"""Reports the replies that got no proper score, and tells a reward that raises from an outage."""

import re

from orchestrator.errors import RunError
from orchestrator.graders.failures import NETWORK_LIBRARIES, OUTAGE_ERRNOS
from orchestrator.probe.stage import Sample, StageProbe
from orchestrator.records import Grade, Group, Rollout
from orchestrator.reporting.findings import FAILURE_RATE
from orchestrator.reporting.metrics import commonest_error, commonest_failure
from orchestrator.wording import clipped

# A grade may come from another process, so only its text is left of the exception.
NETWORK_ERROR = re.compile(
    rf"^[ |]*(({'|'.join(sorted(NETWORK_LIBRARIES))}|http|ssl)\.|Connection\w*Error|TimeoutError"
    rf"|[\w.]*OutageError|\w+: \[Errno ({'|'.join(map(str, sorted(OUTAGE_ERRNOS)))})\])",
    re.MULTILINE,
)
NOT_A_SCORE = re.compile(
    r"the reward is -?(nan|inf)|returned .* instead of|the script gave no score|not a number"
)
FRAME = re.compile(r'File "(.+)", line (\d+)')
MAX_CAUSE_CHARACTERS = 300


def require_no_outage(sample: Sample) -> None:
    """An outage says nothing about the config, so it must give neither `go` nor `stop`."""
    rollouts = sample.rollouts
    lost = [each for each in rollouts if _is_outage(each.grade)]
    if 2 * len(lost) > len(rollouts):
        raise RunError(
            f"{len(lost)} of {len(rollouts)} rollouts of `{sample.name}` got no reward, so the "
            f"probe has no verdict. {_cause(lost)}"
        )


def report_failures(stage: StageProbe, sample: Sample) -> None:
    rollouts, name = sample.rollouts, sample.name
    total, has_score = len(rollouts), any(each.grade.status == "ok" for each in rollouts)
    # An earlier stage may teach the model the format that its graders can read.
    is_hopeless = not has_score and stage.has_own_weights
    raising = [each for each in rollouts if _has_raised(each.grade)]
    if raising:
        unscored = sum(each.grade.reward is None for each in raising)
        is_fatal = unscored == total or unscored > stage.settings.rollout.max_error_rate * total
        outcome = "got no reward" if 2 * unscored > len(raising) else "got the lowest score"
        stage.report(
            "reward_raises",
            "The reward raises",
            f"On {name}, a grader or the environment raised an exception, or gave no number, for "
            f"{len(raising)} of {total} replies, which {outcome}. {_cause(raising)}",
            "Make it return a score for every reply, however poor. `rlrun play` tries it on "
            "replies that you type.",
            stops=is_hopeless or is_fatal,
            environment=name,
        )
    others = [each for each in rollouts if not _has_raised(each.grade)]
    failed = [each for each in others if each.grade.status == "failed"]
    if len(failed) >= FAILURE_RATE * total and stage.has_own_weights:
        stage.report(
            "failed_replies",
            "Many replies failed",
            f"On {name}, {len(failed) / total:.0%} of the replies failed, and got the lowest "
            f"score. {_cause(failed)}",
            "If they deserve a better score, make the grader handle them, or raise the limit that "
            "they reach.",
            stops=is_hopeless,
            environment=name,
        )
    if lost := [each for each in others if each.grade.status == "error"]:
        stage.report(
            "grader_errors",
            "Grader errors",
            f"On {name}, {len(lost)} of {total} rollouts got no reward. {_cause(lost)}",
            "Fix that cause. For a timeout, raise the grader's timeout_s or rollout.timeout_s.",
            environment=name,
        )


def _has_raised(grade: Grade) -> bool:
    """Whether the user's own code broke. A reply that is known to be the cause is no outage."""
    if grade.status == "ok" or not (grade.traceback or NOT_A_SCORE.search(grade.detail)):
        return False
    return grade.status == "failed" or not NETWORK_ERROR.search(grade.traceback)


def _is_outage(grade: Grade) -> bool:
    return grade.status == "error" and not _has_raised(grade)


def _cause(rollouts: list[Rollout]) -> str:
    groups = [Group(rollouts)]
    detail = commonest_failure(groups) or commonest_error(groups)
    traceback = next((r.grade.traceback for r in rollouts if r.grade.detail == detail), "")
    place = "".join(f" ({file}:{line})" for file, line in FRAME.findall(traceback)[:1])
    cause = clipped(detail or "not recorded", MAX_CAUSE_CHARACTERS).rstrip(".")
    return f"The commonest cause: {cause}{place}."
