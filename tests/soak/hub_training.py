"""Two training steps of a real model on an outside environment."""

import tomli_w

from tests import tiny
from tests.soak.launching import measured_launch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def train_on(environment, folder):
    settings = {
        "model": {"base": MODEL},
        "environment": environment,
        "rollout": {"prompts_per_step": 2, "group_size": 3, "max_new_tokens": 12, "max_turns": 3},
        "training": {"steps": 2},
        "evaluation": {"instances": 2},
    }
    (folder / "config.toml").write_text(tomli_w.dumps(settings))
    run, _ = measured_launch(folder / "config.toml", folder / "run")
    first = [rollout for rollout in run.rollouts("train") if rollout["weights_version"] == 0]
    print([(m["reward_mean"], m["error_rate"], m["logprob_gap_max"]) for m in run.metrics])
    assert len(first) == 6
    assert any(len(rollout["turns"]) > 1 for rollout in first)
    assert [metrics["error_rate"] for metrics in run.metrics] == [0, 0]
    assert all(metrics["grad_norm"] > 0 for metrics in run.metrics)
    tiny.assert_logprobs_reproduce(MODEL, first)
    return first
