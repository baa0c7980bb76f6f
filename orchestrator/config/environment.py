"""The base classes of the kinds of environment. The kinds themselves are in the registry."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from orchestrator.config.graders import OptionalGraders, without_relative
from orchestrator.config.kind import ByKind, Kind, Needs
from orchestrator.config.registry import ENVIRONMENTS
from orchestrator.config.rollout import DEFAULT_CONCURRENCY
from orchestrator.config.section import (
    DataSource,
    HubData,
    ImageColumns,
    ImagesKey,
    ImportPath,
    ListedRows,
    Name,
    Url,
    VariableName,
    lone_table_as_list,
)
from orchestrator.config.tools import McpServer, ToolSource, runs_tools, tool_needs
from orchestrator.config.traits import Trait
from orchestrator.records import Task

DEFAULT_MAX_TURNS = 8
DEFAULT_TRAINING_SEEDS, DEFAULT_HELD_OUT_SEEDS = 100_000, 128
FIRST_HELD_OUT_SEED = 1_000_000
MAX_GENERATED_EVAL_TASKS = 512

Share = Annotated[float, Field(gt=0, le=0.5)]


class EnvironmentConfig(Kind):
    """The keys that every kind of environment has."""

    name: Name | None = None
    """The name of the environment and its evaluation set. Default: the kind."""
    weight: PositiveFloat | Literal["size"] = 1.0
    """Its share of the training prompts, if there are several environments. `size` is its number
    of tasks, as if the data sets were joined."""
    graders: OptionalGraders = []
    """Reward functions, whose weighted scores are added to the environment's own reward."""

    writes_own_prompts: ClassVar[bool] = False
    """Whether its prompts are known only once an episode is under way."""
    may_call_endpoint: ClassVar[bool] = False
    """Whether it may call the model itself, through `rollout.endpoint`."""
    may_save_state: ClassVar[bool] = False
    """Whether it may have state for `rollout.snapshots` to save."""
    has_solver: ClassVar[bool] = False
    """Whether it implements `Environment.demonstrate`. Such a kind is built without sandboxes."""
    default_concurrency: ClassVar[int] = DEFAULT_CONCURRENCY
    """The default of `rollout.concurrency`, if it `has_unlimited_calls`."""
    runs_in_process: ClassVar[bool] = False
    """Whether its kind can run an episode without a server, a sandbox or another program."""
    seeds_may_overlap: ClassVar[bool] = False
    """Whether the user can choose training seeds that are also evaluated on."""

    def build(self, sandboxes: Any) -> Any:
        """Returns the `Environment`, given the run's `SandboxPool`. Slow imports belong in here.

        `build_environment` adds the graders."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def has_tasks(self) -> bool:
        return True

    @property
    def has_training_tasks(self) -> bool:
        return True

    @property
    def has_own_reward(self) -> bool:
        """Whether its episodes may earn a reward without any grader."""
        return True

    @property
    def has_rewards(self) -> bool:
        """Whether its episodes are graded. If not, each gets the reward 0."""
        return self.has_own_reward or bool(self.graders)

    @property
    def has_absolute_rewards(self) -> bool:
        """Whether it has a reward that can be compared across groups, as an evaluation needs."""
        return self.has_own_reward or bool(without_relative(self.graders))

    @property
    def is_evaluated(self) -> bool:
        """Whether its held-out tasks are an evaluation set."""
        return self.has_tasks and self.has_absolute_rewards

    @property
    def is_endless(self) -> bool:
        """Whether its training tasks are seeds, and the config does not say how many."""
        return False

    @property
    def is_single_turn(self) -> bool:
        return False

    @property
    def policy_seat_count(self) -> int:
        """How many rollouts an episode of training gives."""
        return 1

    @property
    def may_continue_replies(self) -> bool:
        return isinstance(self, RowsConfig) and self.continue_final_message

    @property
    def prompt_templates(self) -> tuple[str | None, str | None]:
        """Its `prompt` and `system`, if those are filled in from a task's row."""
        return None, None

    @property
    def picture_side(self) -> int | None:
        """If it draws square pictures for the model, the pixels along a side of one."""
        return None

    @property
    def has_unlimited_calls(self) -> bool:
        """Whether its episodes call the user's code or servers, and only `rollout.concurrency`
        limits how many do so at once."""
        return False

    @property
    def default_max_turns(self) -> int:
        """The default of `rollout.max_turns`."""
        return 1 if self.is_single_turn else DEFAULT_MAX_TURNS

    @property
    def held_out_count(self) -> int | None:
        """The number of tasks to evaluate on, if the config alone determines it."""
        return None

    def folder_checksums(self) -> dict[str, dict[str, str]]:
        """For each folder of tasks that it names, the checksum of each task, by its name."""
        return {}

    def without_relative_graders(self) -> Self:
        return self.model_copy(update={"graders": without_relative(self.graders)})

    def for_evaluation(self) -> Self:
        """The environment whose held-out tasks this one has. It reads no stage's rows."""
        return self

    def for_training(self) -> Self:
        """The environment whose training tasks this one has."""
        return self

    def apply_evaluation_defaults(self, skip: int, instances: int | None) -> None:
        """Sizes its held-out set from `[evaluation]`, if its own table does not."""

    def pin_held_out(self, count: int) -> None:
        """Records how many tasks a launch held out, if that depends on a file that may change."""


