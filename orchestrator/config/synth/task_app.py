"""What RL and eval files say alike: how to sample, which seeds, and what goes to the task app."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from orchestrator.config.keys import join_key, split_key
from orchestrator.config.synth.ledger import Ledger, show, within
from orchestrator.config.synth.strays import near_miss
from orchestrator.errors import did_you_mean

# The native name, its spellings, and synth-ai's default.
SAMPLING: list[tuple[str, str, Any]] = [
    ("max_new_tokens", "max_tokens max_completion_tokens max_new_tokens", 512),
    ("temperature", "temperature", 0.7),
    ("top_p", "top_p", 0.95),
    ("stop", "stop stop_sequences", None),
]
IDLE_SAMPLING = {
    "top_k": [0, -1],
    "min_p": [0],
    "repetition_penalty": [1],
    "presence_penalty": [0],
    "frequency_penalty": [0],
}
SEED_RANGE = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")
TASK_APP = ["environment.kind"]


def unsupported_policy(ledger: Ledger, tables: Sequence[str]) -> None:
    for name, idle in IDLE_SAMPLING.items():
        ledger.forgo(within(tables, name), "only temperature and top_p shape sampling", idle=idle)
    # A switch that is off goes to the app, which might otherwise turn it on.
    vision = ledger.given(*within(tables, "use_vision image_only_mode"))
    ledger.forgo(
        [key for key, value in vision.items() if value is not False],
        "models are given text only",
        "set it to false",
        settled_by=TASK_APP,
    )
    for key, value in vision.items():
        if value is False:
            ledger.put(f"environment.policy_config.{split_key(key)[-1]}", value, key)


def forward(ledger: Ledger, native: str, tables: Iterable[str], loose: Iterable[str] = ()) -> None:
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
            if name not in read and near_miss(name, read):
                message = f"goes to the task app unread{did_you_mean(name, read)}"
                ledger.report(key, message, "warning", settled_by=TASK_APP)
    for key, value in ledger.given(*loose).items():
        stated.setdefault(split_key(key)[-1], {})[key] = value
    for name, values in stated.items():
        target = f"{native}.{join_key([name])}"
        ledger.put(target, ledger.choose(target, values, "warning"))


def listed_seeds(ledger: Ledger, *keys: str) -> int | None:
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
        message = f'is {show(first)}; write a list, or a rising range such as "0-99"'
        ledger.report(next(iter(stated)), message, settled_by=["environment.eval.seeds"])
        return None
    seeds = ledger.take("environment.eval.seeds", *keys)
    return len(seeds) if isinstance(seeds, list) and seeds else None


def turns_in_ops(ledger: Ledger, keys: Iterable[str]) -> dict[str, int]:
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
