"""The `locations` environment: generated stories in which the model must track who is where."""

import random
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from orchestrator.config.environment import GeneratedConfig
from orchestrator.config.graders import Graders
from orchestrator.config.section import Text
from orchestrator.records import Task

if TYPE_CHECKING:
    from orchestrator.environments.base import Environment

TASKS = 2048
NAMES = ("Tom", "Mia", "Sam", "Ana", "Leo", "Zoe", "Ben", "Eva", "Max", "Amy", "Omar", "Lily")
PLACES = (
    *("kitchen", "garden", "office", "garage", "library"),
    *("park", "school", "market", "attic", "station"),
)
# All that follows the started reply is the answer, so naming several places earns nothing.
GRADER = {"kind": "regex", "pattern": r"^\w+ is now in the ([^.]+)\.?\s*$", "answer": "answer"}


class LocationsConfig(GeneratedConfig):
    """2,048 generated stories in which each person moves twice, and a question of where one of them
    is now. The reply is started for the model. The columns are `messages`, `question`, `answer` and
    `sentences_back`, which is 1 if the story's last sentence decides. A quarter are held out."""

    kind: Literal["locations"]
    people: Annotated[int, Field(ge=2, le=len(PLACES) // 2)] = 2
    """How many people a story has."""
    prompt: Text | None = None
    """The user's message, as a Jinja template that can use the row's columns. The reply is then not
    started, so set `graders` too. Default: the row's `messages`."""
    system: Text | None = "Answer briefly."
    """A system message, as a Jinja template that can use the row's columns."""
    graders: Graders = Field(default=[GRADER], validate_default=True)
    """The reward functions. The reward is the weighted sum of their scores."""

    task_keys = ("people",)

    @property
    def may_continue_replies(self) -> bool:
        return True

    def build(self, sandboxes: object) -> "Environment":
        from orchestrator.environments.prompted import PromptedEnvironment

        return PromptedEnvironment(self, *self.split_tasks())

    def count_tasks(self) -> int:
        return TASKS

    def generate_tasks(self) -> Iterator[Task]:
        """No two stories name the same places in the same order. Every sentence but the first
        decides equally often, so a model gains little by answering from a fixed position."""
        rng, length = random.Random(0), 2 * self.people
        routes: set[tuple[str, ...]] = set()
        for number in range(TASKS):
            while (places := tuple(rng.sample(PLACES, length))) in routes:
                pass
            routes.add(places)
            person, *others = rng.sample(NAMES, self.people)
            deciding = 1 + number % (length - 1)
            movers = rng.sample(2 * others, length - 2)
            movers.insert(rng.randrange(deciding), person)
            movers.insert(deciding, person)
            story = " ".join(map("{} went to the {}.".format, movers, places))
            question = f"{story} Where is {person} now?"
            row = {
                "messages": [
                    {"role": "user", "content": question},
                    {"role": "assistant", "content": f"{person} is now in the"},
                ],
                "question": question,
                "answer": places[deciding],
                "sentences_back": length - deciding,
            }
            task_id = "-".join((person, *places))
            yield Task(task_id, row, origin=f"locations task {task_id}")
