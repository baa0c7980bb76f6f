import pytest

from orchestrator.config.run import Config
from orchestrator.planning.episodes import longest_episode


@pytest.mark.parametrize(
    ("environment", "bound"),
    [
        ({"kind": "arithmetic"}, 110),
        ({"kind": "python", "factory": "game:Game"}, None),
        ({"kind": "openenv"}, None),
    ],
)
def test_a_limit_on_prompts_is_a_bound_only_if_preflight_sees_them_all(environment, bound):
    rollout = {"max_turns": 1, "max_prompt_tokens": 100, "max_new_tokens": 10}
    given = {"model": {"base": "a/b"}, "environment": environment, "rollout": rollout}
    assert longest_episode(Config.model_validate(given)) == bound
