"""The bodies of synth-ai's requests. As in its own service, an unknown field is ignored."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt

from orchestrator.openai_api.types import WireModel

MAX_CALLS_PER_STEP = 1024

Id = Annotated[str, Field(min_length=1, max_length=256)]
Settings = Annotated[dict[str, Any], Field(default_factory=dict)]


class CreateEnv(WireModel):
    env_name: Id
    rl_run_id: Id
    config: Settings
    seed: NonNegativeInt = 0


class NamesEnv(WireModel):
    env_id: Id


class ResetEnv(NamesEnv):
    seed: NonNegativeInt | None = None


class StepEnv(NamesEnv):
    tool_calls: Annotated[list[dict[str, Any]], Field(max_length=MAX_CALLS_PER_STEP)]
    failure_in_info: bool = False


class NamesSnapshot(WireModel):
    snapshot_id: Id


class CreatePolicy(WireModel):
    policy_name: Id
    rl_run_id: Id
    config: Settings
    bound_env_id: Id | None = None


class NamesPolicy(WireModel):
    policy_id: Id


class StepPolicy(NamesPolicy):
    observation: dict[str, Any]
    dry_run: bool = False


class NamesRun(WireModel):
    run_id: Id


class RolloutEnv(WireModel):
    env_name: Id | None = None
    config: Settings
    seed: NonNegativeInt = 0


class RolloutPolicy(WireModel):
    config: Settings


class Rollout(NamesRun):
    env: RolloutEnv
    policy: RolloutPolicy
    ops: list[Literal["agent", "env"]]
