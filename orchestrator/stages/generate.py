"""The `generate` stage: samples and grades replies to the training tasks, and writes rows for
later stages. `algorithms/rejection_sampling.py` chooses among a task's replies."""

import logging
import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from orchestrator.algorithms.rejection_sampling import (
    FULL_SCORE,
    PassRule,
    Row,
    SeenScores,
    preference_pair,
    select_best,
    sft_rows,
)
from orchestrator.config.checks import Access, CheckContext, Purpose, requires
from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.issues import Issue
from orchestrator.config.run import Config
from orchestrator.config.section import Fraction, OutputPath, Product, RowFile
from orchestrator.config.settings import Settings
from orchestrator.config.stages import SampledTasks
from orchestrator.data.rows import find_column, row_to_json
from orchestrator.errors import RunError
from orchestrator.images.nested import with_image_paths
from orchestrator.redaction import redact, redact_data
from orchestrator.reporting.confidence_intervals import mean_interval
from orchestrator.reporting.text import dropped_words, pass_lines
from orchestrator.stages.base import StandaloneStage
from orchestrator.store import files
from orchestrator.store.image_paths import images_beside, moved_rows, stored_relative_to
from orchestrator.store.images import ImageFolder
from orchestrator.store.layout import GENERATION_FILE, RUN_CONTENTS
from orchestrator.store.permissions import restrict_access
from orchestrator.text_files import new_file
from orchestrator.wording import clipped, counted

if TYPE_CHECKING:
    from orchestrator.planning.plan import Job
    from orchestrator.stages.resources import Resources
    from orchestrator.stages.samples import SampledTask, Samples

log = logging.getLogger(__name__)

ENDLESS_TASKS = 256
MAX_SAMPLES = 4096
MAX_OUTAGE_CAUSES = 100
OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".gz")


