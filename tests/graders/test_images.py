"""What judges, reward functions and other programs get of a row's and an episode's images."""

import json
import re
import sys

import pytest

from orchestrator.errors import InputError
from orchestrator.gaming.golds import possible_golds
from orchestrator.graders.judge_images import JudgeImages
from orchestrator.images import pil
from orchestrator.images.files import read_image
from orchestrator.records import IMAGE_MARK, Task
from tests.loopback import Loopback, Reply
from tests.pictures import CANNOT_SEE, png, sent_reds
from tests.project import write_lines
from tests.rollout.groups import Scripted, play_groups, rewards

PROMPT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Which red?"}]


@pytest.fixture
def play(tmp_path, monkeypatch):
    """Plays a group on a row whose images have the shades 7 and 8."""
    monkeypatch.setattr(Scripted, "sees_images", True)
    for red in (7, 8):
        (tmp_path / f"{red}.png").write_bytes(png(red))

    def playing(grader, replies=("a", "b"), prompt=PROMPT, **keys):
        row = {"prompt": prompt, "images": ["7.png", "8.png"], "answer": "a"}
        files = dict.fromkeys(("train", "eval"), str(write_lines(tmp_path / "rows.jsonl", [row])))
        settings = {"kind": "dataset", "graders": [grader]} | files | keys
        return play_groups(settings, replies)[0]

    return playing


def judge(sees=True):
    def answer(request):
        if not request.body:
            return Reply(404)
        if sent_reds(request.body["messages"]) and not sees:
            return CANNOT_SEE
        labels = re.findall(r"SCORE-[\w-]+(?=: N)", json.dumps(request.body))
        text = "\n".join(f"{label}: 5" for label in labels)
        return Reply(body={"choices": [{"message": {"content": text}}]})

    return Loopback(answer)


def judging(server, kind, **keys):
    return {"kind": kind, "url": f"{server.url}/v1", "model": "j", "rubric": "Truth."} | keys


@pytest.mark.parametrize(("kind", "requests"), [("judge", 2), ("group_judge", 1)])
def test_a_judge_is_sent_each_image_once_and_in_order(play, kind, requests):
    with judge() as server:
        assert rewards(play(judging(server, kind))) == [0.5, 0.5]
    _, *sent = (each.body["messages"] for each in server.requests if each.body)
    assert list(map(sent_reds, sent)) == [[7, 8]] * requests
    text = "".join(part.get("text", "") for part in sent[0][1]["content"])
    assert re.findall(r'"name": "(\w+)"', text) == re.findall(r"Image (\w+):", text) != []
    assert not re.search(f"{IMAGE_MARK}|\N{REPLACEMENT CHARACTER}|sha256", text)


@pytest.mark.parametrize("kind", ["judge", "group_judge"])
def test_a_judge_that_cannot_see_is_found_at_the_start_and_can_do_without(play, kind):
    with judge(sees=False) as server:
        with pytest.raises(InputError, match="set its `max_images = 0`"):
            play(judging(server, kind))
        played = play(judging(server, kind, max_images=0))
    assert rewards(played) == [0.5, 0.5]
    assert "2 images not sent" in played[0].grade.detail


def test_attempts_that_differ_only_in_their_images_are_compared(play, tmp_path):
    (source := tmp_path / "own.py").write_text(
        "from PIL import Image\nshades = iter(range(20, 99))\nclass Own:\n"
        " def prepare(self): return ['Draw.', Image.new('RGB', (6, 4), (1, 0, 0))]\n"
        " def advance(self, turn): return Image.new('RGB', (6, 4), (next(shades), 0, 0)), 0, True"
    )
    with judge() as server:
        play(judging(server, "group_judge"), ["a", "a"], kind="python", factory=f"{source}:Own")
    common, *own = sent_reds(server.requests[-1].body["messages"])
    assert (common, sorted(own)) == (1, [20, 21])


