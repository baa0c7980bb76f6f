"""Who plays a stage's episodes, and under which rules."""

import heapq
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from orchestrator.config.evaluation import Measurement
from orchestrator.config.rollout import RolloutConfig
from orchestrator.environments.protocol import Environment
from orchestrator.environments.saved_tasks import SavedTasks
from orchestrator.inference.protocol import Engine, SamplingParams
from orchestrator.jobs.workspace import Workspace
from orchestrator.records import Rollout
from orchestrator.rollout.episode import Assignment, Played, Rules
from orchestrator.rollout.player import Player
from orchestrator.rollout.policy import Policy, Reply
from orchestrator.rollout.review import Reviewer
from orchestrator.rollout.token_policy import TokenPolicy
from orchestrator.store.results import Line, Results

if TYPE_CHECKING:
    from orchestrator.rollout.endpoint.recording import RecordingEndpoint

RECALLED_EPISODES = 8


def episode_rules(workspace: Workspace, sampling: RolloutConfig | Measurement) -> Rules:
    rollout = workspace.config.rollout
    params = SamplingParams(
        max_new_tokens=sampling.max_new_tokens or rollout.max_new_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        stop=tuple(sampling.stop or ()),
        kept_stop=tuple(sampling.stop or ()),
    )
    return Rules(
        params,
        rollout.max_turns,
        rollout.max_total_tokens or workspace.context_length,
        rollout.timeout_s,
        rollout.max_observation_tokens,
        workspace.folder.snapshots.put if rollout.snapshots else None,
        rollout.tool_timeout_s,
    )


def engine_player(workspace: Workspace, engine: Engine) -> Player:
    config = workspace.config
    policy = TokenPolicy(engine, workspace.chat, config.model.base, workspace.vocabulary_size)
    return policy_player(workspace, policy, config.rollout.in_waves)


def policy_player(workspace: Workspace, policy: Policy, in_waves: bool) -> Player:
    return Player(
        policy,
        workspace.config.rollout.concurrency,
        in_waves,
        on_rollout=workspace.progress.finish_rollout,
        recorder=lambda answer: recording_endpoint(workspace).record(answer),
        reviewer=workspace.shared.get(Reviewer, "reviewer"),
        recall=partial(_earlier_episodes, workspace.folder.results),
    )


def _earlier_episodes(results: Results, environment: Environment, rules: Rules) -> list[Played]:
    """The run's latest episodes that were scored, and among them first those whose tools worked."""

    def saved() -> Iterator[Line]:
        for line in results.evaluations():
            yield from results.evaluation_rollouts(line["set"], line["step"])
        for line in results.metrics():
            yield from results.training_rollouts(line["stage"], line["step"])

    def tools_used(line: Line) -> int:
        sound = (turn for turn in line["turns"] if not turn.get("info", {}).get("tool_errors"))
        return len({call["name"] for turn in sound for call in turn.get("tool_calls", ())})

    own = (line for line in saved() if line["environment"] == environment.name)
    scored = enumerate(line for line in own if line["grade"]["status"] == "ok")
    best = heapq.nlargest(
        RECALLED_EPISODES, scored, key=lambda each: (tools_used(each[1]), each[0])
    )
    sides = [SavedTasks(environment, is_training) for is_training in (True, False) if best]
    episodes = []
    for rollout in (Rollout.from_saved(line) for _, line in best):
        found = (side.find(rollout.task_id, rollout.messages) for side in sides)
        if task := next(filter(None, found), None):
            replies = [Reply(turn, turn.text, prompt_tokens=0) for turn in rollout.turns]
            assignment = Assignment(environment, task, rollout.seed, rollout.sample)
            episodes.append(Played(assignment, rules, rollout, replies, len(replies), [], None))
    return episodes


def recording_endpoint(workspace: Workspace) -> "RecordingEndpoint":
    from orchestrator.rollout.endpoint.recording import RecordingEndpoint  # slow to import

    settings, model = workspace.config.rollout.endpoint, workspace.config.model.base
    return workspace.shared.get(
        lambda: RecordingEndpoint(settings, model), "endpoint", settings.host, settings.port
    )
