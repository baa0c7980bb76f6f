"""The settings that RL and eval files share: sampling, seeds, rewards and the task app."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from orchestrator.config.keys import join_key, split_key
from orchestrator.errors import did_you_mean
from orchestrator.integrations.synth.dialect.key_map import (
    KeyMap,
    is_near_miss,
    keys_in,
    show_value,
)

# The native name, its spellings, and synth-ai's default.
SAMPLING: list[tuple[str, str, Any]] = [
    ("max_new_tokens", "max_tokens max_completion_tokens max_new_tokens", 512),
    ("temperature", "temperature", 0.7),
    ("top_p", "top_p", 0.95),
    ("stop", "stop stop_sequences", None),
]
NEUTRAL_SAMPLING = {
    "top_k": [0, -1],
    "min_p": [0],
    "repetition_penalty": [1],
    "presence_penalty": [0],
    "frequency_penalty": [0],
}
SEED_RANGE = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")
TASK_APP = ["environment.kind"]


def report_unsupported_sampling(ledger: KeyMap, tables: Sequence[str]) -> None:
    for name, idle in NEUTRAL_SAMPLING.items():
        ledger.forgo(keys_in(tables, name), "only temperature and top_p shape sampling", idle=idle)
    # A switch that is off goes to the app, which might otherwise turn it on.
    vision = ledger.given(*keys_in(tables, "use_vision image_only_mode"))
    ledger.forgo(
        [key for key, value in vision.items() if value is not False],
        "models are given text only",
        "set it to false",
        settled_by=TASK_APP,
    )
    for key, value in vision.items():
        if value is False:
            ledger.put(f"environment.policy_config.{split_key(key)[-1]}", value, key)


def forward_to_app(
    ledger: KeyMap, native: str, tables: Iterable[str], loose: Iterable[str] = ()
) -> None:
    """Hand the app what these tables still hold, and the loose keys. The first of a name wins."""
    stated: dict[str, dict[str, Any]] = {}
    for table in tables:
        path = split_key(table)
        read = [parts[-1] for parts in ledger.known if parts[:-1] == path]
        for name, value in ledger.entries(table).items():
            if ledger.account((*path, name)):
                continue
            key = join_key((*path, name))
            stated.setdefault(name, {})[key] = value
            if name not in read and is_near_miss(name, read):
                message = f"goes to the task app unread{did_you_mean(name, read)}"
                ledger.report(key, message, "warning", settled_by=TASK_APP)
    for key, value in ledger.given(*loose).items():
        stated.setdefault(split_key(key)[-1], {})[key] = value
    for name, values in stated.items():
        target = f"{native}.{join_key([name])}"
        ledger.put(target, ledger.choose(target, values, "warning"))


def listed_seeds(ledger: KeyMap, *keys: str) -> int | None:
    """Maps a list, or a range such as "0-99", which is never spelt out. Gives their number."""
    stated = ledger.given(*keys)
    first = next(iter(stated.values()), None)
    if isinstance(first, str) and (span := SEED_RANGE.fullmatch(first)):
        start, end = int(span[1]), int(span[2] or span[1])
        if start <= end:
            ledger.choose("environment.eval", stated)
            ledger.put("environment.eval.first_seed", start)
            ledger.put("environment.eval.count", end - start + 1)
            return end - start + 1
    if isinstance(first, str):
        ledger.dismiss(stated, "it is neither a list nor a range")
        message = f'is {show_value(first)}; write a list, or a rising range such as "0-99"'
        ledger.report(next(iter(stated)), message, settled_by=["environment.eval.seeds"])
        return None
    seeds = ledger.take("environment.eval.seeds", *keys)
    return len(seeds) if isinstance(seeds, list) and seeds else None


def turns_in_ops(ledger: KeyMap, keys: Iterable[str]) -> dict[str, int]:
    """For each list of operations, how often it lets the model act."""
    turns = {}
    for key, ops in ledger.given(*keys).items():
        pairs = len(ops) // 2 if isinstance(ops, list) else 0
        if pairs and ops in (["agent", "env"] * pairs, ["policy", "env"] * pairs):
            turns[key] = pairs
        else:
            reason = "model and environment always take turns"
            ledger.forgo([key], reason, 'write ["agent", "env"]', idle=[[]], settled_by=TASK_APP)
    return turns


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


def translate_rewards(ledger: KeyMap) -> None:
    _shaping(ledger)
    _judge(ledger)
    check_achievements(ledger, *keys_in(TRAINING, "step_rewards_weights step_rewards_k_limits"))
    ledger.forgo(
        [
            *keys_in(["training"], "reward_positive reward_negative_no_tool"),
            "training.reward_negative_no_answer",
            *keys_in(["reward"], "reward_type reward_class"),
        ],
        ONLY_THE_APP,
        "set the rewards in the app",
        settled_by=TASK_APP,
    )


def _shaping(ledger: KeyMap) -> None:
    app = ledger.get(APP_SHAPING)
    for name, app_name in SHAPING.items():
        stated = ledger.given(*keys_in(TRAINING, name))
        if isinstance(app, dict) and app_name in app:
            stated[f"{APP_SHAPING}.{app_name}"] = app[app_name]
        ledger.compare(stated, "warning", settled_by=TASK_APP)
    keys = [key for name in (*SHAPING, "event_rewards_kind") for key in keys_in(TRAINING, name)]
    if _is_off(ledger, keys_in(TRAINING, "step_rewards_enabled")):
        ledger.dismiss(keys, "per-turn shaping is switched off")
    else:
        fix = "if the app can shape rewards, ask it to in `rollout.env_config`"
        ledger.forgo(keys, ONLY_THE_APP, fix, settled_by=TASK_APP)


def _judge(ledger: KeyMap) -> None:
    switches, blends = ("rubric.enabled", "judge.enabled"), ("rubric.weights", "judge.reward_blend")
    for spellings in (switches, blends):
        ledger.compare(ledger.given(*spellings), "warning", settled_by=TASK_APP)
    keys = [*switches, *blends, *keys_in(["judge.options"], JUDGE_OPTIONS), "judge.timeout_s"]
    ledger.dismiss("services.judge_url", "only synth-ai's hosted service reads it")
    if _is_off(ledger, list(switches)):
        ledger.dismiss(keys, "the judge is switched off")
    else:
        reason = f"no judge's scores are blended in, as {ONLY_THE_APP}"
        ledger.forgo(keys, reason, "grade in the app", settled_by=TASK_APP)


def _is_off(ledger: KeyMap, switches: list[str]) -> bool:
    return next(iter(ledger.given(*switches).values()), None) is False


def check_achievements(ledger: KeyMap, *keys: str) -> None:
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
