"""Words the result of a probe."""

import shlex
from collections.abc import Iterator
from typing import Any

from orchestrator.config.overrides import inline_toml
from orchestrator.reporting.text import duration, finding_line, interval, number
from orchestrator.wording import counted


def result_lines(result: dict[str, Any]) -> Iterator[str]:
    for stage in result["stages"]:
        samples = stage.get("environments", ())
        for each in samples:
            stand_in = "" if stage["has_own_weights"] else ", with the base model standing in"
            yield f"{stage['name']}: {_what(each)} of {each['name']}{stand_in}"
            yield from (f"  {label:<10}{text}" for label, text in _sample_rows(each))
        if stage["notes"] and not samples:
            yield f"{stage['name']}:"
        yield from (f"  {note}" for note in stage["notes"])
    yield from map(_gain_line, result["evaluations"])
    for sentence in result["not_probed"]:
        yield f"Not probed: {sentence}"
    planned = f", of the run's {result['planned_rollouts']:,}" * bool(result["planned_rollouts"])
    rollouts = counted(result["rollouts"], "rollout")
    yield f"The probe took {duration(result['seconds'])}, and sampled {rollouts}{planned}."
    yield ""
    yield _headline(result)
    for finding in result["findings"]:
        yield f"  {'fault' if finding['stops'] else 'warning'}: {finding_line(finding)}"
    if result["suggested"]:
        yield "Suggested:"
    for key, value in result["suggested"].items():
        yield f"  --set {shlex.quote(f'{key}={inline_toml(value)}')}"


def _what(sample: dict[str, Any]) -> str:
    if sample["tasks"] != "training":
        return counted(sample["groups"], "held-out task")
    return f"{counted(sample['group_size'], 'sample')} on each of {sample['groups']:,} tasks"


def _sample_rows(sample: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if (rate := sample["signal_rate"]) is not None:
        yield (
            "signal",
            f"{rate:.0%} of the groups (95% interval {interval(sample['signal_ci95'], '.0%')})",
        )
    parts = ", ".join(f"{name} {value:.3f}" for name, value in sample["components"].items())
    yield (
        "reward",
        f"mean {number(sample['reward_mean'])}" + f" ({parts})" * (len(sample["components"]) > 1),
    )
    if (rate := sample["pass_rate"]) is not None:
        by_group = (
            f"; at least one in {sample['any_pass_rate']:.0%} of the groups, and all in "
            f"{sample['all_pass_rate']:.0%}"
        )
        yield "passes", f"{rate:.0%} of the replies" + by_group * (sample["group_size"] > 1)
    yield (
        "failures",
        f"{sample['failure_rate']:.0%} failed, and {sample['error_rate']:.0%} got no reward",
    )
    yield "length", _length(sample)
    if room := sample["with_room"]:
        yield "with room", f"{_length(room)}; mean reward {number(room['reward_mean'])}"


def _length(figures: dict[str, Any]) -> str:
    text = (
        f"{figures['truncated_rate']:.0%} cut off at {counted(figures['max_new_tokens'], 'token')}"
    )
    if median := figures["median_tokens"]:
        text += f"; half end within {median:,}"
    if needed := figures["tokens_needed"]:
        text += f", and nine in ten within {needed:,}"
    return text


def _gain_line(figures: dict[str, Any]) -> str:
    best, usual = figures["smallest_gain"], figures["smallest_gain_with_losses"]
    start = f"The evaluation on {figures['set']} ({counted(figures['tasks'], 'task')})"
    if best is None:
        return f"{start} cannot detect any gain."
    text = f"{start} can detect a gain in the pass rate of {best:.3f} if no reply gets worse"
    return text + (f", and of {usual:.3f} if 5% do." if usual and usual > best else ".")


def _headline(result: dict[str, Any]) -> str:
    faults = sum(each["stops"] for each in result["findings"])
    if faults:
        return f"stop: {counted(faults, 'fault')} would waste this run"
    extent = ", as far as it was probed" * bool(result["not_probed"])
    warnings = f", with {counted(len(result['findings']), 'warning')}" * bool(result["findings"])
    return f"go: nothing was found that would waste this run{extent}{warnings}"
