"""Images in what environments and tools return, for a model that sees and for one that cannot."""

import asyncio
import json
import shutil
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from orchestrator.environments.image_finder import MAX_IMAGES, MediaError
from orchestrator.environments.mcp.content import result_pieces as mcp_pieces
from orchestrator.environments.observations import as_messages, as_prompt, result_pieces
from orchestrator.environments.python.environment import EpisodeFactory, PythonEnvironment
from orchestrator.environments.tools import Toolbox
from orchestrator.errors import InputError
from orchestrator.images.files import read_image
from orchestrator.images.messages import with_pieces
from orchestrator.images.nested import with_pil_images
from orchestrator.play.player import Player
from orchestrator.records import IMAGE_MARK, Task, ToolCall
from orchestrator.rollout.seat import Seat
from orchestrator.runtime.user_calls import FunctionCaller
from orchestrator.stages import evaluate
from tests.endpoints import bodies
from tests.environments import mcp_server
from tests.environments.agents import inline
from tests.pictures import CANNOT_SEE, encoded, picture, png, sent_reds, shown, url
from tests.project import write_lines
from tests.rollout.groups import Scripted, play_groups
from tests.scripted import ScriptedProject

TEXT = {"type": "text", "text": "Look."}
MCP_IMAGE = {"type": "image", "data": encoded(7), "mimeType": "image/png"}
MCP_RESOURCE = {"type": "resource", "resource": {"uri": "x:1", "mimeType": "image/png", "blob": encoded(7)}}  # fmt: skip
SCREEN = picture(7).resize((40, 30))
GRID = np.full((7, 7, 3), 2, np.uint8)
IMAGES = {
    "PIL": picture(7),
    "bytes": png(7),
    "data URL": url(7),
    "array": np.asarray(SCREEN),
    "array with alpha": np.asarray(SCREEN.convert("RGBA")),
    "datasets": {"bytes": png(7), "path": None},
    "OpenAI": {"type": "image_url", "image_url": {"url": url(7), "detail": "low"}},
    "Responses": {"type": "input_image", "image_url": url(7)},
    "Anthropic": {"type": "image", "source": {"type": "base64", "data": encoded(7)}},
    "TRL": {"type": "image", "image": picture(7)},
    "TRL with an array": {"type": "image", "image": np.asarray(picture(7))},
    "LangChain": {"type": "image", "base64": encoded(7), "mime_type": "image/png"},
    "MCP": MCP_IMAGE,
    "MCP resource": MCP_RESOURCE,
}


@dataclass
class State:
    score: int
    screen: object


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    monkeypatch.setattr(evaluate, "RETRY_DELAYS_S", (0,))
    return ScriptedProject(tmp_path)


def seen(value):
    (message,) = as_messages(value)
    return shown(message)


@pytest.mark.parametrize("image", IMAGES.values(), ids=IMAGES)
def test_an_image_keeps_its_place_in_every_form(image):
    assert seen(image) == [7]
    assert seen(["Look.", image, "Well?", {"left": 2}]) == ["Look.", 7, 'Well?\n{"left": 2}']
    assert seen({"role": "user", "content": [TEXT, image, image]}) == ["Look.", 7, 7]
    assert seen({"role": "user", "content": "Look.", "images": [image]}) == [7, "Look."]
    assert seen(ToolCall("look", id="a").result(image)) == [7]
    for state in ({"score": 3, "screen": image}, State(3, image)):
        assert seen(state) == ['{"score": 3, "screen": ', 7, "}"]
    if not isinstance(image, np.ndarray):
        with pytest.raises(MediaError, match="this model cannot read images"):
            result_pieces(image, sees_images=False)


def test_the_objects_of_mcps_own_package_are_read():
    types = pytest.importorskip("mcp.types")
    parts = [types.TextContent(type="text", text="Look."), types.ImageContent(**MCP_IMAGE)]
    assert seen([*parts, types.EmbeddedResource(**MCP_RESOURCE)]) == ["Look.", 7, 7]


