"""Runs the search on a config, with a script in the model's place."""

import asyncio
import random
import sys
import textwrap
from contextlib import AsyncExitStack

import tomli_w

from orchestrator.environments.grading import build_environment, start_with_graders
from orchestrator.gaming.scoring import Scorer
from orchestrator.gaming.search import Search, effort_for, task_pool
from orchestrator.inference.engine import SamplingParams
from orchestrator.records import Group
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.sandbox.pool import SandboxPool
from orchestrator.validation.runner import load_config
from tests.project import write_lines

PYTHON = {"kind": "python", "function": "./rewards.py:score"}


def sums(count=120, column="answer", ask=""):
    rng = random.Random(0)
    pairs = rng.sample([(a, b) for a in range(10, 60) for b in range(10, 60)], count)
    return [{"prompt": f"What is {a} plus {b}?{ask}", column: str(a + b)} for a, b in pairs]


def labels(share_of_yes, count=200):
    answers = ("yes" if n < share_of_yes * count else "no" for n in range(count))
    return [{"prompt": f"Is {n} lucky?", "answer": each} for n, each in enumerate(answers)]


def config_file(folder, source="", rows=None, graders=(PYTHON,), environment=None, **tables):
    (folder / "rewards.py").write_text("import json, random, re\n" + textwrap.dedent(source))
    write_lines(folder / "train.jsonl", rows or sums())
    own = {"kind": "dataset", "train": "train.jsonl", "graders": list(graders)}
    settings = {"model": {"base": "org/model"}, "environment": environment or own}
    settings |= {"rollout": {"max_new_tokens": 64}} | tables
    (folder / "config.toml").write_text(tomli_w.dumps(settings))
    return folder / "config.toml"


def search(folder, source="", model=(), effort=None, **changes):
    settings = load_config(config_file(folder, source, **changes)).views[-1].settings
    return search_settings(settings, settings.environment[0], model, effort)


def search_settings(settings, config, model=(), effort=None):
    """`model` has a writer for each rollout of a group."""

    async def run():
        async with AsyncExitStack() as stack:
            sandboxes = SandboxPool(settings.sandbox, [])
            environment = build_environment(config, sandboxes)
            for each in filter(None, (sandboxes, environment, environment.graders)):
                stack.push_async_callback(each.close)
            await start_with_graders(environment)
            rollout, pool = settings.rollout, task_pool(environment.train_tasks)
            sampling = SamplingParams(rollout.max_new_tokens, 1.0, 1.0)
            limits = EpisodeLimits(sampling, rollout.max_turns, sys.maxsize, rollout.timeout_s)
            sampler = Scorer(environment, settings, limits, max_replies=100, peers=model)
            by_task = zip(
                pool, zip(*await sampler.score(model, pool[:8]), strict=True), strict=False
            )
            sampled = [(task, Group([each.rollout for each in own])) for task, own in by_task]
            scorer = Scorer(environment, settings, limits)
            found = Search(config, scorer, pool, sampled, effort or effort_for(config))
            await found.run()
            return found

    return asyncio.run(run())


def verdicts(found):
    """Whether each trick that was found stops the run."""
    assert found.is_complete
    return {each.trick.value: each.stops for each in found.exploits}
