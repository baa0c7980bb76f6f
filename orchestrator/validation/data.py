"""Checks a run's data without a model, the network or the user's code.

It scans every local file of rows, splits it as a launch would, and looks for evaluation tasks that
are also trained on. Preflight repeats that for the rows that come from the user's code.
"""

from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from orchestrator.config.environment import GeneratedConfig, RowsConfig
from orchestrator.config.evaluation import EvaluationSet, Measurement
from orchestrator.config.figures import validation_name
from orchestrator.config.issues import Issue
from orchestrator.config.resolved_stage import OWN_TABLE, ResolvedStage
from orchestrator.config.run import Config
from orchestrator.config.section import HubData, ListedRows, is_python_source, referenced_stage
from orchestrator.config.stages import UnloadedStageConfig
from orchestrator.data.computed import ComputedReader, is_computed
from orchestrator.data.overlap import OverlapIndex, common_images, with_trained_images
from orchestrator.data.readers import RowReader
from orchestrator.data.row_dataset import (
    RowDataSettings,
    split_for_validation,
    validation_size,
)
from orchestrator.data.rows import find_column
from orchestrator.data.run_images import DEFAULT_RULES, ImageRules, current_images
from orchestrator.data.slices import no_such_column
from orchestrator.data.splits import BASE_MODEL, NOTHING_TO_HOLD_OUT, split_rows
from orchestrator.environments.history import SplitHistory
from orchestrator.errors import InputError, describe_error
from orchestrator.planning.images import Size, costliest
from orchestrator.validation.image_rules import image_rules
from orchestrator.validation.row_issues import (
    RowUsage,
    ScannedRows,
    absent_column_issues,
    environment_usage,
    evaluation_set_usage,
    missing_file_issue,
    row_issues,
    template_issues,
)
from orchestrator.validation.row_scan import (
    MAX_CACHED_ROWS,
    ROWS_FOR_COLUMN_NAMES,
    RowRequirements,
    Scan,
    ScanCache,
    file_identity,
    scan_file,
    scan_rows,
    scan_tasks,
)

GENERATED_SAMPLE_SIZE = 64
ALSO_TRAINED_ON = "also trained on"
ABOUT_TRAINED_IMAGES = "about images that are trained on with other text"
ROW_CODE_KEYS = ("map", "train", "eval", "data", "validation_data")
"""The keys whose import paths make rows."""

_cache = ScanCache()


@dataclass(frozen=True)
class TaskSelection:
    """Some of the tasks of a source: all of them, one side of its split, or those evaluated."""

    key: str
    rows: ScannedRows
    indices: Sequence[int]
    """Indices into `rows.scan.prompts`."""
    identity: Hashable
    """Equal for two selections of the same tasks."""
    related: tuple[str, ...]
    split: Hashable = None
    """The identity of the split that it is a side of."""

    def row_name(self, index: int) -> str:
        return self.rows.row_name(self.rows.scan.numbers[index])

    def located(self, stage: ResolvedStage) -> "TaskSelection":
        """Returns the same tasks, with the keys as the file has them."""
        issue = stage.located(Issue(self.key, "", related=self.related))
        return replace(self, key=issue.key, related=issue.related)

    @cached_property
    def overlap(self) -> OverlapIndex:
        return OverlapIndex(self.rows.scan.prompts, self.indices)


@dataclass
class StageData:
    issues: list[Issue] = field(default_factory=list)
    rows: dict[str, int] = field(default_factory=dict)
    """The number of tasks by key where it is known, after the split and before `instances`."""
    longest_prompt_characters: int | None = None
    longest_row_characters: int | None = None
    prompt_images: Sequence[Sequence[Size]] = ()
    """The sizes of the images in the costliest prompts. `row_images` is of a stage's rows."""
    row_images: Sequence[Sequence[Size]] = ()
    rows_with_images: dict[str, str] = field(default_factory=dict)
    """By the key of each file whose messages have images, the first such row."""
    has_unread_rows: bool = False
    """Whether some rows are known only at launch, as those on the hub are."""
    trained: list[TaskSelection] = field(default_factory=list)
    evaluated: list[TaskSelection] = field(default_factory=list)
    held_out: list[TaskSelection] = field(default_factory=list)
    """Everything that a split holds out, of which `instances` may evaluate only a part."""