def test_a_file_is_read_at_once_since_the_next_turn_overwrites_it(tmp_path):
    (path := tmp_path / "screen.png").write_bytes(png(1))
    (first,), (named,) = as_messages(path), as_prompt({"type": "image", "path": str(path)})
    path.write_bytes(png(2))
    assert (shown(first), shown(named), seen(["Now:", path])) == ([1], [1], ["Now:", 2])


def test_a_text_that_the_model_may_have_chosen_is_never_opened(tmp_path):
    (path := tmp_path / "private.png").write_bytes(png(1))
    assert seen(str(path)) == [str(path)]
    for address in (str(path), path.as_uri(), "http://127.0.0.1/private.png"):
        for part in (
            {"type": "image", "image": address},
            {"type": "image", "url": address},
            {"type": "image_url", "image_url": {"url": address}},
        ):
            for value in ([TEXT, part], {"role": "user", "content": "a", "images": [address]}):
                with pytest.raises(InputError, match="`data:` URL"):
                    as_messages(value)


def test_data_that_only_resembles_an_image_stays_text(tmp_path):
    found = {"type": "image", "url": "http://127.0.0.1/a.png", "title": "A"}
    assert seen([found]) == [json.dumps([found])]
    assert seen(np.zeros((1, 2), np.uint8)) == ["[[0, 0]]"]
    assert seen([f"<image> {IMAGE_MARK}", picture(7)]) == ["<image> \N{REPLACEMENT CHARACTER}", 7]
    listing = [tmp_path / "a.png", encoded(7)]
    assert result_pieces(listing, sees_images=False) == [json.dumps(listing, default=str)]


def test_what_may_be_data_is_json_to_a_model_that_cannot_see(tmp_path):
    address, size = {"type": "image", "url": "a.png"}, {"type": "image", "bytes": 70}
    for value in (np.asarray(SCREEN), tmp_path / "gone.png", encoded(7), address, size):
        text = json.dumps({"a": value.tolist() if hasattr(value, "shape") else value}, default=str)
        assert result_pieces({"a": value}, sees_images=False) == [text]
        for given in ({"a": value}, {"role": "user", "content": {"a": value}}):
            assert as_prompt(given, sees_images=False) == [{"role": "user", "content": text}]


def test_a_grid_of_codes_is_json_even_to_a_model_that_sees():
    assert seen(GRID) == [json.dumps(GRID.tolist())]
    assert (seen(GRID * 100), seen(np.zeros((84, 84, 3), np.uint8))) == ([200], [0])


def test_a_tools_path_is_opened_only_in_an_image_part(tmp_path):
    (path := tmp_path / "private.png").write_bytes(png(1))
    assert result_pieces([path], sees_images=True) == [json.dumps([str(path)])]
    assert shown(with_pieces({}, result_pieces({"type": "image", "path": path}, True))) == [1]


@pytest.mark.parametrize("seats", [{}, {"seats": ["a", "b"]}])
def test_a_text_model_plays_a_game_of_arrays(tmp_path, seats):
    (source := tmp_path / "own.py").write_text(
        "import numpy\nboard = numpy.full((1, 1, 3), 255, 'uint8')\n"
        "class Own:\n turns = 0\n def prepare(self): return board\n"
        " def advance(self, turn):\n  self.turns += 1\n  return board, 0, self.turns > 1"
    )
    settings = {"kind": "python", "factory": f"{source}:Own"} | seats
    (rollouts,) = play_groups(settings, ["a"] * 2, turns=2 - bool(seats), seats=1 + bool(seats))
    told = {m["content"] for each in rollouts for m in each.messages if m["role"] == "user"}
    assert told == {"[[[255, 255, 255]]]"}


