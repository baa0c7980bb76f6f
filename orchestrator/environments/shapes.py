"""The `shapes` environment: generated pictures in which the model must find a shape's color."""

import random
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Literal, get_args

from pydantic import Field

from orchestrator.config.environment import GeneratedConfig
from orchestrator.config.graders import Graders
from orchestrator.config.section import Text
from orchestrator.environments.base import Environment
from orchestrator.images.drawing import Form, Shape, draw
from orchestrator.records import Image, Task

SIDE = 256
PLACES = ("left", "middle", "right")
COLORS = ("red", "green", "blue", "yellow", "purple", "black")
COLUMNS, HEIGHTS, RADII = (43, 128, 213), (50, 128, 206), (16, 26, 38)
# Only the first word after the started reply counts, so its wording after that is nothing to learn.
GRADER = {"kind": "regex", "pattern": r"^The color of the \w+ shape is (\w+)", "answer": "answer"}

Pictures = Annotated[int, Field(ge=1, le=10_000)]


class ShapesConfig(GeneratedConfig):
    """Generated pictures of three shapes, and a question of which color the left, middle or right
    one has. The reply is started for the model. The columns are `image`, `messages`, `question`,
    `answer` and `place`. It needs a model that sees."""

    kind: Literal["shapes"]
    pictures: Pictures = 600
    """How many pictures to train on. Each gives three tasks, one for each shape."""
    held_out: Pictures = 180
    """How many other pictures to evaluate on. Each gives one task."""
    prompt: Text | None = None
    """The user's message, as a Jinja template that can use the row's columns. The reply is then not
    started, so set `graders` too. Default: the row's `messages`."""
    system: Text | None = None
    """A system message, as a Jinja template that can use the row's columns."""
    graders: Graders = Field(default=[GRADER], validate_default=True)
    """The reward functions. The reward is the weighted sum of their scores."""

    task_keys = ("pictures", "held_out")

    @property
    def may_continue_replies(self) -> bool:
        return True

    @property
    def picture_side(self) -> int:
        return SIDE

    def build(self, sandboxes: object) -> Environment:
        from orchestrator.environments.prompted import PromptedEnvironment

        return PromptedEnvironment(self, *self.split_tasks())

    def count_tasks(self) -> int:
        return sum(self.split_sizes())

    def split_sizes(self) -> tuple[int, int]:
        return self.pictures * len(PLACES), self.held_out

    def generate_tasks(self) -> Iterator[Task]:
        """No two held-out tasks share a picture, since their scores would not be independent."""
        for number, shapes in enumerate(islice(_scenes(is_held_out=True), self.held_out)):
            place = number // len(COLORS) % len(PLACES)
            yield _task(f"held-out-{number}", draw(SIDE, shapes), shapes, place)
        for number, shapes in enumerate(islice(_scenes(is_held_out=False), self.pictures)):
            image = draw(SIDE, shapes)
            for place in range(len(PLACES)):
                yield _task(f"picture-{number}", image, shapes, place)


def _scenes(is_held_out: bool) -> Iterator[list[Shape]]:
    """In each six, every place has every color once, so the question alone tells nothing. Held-out
    shapes lie on odd rows of pixels and the others on even ones, so no picture is on both sides."""
    rng = random.Random(is_held_out)
    while True:
        colors = rng.sample(COLORS, len(COLORS))
        for first in range(len(colors)):
            forms, heights, radii = (
                rng.sample(each, 3) for each in (get_args(Form), HEIGHTS, RADII)
            )
            heights = [each + 2 * rng.randint(-3, 3) + is_held_out for each in heights]
            yield list(map(Shape, forms, (2 * colors)[first:], COLUMNS, heights, radii))


def _task(picture: str, image: Image, shapes: list[Shape], place: int) -> Task:
    name = PLACES[place]
    question = f"What color is the {name} shape?"
    row = {
        "image": image,
        "messages": [
            {"role": "user", "content": question},
            {"role": "assistant", "content": f"The color of the {name} shape is"},
        ],
        "question": question,
        "answer": shapes[place].color,
        "place": name,
    }
    return Task(f"{picture}-{name}", row, origin=f"shapes task {picture}-{name}")