class OriginalRows(NamedTuple):
    """What the tasks that a stage wrote were chosen from."""

    train: str | HubData | None = None
    """The rows that the stage held some tasks out of, if it did."""
    map: str | None = None
    """The function that its tasks have already been through."""
    chosen_from: str | HubData | None = None
    """The stage's `train`, whether or not it held any tasks out of that."""


class RowsConfig(EnvironmentConfig):
    """An environment with a task for each of the user's rows."""

    train: DataSource | None = None
    """The rows to train on: a file, a data set on the hub, `./file.py:name`, or `stage:NAME` for
    the tasks that an earlier stage kept. `rlrun eval` and `rlrun grade` do not need them."""
    eval: DataSource | None = None
    """The rows to evaluate on. Default: rows held out of `train`."""
    map: ImportPath | None = None
    """A function, as `./file.py:name`, that takes each row and returns columns to add or replace,
    or None to drop the row."""
    images: ImagesKey = None
    """The column with a row's images, as a path, bytes or a list of them, or false for none.
    Default: in a `dataset`, `images` or `image` if that holds images."""
    held_out: PositiveInt | Share | None = None
    """How many prompts to hold out, up to half, or a share such as 0.1. Default:
    `evaluation.instances`, or about a tenth."""
    continue_final_message: bool = False
    """Whether a prompt that ends in a message of the assistant has started the reply, which the
    model then continues."""
    _original: OriginalRows | None = None
    _inherits_images: bool = False

    def rows_of(self, source: str | HubData) -> str | HubData | ListedRows:
        """What to read for `train` or `eval`. May raise `InputError`."""
        return source

    def follow(self, original: OriginalRows) -> None:
        """Records that `train` is a stage's output. Without `eval`, the environment then holds out
        what that stage held out, so that the scores before and after it are of the same tasks."""
        self._original = original

    def for_evaluation(self) -> Self:
        if self._original is None:
            return self
        return self._with_rows(train=None if self.eval else self._original.train)

    def for_training(self) -> Self:
        if self._original is None:
            return self
        # With `eval`, no row of `train` is held out.
        return self._with_rows(
            eval=self.train, map=None if self.map == self._original.map else self.map
        )

    def _with_rows(self, **keys: object) -> Self:
        changed = self.model_copy(update=keys)
        changed._original = None
        return changed

    @property
    def has_tasks(self) -> bool:
        return bool(self.train or self.eval)

    @property
    def has_training_tasks(self) -> bool:
        return bool(self.train)

    def apply_evaluation_defaults(self, skip: int, instances: int | None) -> None:
        if not self.eval:
            self.held_out = self.held_out or instances

    def pin_held_out(self, count: int) -> None:
        if self.train and not self.eval:
            self.held_out = count

    @property
    def fingerprinter(self) -> Callable[[Task], Any] | None:
        """A hashable function that identifies a row's task, if no prompt and not the whole row
        does."""
        return None

    def inheriting_images(self, images: ImagesKey) -> Self:
        """Returns an evaluation set's environment with the `images` of another."""
        changed = self.model_copy(update={"images": images})
        changed._inherits_images = True
        return changed

    @property
    def image_columns(self) -> ImageColumns:
        own = self.own_image_columns()
        return own.inherited() if self._inherits_images else own

    def own_image_columns(self) -> ImageColumns:
        """Unless the config names a column, the rows stay as they are written."""
        return ImageColumns(self.images or None)

    def expected_columns(self) -> list[str]:
        """The columns that it is known to read. They help to find a file's header."""
        return [name for each in self.graders for names in each.columns.values() for name in names]

    def row_validator(self, sandbox_backend: str) -> Callable[[Task], object] | None:
        """A hashable function that raises `RowError` for a row that it cannot use.

        Validation calls it on every row, and also renders the row's prompt."""
        return None