@pytest.mark.parametrize("kind", ["audio", "input_audio", "video"])
def test_audio_and_video_are_refused(kind):
    with pytest.raises(MediaError, match=f"a part of type `{kind}`"):
        as_messages([TEXT, {"type": kind, "data": "AAAA"}])


@pytest.mark.parametrize(
    ("result", "error"),
    [(png(7)[:50], "cannot be decoded"), ([png(7)] * (MAX_IMAGES + 1), "the most is 64")],
    ids=["damaged", "too many"],
)
def test_a_tools_bad_image_is_a_failed_call(result, error):
    def look():
        return result

    answering = Toolbox([look]).answer([ToolCall("look")], Task("", {}), FunctionCaller(), 9, True)
    step = asyncio.run(answering)
    assert error in step.observations[0]["content"]
    assert (step.done, step.info["tool_errors"]) == (False, 1)


def test_a_cut_and_a_join_keep_every_image():
    model = Scripted([])
    model.sees_images = True
    seat = Seat("a", model, Player("a", None, None), False, max_observation_tokens=1)
    seat.observe([*as_messages(["ab", png(1), "cdefgh", png(2)]), *as_messages(png(3))], False)
    assert list(map(shown, seat.messages)) == [["ab", 1, "c", 2, "\n\n", 3]]


def test_a_tag_in_a_prompt_stands_for_the_rows_picture():
    for prompt in ("Is <image> red?", [{"role": "user", "content": "Is <image> red?"}]):
        assert shown(as_prompt(prompt, [read_image(png(7))])[0]) == ["Is ", 7, " red?"]
        assert as_prompt(prompt)[0]["content"] == "Is <image> red?"


def test_preflight_warns_of_a_rows_picture_that_is_not_shown(tmp_path, caplog):
    (source := tmp_path / "own.py").write_text(
        "class Own:\n def __init__(self, task): self.task = task\n"
        " def prepare(self): return self.task['prompt']\n def grade(self, _): return 1"
    )
    environment = PythonEnvironment("own", [], [], EpisodeFactory(f"{source}:Own", {}), None)
    for prompt, warnings in (("<image>", 0), ("What?", 1), ("Who?", 1)):
        row = {"prompt": prompt, "image": read_image(png(7))}
        asyncio.run(environment.self_test(Task("a", row)))
        assert caplog.text.count("none of the row's images") == warnings


def test_a_rows_picture_that_is_passed_on_unread_is_the_same_file():
    image = read_image(png(7))
    assert as_messages(with_pil_images(image))[0]["images"] == [image]
    (drawn := with_pil_images(image)).putpixel((0, 0), (9, 0, 0))
    assert seen(drawn) == [9]


GAME = """
    from PIL import Image
    class Game:
        def __init__(self, task): self.task, self.tools = task, [self.look]
        def look(self): return Image.new("RGB", (6, 4), (2, 0, 0))
        def prepare(self): return self.task["prompt"]
        def advance(self, turn):
            screen = b"\\x89PNG\\r\\n\\x1a\\n" if turn.answer == "break" else Image.new("RGB", (6, 4), (3, 0, 0))
            return ["Now:", screen], 0, turn.answer == "stop"
        def grade(self, messages):
            parts = [p for m in messages if isinstance(m["content"], list) for p in m["content"]]
            return sum(p["image"].getpixel((0, 0))[0] for p in parts if p["type"] == "image")
"""


def game(scripted):
    return f"environment={{kind='python', factory='{scripted.write('game.py', GAME)}:Game'}}"


def test_an_episode_shows_its_images_and_a_reply_that_breaks_one_fails(scripted):
    def say(n, rest):
        return "break" if n == 0 else "stop" if rest else ("look", {})

    run = scripted.evaluate(say, game(scripted), "rollout.max_turns=3", tasks=3)
    assert sent_reds(bodies(scripted.server)[-1]["messages"]) == [2, 3]
    grades = sorted((r["grade"]["status"], r["grade"]["reward"]) for r in run.rollouts("eval"))
    assert grades == [("failed", 0), ("ok", 8), ("ok", 8)]


