"""Puts results into the sentences that the terminal and the reports share."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.wording import clipped, counted

DROP_REASONS = {
    "outage": "lost to an outage",
    "failed": "failed",
    "skipped": "not graded",
    "cut_off": "cut off by a limit",
    "unfinished": "with unfinished thinking",
    "malformed_call": "with a malformed tool call",
    "empty": "empty",
    "unreadable": "not readable as a conversation",
    "below_pass": "short of a pass",
    "duplicate": "the same as a kept one",
    "surplus": "not among the best of their task",
}
"""Why a generated sample did not become a row."""
SOURCE_WORDS = {"cut_off": "cut off", "unreadable": "unreadable", "wrong": "wrong", "lost": "lost"}
MAX_NAMED_SLICES, MAX_SLICE_LINES = 3, 12
MAX_NAMED_TASKS = 3


def number(value: float | None, spec: str = ".3f") -> str:
    return "-" if value is None else format(value, spec)


def interval(ci95: Sequence[float] | None, spec: str = ".3f") -> str:
    return f"{ci95[0]:{spec}} to {ci95[1]:{spec}}" if ci95 else "unknown"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def status_line(summary: dict[str, Any]) -> str:
    state = {
        "succeeded": "finished",
        "failed": "failed",
        "interrupted": "was interrupted",
        "killed": "was killed",
        "queued": "is queued,",
        "running": "is still going,",
    }[summary["status"]]
    return f"The run {state} after {counted(summary['steps'], 'training step')}"


def finding_line(finding: dict[str, Any]) -> str:
    return f"{finding['title']}. {finding['evidence']} {finding['advice']}"


def score_line(score: dict[str, Any]) -> str:
    line = (
        f"{score['set']} at step {score['step']}: mean reward {number(score['mean_reward'])} "
        f"(95% interval {interval(score['ci95'])}, {counted(score['n'], 'task')})"
    )
    if rates := score.get("pass_at_k"):
        k = max(rates, key=int)
        line += f", avg@{score['samples']} {number(score['avg_at_k'])}, pass@{k} {rates[k]:.3f}"
    if errors := score["errors"]:
        line += f"; {counted(errors, 'rollout')} got no reward, so the interval is the worst case"
    if score["overlap"]:
        line += f"; training also had {score['overlap']:,} of the tasks"
    if failures := score["failures"]:
        line += f"; {failures:,} of the replies failed{cause_note(score)}"
    if by_seat := score.get("by_seat"):
        values = (f"{seat_measure_name(each)} {number(each['value'])}" for each in by_seat)
        line += f"; {opponent_words(score)}: {', '.join(values)}"
    return line


def opponent_words(result: dict[str, Any]) -> str:
    return f"against {result['opponent']}" if result["opponent"] else "with every seat its own"


def seat_measure_name(measure: dict[str, Any]) -> str:
    return " as ".join(filter(None, (metric_words(measure["metric"]), measure.get("seat"))))


def cause_note(result: dict[str, Any]) -> str:
    cause = " ".join((result.get("failure_cause") or "").split())
    return f" (most often: {cause})" if cause else ""


def headline(result: dict[str, Any]) -> str:
    """States the verdict of a run or a stage in one line."""
    line = _verdict_words(result)
    if result.get("control"):
        return f"Control with shuffled rewards: {line[0].lower()}{line[1:]}"
    return line


def control_lines(result: dict[str, Any]) -> list[str]:
    if not (stages := result.get("control")):
        return []
    return [
        f"This run is a control: in {listed(stages)}, training saw the rewards shuffled within "
        "each group, so no change comes from following them. Its scores and rollouts have the "
        "true rewards"
    ]


def _verdict_words(result: dict[str, Any]) -> str:
    verdict, details = result["verdict"], result["verdict_details"]
    if verdict == "mixed":
        return f"Mixed: {mixed_words(details)}"
    sets = dict.fromkeys(each["set"] for each in _named(result))
    line = f"{verdict.capitalize()} on {listed(list(sets))}" if sets else verdict.capitalize()
    fall = collapse_words(details)
    return line + _qualifiers(details) + f" ({fall})" * bool(fall)


def _qualifiers(details: dict[str, Any]) -> str:
    return "".join(f" ({each})" for each in details["qualifiers"])


def _named(result: dict[str, Any]) -> list[dict[str, Any]]:
    """The changes whose sets the headline names."""
    return list(result["verdict_details"].get(result["verdict"]) or result["improvements"])


def mixed_words(details: dict[str, Any]) -> str:
    better, worse = (measure_names(details[key]) for key in ("better", "worse"))
    losses = ", and ".join(filter(None, (worse and f"{worse} got worse", collapse_words(details))))
    return f"{better} improved{_qualifiers(details)}, but {losses}" if better else losses


def collapses(result: dict[str, Any]) -> list[dict[str, Any]]:
    return list((result["verdict_details"] or {}).get("collapses", ()))


def collapse_words(details: dict[str, Any]) -> str:
    by_set = {each["set"]: each for each in details.get("collapses", ())}
    return listed(
        [f"{name} collapsed from its best at step {c['best_step']}" for name, c in by_set.items()]
    )


def collapse_lines(collapse: dict[str, Any]) -> list[str]:
    """Describes the fall and, where that is known, what is left of the best."""
    best, checkpoint = collapse["best_step"], collapse.get("checkpoint")
    lines = [
        f"On {collapse['set']}, the reward fell from its best of {collapse['before']:.3f} at step "
        f"{best} to {collapse['after']:.3f} at step {collapse['step']}, a change of "
        f"{collapse['delta']:+.3f} (95% interval {interval(collapse['ci95'], '+.3f')}, allowing "
        f"for {counted(collapse['evaluations'], 'evaluation')})"
    ]
    if not best:
        return [*lines, "The best was the model before training"]
    if checkpoint and collapse["checkpoint_step"] == best:
        lines.append(f"The best checkpoint is {checkpoint}")
    elif "checkpoint" in collapse:
        left = f"the best that is left is {checkpoint}" if checkpoint else "no better one is left"
        lines.append(f"The checkpoint of step {best} is gone, and {left}")
    return [*lines, "The best score is optimistic, since the same held-out tasks picked it"]


def recovery_commands(collapse: dict[str, Any] | None) -> list[tuple[str, str]]:
    """What can be done after a collapse, and the command for each."""
    if not collapse:
        return []
    if not collapse["checkpoint"]:
        return [("To start again at a lower rate, in a new run", collapse["fork_command"])]
    return [
        ("To export that checkpoint", collapse["export_command"]),
        ("To go on from it at a lower rate, in a new run", collapse["fork_command"]),
    ]


def measure_names(measures: Sequence[dict[str, Any]]) -> str:
    """Lists sets first, since a bare name after "the grader x on y" would read as that grader's."""
    slices = [each for each in measures if each.get("slice")]
    others = sorted((m for m in measures if m not in slices), key=lambda m: bool(m["grader"]))
    names = [measure_name(each) for each in (*others, *slices[:MAX_NAMED_SLICES])]
    more = len(slices) - MAX_NAMED_SLICES
    return listed(names + [counted(more, "more slice")] * (more > 0))


