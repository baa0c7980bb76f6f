"""Reports an environment whose groups teach nothing, and tries the settings that may mend that."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean
from typing import Any

from orchestrator.probe.figures import mean_reward
from orchestrator.probe.sampling import sample_groups_again
from orchestrator.probe.signal import groups_with_signal, needs_signal, passes
from orchestrator.probe.stage import Sample, StageProbe
from orchestrator.records import split_by_seat
from orchestrator.reporting.findings import NO_SIGNAL_RATE
from orchestrator.reporting.no_signal import causes_in
from orchestrator.reporting.text import number
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.stages.generate import GenerateStage
from orchestrator.wording import counted

MORE_TURNS = 4
FAR_MORE_SIGNAL = 10


def lacks_signal(stage: StageProbe, sample: Sample) -> bool:
    signals = groups_with_signal(stage, sample)
    return signals is not None and not any(signals)


async def report_no_signal(stage: StageProbe, sample: Sample, may_stop: bool) -> None:
    """A run can learn from a rare group with signal, so only none at all stops it, or a setting
    that is shown to cost nearly all of the signal."""
    signals = groups_with_signal(stage, sample)
    if not (signals and stage.has_own_weights) or 1 - fmean(signals) < NO_SIGNAL_RATE:
        return
    if not any(each.grade.status == "ok" for each in sample.rollouts):
        return  # that is another finding
    found, is_generating = sum(signals), isinstance(stage.resources.stage, GenerateStage)
    groups = f"{f'only {found}' if found else 'none'} of {counted(len(signals), 'group')}"
    if is_generating:
        title = "Few replies to keep" if found else "No reply to keep"
        evidence = f"On {sample.name}, {groups} would give `{stage.job.name}` a row."
    else:
        title = "Little learning signal" if found else "No learning signal"
        evidence = (
            f"On {sample.name}, {groups} had signal. A group whose rollouts all get the same "
            "reward teaches nothing."
        )
    evidence += f" The mean reward was {number(mean_reward(sample.rollouts))}."
    suggested: dict[str, Any] = {}
    stops = may_stop and not found
    for changes, limits in _other_settings(sample) if stage.job.produces else ():
        again = groups_with_signal(stage, await sample_groups_again(stage, sample, limits)) or [
            False
        ]
        if 1 - fmean(again) < NO_SIGNAL_RATE and fmean(again) > 2 * fmean(signals):
            suggested = changes
            keys = " and ".join(changes)
            evidence += f" With the suggested {keys}, {sum(again)} of {len(again)} did."
            if needs_signal(stage) and len(stage.settings.environment) == 1:
                stops |= fmean(again) >= FAR_MORE_SIGNAL * fmean(signals)
            break
    stage.report(
        "no_signal",
        title,
        evidence,
        _advice(stage, sample, is_rare=bool(found), is_generating=is_generating),
        stops=stops,
        environment=sample.name,
        suggested=suggested,
    )


def _other_settings(sample: Sample) -> Iterator[tuple[dict[str, Any], EpisodeLimits]]:
    """Yields the changes that may bring signal, each with the limits that it would give."""
    limits, sampling, rollouts = sample.limits, sample.limits.sampling, sample.rollouts
    if narrow := {key: 1.0 for key in ("temperature", "top_p") if getattr(sampling, key) < 1}:
        varied = replace(sampling, temperature=max(sampling.temperature, 1.0), top_p=1.0)
        yield {f"rollout.{k}": v for k, v in narrow.items()}, replace(limits, sampling=varied)
    if fmean(each.stop_reason == "max_turns" for each in rollouts) > 0.5:
        turns = MORE_TURNS * limits.max_turns
        yield {"rollout.max_turns": turns}, replace(limits, max_turns=turns)
    if sampling.stop and fmean(not each.truncated for each in rollouts) > 0.5:
        unstopped = replace(sampling, stop=(), kept_stop=())
        yield {"rollout.stop": []}, replace(limits, sampling=unstopped)


def _advice(stage: StageProbe, sample: Sample, is_rare: bool, is_generating: bool) -> str:
    passed = [each for own in passes(stage, sample) or () for each in own]
    is_easy = bool(passed) and fmean(passed) >= NO_SIGNAL_RATE
    if is_generating:
        if is_easy:
            return "Let the replies end within their limits. For pairs, use harder tasks."
        return "Take more `samples`, use a stronger model, or say what passes with `min_reward`."
    if not is_rare:
        groups = split_by_seat(sample.groups)
        masks = stage.settings.algorithm.mask_truncated
        is_masked = masks and any(each.has_signal for each in groups)
        return " ".join(causes_in(groups, is_masked, _graders_at_zero(sample)))
    if is_easy:
        return "Nearly every reply passes, so use harder tasks, or set rollout.curriculum."
    return (
        "Give partial credit, raise rollout.group_size, set rollout.curriculum, or begin with "
        "easier tasks or an sft stage."
    )


def _graders_at_zero(sample: Sample) -> list[str]:
    """Those with a positive weight that gave every reply 0."""
    graders = sample.config.graders if sample.config else ()
    scores = [each.grade.components for each in sample.rollouts]
    names = (each.name or each.kind for each in graders if each.weight > 0)
    return [name for name in names if {own[name] for own in scores if name in own} == {0}]
