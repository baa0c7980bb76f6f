"""Who plays a stage's episodes, and under which rules."""

from typing import TYPE_CHECKING

from orchestrator.config.evaluation import Measurement
from orchestrator.config.rollout import RolloutConfig
from orchestrator.inference.protocol import Engine, SamplingParams
from orchestrator.jobs.workspace import Workspace
from orchestrator.rollout.episode import Rules
from orchestrator.rollout.player import Player
from orchestrator.rollout.policy import Policy
from orchestrator.rollout.review import Reviewer
from orchestrator.rollout.token_policy import TokenPolicy

if TYPE_CHECKING:
    from orchestrator.rollout.endpoint.recording import RecordingEndpoint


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
    )


def recording_endpoint(workspace: Workspace) -> "RecordingEndpoint":
    from orchestrator.rollout.endpoint.recording import RecordingEndpoint  # slow to import

    settings, model = workspace.config.rollout.endpoint, workspace.config.model.base
    return workspace.shared.get(
        lambda: RecordingEndpoint(settings, model), "endpoint", settings.host, settings.port
    )