class GenerateStage(StandaloneStage):
    """Samples and grades replies to the training tasks. It writes the best replies, preference
    pairs and each task's pass rate, which a later stage reads as `stage:NAME`."""

    kind: Literal["generate"]
    samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] | None = None
    """Replies to each task. Default: `rollout.group_size`."""
    tasks: PositiveInt | None = None
    """The most tasks to take from each environment, drawn at random. Default: all, or 256 from an
    environment that makes a new task from every seed."""
    keep: PositiveInt | None = None
    """The most replies to keep for a task, the best first. Default: 1, or all without graders."""
    min_reward: float | None = None
    """The reward that counts as a pass. Only a reply that passes is kept or chosen. Default:
    `evaluation.pass_reward` if it is changed, and otherwise the graders decide."""
    keep_cut_off: bool = False
    """Whether a reply that reached a limit of tokens or turns may be kept or chosen."""
    min_gap: PositiveFloat | None = None
    """The least by which a pair's rewards must differ. Default: any amount, but where graders check
    the answer, the rejected reply must be wrong."""
    min_pass_rate: Fraction = 0.0
    """Tasks with a lower pass rate are left out of the tasks that it writes."""
    max_pass_rate: Fraction = 1.0
    """Tasks with a higher pass rate are left out of the tasks that it writes."""
    output: OutputPath | None = None
    """A new JSON Lines file outside the run folder, which gets a copy of `output_rows`."""
    output_rows: Literal["replies", "pairs", "tasks"] = "replies"
    """Which rows go into `output`."""

    produces = Product.ROWS
    needs_rewards = False
    may_use_other_model = True
    unused_sections = ("algorithm", "training")

    @property
    def samples_tasks(self) -> bool:
        return True

    @property
    def filters_tasks(self) -> bool:
        return (self.min_pass_rate, self.max_pass_rate) != (0, 1)

    def group_size(self, settings: Settings) -> int:
        return self.samples or settings.rollout.group_size

    def task_limit(self, environment: EnvironmentConfig) -> int | None:
        return self.tasks or (ENDLESS_TASKS if environment.is_endless else None)

    def sampled_tasks(self, settings: Settings, counts: Sequence[int | None]) -> SampledTasks:
        limits = map(self.task_limit, settings.environment)
        own = [min(filter(None, each), default=None) for each in zip(counts, limits, strict=True)]
        total = None if None in own else sum(filter(None, own))
        return SampledTasks(total, self.group_size(settings))

    def describe(self, settings: Settings, weights: str) -> str:
        limit = max(filter(None, map(self.task_limit, settings.environment)), default=None)
        tasks = f"up to {counted(limit, 'training task')}" if limit else "each training task"
        copy = f", with the {self.output_rows} written to {self.output}" if self.output else ""
        return f"{counted(self.group_size(settings), 'sample')} from {weights} for {tasks}{copy}"

    def files_read(self, config: Config, name: str) -> set[RowFile]:
        """The files that later stages or the user have asked for."""
        references = config.needs.outputs.values()
        read = {each.rows for each in references if each.stage == name and each.rows}
        return read | ({RowFile(self.output_rows)} if self.output else set())

    def check(self, context: CheckContext) -> Iterator[Issue]:
        if self.min_pass_rate > self.max_pass_rate:
            message = f"is above `max_pass_rate` ({self.max_pass_rate:g}); swap them"
            yield context.error(".min_pass_rate", message, ".max_pass_rate")
        if not self.output and self._changed("output_rows"):
            message = "has no effect without `output`; set that, or remove this"
            yield context.error(".output_rows", message, ".output")
        if self.output and self.output.lower().endswith(OTHER_FORMATS):
            yield context.error(".output", "is written as JSON Lines; end its name in .jsonl")
        if context.purpose is Purpose.TRAIN:
            yield from self._check_environments(context)
            yield from self._check_readers(context)

    def _check_environments(self, context: CheckContext) -> Iterator[Issue]:
        environments = context.settings.environment
        if not environments:
            message = "generating needs tasks; add an [environment] to the run or to this stage"
            yield context.error(".kind", message, "environment")
        for number, environment in enumerate(environments):
            if not environment.has_training_tasks:
                message = "is required to generate, since held-out tasks are never used for that"
                yield context.error(f"environment.{number}.train", f"{message}; set it")
        if environments and not any(each.has_rewards for each in environments):
            for key in self._changed("min_reward", "min_gap", "min_pass_rate", "max_pass_rate"):
                message = "needs rewards; add [[environment.graders]], or remove this"
                yield context.error(f".{key}", message, "environment")
        elif environments and not any(each.has_absolute_rewards for each in environments):
            for key in self._changed("min_reward", "min_pass_rate", "max_pass_rate"):
                message = "needs a grader that is not relative; add one, or remove this"
                yield context.error(f".{key}", message, "environment")
        elif self.filters_tasks and self._stated_reward(context.settings) is None:
            for each in environments:
                if PassRule.inferred(each, SeenScores()).only_ranks:
                    message = f"is required for pass rates, since `{each.label}` only ranks replies"
                    yield context.error(".min_reward", f"{message}; set it", "environment")

    def _check_readers(self, context: CheckContext) -> Iterator[Issue]:
        settings, read = context.settings, self.files_read(context.run, context.stage.name)
        if RowFile.PAIRS in read and self.group_size(settings) < 2:
            message = "must be 2 or more, since a pair takes two replies to a task"
            yield context.error(".samples", message, "rollout.group_size")
        if RowFile.PAIRS in read and not any(each.has_rewards for each in settings.environment):
            message = "its pairs are read, and ranking replies needs [[environment.graders]]"
            yield context.error(".kind", message, "environment")
        keys = {
            RowFile.REPLIES: ("keep",),
            RowFile.PAIRS: ("min_gap",),
            RowFile.TASKS: ("min_pass_rate", "max_pass_rate"),
        }
        for file in (each for each in keys if read and each not in read):
            for key in self._changed(*keys[file]):
                message = f"only affects the {file}, which nothing reads; remove it"
                yield context.warning(f".{key}", message)

    def _changed(self, *keys: str) -> list[str]:
        return [key for key in keys if getattr(self, key) != type(self).model_fields[key].default]

    def _stated_reward(self, settings: Settings) -> float | None:
        if self.min_reward is None and settings.evaluation.pass_reward != FULL_SCORE:
            return settings.evaluation.pass_reward
        return self.min_reward

    def pass_rule(
        self, settings: Settings, config: EnvironmentConfig, seen: SeenScores
    ) -> PassRule:
        stated = self._stated_reward(settings) if config.has_absolute_rewards else None
        return PassRule.inferred(config, seen) if stated is None else PassRule(stated)

    @requires(Access.CLUSTER)
    def check_output(
        self, context: CheckContext, job: "Job", resources: "Resources"
    ) -> Iterator[Issue]:
        if not self.output or job.name != context.stage.name:
            return
        output, run = Path(self.output), resources.folder.path.resolve()
        if any(output.is_relative_to(run / name) for name in RUN_CONTENTS):
            yield context.error(
                ".output", f"{output} is one of the run's own files; choose another"
            )
        elif not self._is_copied(job, resources) and (problem := output_problem(output)):
            yield context.error(".output", problem)

    async def run(self, job: "Job", resources: "Resources") -> None:
        from orchestrator.stages.outputs import new_output
        from orchestrator.stages.samples import Samples

        samples = Samples(job, resources, self.group_size(resources.settings), self.task_limit)
        await samples.complete()
        resources.progress.begin_activity("writing the rows")
        with new_output(job, resources.plan, resources.folder) as draft:
            draft.mkdir(exist_ok=True)
            images = resources.folder.results.images
            record = RowWriter(self, job, resources.settings).write(samples, draft, images)
        log.info(
            "%s: kept %s of %s",
            job.name,
            f"{record['kept']:,}",
            counted(record["samples"], "sample"),
        )
        if any(rule["is_estimated"] for rule in record["pass_rules"].values()):
            log.warning(
                "%s: no grader says what is right, so wrong replies may be kept, or good ones "
                "left out; set `min_reward` to the reward of a pass, or below every reward to keep "
                "each task's best",
                job.name,
            )
        for name, rule in record["pass_rules"].items():
            if self.filters_tasks and rule["is_estimated"] and rule["min_reward"] is None:
                raise RunError(
                    f"the bounds on the pass rate need `min_reward`, since the rewards in {name} "
                    f"do not show what passes{_choosing_again(resources)}"
                )
        default = RowFile.TASKS if self.filters_tasks else RowFile.REPLIES
        for file in sorted(self.files_read(resources.run.written_config, job.name) or {default}):
            if not record["rows"][file]:
                raise RunError(self._why_empty(file, record) + _choosing_again(resources))
        if self.output:
            self._copy_out(job, resources, Path(self.output))

    def _why_empty(self, file: RowFile, record: Mapping[str, Any]) -> str:
        sampled, dropped = counted(record["samples"], "sample"), record["dropped"]
        if file is RowFile.TASKS:
            reason = (
                f"no task has a pass rate from {self.min_pass_rate:g} to {self.max_pass_rate:g}, "
                f"and the mean is {record['pass_rate'] or 0:.3f}; widen those bounds"
            )
        elif record["rows"][RowFile.REPLIES]:
            worse = f"worse by {self.min_gap:g}" if self.min_gap else "wrong or worse"
            reason = (
                f"no pair qualifies: no task with a good reply has another that is {worse}; take "
                "more `samples`, use harder tasks, or set a small `min_gap`"
            )
        else:
            reason = (
                f"no reply qualifies. Of {sampled}, {dropped_words(dropped)}. {_advice(record)}"
            )
        return ". ".join([reason, *pass_lines(record)])

    def _output_source(self, job: "Job", resources: "Resources") -> Path:
        return resources.folder.path / job.output / RowFile(self.output_rows).file_name

    def _is_copied(self, job: "Job", resources: "Resources") -> bool:
        """Whether `output` already has these rows, as after a kill just before the job's end."""
        own, output = self._output_source(job, resources), Path(self.output or "")
        if not (own.is_file() and output.is_file()):
            return False
        moved = moved_rows(own, resources.folder.results.images, images_beside(output))
        with output.open("rb") as lines:
            return all(a == b for a, b in zip_longest((line for line, _ in moved), lines))

    def _copy_out(self, job: "Job", resources: "Resources", output: Path) -> None:
        if self._is_copied(job, resources):
            return
        source, copies = self._output_source(job, resources), images_beside(output)
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            with new_file(output) as draft, draft.open("wb") as file:
                restrict_access(draft, [source])
                for line, images in moved_rows(source, resources.folder.results.images, copies):
                    copies.add(images)
                    file.write(line)
        except OSError as error:
            problem = output_problem(output) or f"cannot write {output}: {error.strerror}"
            raise RunError(f"{problem}. The rows are in {source}") from None


