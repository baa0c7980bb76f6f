"""Tasks that differ only in their images, through the commands that read a run or go on with it."""

import base64
import json
import shutil
from io import BytesIO

import pytest
import tomli_w

from tests.endpoints import bodies, endpoint
from tests.loopback import Reply
from tests.project import read_lines, rlrun, write_lines
from tests.reporting.pictures import picture

pytestmark = pytest.mark.extras
COLOURS = {"red": (255, 0, 0), "lime": (0, 255, 0), "blue": (0, 0, 255), "white": (255, 255, 255)}


def colours_in(body):
    import PIL.Image

    parts = (p for m in body["messages"] if isinstance(m["content"], list) for p in m["content"])
    urls = (part["image_url"]["url"] for part in parts if part["type"] == "image_url")
    found = (PIL.Image.open(BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls)
    return [name for each in found for name, rgb in COLOURS.items() if each.getpixel((0, 0)) == rgb]


def saying(text):
    return Reply(body={"choices": [{"message": {"content": text}, "finish_reason": "stop"}]})


@pytest.fixture
def model():
    with endpoint(lambda request: saying(" ".join(colours_in(request.body)))) as server:
        yield server


def write_project(folder, colours=tuple(COLOURS), **settings):
    """The rows are the same whichever colours their files have."""
    (data := folder / "data").mkdir(parents=True)
    for number, colour in enumerate(colours):
        (data / f"{number}.png").write_bytes(picture(colour).source)
    rows = [{"id": f"task-{n}", "prompt": "Which colour?", "image": f"{n}.png", "answer": name} for n, name in enumerate(COLOURS)]  # fmt: skip
    write_lines(data / "train.jsonl", rows[:2])
    write_lines(data / "eval.jsonl", rows[2:])
    environment = {"kind": "dataset", "train": "data/train.jsonl", "eval": "data/eval.jsonl", "images": "image", "graders": [{"kind": "exact"}]}  # fmt: skip
    (config := folder / "config.toml").write_text(tomli_w.dumps({"environment": environment} | settings))  # fmt: skip
    return config


def remote(server):
    return {"model": {"base": "served"}, "topology": {"engine": "openai", "url": server.url}}


def succeed(*arguments):
    result = rlrun(*arguments)
    assert result.exit_code == 0, result.output
    return result


def evaluated(folder, model, *colours):
    succeed("eval", write_project(folder, *colours, **remote(model)), "--run-dir", folder / "run")
    return folder / "run"


def test_runs_are_compared_only_on_the_same_images(tmp_path, model):
    first, same = (evaluated(tmp_path / name, model) for name in ("first", "same"))
    swapped = evaluated(tmp_path / "swapped", model, ["red", "lime", "white", "blue"])
    assert "other images" not in succeed("compare", first, same).output
    assert "on other images" in rlrun("compare", first, swapped).output


def test_a_judge_gets_the_images_again(tmp_path, model):
    run = evaluated(tmp_path / "old", model)
    (tmp_path / "old").rename(project := tmp_path / "moved")
    run, rows = project / "run", project / "data" / "eval.jsonl"
    replies = write_lines(rows.with_name("replies.jsonl"), [row | {"completion": "grey"} for row in read_lines(rows)])  # fmt: skip
    rows.write_text("")  # so its snapshot is used, which has no images beside it
    with endpoint(lambda _: saying('{"score": 1}')) as judge:
        graders = f'environment.graders=[{{kind="judge", url="{judge.url}", model="judge", rubric="Is it right?"}}]'  # fmt: skip

        def judged(*arguments):
            judge.requests.clear()
            output = succeed(*arguments, "--set", graders).output
            asked = (body for body in bodies(judge) if "Which colour?" in json.dumps(body))
            return sorted({colour for body in asked for colour in colours_in(body)}), output

        assert judged("regrade", run)[0] == ["blue", "white"]
        assert judged("grade", project / "config.toml", replies)[0] == ["blue", "white"]
        (run / "images" / f"{picture('blue').sha256}.png").unlink()
        seen, output = judged("regrade", run)
        assert seen == ["white"]
        assert "an image is missing" in output


def test_generated_rows_can_be_used_without_their_run(tmp_path, model):
    config = write_project(tmp_path / "project", **remote(model))
    run, out = tmp_path / "project" / "run", tmp_path / "out" / "best.jsonl"
    succeed("generate", config, "--run-dir", run, "-o", out)
    (tasks,) = run.glob("*/generate/tasks.jsonl")
    assert [(tasks.parent / row["image"]).read_bytes() for row in read_lines(tasks)] == [picture(c).source for c in ("red", "lime")]  # fmt: skip
    assert len(list(run.rglob("*.png"))) == 2
    assert not any("base64" in file.read_text() for file in run.rglob("*.jsonl"))
    shutil.rmtree(tmp_path / "project")
    for row, colour in zip(read_lines(out), ["red", "lime"], strict=True):
        (image, text), reply = (message["content"] for message in row["messages"])
        assert (out.parent / image["path"]).read_bytes() == picture(colour).source
        assert (text["text"], reply) == ("Which colour?", colour)


def test_play_says_where_an_image_can_be_opened(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    config, red = write_project(tmp_path), picture("red")
    row = {"prompt": "Which colour?", "image": base64.b64encode(red.source).decode(), "answer": "red"}  # fmt: skip
    write_lines(tmp_path / "data" / "train.jsonl", [row])
    (script := tmp_path / "script.txt").write_text("red\n")
    shown = succeed("play", config, "--script", script, "--split", "train").stdout
    (file,) = tmp_path.glob("rlrun-play-*/*")
    assert f"-- [image 64x48 {red.sha256[:8]}] is {file}\n" in shown
    assert file.read_bytes() == red.source
    saved = tmp_path / "saved.jsonl"
    saved.write_text(succeed("play", config, "--script", script, "--split", "train", "--json").stdout)  # fmt: skip
    assert json.loads(saved.read_text())["messages"][0]["content"][0]["type"] == "image"
    assert "reward 1.000" in succeed("play", config, "--script", saved, "--split", "train").stdout