def measure_name(measure: dict[str, Any]) -> str:
    """Names a score. A set's reward is named by the set alone."""
    grader, metric = measure["grader"], measure.get("metric")
    what = f"the grader {grader}" if grader else metric and seat_measure_name(measure)
    if part := measure.get("slice"):
        what = f"the slice {part['column']} = {part['value']}"
    return " on ".join(filter(None, (what, measure["set"])))


def metric_words(metric: str) -> str:
    return re.sub(r"\bkl\b", "KL", metric.replace("_at_", "@").replace("_", " "))


def listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def verdict_lines(result: dict[str, Any]) -> list[str]:
    """States the verdict of a run or a stage, each set's figures, and the exceptions.

    Only the first line contains the verdict, so that no set's own line can contradict it.
    """
    if not result["verdict"]:
        return control_lines(result)
    changes = result["improvements"]
    lines = [headline(result), *(f"On {each['set']}: {_change_words(each)}" for each in changes)]
    is_of_one_set = len(changes) == 1 and result["verdict"] != "mixed"
    if is_of_one_set and all(each["set"] == changes[0]["set"] for each in _named(result)):
        lines = [f"{lines[0]}: {_change_words(changes[0])}"]
    lines += [line for change in changes for line in seat_lines(change)]
    commands = map(": ".join, recovery_commands(result.get("collapse")))
    return [*lines, *control_lines(result), *exception_lines(result), *commands]