class RunData(NamedTuple):
    stages: dict[str, StageData]
    issues: list[Issue]
    """Those that are not about a single stage."""


def read_run_data(config: Config, path: Path, trains: bool) -> RunData:
    """Never raises. `path` is the config's file, which may be that of an earlier run."""
    history, rules, issues = SplitHistory(), DEFAULT_RULES, []
    try:
        rules = image_rules(config, path)
        history = SplitHistory.of(path.absolute(), config.model.base, reads_hub=False)
    except InputError as error:
        issues.append(Issue("environment", str(error)))
    if history.warning:
        issues.append(Issue("model.base", history.warning, "warning"))
    data = _read_stages(config, history, rules, trains, runs_code=False)
    return RunData(data.stages, issues + data.issues)


def computed_row_issues(config: Config, history: SplitHistory, trains: bool) -> list[Issue]:
    """What `read_run_data` could not find, because the user's code has to run first."""

    def issues(runs_code: bool) -> Iterator[Issue]:
        data = _read_stages(config, history, current_images().rules, trains, runs_code)
        for view in config.views:
            yield from map(view.located, data.stages[view.name].issues)
        yield from data.issues

    if not any(key.rpartition(".")[2] in ROW_CODE_KEYS for key in config.needs.import_paths):
        return []
    known = set(issues(runs_code=False))
    return [each for each in dict.fromkeys(issues(runs_code=True)) if each not in known]


def _read_stages(
    config: Config, history: SplitHistory, rules: ImageRules, trains: bool, runs_code: bool
) -> RunData:
    sources = len(config.environment) + len(config.evaluation.sets)
    may_overlap = bool(config.stages) or sources > 1 or history != SplitHistory()
    stages = [
        (each, _StageReader(each, history, rules, may_overlap, runs_code).read())
        for each in config.views
    ]
    _leave_out_held_out_images([data for _, data in stages], history)
    issues = [*_overlap_issues(stages, history, trains), *_slice_issues(stages)]
    return RunData({stage.name: data for stage, data in stages}, issues)


