"""Images in the reports, and in what the commands print of saved rollouts."""

import base64
import json
import random
import re
import stat
import sys
from io import BytesIO
from pathlib import Path

import pytest

import orchestrator.api.run
from orchestrator.images.files import read_image
from orchestrator.records import IMAGE_MARK
from orchestrator.reporting.html import samples
from orchestrator.reporting.rollouts import image_label
from orchestrator.tracking.rollout_table import rollout_table
from tests.project import read_lines, rlrun
from tests.reporting.pictures import evaluate_on, picture, seeing_run, seen, train_on
from tests.reporting.synthetic import SyntheticRun

pytestmark = pytest.mark.extras


def page_of(run):
    assert rlrun("report", run.path).exit_code == 0
    return run.folder.page.read_text()


def embedded(page):
    return list(map(base64.b64decode, re.findall(r'src="data:image/\w+;base64,([^"]+)"', page)))


def noise(seed, side=96):
    import PIL.Image

    return read_image(PIL.Image.frombytes("RGB", (side, side), random.Random(seed).randbytes(3 * side * side)))  # fmt: skip


def test_the_report_embeds_each_image_once_and_shows_it_in_its_place(tmp_path):
    run, (red, blue, green) = seeing_run(tmp_path)
    page = page_of(run)
    assert len(embedded(page)) == len(set(embedded(page))) == 3
    labelled = re.sub(r'<img [^>]*alt="([^"]*)"[^>]*>', r"<\1>", page)
    assert f"<pre>Is <{image_label(red)}> like <{image_label(blue)}>?</pre>" in labelled
    assert f"tool</p><pre>It is <{image_label(green)}></pre>" in labelled
    assert f"tool: It is <{image_label(green)}>\nassistant: red" in labelled
    assert f"Is {image_label(red)} like" in (markdown := run.folder.report.read_text())
    assert IMAGE_MARK not in page + markdown
    assert "Image(" not in page + markdown


def test_a_thumbnail_is_small_and_upright_and_has_nothing_else_of_its_file(tmp_path):
    import PIL.Image

    (exif := PIL.Image.Exif()).update({0x0112: 6, 0x010E: "at my home"})
    photo = picture("red", (2000, 1000), "JPEG", exif=exif, comment="at my home")
    assert b"at my home" in photo.source
    (content,) = embedded(page_of(train_on(SyntheticRun(tmp_path), [seen("a", photo)]).end()))
    assert PIL.Image.open(BytesIO(content)).size == (128, 256)
    assert b"at my home" not in content


def test_thumbnails_come_out_of_the_pages_budget(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "TRAINING", samples.PageBudget(rollouts=99, size=60_000, steps=2))
    run, images = SyntheticRun(tmp_path), [noise(n) for n in range(70)]
    train_on(run, [seen("many", *images)])
    for step in range(3):
        train_on(run, *([seen(f"task-{n}", images[10 * step + n + 10])] for n in range(10)))
    page = page_of(run.end())
    assert 30_000 < sum(len(each) * 4 // 3 for each in embedded(page)) <= 60_000
    assert "[10 images left out]" in page
    _, _, last_step = page.partition('data-step="4"')
    assert "no room for it" in page
    assert "<img" in last_step
    assert "no room for it" not in last_step  # it has fewer rollouts instead


def test_a_report_says_why_it_cannot_show_an_image(tmp_path, monkeypatch):
    run, (red, blue, _) = seeing_run(tmp_path)
    run.folder.results.images.path(red).unlink()
    run.folder.results.images.path(blue).write_bytes(b"torn")
    assert len(embedded(page := page_of(run))) == 1
    for each in (red, blue):
        assert f"{image_label(each)}: its file in images/ is missing or damaged" in page
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert not embedded(page := page_of(run))
    assert "install the `vision` extra" in page


def test_the_page_is_no_more_readable_than_its_images(tmp_path):
    run, (red, *_) = seeing_run(tmp_path)
    page_of(run)
    assert run.folder.page.stat().st_mode & stat.S_IROTH
    run.folder.results.images.path(red).chmod(0o600)
    page_of(run)
    assert stat.S_IMODE(run.folder.page.stat().st_mode) == 0o600


@pytest.mark.parametrize("options", [[], ["--group"]])
def test_show_names_each_images_file(tmp_path, options):
    run, (red, blue, green) = seeing_run(tmp_path)
    shown = rlrun("show", run.path, *options).stdout
    assert f"| Is {image_label(red)} like {image_label(blue)}?" in shown
    assert f"{image_label(red)} is {run.folder.results.images.path(red)}\n" in shown
    assert green.sha256[:8] in shown
    assert IMAGE_MARK not in shown


def test_programs_get_content_parts_and_trackers_get_labels(tmp_path):
    run, (red, blue, _) = seeing_run(tmp_path)
    first, second = ({"type": "image", "path": str(run.folder.results.images.path(i))} for i in (red, blue))  # fmt: skip
    text = [{"type": "text", "text": each} for each in ("Is ", " like ", "?")]
    expected = {"role": "user", "content": [text[0], first, text[1], second, text[2]]}
    printed = (rlrun(*each).stdout for each in (["show", run.path, "--json"], ["export-rollouts", run.path]))  # fmt: skip
    rows = [json.loads(each.splitlines()[0]) for each in printed]
    rows.append(next(orchestrator.api.run.read(run.path).rollouts()))
    assert [row["messages"][0] for row in rows] == [expected] * 3
    _, (row, *_) = rollout_table(list(run.folder.results.training_rollouts("rl", 1)), 1, {})
    assert f"Is {image_label(red)} like {image_label(blue)}?" in row


def test_exported_rows_have_their_images_beside_them(tmp_path):
    run, (red, *_) = seeing_run(tmp_path / "run")
    out = tmp_path / "new" / "best.jsonl"
    assert rlrun("export-rollouts", run.path, "-o", out).exit_code == 0
    path = Path(read_lines(out)[0]["messages"][0]["content"][1]["path"])
    assert path.parent == Path("best-images")
    assert (out.parent / path).read_bytes() == red.source
    (taken := tmp_path / "taken.jsonl").touch()
    assert "already exists" in rlrun("export-rollouts", run.path, "-o", taken).output
    assert not (tmp_path / "taken-images").exists()


def test_a_task_that_was_lost_shows_its_image(tmp_path):
    tasks = {f"task-{n}": picture((n, 0, 0)) for n in range(3)}
    run = evaluate_on(SyntheticRun(tmp_path), [seen(*each) for each in tasks.items()]).train()
    page = page_of(evaluate_on(run, [seen(*each, reward=0.0) for each in tasks.items()]).end())
    lost = re.search(r'<section id="lost">.*?</section>', page, re.DOTALL)[0]
    assert len(embedded(lost)) == 3