def seat_lines(change: dict[str, Any]) -> list[str]:
    if not change.get("by_seat"):
        return []
    played = f"On {change['set']}, the model played {opponent_words(change)}"
    rotation = ", from each seat in turn" * bool(change["opponent"])
    return [played + rotation, *map(figures_line, change["by_seat"])]


def exception_lines(result: dict[str, Any]) -> list[str]:
    """Describes the graders and slices that got worse, failed replies, the reasons and any
    collapse."""
    details = result["verdict_details"]
    lines = [figures_line(each) for each in details["worse"] if each["grader"]]
    lines += [figures_line(e) for e in details["worse"] if e.get("slice")][:MAX_SLICE_LINES]
    for change in result["improvements"]:
        if any(failures := change["failures"]):
            lines.append(
                f"On {change['set']}, {failures[0]:,} of the replies failed at step "
                f"{change['from_step']} and {failures[1]:,} at step {change['to_step']}, and they "
                f"count as the lowest score{cause_note(change)}"
            )
    falls = (line for each in collapses(result) for line in collapse_lines(each))
    return [*lines, *details["reasons"], *falls]


def cut_off_lines(name: str, share: float, more_room: dict[str, Any] | None) -> list[str]:
    """Says that most of a set's gain came from replies that had been cut off."""
    line = (
        f"On {name}, {share:.0%} of what was gained came from replies that had been cut off by a "
        "token limit"
    )
    if not more_room:
        return [f"{line}; the earlier model's score with more room has not been measured"]
    still = more_room["cut_off"]
    return [
        line,
        f"With more room ({counted(more_room['max_new_tokens'], 'token')} a reply), the model at "
        f"step {more_room['step']} scores {more_room['before']:.3f}"
        + f", with {still:,} of its replies still cut off"
        * bool(still)
        + f". Against that, the trained model's {more_room['after']:.3f} is a change of "
        f"{more_room['delta']:+.3f} (95% interval {interval(more_room['ci95'], '+.3f')})",
    ]


def grader_lines(summary: dict[str, Any]) -> list[str]:
    """Gives the first set's scores by grader, since a gain in their sum may be only of format."""
    if not (change := summary["improvement"]):
        return []
    own = (each for each in summary["evaluations"] if each["set"] == change["set"])
    means = {each["step"]: each.get("components") or {} for each in own}
    before, after = (means.get(change[key], {}) for key in ("from_step", "to_step"))
    parts = [
        f"{name} from {number(before[name])} to {number(after[name])}"
        for name in before
        if name in after and "/" not in name  # a named score is a part of its grader's
    ]
    return [f"The mean scores on {change['set']}: {', '.join(parts)}"] * (len(parts) > 1)


