import asyncio
import hashlib
from collections import Counter

import pytest

from orchestrator.environments.shapes import ShapesConfig
from orchestrator.images.drawing import COLORS
from orchestrator.images.files import file_content, pixels, read_image
from orchestrator.images.messages import pieces_of
from orchestrator.records import Attempt
from tests.graders.building import build_environment


def shapes(pictures=12, held_out=12, **settings):
    config = ShapesConfig(kind="shapes", pictures=pictures, held_out=held_out, **settings)
    return build_environment(config)


def images(tasks):
    return [task.row["image"] for task in tasks]


@pytest.mark.extras
def test_the_picture_has_its_shape_wholly_on_the_answers_side():
    for task in shapes().eval_tasks:
        image, picture = task.row["image"], pixels(task.row["image"])
        assert read_image(file_content(image)) == image
        for side, left in (("left", 0), ("right", 128)):
            colors = {color for _, color in picture.crop((left, 0, left + 128, 256)).getcolors()}
            drawn = {COLORS[task.row["color"]]} if side == task.row["answer"] else set()
            assert colors - {COLORS["white"]} == drawn


def test_nothing_but_the_shapes_place_tells_the_answer():
    environment = shapes()
    for tasks in (environment.train_tasks, environment.eval_tasks):
        seen = {"left": Counter(), "right": Counter()}
        for task in tasks:
            question, started = environment.check_task(task).messages
            image, text = pieces_of(question)
            assert image == task.row["image"]
            seen[task.row["answer"]][
                text, started["content"], task.row["form"], task.row["color"]
            ] += 1
        assert seen["left"] == seen["right"]


def test_no_picture_comes_twice_and_neither_set_depends_on_the_others_size():
    large, small = shapes(400, 200), shapes()
    assert len({*images(large.train_tasks), *images(large.eval_tasks)}) == 600
    assert images(large.eval_tasks)[:12] == images(small.eval_tasks)
    assert images(large.train_tasks)[:12] == images(small.train_tasks)


def test_the_pictures_files_never_change():
    """A run folder knows its tasks by their hashes."""
    environment = shapes()
    files = map(file_content, images([*environment.eval_tasks, *environment.train_tasks]))
    assert hashlib.sha256(b"".join(files)).hexdigest()[:16] == "c3c04c46d044741c"


@pytest.mark.parametrize(
    ("rest", "reward"),
    [(" left", 1), (" left.", 1), (" left side", 1), (" right", 0), (" right or left", 0), ("", 0)],
)
def test_only_the_first_word_counts(rest, reward):
    environment = shapes(2, 2)
    task, reply = environment.eval_tasks[0], Attempt(f"It is on the{rest}")
    assert task.row["answer"] == "left"
    assert asyncio.run(environment.graders.grade(task, reply)).reward == reward
