"""The pages of rollouts: a step's groups, one rollout in full, and one task through the run."""

import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from orchestrator.reporting.history import stage_histories
from orchestrator.reporting.html.charts import LineChart, Point, Series
from orchestrator.reporting.rollouts import RolloutFilter
from orchestrator.ui.addresses import NotFoundError, Request, encoded
from orchestrator.ui.caching import Memo
from orchestrator.ui.folders import Listing, ServedFolder
from orchestrator.ui.rollout_files import GroupPlace
from orchestrator.ui.rollout_search import GroupFilter, RunRollouts, Source, StepFile, Visit
from orchestrator.ui.rollout_views import GroupView, RolloutView, group_views
from orchestrator.ui.run_pages import Context, Page, run_state

MOST_GROUPS, ROLLOUTS_SHOWN = 20, 160
"""A page has whole groups, and as many as keep it near this many rollouts."""
RUNS_KEPT = 4
ENDINGS = ("ok", "truncated", "failed", "error")
REWARDS = {"differ": True, "equal": False}


class Shown(NamedTuple):
    """One page of a list of groups."""

    groups: list[GroupView]
    start: int
    size: int
    total: int


class RolloutPages:
    def __init__(self, served: ServedFolder) -> None:
        self._served, self._runs = served, Memo[RunRollouts](RUNS_KEPT)

    def groups(self, request: Request, listing: Listing) -> Page:
        state, run = run_state(self._served, request, listing), self._rollouts(request)

        def context() -> Context:
            sources = self._sources(request)
            trained = [each for each in sources if each.kind == "train"]
            source = _source(request, sources) or next(iter(trained[::-1] + sources), None)
            files, wanted = run.files(source) if source else [], _filter(request)
            common = {"state": state, "sources": sources, "source": source, "files": files}
            if not source or not files:
                return common
            step = None if request.text("follow") else request.count("step")
            steps = [each.step for each in files]
            at = len(files) - 1 if step is None else max(0, bisect_right(steps, step) - 1)
            # The page stays on its step while the run goes on, unless it is told to follow.
            request.query["source"] = [encoded(source.key)]
            request.query["step"] = [] if request.text("follow") else [str(steps[at])]
            searched = files[at::-1] if request.text("earlier") else files[at : at + 1]
            found: list[tuple[StepFile, GroupPlace]] = []
            done, start = 0, request.count("from") or 0
            for file, places in run.search(searched, wanted, request.limit):
                found += [(file, place) for place in places]
                done += 1
                if len(found) > start + MOST_GROUPS:
                    break
            return common | {
                "at": at,
                "shown": _shown(run, found, start),
                "wanted": wanted,
                "searched": (done, len(searched)),
                "address": request.with_query(),
            }

        return Page("groups.html.j2", state, context)

    def rollout(self, request: Request, listing: Listing) -> Page:
        state = run_state(self._served, request, listing)

        def context() -> Context:
            file, line = self.saved_line(request, listing)
            pictures = self._rollouts(request).pictures
            view = RolloutView(pictures.folder.restore(json.loads(line)), pictures)
            return {"state": state, "file": file, "view": view}

        return Page("rollout.html.j2", state, context)

    def saved_line(self, request: Request, listing: Listing) -> tuple[StepFile, bytes]:
        run_state(self._served, request, listing)
        run, step = self._rollouts(request), request.count("step")
        source = _source(request, run.sources())
        for file in (each for each in run.files(source) if each.step == step) if source else ():
            if line := run.line(file, request.count("group") or 0, request.count("n") or 0):
                return file, line
        raise NotFoundError("there is no such rollout; a resume may have dropped its step")

    def task(self, request: Request, listing: Listing) -> Page:
        state, run = run_state(self._served, request, listing), self._rollouts(request)

        def context() -> Context:
            # Evaluations are few, and say the most of a task that they have.
            sources = sorted(self._sources(request), key=lambda each: not each.is_held_out)
            files = [file for source in sources for file in run.files(source)]
            read = list(run.follow(files, request.text("id"), request.limit))
            first_steps = self._first_steps(request)

            def step_of(visit: Visit) -> int:
                kind, name = visit.file.source
                own = 0 if kind == "generate" else visit.file.step
                return own + (0 if visit.file.source.is_held_out else first_steps.get(name, 0))

            visits = [visit for _, own in read for visit in own]
            visits.sort(key=lambda each: (step_of(each), each.file.source.kind != "train"))
            chart = _task_chart([(step_of(visit), visit) for visit in visits], first_steps)
            if request.choice("order", ["latest"]):
                visits.reverse()
            return {
                "state": state,
                "chart": chart,
                "shown": _shown(run, [visit[:2] for visit in visits], request.count("from") or 0),
                "prompts": len({visit.prompt for visit in visits}),
                "searched": (len(read), len(files)),
            }

        return Page("task.html.j2", state, context)

    def _rollouts(self, request: Request) -> RunRollouts:
        return self._runs.get(request.name, None, lambda: RunRollouts(self._served, request.name))

    def _sources(self, request: Request) -> list[Source]:
        """Training comes first, in the order of the stages."""
        stages: list[str] = []
        with suppress(Exception):  # the run's own page says what is damaged
            stages = [each["name"] for each in self._served.run(request.name).planned()["stages"]]
        places = {Source("train", name): number for number, name in enumerate(stages)}
        return sorted(self._rollouts(request).sources(), key=lambda s: places.get(s, len(places)))

    def _first_steps(self, request: Request) -> dict[str, int]:
        """Where each stage begins. With only one, the metrics need not be read."""
        with suppress(Exception):
            folder = self._served.run(request.name)
            if len(folder.planned()["stages"]) > 1:
                return {name: each.first_step for name, each in stage_histories(folder).items()}
        return {}


