"""Samples replies to the training tasks for a `generate` stage, and saves them.

Samples are saved in chunks, and the rows are made from the saved chunks. So a resume samples only
what is missing, and only one chunk is ever in memory.
"""

import hashlib
import json
import logging
import random
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import AsyncExitStack
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from orchestrator.algorithms.rejection_sampling import Candidate
from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.keys import leaves
from orchestrator.config.traits import Trait, keys_with
from orchestrator.data.rows import without_labels
from orchestrator.environments.base import Environment
from orchestrator.errors import InputError, RunError
from orchestrator.heartbeat import beat
from orchestrator.images.messages import images_in
from orchestrator.planning.plan import Job
from orchestrator.records import Group, Image, Task, TrainerState
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.seeding import derive_seed, seed_global_generators
from orchestrator.stages import evaluate
from orchestrator.stages.resources import Resources
from orchestrator.store import files
from orchestrator.store.layout import step_name, superseded_path
from orchestrator.wording import counted

log = logging.getLogger(__name__)

BATCHES_PER_CHUNK = 2
"""A chunk has this many times `rollout.concurrency` episodes. A kill loses at most one chunk, and
the engine waits at the end of each for its slowest episode."""
MAX_FAILED_CHUNKS = 3
SAMPLING_KEYS = {
    "max_new_tokens",
    "max_turns",
    "temperature",
    "top_p",
    "stop",
    "max_total_tokens",
    "max_observation_tokens",
}
"""The keys of `[rollout]` that decide what is sampled."""
TASK_KEYS = {"train", "eval", "map", "images", "held_out", "weight"}
"""The keys of an environment that only choose its tasks."""


class SampledTask(NamedTuple):
    environment: EnvironmentConfig
    task: Task
    candidates: list[Candidate]


