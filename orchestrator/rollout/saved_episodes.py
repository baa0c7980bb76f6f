"""Reads episodes back from the run folder, so that they can be replayed after a resume."""

import heapq
from collections.abc import Iterator
from itertools import groupby

from orchestrator.environments.base import Environment
from orchestrator.environments.saved_tasks import SavedTaskIndex
from orchestrator.records import Rollout
from orchestrator.rollout.chat_model import Reply
from orchestrator.rollout.episode import EpisodeLimits, EpisodeRequest, EpisodeResult
from orchestrator.store.results import Line, ResultFiles

RECALLED_EPISODES = 8


def saved_episodes(
    results: ResultFiles, environment: Environment, limits: EpisodeLimits
) -> list[EpisodeResult]:
    """Saved episodes that were scored, for the failure reviewer to replay. It prefers those that
    used the most tools without an error, and then the latest."""

    def files() -> Iterator[Iterator[Line]]:
        for line in results.evaluations():
            yield results.evaluation_rollouts(line["set"], line["step"])
        for line in results.metrics():
            yield results.training_rollouts(line["stage"], line["step"])

    def saved() -> Iterator[list[Line]]:
        """Yields the rollouts of one episode at a time."""
        for lines in files():
            own = (line for line in lines if line["environment"] == environment.name)
            for _, seats in groupby(own, lambda line: (line["group"], line["sample"])):
                yield list(seats)

    def tools_used(lines: list[Line]) -> int:
        turns = (turn for line in lines for turn in line["turns"])
        error_free = (turn for turn in turns if not turn.get("info", {}).get("tool_errors"))
        return len({call["name"] for turn in error_free for call in turn.get("tool_calls", ())})

    scored = enumerate(own for own in saved() if all(r["grade"]["status"] == "ok" for r in own))
    best = heapq.nlargest(
        RECALLED_EPISODES, scored, key=lambda each: (tools_used(each[1]), each[0])
    )
    sides = [SavedTaskIndex(environment, is_training) for is_training in (True, False) if best]
    episodes = []
    for rollouts in (list(map(Rollout.from_saved, lines)) for _, lines in best):
        first = rollouts[0]
        found = (side.find(first.task_id, first.messages) for side in sides)
        if task := next(filter(None, found), None):
            replies = {
                r.seat: [Reply(t, t.text, prompt_tokens=0) for t in r.turns] for r in rollouts
            }
            own_seat = first.seat if len(rollouts) == 1 else None
            request = EpisodeRequest(environment, task, first.seed, first.sample, own_seat)
            count = sum(map(len, replies.values()))
            episodes.append(EpisodeResult(request, limits, rollouts, replies, count, [], None))
    return episodes
