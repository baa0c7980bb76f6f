import html
import re
import sys
from io import BytesIO

import httpx
import pytest

from orchestrator.records import IMAGE_MARK
from orchestrator.store.images import file_name
from tests.reporting.pictures import picture, seeing_run, seen, train_on
from tests.reporting.synthetic import SyntheticRun
from tests.ui.folders import Reader, serving

pytestmark = pytest.mark.extras


def test_every_page_links_to_thumbnails_that_open(tmp_path):
    _, images = seeing_run(tmp_path / "run")
    reader = Reader(tmp_path)
    pages = {target: text for target, text in reader.crawl().items() if ".json" not in target}
    assert not any(IMAGE_MARK in text or "cannot be shown" in text for text in pages.values())
    for kind in ("run", "rollouts", "rollout", "task"):
        page = next(text for target, text in pages.items() if target.startswith(f"/{kind}/"))
        sources = list(dict.fromkeys(re.findall(r'<img [^>]*src="([^"]*)"', page)))
        assert sources == [f"/thumbnail/run?file={file_name(each)}" for each in images]
        assert all(reader.site.respond(html.unescape(each)).content for each in sources)
    assert "Groups 1 to 1" in reader(f"/rollouts/run?q={images[2].sha256[:8]}")


def test_a_tasks_prompts_differ_if_their_images_do(tmp_path):
    run = SyntheticRun(tmp_path)
    for colour in ("red", "blue"):
        train_on(run, [seen("same", picture(colour), "Which colour?")])
    page = Reader(run.end().path).html("/task/?id=same")
    assert "2 different prompts" in page
    assert page.count("<img") == 2


def test_the_server_sends_pixels_and_never_the_file(tmp_path):
    import PIL.Image

    photo = picture("red", (2000, 1000), "JPEG", comment="at my home")
    train_on(SyntheticRun(tmp_path), [seen("a", photo)]).end()
    with serving(tmp_path, "token") as address, httpx.Client(trust_env=False) as client:
        target = f"{address}/thumbnail/?file={file_name(photo)}"
        assert client.get(target).status_code == 401
        for query, size in (("", (256, 128)), ("&size=large", (1600, 800))):
            reply = client.get(target + query, auth=("me", "token"))
            found = PIL.Image.open(BytesIO(reply.content))
            assert (found.size, found.get_format_mimetype()) == (size, reply.headers["content-type"])  # fmt: skip
            assert b"at my home" not in reply.content


def test_only_intact_images_inside_the_folder_are_served(tmp_path, monkeypatch):
    run, (red, blue, green) = seeing_run(tmp_path / "served" / "run")
    other, _ = seeing_run(tmp_path / "outside")
    (link := run.folder.results.images.path(red)).unlink()
    link.symlink_to(other.folder.results.images.path(red))
    run.folder.results.images.path(blue).write_bytes(red.source)
    reader = Reader(tmp_path / "served")
    names = [file_name(red), file_name(blue), "../run.json", f"../../../outside/images/{file_name(red)}", ""]  # fmt: skip
    for target in (*(f"run?file={name}" for name in names), f"../outside?file={file_name(green)}"):
        reader(f"/thumbnail/{target}", 404)
        reader(f"/image/{target}", 404)
    assert "missing or damaged" in reader("/rollouts/run")
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert "install the `vision` extra" in reader("/rollouts/run")
