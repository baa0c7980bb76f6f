"""The keys of an environment whose episodes have several seats."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveInt,
    Tag,
    ValidationInfo,
    field_validator,
)

from orchestrator.config.environment import EnvironmentConfig
from orchestrator.config.graders import LocalModel, Seconds
from orchestrator.config.kind import Needs
from orchestrator.config.model import ModelConfig
from orchestrator.config.section import (
    ImportPath,
    Name,
    Section,
    Text,
    Url,
    VariableName,
    folder_or_hub_id,
)
from orchestrator.config.traits import Trait

MAX_SEATS = 64
SEAT_KEYS = ("seats", "fixed_seats", "opponent")


class FixedSeat(Section):
    """What plays a seat that is not trained: a `function`, a `model` at a `url`, or a local
    `model`. With none of them, it is the model that the run starts from, frozen."""

    function: ImportPath | None = None
    """A function, as `./file.py:name`, that takes the seat's messages and returns its reply. It
    also gets `task`, `seat` and `seed` if it declares them."""
    url: Url | None = None
    """The base URL of an OpenAI-compatible endpoint, ending in `/v1`."""
    model: Text | None = None
    """The model's name at `url`, or else a hub id or a folder."""
    system: Text | None = None
    """A system message, as a Jinja template that can use the row's columns."""
    temperature: NonNegativeFloat = 1.0
    """A model's sampling temperature, in training and in evaluations."""
    max_new_tokens: PositiveInt | None = None
    """The token limit for each of a model's replies. Default: that of the other seats."""
    revision: Text | None = None
    """A local model's branch, tag or commit on the hub."""
    device: Annotated[
        Annotated[str, Field(pattern=r"^(cpu|cuda(:(0|[1-9]\d?))?)$")] | None, Trait.PLACEMENT
    ] = None
    """Where a local model runs: `cpu`, `cuda`, or a GPU such as `cuda:1`. Default: the policy's GPU
    if that trains in the run's main process, and otherwise the CPU."""
    api_key_env: VariableName | None = None
    """The environment variable that holds the endpoint's key."""
    extra_body: dict[str, JsonValue] | None = None
    """More fields for each request to the endpoint, such as `reasoning_effort`."""
    concurrency: PositiveInt = 16
    """The most requests to the endpoint at once."""
    timeout_s: Seconds = 120.0
    """The time limit for one request to the endpoint, or one call of the function."""

    @field_validator("model", mode="before")
    @classmethod
    def _resolve_folder(cls, model: object, info: ValidationInfo) -> object:
        """An endpoint's name for its model is not a path, even if it looks like one."""
        return model if info.data.get("url") else folder_or_hub_id(model)

    @property
    def is_starting_model(self) -> bool:
        return not (self.function or self.url or self.model)

    def local_model(self, start: ModelConfig) -> LocalModel | None:
        if self.function or self.url:
            return None
        source = (self.model, self.revision) if self.model else (start.base, start.revision)
        return LocalModel(*source, start.dtype, self.device, batch_tokens=0)

    @property
    def description(self) -> str:
        """Names it in reports, without a local path or a host."""
        if self.function:
            return f"the function {self.function.rpartition(':')[2]}"
        if not self.model:
            return "the starting model"
        return self.model.rpartition("/")[2] if self.model.startswith("/") else self.model


def _numbered(value: Any) -> Any:
    if type(value) is int:
        return [str(number) for number in range(min(value, MAX_SEATS + 1))]
    if isinstance(value, list):
        return [str(each) if type(each) is int else each for each in value]
    return value


SeatNames = Annotated[
    Annotated[list[Name], Field(min_length=2, max_length=MAX_SEATS)],
    BeforeValidator(_numbered, json_schema_input_type=int | list[str | int]),
]
Opponent = Annotated[
    Annotated[FixedSeat, Tag("<table>")] | Annotated[Literal["self"], Tag("<self>")],
    Discriminator(lambda value: "<self>" if isinstance(value, str) else "<table>"),
]


class SeatsConfig(EnvironmentConfig):
    """An environment whose episodes may have several seats."""

    seats: SeatNames | None = None
    """The names of an episode's seats, or their number, which names them from 0. Each has its own
    conversation, reward and baseline. The model plays all that are not fixed."""
    fixed_seats: dict[str, FixedSeat] | None = None
    """By seat, what plays it in the model's place. Such a seat is never trained on."""
    opponent: Opponent | None = None
    """In an evaluation, the model takes each of its seats in turn, and this plays its others.
    `self` leaves them all to the model, as suits a team. Default: the starting model, frozen."""

    @property
    def seating(self) -> Self | None:
        return self if self.seats else None

    @property
    def trained_seats(self) -> list[str]:
        return [seat for seat in self.seats or () if seat not in (self.fixed_seats or {})]

    @property
    def policy_seat_count(self) -> int:
        return max(1, len(self.trained_seats))

    @property
    def evaluation_opponent(self) -> FixedSeat | None:
        """None if evaluations are played as training is."""
        if len(self.trained_seats) < 2 or isinstance(self.opponent, str):
            return None
        return self.opponent or FixedSeat()

    def fixed_in_episode(self, own_seat: str | None) -> dict[str, FixedSeat]:
        """What plays each fixed seat. With `own_seat`, the model has only that one."""
        opponent = self.evaluation_opponent if own_seat is not None else None
        others = {seat: opponent for seat in self.trained_seats if opponent and seat != own_seat}
        return others | (self.fixed_seats or {})

    def fixed_players(self) -> Iterator[tuple[str, FixedSeat]]:
        """Yields each with its key."""
        yield from ((f"fixed_seats.{n}", each) for n, each in (self.fixed_seats or {}).items())
        if opponent := self.evaluation_opponent:
            yield "opponent", opponent

    def other_players(self, start: ModelConfig) -> list[Any]:
        """What decides how the other seats play in an evaluation."""
        players = [
            [each.model_dump(exclude={"device"}), each.is_starting_model and start.base]
            for _, each in self.fixed_players()
        ]
        return [self.seats, players]

    @property
    def needs(self) -> Needs:
        parts = [super().needs]
        for key, each in self.fixed_players():
            models = {"model": each.model} if each.model and not each.url else {}
            parts += [Needs.of(each).under(key), Needs(models=models).under(key)]
        return Needs.union(parts)