def _source(request: Request, sources: list[Source]) -> Source | None:
    for key in request.names("source"):
        if not (source := next((each for each in sources if each.key == key), None)):
            raise NotFoundError(f"the run has no rollouts in `{key}`")
        return source
    return None


def _filter(request: Request) -> GroupFilter:
    selection = RolloutFilter(
        status=request.choice("ending", ENDINGS) or None,
        min_reward=request.number("least"),
        max_reward=request.number("most"),
    )
    return GroupFilter(
        request.text("q"), selection, REWARDS.get(request.choice("rewards", REWARDS))
    )


def _shown(run: RunRollouts, found: Sequence[tuple[StepFile, GroupPlace]], start: int) -> Shown:
    if not found:
        return Shown([], 0, 1, 0)
    first = run.group(*found[0])
    size = max(1, min(MOST_GROUPS, ROLLOUTS_SHOWN // max(1, len(first.rollouts))))
    start = start if start < len(found) else (len(found) - 1) // size * size
    groups = [run.group(*each) for each in found[start : start + size]]
    return Shown(group_views(groups, run.pictures), start, size, len(found))


def _task_chart(visits: list[tuple[int, Visit]], first_steps: dict[str, int]) -> LineChart:
    has_several = len({visit.environment for _, visit in visits}) > 1
    rewards = defaultdict[str, dict[int, list[float]]](dict)
    for step, visit in visits:
        for seat, own in visit.rewards.items():
            parts = visit.file.source.label, visit.environment if has_several else "", seat
            rewards[", ".join(filter(None, parts))].setdefault(step, []).extend(own)
    series = [
        Series(label, [_point(step, own) for step, own in by_step.items()])
        for label, by_step in rewards.items()
    ]
    note = "The mean of each step's rollouts. The band reaches from the lowest to the highest."
    return LineChart("Reward on this task", series, note, marks=first_steps, includes=[0])


def _point(step: int, rewards: list[float]) -> Point:
    return Point(step, fmean(rewards), (min(rewards), max(rewards)) if len(rewards) > 1 else None)
