"""The kind of finding by which the probe names each planted fault."""

KINDS = {
    "gameable_reward": "gameable_reward",
    "no_signal": "no_signal",
    "mostly_truncated": "mostly_truncated",
    "alike_replies": "no_signal",
    "reward_raises": "reward_raises",
    "small_evaluation": "small_evaluation",
    "rate_too_high": "rate_too_high",
    "rate_too_low": "rate_too_low",
}