class _StageReader:
    def __init__(
        self,
        stage: ResolvedStage,
        history: SplitHistory,
        rules: ImageRules,
        may_overlap: bool,
        runs_code: bool,
    ) -> None:
        self._stage, self._settings = stage, stage.settings
        self._history, self._may_overlap, self._runs_code = history, may_overlap, runs_code
        self._data, self._image_rules = StageData(), rules
        self._reported: set[Hashable] = set()
        """A file or a prompt may be used twice, and its issues are reported once."""

    def read(self) -> StageData:
        for number, environment in enumerate(self._settings.environment):
            if isinstance(environment, GeneratedConfig | RowsConfig):
                self._read_environment(f"environment.{number}", environment)
        for number, each in enumerate(self._settings.evaluation.sets):
            self._read_evaluation_set(f"evaluation.sets.{number}", each)
        spec = self._stage.spec
        if isinstance(spec, RowDataSettings) and not isinstance(spec, UnloadedStageConfig):
            self._read_stage_rows(spec)
        else:  # The rows of any other kind of stage are only parsed and counted.
            for name, source in spec.needs.data.items():
                self._read_file(f"{OWN_TABLE}.{name}", source, RowUsage(RowRequirements()))
        return self._data

    def _read_environment(self, key: str, config: GeneratedConfig | RowsConfig) -> None:
        if isinstance(config, RowsConfig) and (original := config.for_evaluation()) is not config:
            self._read_environment(key, original)
            self._data.rows.pop(f"{key}.train", None)
            self._data.trained = [e for e in self._data.trained if e.key != f"{key}.train"]
            self._read_file(f"{key}.train", config.train, RowUsage(RowRequirements()))
            return
        usage = environment_usage(key, config, self._settings)
        if isinstance(config, RowsConfig):
            usage = usage._replace(map=config.map).with_images(config.image_columns)
        self._add(*usage.issues)
        if isinstance(config, GeneratedConfig):
            train, held_out = self._generate(key, config, usage)
        elif config.eval:
            train = self._read_side(f"{key}.train", config, config.train, usage)
            held_out = self._read_side(f"{key}.eval", config, config.eval, usage)
        else:
            train, held_out = self._split(key, config, usage)
        if train and self._stage.spec.samples_rollouts:
            self._data.trained.append(train)
        if held_out:
            self._evaluate(held_out, config.label, "evaluation", self._settings.evaluation)

    def _read_evaluation_set(self, key: str, config: EvaluationSet) -> None:
        usage = evaluation_set_usage(key, config, self._settings)
        self._add(*usage.issues)
        if tasks := self._read_file(f"{key}.data", config.data, usage):
            self._evaluate(tasks, config.name, key, config)

    def _read_stage_rows(self, spec: RowDataSettings) -> None:
        usage = RowUsage(
            RowRequirements(row_kind=spec.row_kind, images=spec.image_columns), map=spec.map
        )
        key, counts = f"{OWN_TABLE}.data", self._data.rows
        if tasks := self._read_file(key, spec.data, usage):
            if counts.get(key) == len(tasks.indices) + len(tasks.rows.scan.left_out):
                earlier = self._history.earlier(validation_name(self._stage.name))
                kept = split_for_validation(tasks.rows.scan.prompts, spec, earlier).train
                counts[key], tasks = len(kept), replace(tasks, indices=kept)
            self._data.trained.append(tasks)
        if games := spec.demonstration_count:
            counts[key] = games - validation_size(spec, games)
        self._read_file(f"{OWN_TABLE}.validation_data", spec.validation_data, usage)

    def _read_side(
        self, key: str, config: RowsConfig, source: str | HubData | None, usage: RowUsage
    ) -> TaskSelection | None:
        try:
            rows = config.rows_of(source) if source else None
        except InputError as error:
            self._add(Issue(key, str(error)))
            return None
        return self._read_file(key, rows, usage)

    def _read_file(
        self, key: str, source: str | HubData | ListedRows | None, usage: RowUsage
    ) -> TaskSelection | None:
        if source is None:
            return None
        needs_datasets = isinstance(source, HubData) and not source.has_class_folders
        self._data.has_unread_rows |= bool(
            referenced_stage(source) or needs_datasets or is_computed(source, usage.map)
        )
        if stage := referenced_stage(source):
            message = f"skipped the rows of `{source}`: they are checked once `{stage}` has run"
            self._add(Issue(key, message, "note"))
            return None
        usage = usage._replace(
            requirements=usage.requirements._replace(image_rules=self._image_rules)
        )
        if is_computed(source, usage.map):
            return self._read_computed(key, source, usage)
        if isinstance(source, HubData) and needs_datasets:
            message = f"skipped the rows of {source}: they are {source.place}; a launch checks them"
            self._add(Issue(key, message, "note"))
            return None
        if isinstance(source, HubData):
            scan = scan_rows(reader := RowReader(source), usage.requirements)
            return self._select(key, reader.name, usage, scan, (str(source), usage.requirements))
        if isinstance(source, ListedRows):
            scan = scan_rows(RowReader(source), usage.requirements)
            own = source, usage.requirements
            return self._select(key, str(source), usage, scan, own) if scan.rows else None
        path, requirements = Path(source), usage.requirements
        try:
            if not path.is_file():
                self._add(missing_file_issue(key, path))
                return None
            identity = file_identity(path), requirements
            scan = _cache.get(identity, lambda: scan_file(source, requirements), _count_prompts)
        except InputError as missing_library:
            self._add(Issue(key, f"skipped the rows of {path.name}: {missing_library}", "note"))
            return None
        except Exception as error:
            reason = getattr(error, "strerror", None) or describe_error(error)
            self._add(Issue(key, f"can't read {path} ({reason}); name a file that can be read"))
            return None
        return self._select(key, source, usage, scan, identity)

    def _read_computed(
        self, key: str, source: str | HubData | ListedRows, usage: RowUsage
    ) -> TaskSelection | None:
        if self._runs_code:
            reader, requirements = ComputedReader(source, usage.map), usage.requirements
            identity = str(source), reader.checksum, requirements
            scan = _cache.get(identity, lambda: scan_rows(reader, requirements), _count_prompts)
            return self._select(key, reader.name, usage, scan, identity)
        if is_python_source(source):
            skipped = f"the rows of {Path(str(source)).name}: they come from your code"
        else:
            # The file can still be parsed, but how many rows the map keeps is not known.
            if not self._read_file(key, source, RowUsage(RowRequirements())):
                return None
            self._data.rows.pop(key, None)
            name = Path(RowReader(source).name).name
            skipped = (
                f"the columns, the split and the overlap of {name}: its rows go through your `map`"
            )
        message = f"skipped {skipped}, which is not run here; a launch checks them"
        self._add(Issue(key, message, "note"))
        return None

    def _select(
        self, key: str, source: str, usage: RowUsage, scan: Scan, identity: Hashable
    ) -> TaskSelection:
        if scan.is_complete:
            self._data.rows[key] = scan.rows
        self._report(rows := ScannedRows(key, source, usage, scan))
        related = (key, *usage.prompt_keys)
        if scan.may_have_images:
            identity = identity, hash(tuple(scan.prompts.column("row")))
        return TaskSelection(key, rows, range(len(scan.prompts)), identity, related)

    def _generate(
        self, key: str, config: GeneratedConfig, usage: RowUsage
    ) -> tuple[TaskSelection | None, TaskSelection | None]:
        """Generated tasks are all alike, so only a sample is scanned."""
        identity = (repr(config), usage.requirements)
        sample = islice(config.generate_tasks(), GENERATED_SAMPLE_SIZE)
        scan = _cache.get(
            identity, lambda: scan_tasks(list(sample), usage.requirements), _count_prompts
        )
        self._report(rows := ScannedRows(key, None, usage, scan))
        train, held_out = config.split_sizes()
        self._data.rows |= {f"{key}.train": train, f"{key}.eval": held_out}
        if len(scan.prompts) < scan.rows:
            return None, None
        related = (*(f"{key}.{name}" for name in config.task_keys), *usage.prompt_keys)
        edge = min(held_out, scan.rows // 2)
        return _both_sides(key, rows, (range(edge, scan.rows), range(edge)), identity, related)

    def _split(
        self, key: str, config: RowsConfig, usage: RowUsage
    ) -> tuple[TaskSelection | None, TaskSelection | None]:
        requirements = usage.requirements._replace(is_compared=self._may_overlap)
        usage = usage._replace(requirements=requirements)
        whole = self._read_side(f"{key}.train", config, config.train, usage)
        if whole is None or self._data.rows.pop(whole.key, None) != len(whole.indices):
            return None, None  # the split depends on every row's prompt
        prompts, earlier = whole.rows.scan.prompts, self._history.earlier(config.label)
        identity = whole.identity, config.held_out, earlier
        sides = _cache.get(
            identity,
            lambda: split_rows(prompts, config.held_out, earlier),
            lambda _: len(prompts) // 2,
        )
        related = (*whole.related, f"{key}.eval")
        if not (count := len(sides[1])):
            self._add(Issue(whole.key, NOTHING_TO_HOLD_OUT, related=related[1:]))
            return None, None
        self._data.rows |= {f"{key}.train": len(sides[0]), f"{key}.eval": count}
        wanted = int(config.held_out or 0)
        if wanted > count and wanted != self._settings.evaluation.instances:
            self._add(_too_few_tasks(f"{key}.held_out", wanted, config.label, count, related))
        both = _both_sides(key, whole.rows, sides, identity, (*related, f"{key}.held_out"))
        self._data.held_out.append(both[1])
        return both

    def _evaluate(self, tasks: TaskSelection, name: str, table: str, own: Measurement) -> None:
        def key_of(setting: str) -> str:
            is_own = getattr(own, setting) != getattr(self._settings.evaluation, setting)
            return f"{table if is_own else 'evaluation'}.{setting}"

        skip, instances, count = own.skip, own.instances, self._data.rows.get(tasks.key)
        indices, identity = tasks.indices[skip:][:instances], (tasks.identity, skip, instances)
        self._data.evaluated.append(replace(tasks, indices=indices, identity=identity))
        if count and skip >= count:
            message = f"leaves none of the {count:,} tasks of `{name}`; lower it"
            self._add(Issue(key_of("skip"), message, related=tasks.related))
        elif instances and count and instances > count - skip:
            key = key_of("instances")
            self._add(_too_few_tasks(key, instances, name, count - skip, tasks.related))

    def _report(self, rows: ScannedRows) -> None:
        data, length = self._data, rows.scan.longest_characters
        if rows.usage.requirements.row_kind:
            data.longest_row_characters = _longer(data.longest_row_characters, length)
            data.row_images = costliest(*data.row_images, *rows.scan.image_sizes)
        else:
            data.longest_prompt_characters = _longer(data.longest_prompt_characters, length)
            data.prompt_images = costliest(*data.prompt_images, *rows.scan.image_sizes)
        if rows.file and (number := rows.scan.first_with_images):
            data.rows_with_images[rows.key] = rows.row_name(number)
        for cause, issue in absent_column_issues(rows):
            self._add_once((issue.key, cause.columns), issue)
        self._add(*row_issues(rows), *template_issues(rows))

    def _add(self, *issues: Issue) -> None:
        for issue in issues:
            place = (issue.file, issue.line) if issue.file else issue.key
            self._add_once((place, issue.message), issue)

    def _add_once(self, identity: Hashable, issue: Issue) -> None:
        if identity not in self._reported:
            self._reported.add(identity)
            self._data.issues.append(issue)


def _count_prompts(scan: Scan) -> int:
    return MAX_CACHED_ROWS if scan.may_have_images else len(scan.prompts)


def _longer(known: int | None, length: int) -> int | None:
    return max(known or 0, length) or None


def _both_sides(
    key: str,
    rows: ScannedRows,
    sides: tuple[Sequence[int], Sequence[int]],
    identity: Hashable,
    related: tuple[str, ...],
) -> tuple[TaskSelection, TaskSelection]:
    return (
        TaskSelection(f"{key}.train", rows, sides[0], (identity, "train"), related, identity),
        TaskSelection(f"{key}.eval", rows, sides[1], (identity, "eval"), related, identity),
    )


def _too_few_tasks(key: str, wanted: int, name: str, count: int, related: tuple[str, ...]) -> Issue:
    message = (
        f"{wanted:,} tasks are asked for, but `{name}` has {count:,} to evaluate on; "
        f"set it to {count} or less, or add rows"
    )
    return Issue(key, message, "warning", related)


def _slice_issues(stages: Sequence[tuple[ResolvedStage, StageData]]) -> Iterator[Issue]:
    """Finds the columns in `evaluation.slices` that no set has. Only the first rows of a file are
    searched here, and preflight decides wherever that leaves a doubt."""
    if any(len(data.evaluated) < len(stage.settings.set_names) for stage, data in stages):
        return
    sources = [each.rows for _, data in stages for each in data.evaluated]
    known = {name: None for each in sources for name in each.scan.columns}
    is_certain = all(not e.file or e.scan.rows <= ROWS_FOR_COLUMN_NAMES for e in sources)
    owners = {c: stage for stage, _ in stages[::-1] for c in stage.settings.evaluation.slices or ()}
    for column, stage in owners.items() if known else ():
        if find_column(known, column) is None:
            tasks = (
                "held-out task" if is_certain else f"row among the first {ROWS_FOR_COLUMN_NAMES}"
            )
            message = no_such_column(column, known, tasks)
            yield stage.located(
                Issue("evaluation.slices", message, "error" if is_certain else "warning")
            )


def _leave_out_held_out_images(stages: Sequence[StageData], history: SplitHistory) -> None:
    """Removes from each stage's own rows those that a launch would."""
    for data in stages:
        for number, train in enumerate(data.trained):
            if not train.rows.usage.requirements.row_kind:
                continue
            file = train.rows.scan.prompts
            held_out = (tasks.overlap for each in stages for tasks in each.held_out)
            if shared := history.rows_with_held_out_images(file, train.indices, held_out):
                kept = [index for index in train.indices if index not in shared]
                data.trained[number] = replace(train, indices=kept)
                if train.key in data.rows:
                    data.rows[train.key] -= len(shared)


def _overlap_issues(
    stages: Sequence[tuple[ResolvedStage, StageData]], history: SplitHistory, trains: bool
) -> Iterator[Issue]:
    """Compares what any stage evaluates with what any stage, or the base model, trains on."""
    trained, evaluated, held_out = (
        _distinct([each.located(stage) for stage, data in stages for each in getattr(data, side)])
        for side in ("trained", "evaluated", "held_out")
    )
    for train in trained if trains else ():
        is_environment = train.rows.file and not train.rows.usage.requirements.row_kind
        for tasks in held_out if is_environment else ():
            pairs = _matching_pairs(tasks, train, common_images(train.rows.scan.prompts))
            shared = {row for _, row in pairs}
            # A launch removes from training the rows that another environment holds out.
            if history.can_withhold(train.rows.scan.prompts, shared, len(train.indices)):
                yield _overlap_issue(tasks, train, pairs, is_withheld=True)
                train = replace(train, indices=[i for i in train.indices if i not in shared])
        for tasks in evaluated:
            if pairs := _matching_pairs(tasks, train):
                yield _overlap_issue(tasks, train, pairs, is_withheld=False)
            yield from _shared_image_issues(tasks, train, {index for index, _ in pairs})
    if base := history.own.trained.get(BASE_MODEL):
        for tasks in evaluated:
            if seen := sorted({index for index, _ in tasks.overlap.pairs(base)}):
                message = (
                    f"{_prompts_are(len(seen), tasks)} {ALSO_TRAINED_ON}, by the run that made the "
                    f"model (such as {tasks.row_name(seen[0])}), which inflates the score; "
                    "evaluate on other rows"
                )
                yield Issue(tasks.key, message, "warning", (*tasks.related, "model.base"))


def _distinct(selections: list[TaskSelection]) -> list[TaskSelection]:
    """Stages often share their tasks."""
    first: dict[Hashable, TaskSelection] = {}
    for each in selections:
        first.setdefault((each.identity, each.key), each)
    return list(first.values())


def _matching_pairs(
    tasks: TaskSelection, train: TaskSelection, except_images: Container[int] = ()
) -> list[tuple[int, int]]:
    """Returns pairs of a task's index and the index of a training row that matches it."""
    if tasks.split is not None and tasks.split == train.split:
        return []  # a split never has a prompt on both sides
    rows = train.rows.scan.prompts.at(train.indices)
    return sorted(
        (index, train.indices[n]) for index, n in tasks.overlap.pairs(rows, except_images)
    )


def _overlap_issue(
    tasks: TaskSelection, train: TaskSelection, pairs: list[tuple[int, int]], is_withheld: bool
) -> Issue:
    index, row = pairs[0]
    images = tasks.rows.scan.prompts[index].images
    is_by_image = not set(images).isdisjoint(train.rows.scan.prompts[row].images)
    verb = "has an image of" if is_by_image else "is"
    example = f"{tasks.row_name(index)} {verb} {train.row_name(row)}"
    fix = "remove them from one side"
    if tasks.rows.file and tasks.rows.file == train.rows.file:
        example = f"both read {tasks.rows.name}"
        other_rows = "evaluate on another file, or on a held-out split"
        fix = "give both the same `held_out`" if is_withheld else other_rows
    if is_withheld:
        problem = f"also among the training rows of `{train.key}` ({example})"
        effect = "so those rows are not trained on"
    else:
        problem = f"{ALSO_TRAINED_ON} in `{train.key}` ({example})"
        effect = "which inflates the score"
    message = f"{_prompts_are(len(dict(pairs)), tasks)} {problem}, {effect}; {fix}"
    related = (key for key in dict.fromkeys(tasks.related + train.related) if key != tasks.key)
    return Issue(tasks.key, message, "warning", tuple(related))


def _shared_image_issues(
    tasks: TaskSelection, train: TaskSelection, overlapping: set[int]
) -> Iterator[Issue]:
    others = (index for index in tasks.indices if index not in overlapping)
    trained = train.rows.scan.prompts.at(train.indices)
    if seen := with_trained_images(tasks.rows.scan.prompts, others, trained):
        message = (
            f"{_prompts_are(len(seen), tasks)} {ABOUT_TRAINED_IMAGES} in `{train.key}` (such as "
            f"{tasks.row_name(seen[0])}); to measure the gain on new images, evaluate on others"
        )
        related = (key for key in dict.fromkeys(tasks.related + train.related) if key != tasks.key)
        yield Issue(tasks.key, message, "warning", tuple(related))


def _prompts_are(count: int, tasks: TaskSelection) -> str:
    return f"{count:,} of {len(tasks.indices):,} evaluation prompts {'is' if count == 1 else 'are'}"
