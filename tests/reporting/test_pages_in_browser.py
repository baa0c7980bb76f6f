"""`opened` checks every page for console messages, requests and overflow."""

import shutil

import pytest

from orchestrator.wording import printable
from tests.browser import DESKTOP, PHONE, chromium, opened
from tests.project import ROOT, rlrun
from tests.reporting.pictures import seeing_run
from tests.reporting.synthetic import (
    FAILS,
    HOSTILE,
    OUTAGE,
    TRACEBACK,
    SyntheticRun,
    graded_run,
    hostile_run,
    improving_run,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def report(path):
    assert rlrun("report", path).exit_code == 0
    return path / "report.html"


@pytest.mark.parametrize(("size", "scheme", "is_dark"), [(DESKTOP, "light", False), (PHONE, "dark", True)])  # fmt: skip
def test_the_verdict_comes_first_in_either_scheme(browser, tmp_path, size, scheme, is_dark):
    with opened(browser, report(improving_run(tmp_path / "run").path), size, scheme) as page:
        verdict = page.locator(".verdict")
        assert "Better on sums\n\n+0.550 95% interval +0." in verdict.inner_text()
        assert verdict.bounding_box()["y"] + verdict.bounding_box()["height"] < size[1]
        red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
        assert (int(red) < 128) == is_dark
        assert set(page.locator("figcaption b").all_inner_texts()) >= {
            "Held-out reward", "Training reward", "Reward components", "Length", "Entropy", "KL", "Gradient norm", "Logprob gap",
        }  # fmt: skip


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
def test_a_mixed_verdict_names_its_exceptions_and_a_failure_shows_its_traceback(browser, tmp_path, size):  # fmt: skip
    before = {"format": [0] * 40, "correct": [1] * 40}
    after = {"format": [1] * 40, "correct": [FAILS, OUTAGE] + [0] * 38}
    run = graded_run(tmp_path / "run", {"sums": before}, {"sums": after}, weights={"format": 1, "correct": 0.5})  # fmt: skip
    with opened(browser, report(run.path), size) as page:
        assert page.inner_text(".verdict h2") == "Mixed: sums improved, but the grader correct on sums got worse"  # fmt: skip
        assert "1 of them unscored" in page.inner_text(".verdict")
        assert page.locator(".pair .tag").all_inner_texts() == ["worse", "not graded", "mixed", "mixed"]  # fmt: skip
        page.locator(".pair summary").click()
        assert TRACEBACK in page.locator(".pair").first.inner_text()


def test_charts_answer_the_pointer_and_the_legend(browser, tmp_path):
    with opened(browser, report(improving_run(tmp_path / "run").path)) as page:
        chart = page.locator(".chart").first
        chart.locator(".plot").hover(position={"x": 5, "y": 50})
        assert chart.locator(".readout").inner_text() == "step 0\nsums: 0.2 (0.0976 to 0.364)"
        assert chart.locator("polygon").is_visible()
        chart.locator(".key").click()
        assert not chart.locator("polygon").is_visible()


def test_rollouts_and_answers_can_be_filtered(browser, tmp_path):
    run = SyntheticRun(tmp_path / "run").evaluate(8, text="no idea").train(9)
    with opened(browser, report(run.train(errors=1).evaluate(30).end().path)) as page:
        rollouts, answers = page.locator("#rollouts"), page.locator("#answers")

        def count():
            return rollouts.locator("output").inner_text()

        assert count() == "Showing 15 of 120"
        rollouts.get_by_text("Show more").click()
        assert rollouts.locator("details").count() == 30
        rollouts.get_by_label("Search").fill("NO IDEA")
        rollouts.get_by_label("Search").press("Enter")
        assert count() == "Showing 15 of 40"
        rollouts.get_by_label("least reward").fill("1")
        assert count() == "Showing 8 of 8"
        for label in ("Search", "least reward"):
            rollouts.get_by_label(label).fill("")
        rollouts.get_by_label("source").select_option("training: rl")
        rollouts.get_by_label("least step").fill("10")
        rollouts.get_by_label("order").select_option("highest reward")
        assert rollouts.locator("summary b").all_inner_texts() == ["1.000", "1.000", "0.000", "-"]
        rollouts.get_by_label("ending").select_option("error")
        rollouts.locator("summary").click()
        assert "the judge is down" in rollouts.locator("details").inner_text()

        answers.get_by_label("change").select_option("better")
        assert answers.locator("output").inner_text() == "Showing 4 of 22"
        assert answers.locator(".pair").first.locator("pre").all_inner_texts() == ["What is task-8?", "no idea", "4"]  # fmt: skip


@pytest.mark.parametrize("size", [DESKTOP, PHONE])
def test_hostile_text_stays_text(browser, tmp_path, size):
    with opened(browser, report(hostile_run(tmp_path / "run").path), size) as page:
        assert page.title().startswith("</title><script>")
        for place in (".notice pre", ".pair div pre", "details pre >> nth=1"):
            assert page.locator(place).first.text_content() == printable(HOSTILE)
        assert printable(HOSTILE) in page.locator(".finding").text_content()
        chart = page.locator(".chart", has_text="Reward components")
        chart.locator(".plot").hover()
        assert printable(HOSTILE) in chart.locator(".readout").text_content()
        assert (page.locator("script").count(), page.locator("img, #injected").count()) == (1, 0)


def test_live_empty_and_old_runs_open_cleanly(browser, tmp_path):
    live = SyntheticRun(tmp_path / "live").evaluate(8).train()
    empty = SyntheticRun(tmp_path / "empty").end("killed")
    old = shutil.copytree(ROOT / "tests/fixtures/format-1/run", tmp_path / "old")
    for path, words in ((live.path, "still going"), (empty.path, "was killed"), (old, "No clear change")):  # fmt: skip
        with opened(browser, report(path), PHONE) as page:
            assert words in page.locator("#verdict").inner_text()
    live.end()


def test_a_thumbnail_that_is_embedded_once_shows_everywhere(browser, tmp_path):
    with opened(browser, report(seeing_run(tmp_path / "run")[0].path), PHONE) as page:
        page.locator("#rollouts summary").first.click()
        widths = "all => Promise.all(all.map(i => i.decode().then(() => i.naturalWidth)))"
        assert page.locator("details[open] img").evaluate_all(widths) == [64, 256, 8]