class Samples:
    """A job's samples, in a folder with a file for each chunk of tasks."""

    def __init__(
        self,
        job: Job,
        resources: Resources,
        group_size: int,
        task_limit: Callable[[EnvironmentConfig], int | None],
    ) -> None:
        self._job, self._resources, self._settings = job, resources, resources.settings
        self._folder = resources.folder.results.samples / job.name
        self._group_size = group_size
        self._configs = {each.label: each for each in self._settings.environment}
        self._chosen = [
            (each, self._choose(each, task_limit(self._configs[each.name])))
            for each in resources.environments
        ]
        self._chunk_size = self._open()

    def __iter__(self) -> Iterator[SampledTask]:
        for number, chunk in self._chunks():
            groups = groupby(
                self._resources.folder.results.read_rollouts(self._file(number)),
                lambda line: line["group"],
            )
            for (environment, task), (_, lines) in zip(chunk, groups, strict=True):
                beat()
                candidates = list(map(Candidate.from_saved, lines))
                yield SampledTask(self._configs[environment.name], task, candidates)

    async def complete(self) -> None:
        """Samples the chunks that are missing, or that an outage left mostly unscored."""
        progress, limit = self._resources.progress, self._settings.rollout.max_error_rate
        total = sum(self._rollouts_per_task(each) * len(indices) for each, indices in self._chosen)
        done, outages, failed_in_a_row, cause = 0, 0, 0, ""
        runner: RolloutRunner | None = None  # a model is loaded only if there is work for it
        async with AsyncExitStack() as stack:
            for number, chunk in self._chunks():
                size = sum(self._rollouts_per_task(environment) for environment, _ in chunk)
                if (lost := self._outages(number, size)) is None or len(lost) > limit * size:
                    runner = runner or await stack.enter_async_context(
                        evaluate.open_runner(self._job, self._resources)
                    )
                    progress.begin_activity("sampling", total, done)
                    lost = await self._sample(number, chunk, runner)
                    log.info(
                        "%s: %s of %s", self._job.name, f"{done + size:,}", counted(total, "sample")
                    )
                done, outages, cause = done + size, outages + len(lost), lost[0] if lost else cause
                failed_in_a_row = failed_in_a_row + 1 if len(lost) > limit * size else 0
                if failed_in_a_row == MAX_FAILED_CHUNKS:
                    break
        if failed_in_a_row == MAX_FAILED_CHUNKS or outages > limit * total or outages == total:
            raise RunError(
                f"{outages:,} of {counted(done, 'sample')} got no reward, and the latest are over "
                f"rollout.max_error_rate ({limit:g}). The cause: {cause}"
            )

    def _choose(self, environment: Environment, limit: int | None) -> Sequence[int]:
        every = range(len(environment.train_tasks))
        if limit is None or limit >= len(every):
            return every
        seed = derive_seed(self._settings.seed, self._job.name, environment.name)
        return array("q", sorted(random.Random(seed).sample(every, limit)))

    def _tasks(self) -> Iterator[tuple[Environment, Task]]:
        return ((each, each.train_tasks[n]) for each, indices in self._chosen for n in indices)

    def _chunks(self) -> Iterator[tuple[int, list[tuple[Environment, Task]]]]:
        tasks = self._tasks()
        return enumerate(iter(lambda: list(islice(tasks, self._chunk_size)), []), start=1)

    def _file(self, number: int) -> Path:
        return self._folder / f"{step_name(number)}.jsonl"

    def _open(self) -> int:
        """Sets aside samples that were made in another way. Returns the tasks in a chunk, which a
        resume keeps even if it changes the concurrency."""
        index, key = self._folder / "index.json", self._key()
        if saved := next(files.read_lines(index), None):
            if saved["key"] == key:
                return int(saved["chunk_size"])
            aside = superseded_path(self._resources.folder.path, self._folder)
            log.warning("%s samples anew after a change; the old are in %s", self._job.name, aside)
            self._folder.rename(aside)
        episodes = BATCHES_PER_CHUNK * self._settings.concurrency(self._resources.samples_on_gpu)
        chunk_size = max(1, episodes // self._group_size)
        files.remove(self._folder)
        files.write_lines(index, [{"key": key, "chunk_size": chunk_size}])
        return chunk_size

    def _key(self) -> str:
        """A hash of all that decides the samples and their grades. A file counts by its content,
        so that the run can be moved."""
        settings, job, folder = self._settings, self._job, self._resources.folder
        hashes, finished = folder.input_hashes(), folder.finished_jobs()

        def content(value: object) -> object:
            source, _, name = str(value).rpartition(":")
            known = hashes.get(str(value)) or (source in hashes and hashes[source] + name)
            return known or str(value).removeprefix(str(folder.path))

        # Without `max_pixels`, the hash is that of a run from before there was such a key.
        unused = {"lora", "train_vision", *["max_pixels"] * (settings.model.max_pixels is None)}
        tables = [
            settings.model.model_dump(exclude=unused),
            settings.rollout.model_dump(include=SAMPLING_KEYS),
            settings.topology.model_dump(include={"extra_body"}),
            *(
                each.model_dump(exclude={*TASK_KEYS, *keys_with(Trait.OPERATIONAL, type(each))})
                for each in settings.environment
            ),
        ]
        earlier = [finished[name]["files"] for name in (job.weights, *job.inputs) if name]
        values = sorted((parts, str(content(value))) for parts, value in leaves(tables))
        digest = hashlib.sha256(
            json.dumps([settings.seed, self._group_size, earlier, values]).encode()
        )
        for _, task in self._tasks():
            beat()
            digest.update(json.dumps([task.id, without_labels(task.row)], default=str).encode())
        return digest.hexdigest()

    def _outages(self, number: int, size: int) -> list[str] | None:
        """The cause of each outage in a saved chunk, or None if the chunk is not saved whole."""
        results, grades, images = self._resources.folder.results, [], set[Image]()
        try:
            for line in results.read_rollouts(self._file(number)):
                grades.append(line["grade"])
                images.update(images_in(line["messages"]))
        except InputError:
            return None
        if not all(map(results.images.has, images)):
            return None
        lost = [grade["detail"] for grade in grades if grade["reward"] is None]
        return lost if len(grades) == size else None

    def _rollouts_per_task(self, environment: Environment) -> int:
        return self._group_size * self._configs[environment.name].policy_seat_count

    async def _sample(
        self, number: int, chunk: list[tuple[Environment, Task]], runner: RolloutRunner
    ) -> list[str]:
        """Samples and saves a chunk. Returns the cause of each outage in it."""
        settings, name = self._settings, self._job.name
        seed_global_generators(settings.seed, name, number)
        state = TrainerState(0, settings.training.steps)
        requests = [
            GroupRequest(each, task, derive_seed(settings.seed, name, each.name, task.id), state)
            for each, task in chunk
        ]
        limits = self._resources.episode_limits(settings.rollout)
        groups: list[Group] = await runner.run(
            requests, self._group_size, limits, evaluate.RETRY_DELAYS_S
        )
        rollouts = [(n, rollout) for n, group in enumerate(groups) for rollout in group.rollouts]
        place = {"stage": name, "step": number}
        lines = (place | {"group": n} | Candidate.to_saved(rollout) for n, rollout in rollouts)
        self._resources.folder.results.add_images(rollout for _, rollout in rollouts)
        files.write_lines(self._file(number), lines)
        return [each.grade.detail for _, each in rollouts if each.grade.reward is None]