def blind(say):
    return lambda n, rest: CANNOT_SEE if sent_reds(rest) else say(n, rest)


def test_an_image_stops_the_run_of_a_model_that_cannot_see(scripted):
    say = blind(lambda *_: "go")
    run = scripted.evaluate(say, game(scripted), "rollout.max_turns=3", tasks=2, expect=1)
    assert "this model cannot read images" in run.result.output


def test_a_reply_that_makes_a_tool_give_a_text_model_an_image_is_told_so(scripted):
    tools = scripted.write("tools.py", f"def look(n: int):\n    return n or {png(7)!r}")
    say = blind(lambda n, rest: "done" if rest else ("look", {"n": n}))
    run = scripted.evaluate(say, f"environment.tools=['{tools}:look']", tasks=5)
    told = [rollout["messages"][2]["content"] for rollout in run.rollouts("eval")]
    assert ["this model cannot read images" in each for each in told].count(True) == 1


def test_a_tool_that_gives_a_text_model_only_images_stops_the_run(scripted):
    tools = scripted.write("tools.py", f"def look():\n    return {url(7)!r}")
    say = blind(lambda *_: ("look", {}))
    run = scripted.evaluate(say, f"environment.tools=['{tools}:look']", tasks=5, expect=1)
    assert "this model cannot read images" in run.summary["error"]


def test_an_mcp_result_has_its_images_in_order():
    drawing = {"type": "image", "data": "AAAA", "mimeType": "image/svg+xml"}
    result = {"content": [TEXT, MCP_IMAGE, MCP_RESOURCE, drawing]}
    note = "[image (image/svg+xml), which cannot be shown]"
    assert shown(with_pieces({}, mcp_pieces(result, True))) == ["Look.", 7, 7, note]
    repeated = {"content": [MCP_IMAGE], "structuredContent": {"result": encoded(7)}}
    assert shown(with_pieces({}, mcp_pieces(repeated, True))) == [7]


@pytest.mark.parametrize("sees", [True, False])
def test_an_mcp_server_with_images_works_with_either_kind_of_model(scripted, sees):
    pytest.importorskip("mcp")
    shutil.copy(mcp_server.__file__, scripted.folder / "server.py")
    server = {"command": [sys.executable, "-S", "server.py"], "cwd": str(scripted.folder)}
    say = lambda _, rest: "done" if rest else ("echo", {"content": [MCP_IMAGE]})  # noqa: E731
    mcp = f"environment.mcp={inline([server])}"
    run = scripted.evaluate(say if sees else blind(say), mcp, tasks=2)
    assert {rollout["grade"]["status"] for rollout in run.rollouts("eval")} == {"ok"}
    last = bodies(scripted.server)[-1]["messages"]
    assert sent_reds(last) == [7] * sees
    assert ("cannot be shown" in last[2]["content"]) != sees


def test_a_class_gets_its_rows_picture_and_may_leave_placing_it_to_the_row(tmp_path, monkeypatch):
    monkeypatch.setattr(Scripted, "sees_images", True)
    (tmp_path / "a.png").write_bytes(png(7))
    prompt = [{"role": "user", "content": [TEXT, {"type": "image"}]}]
    rows = write_lines(tmp_path / "rows.jsonl", [{"prompt": prompt, "image": "a.png"}])
    (source := tmp_path / "own.py").write_text(
        "class Own:\n def __init__(self, task): self.task = task\n"
        " def prepare(self): return self.task['prompt']\n"
        " def grade(self, _): return self.task['image'].getpixel((0, 0))[0]"
    )
    files = dict.fromkeys(("train", "eval"), str(rows))
    settings = {"kind": "python", "factory": f"{source}:Own", "images": "image"} | files
    ((rollout,),) = play_groups(settings, ["a"])
    assert (shown(rollout.messages[0]), rollout.grade.reward) == (["Look.", 7], 7)
