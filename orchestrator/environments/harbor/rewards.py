"""Reads the reward that a task's verifier wrote."""

import json
import math
import posixpath
import re
from collections.abc import Iterable, Mapping
from statistics import fmean

REWARD_JSON, REWARD_TEXT = REWARD_FILES = (
    "/logs/verifier/reward.json",
    "/logs/verifier/reward.txt",
)
WRITES_REWARD = re.compile(rb"reward\.txt|reward\.json|reward_?kit")


def reward_files(tests: Iterable[bytes]) -> tuple[str, ...]:
    """reward.json comes first. So if the tests write only reward.txt, the code that they run could
    overrule them with it."""
    named = {found for text in tests for found in WRITES_REWARD.findall(text)}
    return (REWARD_TEXT,) if named == {b"reward.txt"} else REWARD_FILES


def read_reward(files: Mapping[str, bytes]) -> tuple[float, dict[str, float]]:
    """The reward, and the named numbers if there are several. Raises `ValueError`.

    Harbor reports each named number by itself. Training needs one, which is `reward` or else
    their mean."""
    path = next((each for each in REWARD_FILES if each in files), None)
    if path is None:
        raise ValueError(f"the verifier wrote no reward in {posixpath.dirname(REWARD_TEXT)}")
    text = files[path].decode("utf-8-sig", "replace")
    try:
        given = json.loads(text) if path == REWARD_JSON else float(text)
        named = given if isinstance(given, dict) else {"reward": given}
        if named and all(isinstance(each, int | float) for each in named.values()):
            numbers = {name: float(each) for name, each in named.items()}
            if all(map(math.isfinite, numbers.values())):
                reward = numbers["reward"] if "reward" in numbers else fmean(numbers.values())
                return reward, numbers if len(numbers) > 1 else {}
    except (ValueError, OverflowError, RecursionError):
        pass
    wanted = "a finite number" + ", or a table of them" * (path == REWARD_JSON)
    raise ValueError(f"{path} holds {text.strip()!r:.80}, and not {wanted}")