def test_each_attempt_has_the_same_share_of_a_judges_images():
    def within(limit):
        images = JudgeImages.within(limit, [0], [10, 11, 12, 13, 14], [20, 21], [30])
        return images.sent, images.left_out

    assert within(9) == ([0, 10, 11, 12, 13, 14, 20, 21, 30], 0)
    assert within(6) == ([0, 10, 14, 20, 21, 30], 3)
    assert within(3) == ([0], 8)


FUNCTIONS = """
import PIL.Image
def red(picture):
    assert isinstance(picture, PIL.Image.Image)
    return picture.getpixel((0, 0))[0]
def trl(prompts, completions, images, **_):
    system, user = prompts[0]
    assert system == {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    assert user.keys() == {"role", "content"} and user["content"][2] == {"type": "text", "text": "Which red?"}
    assert completions[0] == [{"role": "assistant", "content": "a"}]
    images[0][0].putpixel((0, 0), (0, 0, 0))
    return [red(p[1]["content"][0]["image"]) + red(i[1]) for p, i in zip(prompts, images)]
def text(prompts, completions, images, **_):
    assert prompts == ["Which red?"] * 2
    return [red(first) + red(second) for first, second in images]
def own(messages, task): return red(messages[1]["content"][0]["image"]) + red(task["images"][1])
def group(rollouts, images): return [red(r.messages[1]["content"][0]["image"]) + red(images[1]) for r in rollouts]
def listed(task):
    return sum(each.getpixel((0, 0))[0] for each in task["prompt"][0]["images"])

def blind(completions, **columns): return [columns["images"][0][0].width] * len(completions)
"""


@pytest.fixture
def function(tmp_path):
    (tmp_path / "rewards.py").write_text(FUNCTIONS)
    return lambda name: {"kind": "python", "function": f"{tmp_path}/rewards.py:{name}"}


@pytest.mark.parametrize("name", ["trl", "text", "own", "group"])
def test_a_reward_function_gets_pil_images(play, function, name):
    played = play(function(name), prompt="Which red?" if name == "text" else PROMPT)
    assert rewards(played) == [15, 15], played[0].grade


def test_an_image_that_a_function_does_not_read_is_not_decoded(play, function, monkeypatch):
    monkeypatch.setattr(pil, "pixels", None)
    assert rewards(play(function("blind"))) == [6, 6]


def test_a_function_gets_a_row_whose_messages_list_their_images(play, function):
    prompt = [{"role": "user", "content": "Which red?", "images": ["7.png", "8.png"]}]
    played = play(function("listed"), prompt=prompt, images=False)
    assert rewards(played) == [15, 15], played[0].grade


def test_a_script_and_an_agent_get_data_urls(play, tmp_path):
    (script := tmp_path / "score.py").write_text(
        "import json, sys\ngiven = json.load(sys.stdin)\nurl = given['task']['images'][0]\n"
        "part = given['messages'][1]['content'][0]\n"
        "print(int(part == {'type': 'image_url', 'image_url': {'url': url}} and url[:11] == 'data:image/'))"
    )
    assert rewards(play({"kind": "script", "script": str(script)}, ["a"])) == [1]
    (agent := tmp_path / "agent.py").write_text(
        "import json, os, sys, urllib.request as web\nrow = json.load(sys.stdin)\n"
        "body = json.dumps({'model': 'm', 'messages': row['prompt']}).encode()\n"
        "headers = {'Content-Type': 'application/json'}\n"
        "web.urlopen(web.Request(os.environ['OPENAI_BASE_URL'] + '/chat/completions', body, headers))\n"
        "print('a' if row['images'][1].startswith('data:image/png;base64,') else 'b')"
    )
    keys = {"kind": "agent", "command": [sys.executable, "-S", str(agent)], "images": "images"}
    assert rewards(play({"kind": "exact"}, ["-"], **keys)) == [1]


def test_an_image_is_never_taken_for_the_gold():
    task = Task("", {"label_image": read_image(png(7)), "others": [read_image(png(8))], "x": "4"})
    assert [gold.column for gold in possible_golds([], task)] == ["x"]
