"""The examples of episodes with several seats are played."""

import pytest

from tests.configs import write
from tests.docs import programs
from tests.docs.pages import example
from tests.endpoints import bodies, endpoint
from tests.loopback import Reply
from tests.project import Project, write_lines

PAGE = "reference/seats.md"


@pytest.fixture
def project(tmp_path, talker):
    return Project(tmp_path, talker)


def evaluated(project, fragment):
    project.config = write(project.folder / "example.toml", 'extends = "config.toml"\n', fragment)
    rollouts = project.run("evaluation.instances=1", command=("eval",)).rollouts("eval")
    assert {each["grade"]["status"] for each in rollouts} == {"ok"}
    return rollouts


def test_the_game_is_played_from_each_seat(project):
    write(project.folder / "nim.py", programs.NIM)
    rollouts = evaluated(project, example(PAGE, "./nim.py:Nim"))
    assert [each["seat"] for each in rollouts] == ["first", "second"]
    assert all(sorted(each["seat_rewards"].values()) == [-1, 1] for each in rollouts)


def test_the_harness_plays_both_seats(project):
    write(project.folder / "riddle.py", programs.RIDDLE)
    table = '[environment]\nkind = "python"\nfactory = "./riddle.py:Riddle"\nopponent = "self"\n'
    hider, seeker = evaluated(project, table + 'seats = ["hider", "seeker"]')
    assert hider["messages"][0]["content"] == "Say one word."
    assert hider["grade"]["reward"] + seeker["grade"]["reward"] == 1


def test_the_simulated_user_ends_the_conversation(project):
    write(project.folder / "support.py", programs.SUPPORT)
    write_lines(project.folder / "train.jsonl", [{"city": f"town {n}"} for n in range(9)])

    def answer(request):
        text = "BYE" if len(request.body["messages"]) > 2 else "Where is it?"
        return Reply(body={"choices": [{"message": {"content": text}}]})

    with endpoint(answer) as server:
        fragment = example(PAGE, "./support.py:Support")
        (rollout,) = evaluated(project, fragment.replace("http://localhost:8000", server.url))
    assert (rollout["grade"]["reward"], len(rollout["turns"])) == (1, 1)
    assert bodies(server)[0]["messages"][0]["content"].startswith("You are a customer in town")
