"""What a config asks of its rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from orchestrator.config.environment import PromptedConfig, RowsConfig
from orchestrator.config.environments.shell import ShellConfig
from orchestrator.config.evaluation import EvaluationSet
from orchestrator.config.issues import Issue
from orchestrator.config.run import Config
from orchestrator.data.prompts import row_template
from orchestrator.environments.evaluation_sets import NO_GRADERS, setting_owner
from orchestrator.environments.shell.tasks import ShellTaskReader
from orchestrator.errors import GraderError, InputError
from orchestrator.graders.gold import gold_reader, gold_text_or_list
from orchestrator.records import Task
from orchestrator.validation.data_scan import Demands, GraderKey, Templates

TEMPLATES = ("prompt", "system")
SETTINGS = (*TEMPLATES, "graders")

Keys = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class Usage:
    """What is asked of some rows, and by which keys."""

    demands: Demands
    keys: Keys = field(default_factory=dict)
    """For `prompt`, `system` and `graders`: the key that sets it, then any that could have."""
    faults: tuple[Issue, ...] = ()
    """Those that show without any row."""

    @property
    def prompt_keys(self) -> tuple[str, ...]:
        return self.keys.get("prompt", ()) + self.keys.get("system", ())

    def key(self, setting: str | GraderKey) -> str:
        if isinstance(setting, str):
            return self.keys[setting][0]
        return f"{self.keys['graders'][0]}.{setting[0]}.{setting[1]}"

    def rests_on(self, setting: str | GraderKey | None) -> tuple[str, ...]:
        if not isinstance(setting, tuple):
            return self.prompt_keys if setting else ()
        graders, *others = self.keys["graders"]
        return (self.key(setting), f"{graders}.{setting[0]}.kind", *others)


def environment_usage(key: str, environment: PromptedConfig | RowsConfig, config: Config) -> Usage:
    if isinstance(environment, PromptedConfig):
        return _prompted(key, dict.fromkeys(SETTINGS, environment), environment)
    if not isinstance(environment, ShellConfig):
        return Usage(Demands(has_hidden_state=True))
    reader = ShellTaskReader.of(environment, config.sandbox.backend)
    return _with_templates(
        Demands(has_hidden_state=True, read_row=reader),
        (environment.prompt, environment.system),
        {setting: (f"{key}.{setting}",) for setting in TEMPLATES},
    )


def set_usage(key: str, named: EvaluationSet, config: Config) -> Usage:
    first = next(iter(config.environment), None)
    owners = {setting: setting_owner(setting, named, first) for setting in SETTINGS}
    usage = _prompted(key, owners, named)
    if owners["graders"].graders:
        return usage
    ungraded = Issue(key, NO_GRADERS, related=(f"{key}.graders", "environment.0"))
    return replace(usage, faults=(ungraded, *usage.faults))


def _prompted(
    key: str, owners: Mapping[str, PromptedConfig | EvaluationSet], user: object
) -> Usage:
    keys = {
        setting: (f"environment.0.{setting}",) * (owners[setting] is not user)
        + (f"{key}.{setting}",)
        for setting in SETTINGS
    }
    graders = list(enumerate(owners["graders"].graders or ()))
    golds = tuple(
        ((index, setting), columns, _math_gold if grader.kind == "math" else gold_reader(grader))
        for index, grader in graders
        for setting, columns in grader.columns.items()
    )
    optional = tuple(
        ((index, setting), (column,))
        for index, grader in graders
        for setting, column in grader.optional_columns.items()
    )
    templates = owners["prompt"].prompt, owners["system"].system
    return _with_templates(Demands(golds=golds, optional=optional), templates, keys)


def _math_gold(task: Task, column: str) -> None:
    """As far as the grader reads it before it turns to algebra, which is left to preflight."""
    gold = gold_text_or_list(task, column)
    if isinstance(gold, str) and gold.isdecimal() and len(gold) < 20:
        return
    from orchestrator.graders.math.extraction import gold_answers
    from orchestrator.graders.math.limits import NoAnswerError  # slow, and numbers need none of it

    try:
        gold_answers(gold)
    except NoAnswerError as reason:
        raise GraderError(
            f"the gold answer {gold!r:.60} in `{column}` cannot be read: {reason}"
        ) from None


def _with_templates(demands: Demands, templates: Templates, keys: Keys) -> Usage:
    """Invalid ones are not tried on the rows."""
    faults = tuple(_template_faults(templates, keys))
    return Usage(demands._replace(templates=None if faults else templates), keys, faults)


def _template_faults(templates: Templates, keys: Keys) -> Iterator[Issue]:
    for setting, template in zip(TEMPLATES, templates, strict=True):
        try:
            if template is not None:
                row_template(template, setting)
        except InputError as error:
            yield Issue(keys[setting][0], str(error))
