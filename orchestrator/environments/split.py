"""Holds tasks out of training."""

import random
from array import array
from collections.abc import Sequence

from orchestrator.config.stages import SftStage

SPLIT_SEED = 0
NOTHING_TO_HOLD_OUT = (
    "every row gives the same prompt, so none can be held out; "
    "add rows, check `prompt`, or name an `eval` file"
)


def hold_out(prompts: Sequence[int], wanted: int | None) -> tuple[Sequence[int], Sequence[int]]:
    """From each row's prompt fingerprint, the rows to train on and those to evaluate on.

    Rows with the same prompt stay on one side. The split has a seed of its own, so that runs
    of different seeds are measured on the same tasks."""
    distinct = list(dict.fromkeys(prompts))
    random.Random(SPLIT_SEED).shuffle(distinct)
    count = min(wanted or max(1, len(distinct) // 10), len(distinct) // 2)
    first_rows = dict.fromkeys(distinct[:count], -1)
    train = array("q")
    for index, prompt in enumerate(prompts):
        if prompt not in first_rows:
            train.append(index)
        elif first_rows[prompt] < 0:
            first_rows[prompt] = index
    return train, array("q", first_rows.values())


def hold_out_demonstrations(
    prompts: Sequence[int], stage: SftStage
) -> tuple[Sequence[int], Sequence[int]]:
    wanted = stage.held_out(len(set(prompts)))
    return hold_out(prompts, wanted) if wanted else (range(len(prompts)), ())
