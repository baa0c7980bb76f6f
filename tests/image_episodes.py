"""Episodes with several images over several turns, for the trainer."""

from dataclasses import replace
from functools import cache

import torch

from orchestrator.records import Segment
from tests import tiny, tiny_vision
from tests.trainers import data_of

WIDE, OTHER, TALL = tiny_vision.image(1), tiny_vision.image(2), tiny_vision.image(3, 16, 40)
START = ("<s>look", WIDE, "and", TALL, "?")
EPISODES = [
    (*START, "left", OTHER, "then", WIDE, "done"),
    (*START, "right", TALL, "done"),
    ("<s>look", OTHER, "and", TALL, "?", "right", TALL, "done"),
    ("<s>look at nothing at all",),
]
"""Two of a group, one with its text and another image, and one without any."""


@cache
def _inputs(folder):
    return [tiny_vision.model_input(folder, *pieces) for pieces in EPISODES]


def rollouts(folder):
    found = []
    for number, whole in enumerate(_inputs(folder)):
        ids, spans = list(whole.token_ids), list(whole.images)
        cut = spans[1].stop + 2 if spans else 3
        mask = [int(not any(s.start <= n < s.stop for s in spans)) for n in range(cut, len(ids))]
        segment = Segment(ids[:cut], ids[cut:], mask, [0.0] * len(mask), spans)
        rollout = tiny.rollout([0], [1] * sum(mask), reward=float(number))
        found.append(replace(rollout, segments=[segment]))
    return found


def episodes(folder):
    return data_of(rollouts(folder))


def plain(model, folder, data):
    """The logprobs of all trained tokens, from one sequence at a time."""
    processor, found = tiny_vision.plain_processor(folder), []
    for datum in data:
        (segment,) = datum.segments
        every = tiny_vision.plain_logprobs(model, processor, segment.whole.token_ids, datum.images)
        found.append(every[len(segment.prompt) - 1 :][torch.tensor(segment.loss_mask).bool()])
    return torch.cat(found)
