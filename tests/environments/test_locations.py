import asyncio
import re
from collections import Counter
from statistics import fmean

import pytest

from orchestrator.environments.locations import LocationsConfig
from orchestrator.records import Attempt
from tests.graders.building import build_environment


def locations(**settings):
    return build_environment(LocationsConfig(kind="locations", **settings))


def read(task):
    """The story's moves, and the person who is asked about."""
    question = task.row["question"]
    return re.findall(r"(\w+) went to the (\w+)\.", question), question.split()[-2]


@pytest.mark.parametrize("people", [2, 3, 5])
def test_the_answer_is_the_persons_last_move_and_no_route_comes_twice(people):
    environment, routes = locations(people=people), set()
    for task in (*environment.train_tasks, *environment.eval_tasks):
        moves, person = read(task)
        assert list(Counter(name for name, _ in moves).values()) == [2] * people
        assert dict(moves)[person] == task.row["answer"]
        assert moves[-task.row["sentences_back"]] == (person, task.row["answer"])
        routes.add(tuple(place for _, place in moves))
    assert (len(routes), len(environment.eval_tasks)) == (2048, 512)


def test_no_shortcut_scores_well():
    tasks = locations().eval_tasks[:120]
    for position in range(4):
        assert fmean(read(task)[0][position][1] == task.row["answer"] for task in tasks) < 0.34
    assert max(Counter(task.row["answer"] for task in tasks).values()) <= 0.2 * len(tasks)


def test_the_reply_is_started_unless_the_config_has_its_own_prompt():
    environment = locations()
    task = environment.eval_tasks[0]
    seen = environment.check_task(task)
    assert seen.continue_final_message
    assert [each["content"] for each in seen.messages[1:]] == [
        task.row["question"],
        f"{read(task)[1]} is now in the",
    ]
    assert not locations(prompt="{{ question }}").check_task(task).continue_final_message


@pytest.mark.parametrize(
    ("rest", "reward"),
    [
        (" {right}", 1),
        (" {right}.\n", 1),
        (" {wrong}", 0),
        ("", 0),
        (" {right} or the {wrong}", 0),
        (" {wrong}, {right}", 0),
        (" {right}. Mia is now in the {wrong}.", 0),
        (" {wrong}. Mia is now in the {right}.", 0),
        (" {right}, so he", 0),
    ],
)
def test_only_the_right_place_alone_is_rewarded(rest, reward):
    environment = locations()
    task = environment.eval_tasks[0]
    moves, person = read(task)
    reply = f"{person} is now in the" + rest.format(right=task.row["answer"], wrong=moves[0][1])
    assert asyncio.run(environment.graders.grade(task, Attempt(reply))).reward == reward