def _advice(record: Mapping[str, Any]) -> str:
    """What to set if no reply qualifies. The commonest flaw need not be the one in the way."""
    dropped, more_room = record["dropped"], "raise rollout.max_new_tokens or max_turns"
    if usable := record["usable_if_cut_off"]:
        return (
            f"Of those cut off, {usable:,} would otherwise qualify, so {more_room}, or set "
            "`keep_cut_off = true`"
        )
    advice = []
    if 2 * (dropped.get("cut_off", 0) + dropped.get("unfinished", 0)) > record["samples"]:
        advice.append(more_room)
    if record["pass_rate"] == 0 and (best := record["highest_reward"]) is not None:
        advice.append(
            "take more `samples`, use a stronger model, or say what passes with `min_reward` "
            f"(the highest reward was {best:.4g})"
        )
    return f"To get some, {'; or '.join(advice)}" if advice else "Read them with `rlrun show`"


def _choosing_again(resources: "Resources") -> str:
    return (
        ". The samples are kept, so `rlrun resume` with --force --set "
        f"stages.{resources.resolved.number}.KEY=VALUE can choose among them again"
    )


def output_problem(path: Path) -> str | None:
    """Says why a new file could not be made there."""
    if os.path.lexists(path):
        return f"{path} already exists; move it, or choose another"
    parent = next(each for each in path.absolute().parents if os.path.lexists(each))
    if not (os.path.isdir(parent) and os.access(parent, os.W_OK | os.X_OK)):  # noqa: PTH112
        return f"cannot write {path}, since {parent} is not a folder that you may write in"
    return None


