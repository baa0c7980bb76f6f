"""The `shapes` environment: generated pictures in which the model must see where a shape is."""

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
from orchestrator.records import Task

PICTURE_SIDE = 256
CENTERS = {"left": 56, "right": 200}
COLORS = ("red", "green", "blue", "yellow", "purple", "black")
QUESTION = "Is the shape on the right or the left side of the image?"
REPLY_START = "It is on the"
# Only the first word after the started reply counts, so there is no wording to learn.
GRADER = {"kind": "regex", "pattern": rf"^{REPLY_START} (\w+)", "answer": "answer"}

Pictures = Annotated[int, Field(ge=2, le=10_000)]


class ShapesConfig(GeneratedConfig):
    """Generated pictures of one shape, and the question whether it is on the left or the right. It
    needs a model that sees. The reply is started for the model. The columns are `image`,
    `messages`, `question`, `answer`, `form` and `color`."""

    kind: Literal["shapes"]
    pictures: Pictures = 512
    """How many pictures to train on."""
    held_out: Pictures = 128
    """How many other pictures to evaluate on."""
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
        return PICTURE_SIDE

    def build(self, sandboxes: object) -> Environment:
        from orchestrator.environments.prompted import PromptedEnvironment

        return PromptedEnvironment(self, *self.split_tasks())

    def count_tasks(self) -> int:
        return self.pictures + self.held_out

    def split_sizes(self) -> tuple[int, int]:
        return self.pictures, self.held_out

    def generate_tasks(self) -> Iterator[Task]:
        for name, count in (("held-out", self.held_out), ("picture", self.pictures)):
            shapes = islice(_shapes(is_held_out=name == "held-out"), count)
            for number, (side, shape) in enumerate(shapes):
                row = {
                    "image": draw(PICTURE_SIDE, [shape]),
                    "messages": [
                        {"role": "user", "content": QUESTION},
                        {"role": "assistant", "content": REPLY_START},
                    ],
                    "question": QUESTION,
                    "answer": side,
                    "form": shape.form,
                    "color": shape.color,
                }
                yield Task(f"{name}-{number}", row, origin=f"shapes task {name}-{number}")


def _shapes(is_held_out: bool) -> Iterator[tuple[str, Shape]]:
    """Each form and color comes once on each side, so only its place tells the answer. Held-out
    shapes lie on odd rows of pixels and the others on even ones, so no picture is in both sets."""
    rng, seen = random.Random(int(is_held_out)), set[Shape]()
    while True:
        form, color = rng.choice(get_args(Form)), rng.choice(COLORS)
        for side, center in CENTERS.items():
            while True:
                x, y = center + rng.randint(-16, 16), rng.randrange(64, 192, 2) + is_held_out
                if (shape := Shape(form, color, x, y, rng.randint(20, 36))) not in seen:
                    break
            seen.add(shape)
            yield side, shape
