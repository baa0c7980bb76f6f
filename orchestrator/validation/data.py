"""What can be known of a config's data without a model, the network or the user's code."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from orchestrator.config.environment import RowsConfig
from orchestrator.config.environments.prompted import GeneratedConfig
from orchestrator.config.evaluation import EvaluationSet, Measurement
from orchestrator.config.issues import Issue
from orchestrator.config.run import Config
from orchestrator.config.section import HubData
from orchestrator.config.stages import SftStage
from orchestrator.data.sft import split_sft_rows
from orchestrator.data.splits import NOTHING_TO_HOLD_OUT, split_rows, validation_name
from orchestrator.environments.generated import generate_tasks, split_sizes
from orchestrator.environments.history import SplitHistory
from orchestrator.errors import InputError, describe_error
from orchestrator.validation.data_cache import Cache, file_identity
from orchestrator.validation.data_findings import (
    Source,
    absent_columns,
    no_such_file,
    row_findings,
    template_findings,
)
from orchestrator.validation.data_scan import Demands, Scan, scan_file, scan_tasks
from orchestrator.validation.data_sets import Selection, Sides, both_sides, overlaps, too_few
from orchestrator.validation.data_usage import Usage, environment_usage, set_usage

GENERATED_SAMPLE = 64
CACHE = Cache()


class Survey(NamedTuple):
    findings: tuple[Issue, ...]
    rows: Mapping[str, int]
    """Tasks by config key where known, after the held-out split and before `instances`."""
    longest_prompt_characters: int | None
    """Over all messages of a rendered prompt."""
    longest_demonstration_characters: int | None
    sides: Sides


def survey_run(config: Config, path: Path, trains: bool) -> tuple[dict[str, Survey], list[Issue]]:
    """A survey for each view of the config at `path`, and what is found across them."""
    history, findings = SplitHistory(), []
    try:
        history = SplitHistory.of(path.absolute(), config.model.base, reads_hub=False)
    except InputError as error:
        findings.append(Issue("environment", str(error)))
    if history.doubt:
        findings.append(Issue("model.base", history.doubt, "warning"))
    is_only_stage = len(config.views) == 1
    surveys = {
        view.name: survey_data(view.config, history, view.name, is_only_stage)
        for view in config.views
    }
    stages = [(view, surveys[view.name].sides) for view in config.views]
    return surveys, [*findings, *overlaps(stages, history, trains)]


def survey_data(
    config: Config,
    history: SplitHistory | None = None,
    stage_name: str = "",
    is_only_stage: bool = True,
) -> Survey:
    """Of one stage. Never raises."""
    history = history or SplitHistory()
    sources = len(config.environment) + len(config.evaluation.sets) + len(config.sft_stages)
    is_alone = is_only_stage and sources == 1 and history == SplitHistory()
    surveyor = _Surveyor(config, history, is_alone)
    for index, environment in enumerate(config.environment):
        if isinstance(environment, GeneratedConfig | RowsConfig):
            surveyor.environment(f"environment.{index}", environment)
    for index, each in enumerate(config.evaluation.sets):
        surveyor.named_set(f"evaluation.sets.{index}", each)
    for key, stage in config.sft_stages:
        surveyor.demonstrations(key, stage, stage_name)
    return surveyor.finish()


class _Surveyor:
    def __init__(self, config: Config, history: SplitHistory, is_alone: bool) -> None:
        self._config, self._history = config, history
        self._is_alone = is_alone
        """Whether the run has one source of tasks, and follows from no other run."""
        self._findings: dict[Hashable, Issue] = {}
        """By what makes two the same, since a file or a prompt may be used twice."""
        self._rows: dict[str, int] = {}
        self._longest = self._longest_demonstration = 0
        self._sides = Sides([], [], [])

    def environment(self, key: str, config: GeneratedConfig | RowsConfig) -> None:
        usage = environment_usage(key, config, self._config)
        self._add(*usage.faults)
        if isinstance(config, GeneratedConfig):
            train, held_out = self._generated(key, config, usage)
        elif config.eval:
            train = self.read(f"{key}.train", config.train, usage)
            held_out = self.read(f"{key}.eval", config.eval, usage)
        else:
            train, held_out = self._split(key, config, usage)
        if train and self._config.has_rl_stage:
            self._sides.trained.append(train)
        if held_out:
            self._evaluate(held_out, config.label, "evaluation", self._config.evaluation)

    def named_set(self, key: str, config: EvaluationSet) -> None:
        usage = set_usage(key, config, self._config)
        self._add(*usage.faults)
        if tasks := self.read(f"{key}.data", config.data, usage):
            self._evaluate(tasks, config.name, key, config)

    def demonstrations(self, key: str, stage: SftStage, name: str) -> None:
        usage = Usage(Demands(is_demonstration=True))
        if rows := self.read(f"{key}.data", stage.data, usage):
            if self._rows.get(rows.key) == len(rows.indices):
                earlier = self._history.earlier(validation_name(name))
                kept = split_sft_rows(rows.source.scan.prompts, stage, earlier).train
                self._rows[rows.key] = len(kept)
                rows = replace(rows, indices=kept)
            self._sides.trained.append(rows)
        if games := stage.demonstrations:
            self._rows[f"{key}.data"] = games - stage.held_out(games)
        self.read(f"{key}.validation_data", stage.validation_data, usage)

    def read(self, key: str, data: str | HubData | None, usage: Usage) -> Selection | None:
        if data is None:
            return None
        if isinstance(data, HubData):
            message = f"skipped the rows of {data}: they are on the hub; a launch checks them"
            self._add(Issue(key, message, "note"))
            return None
        path = Path(data)
        try:
            if not path.is_file():
                self._add(no_such_file(key, path))
                return None
            identity = file_identity(path), usage.demands
            scan = CACHE.get(identity, lambda: scan_file(data, usage.demands), _weight)
        except InputError as missing_library:
            self._add(Issue(key, f"skipped the rows of {path.name}: {missing_library}", "note"))
            return None
        except Exception as error:
            reason = getattr(error, "strerror", None) or describe_error(error)
            self._add(Issue(key, f"can't read {path} ({reason}); name a file that can be read"))
            return None
        if scan.is_whole:
            self._rows[key] = scan.rows
        source = self._report(Source(key, data, usage, scan))
        related = (key, *usage.rests_on("prompt" if usage.keys else None))
        return Selection(key, source, range(len(scan.prompts)), identity, related)

    def finish(self) -> Survey:
        lengths = self._longest or None, self._longest_demonstration or None
        return Survey(tuple(self._findings.values()), self._rows, *lengths, self._sides)

    def _generated(
        self, key: str, config: GeneratedConfig, usage: Usage
    ) -> tuple[Selection | None, Selection | None]:
        """Its tasks are all alike, so a few stand for the rest."""
        identity = (repr(config), usage.demands)
        sample = islice(generate_tasks(config), GENERATED_SAMPLE)
        scan = CACHE.get(identity, lambda: scan_tasks(list(sample), usage.demands), _weight)
        source = self._report(Source(key, None, usage, scan))
        related = (f"{key}.operations", f"{key}.max_operand", *usage.prompt_keys)
        train, held_out = split_sizes(config)
        self._rows |= {f"{key}.train": train, f"{key}.eval": held_out}
        edge = min(held_out, scan.rows // 2)
        sides = range(edge, scan.rows), range(edge)
        if len(scan.prompts) < scan.rows:
            return None, None
        return both_sides(key, source, sides, identity, related)

    def _split(
        self, key: str, config: RowsConfig, usage: Usage
    ) -> tuple[Selection | None, Selection | None]:
        usage = replace(usage, demands=usage.demands._replace(is_compared=not self._is_alone))
        whole = self.read(f"{key}.train", config.train, usage)
        if whole is None or self._rows.pop(whole.key, None) != len(whole.indices):
            return None, None  # the split depends on every row's prompt
        prompts, earlier = whole.source.scan.prompts, self._history.earlier(config.label)
        identity = whole.identity, config.held_out, earlier
        sides = CACHE.get(
            identity,
            lambda: split_rows(prompts, config.held_out, earlier),
            lambda _: len(prompts) // 2,
        )
        related = (*whole.related, f"{key}.eval")
        if not (count := len(sides[1])):
            self._add(Issue(whole.key, NOTHING_TO_HOLD_OUT, related=related[1:]))
            return None, None
        self._rows |= {f"{key}.train": len(sides[0]), f"{key}.eval": count}
        wanted = int(config.held_out or 0)
        if wanted > count and wanted != self._config.evaluation.instances:
            self._add(too_few(f"{key}.held_out", wanted, config.label, count, related))
        both = both_sides(key, whole.source, sides, identity, (*related, f"{key}.held_out"))
        self._sides.held_out.append(both[1])
        return both

    def _evaluate(self, tasks: Selection, name: str, key: str, measurement: Measurement) -> None:
        def key_of(setting: str) -> str:
            is_own = getattr(measurement, setting) != getattr(self._config.evaluation, setting)
            return f"{key if is_own else 'evaluation'}.{setting}"

        skip, instances, count = measurement.skip, measurement.instances, self._rows.get(tasks.key)
        indices, identity = tasks.indices[skip:][:instances], (tasks.identity, skip, instances)
        self._sides.evaluated.append(replace(tasks, indices=indices, identity=identity))
        if count and skip >= count:
            message = f"leaves none of the {count:,} tasks of `{name}`; lower it"
            self._add(Issue(key_of("skip"), message, related=tasks.related))
        elif instances and count and instances > count - skip:
            self._add(too_few(key_of("instances"), instances, name, count - skip, tasks.related))

    def _report(self, source: Source) -> Source:
        if source.usage.demands.is_demonstration:
            self._longest_demonstration = max(self._longest_demonstration, source.scan.longest)
        else:
            self._longest = max(self._longest, source.scan.longest)
        for cause, finding in absent_columns(source):
            self._findings.setdefault((finding.key, cause.columns), finding)
        self._add(*row_findings(source), *template_findings(source))
        return source

    def _add(self, *findings: Issue) -> None:
        for finding in findings:
            place = (finding.file, finding.line) if finding.file else finding.key
            self._findings.setdefault((place, finding.message), finding)


def _weight(scan: Scan) -> int:
    return len(scan.prompts)