def gain_lines(summary: dict[str, Any]) -> list[str]:
    """Divides the first set's change by its sources, and names the tasks that were lost."""
    sources, details = summary.get("gain_sources"), summary.get("gain_details")
    if not (sources and details):
        return []
    # `wrong` alone is no news if it only means that nothing more is known.
    if not any(part for key, part in sources.items() if key != "wrong" or not gain_caveat(summary)):
        return []
    parts = [
        f"{SOURCE_WORDS[source]} {part:+.3f} ({counted(details['tasks'][source], 'task')})"
        for source, part in sources.items()
        if part
    ]
    line = f"The change on {details['set']}, by what was wrong before: {', '.join(parts)}"
    lines = [*more_room_advice(summary), ". ".join(filter(None, (line, gain_caveat(summary))))]
    if lost := [clipped(each["task_id"], 60) for each in details["lost_tasks"]]:
        more = [f"{len(lost) - MAX_NAMED_TASKS:,} more"] * (len(lost) > MAX_NAMED_TASKS)
        lines.append(f"Lost on {details['set']}: {listed(lost[:MAX_NAMED_TASKS] + more)}")
    return lines


def more_room_advice(summary: dict[str, Any]) -> list[str]:
    """A run that has not finished will measure it by itself."""
    details = summary.get("gain_details")
    if not (details and details["needs_more_room"] and summary["status"] == "succeeded"):
        return []
    how = "evaluate that model with `rlrun eval` and four times the set's `max_new_tokens`"
    if command := details["more_room_command"]:
        how = f"run `{command}`, where RUN is the run's folder"
    return [f"For the earlier model's score with more room, {how}"]


def gain_caveat(summary: dict[str, Any]) -> str:
    details = summary["gain_details"]
    if not details or details["tells_unreadable"] or not summary["gain_sources"]["wrong"]:
        return ""
    return "Not every reward says why a reply scored low, so some wrong ones may be unreadable"


def slice_lines(slices: Sequence[dict[str, Any]]) -> list[str]:
    """Gives the slices that the verdict has not named."""
    lines = []
    for each in (each for each in slices if not each["is_worse"]):
        measure = each | {"grader": None, "slice": each}
        tasks = counted(each["n"], "task")
        if each["delta"] is not None:
            lines.append(figures_line(measure, tasks))
        else:
            lines.append(
                f"For {measure_name(measure)}: mean reward {number(each['after'])} "
                f"(95% interval {interval(each['after_ci95'])}, {tasks})"
            )
    if len(lines) > MAX_SLICE_LINES:
        more = counted(len(lines) - MAX_SLICE_LINES, "more slice")
        lines[MAX_SLICE_LINES:] = [f"The JSON and the HTML page have {more}"]
    return lines


def figures_line(change: dict[str, Any], tasks: str = "") -> str:
    spread = ", ".join(filter(None, (interval(change["ci95"], "+.3f"), tasks)))
    return (
        f"For {measure_name(change)}: from {change['before']:.3f} to {change['after']:.3f}, a "
        f"change of {change['delta']:+.3f} (95% interval {spread})"
    )


def _change_words(change: dict[str, Any]) -> str:
    metric = f"{metric_words(change['metric'])} " if change.get("metric") else ""
    return (
        f"{metric}{change['before']:.3f} at step {change['from_step']}, "
        f"{change['after']:.3f} at step {change['to_step']}, a change of {change['delta']:+.3f} "
        f"(95% interval {interval(change['ci95'], '+.3f')}, {tasks_words(change)})"
    )


def tasks_words(change: dict[str, Any]) -> str:
    kind = "held-out" if change["held_out"] else "trained-on"
    tasks = counted(change["n"], f"{kind} {'prompt' if change.get('metric') else 'task'}")
    unscored = change["unscored_tasks"]
    return f"{tasks}, {unscored:,} of them unscored" if unscored else tasks


def figure_lines(stage: dict[str, Any]) -> list[str]:
    """Gives the figures of a stage's held-out rows, apart from what its verdict says of them."""
    others = (each for each in stage["figures"] if each not in stage["improvements"])
    said = stage["verdict_details"]["reasons"] if stage["verdict"] else ()
    return [
        *(f"On {each['set']}: {_change_words(each)}" for each in others),
        *(note for note in stage["figure_notes"] if note not in said),
    ]


