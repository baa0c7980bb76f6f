"""Sampling 6-turn episodes with their caches, against prefilling every turn again:

python -m tests.benchmarks.turn_cache [--groups 2] [--group-size 4] [--rounds 3]
"""

import argparse
import random
import statistics
import time

import torch

from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.inference.protocol import EpisodeCache, SamplingParams
from orchestrator.models.loading import load_model
from orchestrator.models.source import ModelSource
from tests.tiny import sample_together

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS, PROMPT_TOKENS, REPLY_TOKENS, OBSERVATION_TOKENS = 6, 150, 24, range(20, 61)
# Replies have a fixed length, so which words go in makes no difference to the time.
WORDS = range(1000, 40_000)


def play(engine, groups, group_size, cached):
    """Wall and CPU seconds, taking a turn of every episode at a time."""
    rng = random.Random(0)
    tasks = [rng.choices(WORDS, k=PROMPT_TOKENS) for _ in range(groups)]
    prompts = [task for task in tasks for _ in range(group_size)]
    caches = [EpisodeCache() if cached else None for _ in prompts]
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(TURNS):
        requests = [
            (prompt, SamplingParams(REPLY_TOKENS, seed=rng.getrandbits(32)), "", cache)
            for prompt, cache in zip(prompts, caches, strict=True)
        ]
        prompts = [
            prompt + reply.token_ids + rng.choices(WORDS, k=rng.choice(OBSERVATION_TOKENS))
            for prompt, reply in zip(prompts, sample_together(engine, requests), strict=True)
        ]
    return time.perf_counter() - wall, time.process_time() - cpu


def main(groups, group_size, rounds):
    model = load_model(ModelSource(MODEL), torch.device("cpu"), torch.float32)
    engine = BuiltinEngine(model, lambda _: "")
    sample_together(engine, [(WORDS[:PROMPT_TOKENS], SamplingParams(2))])  # pages the weights in
    # Each round runs both sides, since a shared machine's speed drifts.
    timings = [
        [play(engine, groups, group_size, cached) for cached in (True, False)]
        for _ in range(rounds)
    ]
    print(f"{groups * group_size} episodes of {TURNS} turns, median of {rounds}")
    for index, clock in enumerate(("wall", "CPU")):
        pairs = [(cached[index], again[index]) for cached, again in timings]
        cached, again = map(statistics.median, zip(*pairs, strict=True))
        ratios = sorted(ours / peer for ours, peer in pairs)
        print(
            f"{clock}: {cached:.1f} s with the cache, {again:.1f} s without, "
            f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for option, default in (("--groups", 2), ("--group-size", 4), ("--rounds", 3)):
        parser.add_argument(option, type=int, default=default)
    main(**vars(parser.parse_args()))