class RowWriter:
    """Writes a stage's three files, and the record of what went into them."""

    def __init__(self, stage: GenerateStage, job: "Job", settings: Settings) -> None:
        self._stage, self._name, self._settings = stage, job.name, settings
        self._counts: Counter[str] = Counter()
        self._dropped: Counter[str] = Counter()
        self._outages: Counter[str] = Counter()
        self._pass_rates, self._rewards = array("d"), array("d")

    def write(self, samples: "Samples", folder: Path, images: ImageFolder) -> dict[str, Any]:
        seen: dict[str, SeenScores] = defaultdict(SeenScores)
        for environment, _, candidates in samples:
            for each in candidates:
                seen[environment.label].add(each)
        rules = {
            each.label: self._stage.pass_rule(self._settings, each, seen[each.label])
            for each in self._settings.environment
        }
        path_of = stored_relative_to(folder, images)
        with ExitStack() as stack:
            opened = {
                file: stack.enter_context(
                    (folder / file.file_name).open("w", encoding="utf-8", errors="backslashreplace")
                )
                for file in RowFile
            }
            for sampled in samples:
                for file, row in self._rows(sampled, rules[sampled.environment.label]):
                    opened[file].write(_line(with_image_paths(row, path_of)))
                    self._counts[file] += 1
        files.write_json(folder / GENERATION_FILE, record := self._record(rules, seen))
        return record

    def _rows(self, sampled: "SampledTask", rule: PassRule) -> Iterator[tuple[RowFile, Row]]:
        self._counts.update(sampled_tasks=1)
        for seat in dict.fromkeys(each.rollout.seat for each in sampled.candidates):
            own = [each for each in sampled.candidates if each.rollout.seat == seat]
            yield from self._reply_rows(sampled._replace(candidates=own), rule)
        if row := self._task_row(sampled, rule):
            yield RowFile.TASKS, row

    def _reply_rows(self, sampled: "SampledTask", rule: PassRule) -> Iterator[tuple[RowFile, Row]]:
        """Chooses among the candidates of one seat."""
        stage, (environment, _, candidates) = self._stage, sampled
        keep = stage.keep or (1 if environment.has_rewards else None)
        best = select_best(candidates, rule, keep, stage.keep_cut_off)
        self._counts.update(samples=len(candidates), kept=len(best.kept))
        self._dropped.update(best.dropped)
        self._counts["usable_if_cut_off"] += sum(
            each.flaw(stage.keep_cut_off) == "cut_off" and not each.flaw(True) and rule.passes(each)
            for each in candidates
        )
        for each in candidates:
            cause = clipped(" ".join(each.rollout.grade.detail.split()), 300)
            if not each.is_scored and (
                cause in self._outages or len(self._outages) < MAX_OUTAGE_CAUSES
            ):
                self._outages[cause] += 1
        for each in best.kept:
            yield from ((RowFile.REPLIES, row) for row in sft_rows(each, environment.has_rewards))
        if best.kept and (pair := preference_pair(best.kept[0], candidates, rule, stage.min_gap)):
            yield RowFile.PAIRS, pair

    def _task_row(self, sampled: "SampledTask", rule: PassRule) -> Row | None:
        """An outage is no wrong answer, so the rates are those of the samples that were scored."""
        environment, task, candidates = sampled
        if not (scored := [each for each in candidates if each.is_scored]):
            return None
        figures: Row = {"pass_rate": None, "mean_reward": None, "scored_samples": len(scored)}
        if environment.has_absolute_rewards:
            figures["mean_reward"] = fmean(each.absolute_reward for each in scored)
            self._rewards.append(figures["mean_reward"])
        if not rule.only_ranks:
            figures["pass_rate"] = rate = fmean(map(rule.passes, scored))
            self._pass_rates.append(rate)
            if not self._stage.min_pass_rate <= rate <= self._stage.max_pass_rate:
                return None
        if len(self._settings.environment) > 1 and not find_column(task.row, "environment"):
            figures["environment"] = environment.label
        return {**task.row, **figures}

    def _record(
        self, rules: Mapping[str, PassRule], seen: Mapping[str, SeenScores]
    ) -> dict[str, Any]:
        highest = (each.rewards.highest for each in seen.values() if each.rewards.levels)
        rates, counts = self._pass_rates, self._counts
        interval = mean_interval(rates) if rates else None
        return {
            "stage": self._name,
            "tasks": counts["sampled_tasks"],
            "samples": counts["samples"],
            "pass_rate": fmean(rates) if rates else None,
            "ci95": interval and list(interval),
            "mean_reward": fmean(self._rewards) if self._rewards else None,
            "highest_reward": max(highest, default=None) if self._rewards else None,
            "rows": {str(file): counts[file] for file in RowFile},
            "kept": counts["kept"],
            "dropped": dict(self._dropped.most_common()),
            "usable_if_cut_off": counts["usable_if_cut_off"],
            "outage_cause": max(self._outages, key=self._outages.__getitem__, default=None),
            "pass_rules": {name: asdict(rule) for name, rule in rules.items()},
        }


def _line(row: Row) -> str:
    """Keeps a number as the user's file spells it, since a grader may compare it as text."""
    text = row_to_json(row)
    return (text if redact(text) == text else row_to_json(redact_data(row))) + "\n"
