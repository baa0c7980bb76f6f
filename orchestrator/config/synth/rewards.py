"""Rewards that synth-ai adds on its own side. Here the task app's reward is the only one."""

from orchestrator.config.keys import join_key, split_key
from orchestrator.config.synth.ledger import Ledger, within
from orchestrator.config.synth.task_app import TASK_APP
from orchestrator.errors import did_you_mean

ONLY_THE_APP = "the reward is the task app's alone"
TRAINING = ("training.rewards", "training")
APP_SHAPING = "rollout.env_config.step_rewards"
# The trainer's name for each setting of per-turn shaping, and the app's.
SHAPING = {
    f"step_rewards_{name}": "step_beta" if name == "beta" else name
    for name in ("enabled", "mode", "strategy", "indicator_lambda", "beta", "weights", "k_limits")
}
JUDGE_OPTIONS = """
    provider model event outcome rubric_id timeout_s weights rubric_overrides max_concurrency
"""
CRAFTER_ACHIEVEMENTS = [
    *(
        f"collect_{each}"
        for each in ("coal", "diamond", "drink", "iron", "sapling", "stone", "wood")
    ),
    *(f"make_{of}_{tool}" for of in ("wood", "stone", "iron") for tool in ("pickaxe", "sword")),
    *(f"place_{each}" for each in ("furnace", "plant", "stone", "table")),
    *("defeat_skeleton", "defeat_zombie", "eat_cow", "eat_plant", "wake_up"),
]


def training_rewards(ledger: Ledger) -> None:
    _shaping(ledger)
    _judge(ledger)
    check_achievements(ledger, *within(TRAINING, "step_rewards_weights step_rewards_k_limits"))
    ledger.forgo(
        [
            *within(["training"], "reward_positive reward_negative_no_tool"),
            "training.reward_negative_no_answer",
            *within(["reward"], "reward_type reward_class"),
        ],
        ONLY_THE_APP,
        "set the rewards in the app",
        settled_by=TASK_APP,
    )


def _shaping(ledger: Ledger) -> None:
    app = ledger.get(APP_SHAPING)
    for name, app_name in SHAPING.items():
        stated = ledger.given(*within(TRAINING, name))
        if isinstance(app, dict) and app_name in app:
            stated[f"{APP_SHAPING}.{app_name}"] = app[app_name]
        ledger.compare(stated, "warning", settled_by=TASK_APP)
    keys = [key for name in (*SHAPING, "event_rewards_kind") for key in within(TRAINING, name)]
    if _is_off(ledger, within(TRAINING, "step_rewards_enabled")):
        ledger.dismiss(keys, "per-turn shaping is switched off")
    else:
        fix = "if the app can shape rewards, ask it to in `rollout.env_config`"
        ledger.forgo(keys, ONLY_THE_APP, fix, settled_by=TASK_APP)


def _judge(ledger: Ledger) -> None:
    switches, blends = ("rubric.enabled", "judge.enabled"), ("rubric.weights", "judge.reward_blend")
    for spellings in (switches, blends):
        ledger.compare(ledger.given(*spellings), "warning", settled_by=TASK_APP)
    keys = [*switches, *blends, *within(["judge.options"], JUDGE_OPTIONS), "judge.timeout_s"]
    ledger.dismiss("services.judge_url", "only synth-ai's hosted service reads it")
    if _is_off(ledger, list(switches)):
        ledger.dismiss(keys, "the judge is switched off")
    else:
        reason = f"no judge's scores are blended in, as {ONLY_THE_APP}"
        ledger.forgo(keys, reason, "grade in the app", settled_by=TASK_APP)


def _is_off(ledger: Ledger, switches: list[str]) -> bool:
    return next(iter(ledger.given(*switches).values()), None) is False


def check_achievements(ledger: Ledger, *keys: str) -> None:
    """Crafter pays nothing for a name that it doesn't know, and doesn't say so."""
    if ledger.written("environment.env_name") != "crafter":
        return
    tables = ledger.given(*keys)
    app = "environment.env_config.step_rewards"
    for name in ("weights", "k_limits"):
        tables[f"{ledger.sources.get(app)}.{name}"] = ledger.written(f"{app}.{name}")
    unknown: dict[str, str] = {}
    for key, table in tables.items():
        for name in table if isinstance(table, dict) else ():
            if name not in CRAFTER_ACHIEVEMENTS:
                unknown.setdefault(name, join_key((*split_key(key), name)))
    for name, key in unknown.items():
        message = f"is not a Crafter achievement{did_you_mean(name, CRAFTER_ACHIEVEMENTS)}"
        ledger.report(key, message, "warning", settled_by=TASK_APP)
