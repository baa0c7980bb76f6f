"""The settings that RL and eval files share: sampling, seeds, rewards and the task app."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from orchestrator.config.keys import join_key, split_key
from orchestrator.dialects.key_map import (
    KeyMap,
    is_near_miss,
    keys_in,
    show_value,
)
from orchestrator.dialects.synth.training import HOSTED, matches
from orchestrator.errors import did_you_mean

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


def report_unsupported_sampling(key_map: KeyMap, tables: Sequence[str]) -> None:
    for name, neutral in NEUTRAL_SAMPLING.items():
        key_map.warn_ignored(
            keys_in(tables, name), "only temperature and top_p shape sampling", neutral=neutral
        )


def forward_vision(key_map: KeyMap, tables: Sequence[str]) -> None:
    """The app's policy writes the prompts, so it is what puts the images in them."""
    for name in ("use_vision", "image_only_mode"):
        key_map.copy(f"environment.policy_config.{name}", *keys_in(tables, name))
    model, native = key_map.native_value("model.base"), "environment.policy_config.use_vision"
    if key_map.native_value(native) is True and matches(HOSTED, model):
        message = "has the app send images, so the model that replaces the hosted one must see"
        key_map.report(
            key_map.sources[native], message, "warning", unless_set=["model.base", native]
        )


def forward_to_app(
    key_map: KeyMap, native: str, tables: Iterable[str], loose: Iterable[str] = ()
) -> None:
    """Passes the loose keys, and what is left in these tables, on to the task app. If a name occurs
    twice, the first value wins."""
    stated: dict[str, dict[str, Any]] = {}
    for table in tables:
        path = split_key(table)
        read = [parts[-1] for parts in key_map.known if parts[:-1] == path]
        for name, value in key_map.entries(table).items():
            if key_map.mapping_of((*path, name)):
                continue
            key = join_key((*path, name))
            stated.setdefault(name, {})[key] = value
            if name not in read and is_near_miss(name, read):
                message = f"goes to the task app unread{did_you_mean(name, read)}"
                key_map.report(key, message, "warning", unless_set=TASK_APP)
    for key, value in key_map.given(*loose).items():
        stated.setdefault(split_key(key)[-1], {})[key] = value
    for name, values in stated.items():
        target = f"{native}.{join_key([name])}"
        key_map.put(target, key_map.first_of(target, values, "warning"))


def listed_seeds(key_map: KeyMap, *keys: str) -> int | None:
    """Copies a list of seeds, or a range such as "0-99", and returns how many there are."""
    stated = key_map.given(*keys)
    first = next(iter(stated.values()), None)
    if isinstance(first, str) and (span := SEED_RANGE.fullmatch(first)):
        start, end = int(span[1]), int(span[2] or span[1])
        if start <= end:
            key_map.first_of("environment.eval", stated)
            key_map.put("environment.eval.first_seed", start)
            key_map.put("environment.eval.count", end - start + 1)
            return end - start + 1
    if isinstance(first, str):
        key_map.ignore(stated, "it is neither a list nor a range")
        message = f'is {show_value(first)}; write a list, or a rising range such as "0-99"'
        key_map.report(next(iter(stated)), message, unless_set=["environment.eval.seeds"])
        return None
    seeds = key_map.copy("environment.eval.seeds", *keys)
    return len(seeds) if isinstance(seeds, list) and seeds else None


def turns_in_ops(key_map: KeyMap, keys: Iterable[str]) -> dict[str, int]:
    """Returns, for each list of operations, how many turns it gives the model."""
    turns = {}
    for key, ops in key_map.given(*keys).items():
        pairs = len(ops) // 2 if isinstance(ops, list) else 0
        if pairs and ops in (["agent", "env"] * pairs, ["policy", "env"] * pairs):
            turns[key] = pairs
        else:
            reason = "model and environment always take turns"
            key_map.warn_ignored(
                [key], reason, 'write ["agent", "env"]', neutral=[[]], unless_set=TASK_APP
            )
    return turns


def translate_rewards(key_map: KeyMap) -> None:
    _shaping(key_map)
    _judge(key_map)
    check_achievements(key_map, *keys_in(TRAINING, "step_rewards_weights step_rewards_k_limits"))
    key_map.warn_ignored(
        [
            *keys_in(["training"], "reward_positive reward_negative_no_tool"),
            "training.reward_negative_no_answer",
            *keys_in(["reward"], "reward_type reward_class"),
        ],
        ONLY_THE_APP,
        "set the rewards in the app",
        unless_set=TASK_APP,
    )


def _shaping(key_map: KeyMap) -> None:
    app = key_map.get(APP_SHAPING)
    for name, app_name in SHAPING.items():
        stated = key_map.given(*keys_in(TRAINING, name))
        if isinstance(app, dict) and app_name in app:
            stated[f"{APP_SHAPING}.{app_name}"] = app[app_name]
        key_map.report_conflict(stated, "warning", unless_set=TASK_APP)
    keys = [key for name in (*SHAPING, "event_rewards_kind") for key in keys_in(TRAINING, name)]
    if _is_off(key_map, keys_in(TRAINING, "step_rewards_enabled")):
        key_map.ignore(keys, "per-turn shaping is switched off")
    else:
        fix = "if the app can shape rewards, ask it to in `rollout.env_config`"
        key_map.warn_ignored(keys, ONLY_THE_APP, fix, unless_set=TASK_APP)


def _judge(key_map: KeyMap) -> None:
    switches, blends = ("rubric.enabled", "judge.enabled"), ("rubric.weights", "judge.reward_blend")
    for spellings in (switches, blends):
        key_map.report_conflict(key_map.given(*spellings), "warning", unless_set=TASK_APP)
    keys = [*switches, *blends, *keys_in(["judge.options"], JUDGE_OPTIONS), "judge.timeout_s"]
    key_map.ignore("services.judge_url", "only synth-ai's hosted service reads it")
    if _is_off(key_map, list(switches)):
        key_map.ignore(keys, "the judge is switched off")
    else:
        reason = f"no judge's scores are blended in, as {ONLY_THE_APP}"
        key_map.warn_ignored(keys, reason, "grade in the app", unless_set=TASK_APP)


def _is_off(key_map: KeyMap, switches: list[str]) -> bool:
    return next(iter(key_map.given(*switches).values()), None) is False


def check_achievements(key_map: KeyMap, *keys: str) -> None:
    """Warns of unknown achievements, for which Crafter would silently give no reward."""
    if key_map.native_value("environment.env_name") != "crafter":
        return
    tables = key_map.given(*keys)
    app = "environment.env_config.step_rewards"
    for name in ("weights", "k_limits"):
        tables[f"{key_map.sources.get(app)}.{name}"] = key_map.native_value(f"{app}.{name}")
    unknown: dict[str, str] = {}
    for key, table in tables.items():
        for name in table if isinstance(table, dict) else ():
            if name not in CRAFTER_ACHIEVEMENTS:
                unknown.setdefault(name, join_key((*split_key(key), name)))
    for name, key in unknown.items():
        message = f"is not a Crafter achievement{did_you_mean(name, CRAFTER_ACHIEVEMENTS)}"
        key_map.report(key, message, "warning", unless_set=TASK_APP)