class PromptedConfig(EnvironmentConfig):
    """An environment whose prompt, graders and tools are written in the config."""

    tools: list[ToolSource] = []
    """What the model may call: Python functions with type hints, each as `./file.py:name`, and
    JSON schemas, as tables or `.json` files. The episode continues until a reply calls none."""
    call_tool: ImportPath | None = None
    """A function that runs the tools given as JSON schemas. It takes a tool's name and a dict of
    its arguments. Without it, a call to such a tool ends the episode, for the graders to score."""
    mcp: list[McpServer] = []
    """MCP servers whose tools the model may call, each with a `command` or a `url`."""

    runs_in_process = True

    if TYPE_CHECKING:  # Each subclass defines these fields, with its own defaults.
        prompt: str | None
        system: str | None

    @property
    def prompt_templates(self) -> tuple[str | None, str | None]:
        return self.prompt, self.system

    @property
    def has_own_reward(self) -> bool:
        return False

    @property
    def is_single_turn(self) -> bool:
        return not runs_tools(self)

    @property
    def has_unlimited_calls(self) -> bool:
        return runs_tools(self)

    @property
    def offers_row_tools(self) -> bool | None:
        """None if the config does not say, and they are then not offered."""
        return False

    @property
    def needs(self) -> Needs:
        return Needs.union([super().needs, tool_needs(self)])


class GeneratedConfig(PromptedConfig):
    """A prompted environment that generates its own rows."""

    task_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that decide which tasks are generated."""

    def generate_tasks(self) -> Iterator[Task]:
        """Yields the same tasks for every seed. The first ones are held out."""
        raise NotImplementedError

    def count_tasks(self) -> int:
        raise NotImplementedError

    def split_sizes(self) -> tuple[int, int]:
        """The number of training tasks, and of held-out tasks."""
        held_out = min(MAX_GENERATED_EVAL_TASKS, self.count_tasks() // 4)
        return self.count_tasks() - held_out, held_out

    def split_tasks(self) -> tuple[list[Task], list[Task]]:
        tasks, (_, held_out) = list(self.generate_tasks()), self.split_sizes()
        return tasks[held_out:], tasks[:held_out]


class MaxEpisodesConfig(EnvironmentConfig):
    """An environment that calls the user's code or servers, with a key to limit how often."""

    max_episodes: PositiveInt | None = None
    """The most concurrent episodes. Default: only `rollout.concurrency` limits them."""

    @property
    def has_unlimited_calls(self) -> bool:
        return not self.max_episodes


class RemoteConfig(MaxEpisodesConfig):
    """An environment behind a URL."""

    url: Url | None = None
    """The server's URL. A launch needs it."""
    api_key_env: VariableName | None = None
    """The environment variable that holds its key."""
    health_timeout_s: Annotated[PositiveFloat, Trait.OPERATIONAL] = 30.0
    """How long a launch waits for the server to come up."""
    request_timeout_s: Annotated[PositiveFloat, Trait.OPERATIONAL] = 120.0
    """The time limit for each request, not counting the wait for a free connection."""
    outage_timeout_s: Annotated[PositiveFloat, Trait.OPERATIONAL] = 60.0
    """How long episodes wait for a server that is down or hangs, before the run stops."""
    connections: Annotated[PositiveInt, Trait.OPERATIONAL] = 32
    """The most concurrent requests."""


Environments = Annotated[
    list[Annotated[EnvironmentConfig, ByKind(ENVIRONMENTS)]], BeforeValidator(lone_table_as_list)
]