def stage_lines(stage: dict[str, Any], with_verdict: bool, with_figures: bool) -> list[str]:
    lines = verdict_lines(stage) if with_verdict else []
    lines += figure_lines(stage) if with_figures else []
    if loss := stage["validation_loss"]:
        lines.append(f"Validation loss {loss['before']:.3f} before, {loss['after']:.3f} after")
    return [f"Stage {stage['name']}: {line}" for line in lines]


def generation_lines(record: Mapping[str, Any]) -> list[str]:
    rows, outages = record["rows"], record["dropped"].get("outage")
    sampled = f"{counted(record['samples'], 'sample')} of {counted(record['tasks'], 'task')}"
    if record["pass_rate"] is not None:
        sampled += (
            f", with a pass rate of {number(record['pass_rate'])} on those training tasks "
            f"(95% interval {interval(record['ci95'])})"
        )
    if outages:
        cause = record["outage_cause"]
        sampled += f"; {outages:,} got no reward, and count in no rate (most often: {cause})"
    kept = (
        f"Wrote {counted(rows['replies'], 'row')} of replies, {counted(rows['pairs'], 'pair')} "
        f"and {counted(rows['tasks'], 'task')}"
    )
    if record["dropped"]:
        kept += f"; of the samples left out of the replies, {dropped_words(record['dropped'])}"
    lines = [sampled, kept, *pass_lines(record)]
    return [f"Stage {record['stage']}: {line}" for line in lines]


def dropped_words(dropped: Mapping[str, int]) -> str:
    ranked = sorted(dropped.items(), key=lambda each: -each[1])
    return listed([f"{count:,} {DROP_REASONS[reason]}" for reason, count in ranked])


def pass_lines(record: Mapping[str, Any]) -> list[str]:
    """Says what counted as a pass in each environment."""
    lines = []
    for name, rule in record["pass_rules"].items():
        scores = [f"{score:g} from {grader}" for grader, score in rule["min_scores"].items()]
        if scores:
            lines.append(f"In {name}, a pass is a score of {listed(scores)}")
        elif rule["min_reward"] is not None:
            basis = ", which is a guess, since no grader says what is right"
            lines.append(
                f"In {name}, a pass is a reward of at least {rule['min_reward']:.4g}"
                + basis * rule["is_estimated"]
            )
        elif rule["is_estimated"]:
            lines.append(
                f"In {name}, no grader says what is right, so each task's best reply is kept "
                "however low its reward is"
            )
    return lines


def result_lines(summary: dict[str, Any], with_slices: bool = True) -> list[str]:
    return [
        *verdict_lines(summary),
        *grader_lines(summary),
        *gain_lines(summary),
        *(line for each in summary["generation"] for line in generation_lines(each)),
        *detail_lines(summary, with_gains=True),
        *slice_lines(summary.get("slices", ()) if with_slices else ()),
        *map(gate_line, summary["gates"]),
    ]


def detail_lines(summary: dict[str, Any], with_gains: bool) -> list[str]:
    """Describes the sets that were evaluated only once, and then the stages.

    A single stage's gain is the run's gain, so it is not repeated.
    """
    changed = {change["set"] for change in summary["improvements"]}
    lines = [score_line(each) for each in summary["evaluations"] if each["set"] not in changed]
    trained = [stage for stage in summary["stages"] if stage["steps"]]
    for stage in trained:
        lines += stage_lines(stage, with_gains and len(trained) > 1, with_gains)
    return lines


def gate_line(gate: dict[str, Any]) -> str:
    outcome = "passed" if gate["passed"] else f"failed: {'; '.join(gate['failures'])}"
    outcome += "".join(f"; {key} was not judged" for key in gate["not_judged"])
    owner = f" of stage {gate['stage']}" if "stage" in gate else ""
    return f"The gate{owner} {'for' if gate['grader'] else 'on'} {measure_name(gate)} {outcome}"


def dropped_settings_note(dropped: dict[str, float]) -> str:
    settings = " and ".join(f"{key} = {value:g}" for key, value in dropped.items())
    return f"the endpoint refused {settings}, and sampled with its own default"
