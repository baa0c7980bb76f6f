"""What a check of a config is given, and how it declares what it needs.

A check is a function that yields an `Issue` for each problem. It is not a Pydantic validator,
because those stop at the first error, do not run beside an invalid key, and cannot point at a line.
The config may hold placeholders for invalid values, so a check must not raise, and must list the
other keys that an issue depends on. An issue that depends on an invalid key is not reported.

A kind of stage, environment, grader or engine has its checks as methods: `check`, and any that are
decorated with `requires`. `validation.runner` calls them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, Flag, auto
from typing import Any, TypeVar

from orchestrator.config.issues import Issue, Severity
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.run import Config
from orchestrator.config.settings import Settings

CheckT = TypeVar("CheckT", bound=Callable[..., Any])


class Access(Flag):
    """What a check needs. `validate` has the first two, `plan` the first four, and a launch all."""

    CONFIG = auto()
    FILES = auto()
    """Local files, which are read and never run."""
    NETWORK = auto()
    """The Hugging Face hub."""
    MACHINE = auto()
    """The hardware and the name of the machine that the command runs on."""
    USER_CODE = auto()
    """Importing and calling the user's code."""
    TOKENIZER = auto()
    """The tokenizer and the model without its weights, and therefore torch."""
    CLUSTER = auto()
    """The nodes, GPUs, sandboxes and servers that the jobs use. A SLURM login node lacks them."""
    PROMPTS = auto()
    """The lengths of the prompts, which preflight measures after a kind's other checks."""


def requires(access: Access) -> Callable[[CheckT], CheckT]:
    """Declares what a check needs. A check without this decorator needs only the config.

    A kind's check that needs `USER_CODE`, `TOKENIZER` or `CLUSTER` runs at preflight, once for each
    job that is still to run, and may be asynchronous. If it needs either of the last two, it is
    called as `check(context, job, resources)`.
    """

    def declare(check: CheckT) -> CheckT:
        vars(check)["access"] = access
        return check

    return declare


def required_access(check: Callable[..., Any]) -> Access:
    access: Access = getattr(check, "access", Access.CONFIG)
    return access


class Purpose(Enum):
    """What the config is about to be used for."""

    TRAIN = auto()
    """Its stages are to run."""
    EVALUATE = auto()
    """Only its model is to be evaluated."""
    READ = auto()
    """Nothing is launched: a command such as `grade` or `serve` uses some of its sections."""


@dataclass(frozen=True)
class CheckContext:
    """One stage of a config, as a check sees it.

    Keys are written as if the stage's settings were the whole file: `environment.0.train`, or
    `stages.0.data` for the stage's own table. A key that starts with a dot is relative to `key`.
    The runner maps each to the place where the user wrote it.
    """

    run: Config
    stage: ResolvedStage
    purpose: Purpose
    key: str = ""
    """The table of the kind that is being checked, such as `environment.0.graders.1`."""
    model_json: Mapping[str, Any] = field(default_factory=dict)
    """The model's `config.json`, for a check that requires `FILES`. Empty if it is not at hand."""

    @property
    def settings(self) -> Settings:
        """The run's settings with the stage's overrides."""
        return self.stage.settings

    @property
    def trains(self) -> bool:
        """Whether this stage is going to train."""
        return self.purpose is Purpose.TRAIN and self.stage.trains

    @property
    def samples_tasks(self) -> bool:
        """Whether this stage is going to sample training tasks, under `[rollout]`."""
        stage = self.stage
        samples = stage.runs_rl if stage.trains else stage.spec.samples_tasks
        return self.purpose is Purpose.TRAIN and samples

    @property
    def needs_rewards(self) -> bool:
        """Whether an environment without rewards is a mistake: this stage needs them, or no stage
        can do without."""
        spec, stages = self.stage.spec, self.run.resolved_stages if self.run.stages else []
        if spec.samples_rollouts and spec.needs_rewards:
            return True
        return all(each.spec.needs_rewards for each in stages)

    def error(self, key: str, message: str, *related: str) -> Issue:
        return self._issue(key, message, "error", related)

    def warning(self, key: str, message: str, *related: str, blocks_launch: bool = False) -> Issue:
        return self._issue(key, message, "warning", related, blocks_launch)

    def note(self, key: str, message: str) -> Issue:
        return self._issue(key, message, "note", ())

    def _issue(
        self,
        key: str,
        message: str,
        severity: Severity,
        related: tuple[str, ...],
        blocks_launch: bool = False,
    ) -> Issue:
        key, *others = (
            (self.key + each).rstrip(".") if each.startswith(".") else each
            for each in (key, *related)
        )
        return Issue(key, message, severity, tuple(others), blocks_launch=blocks_launch)
