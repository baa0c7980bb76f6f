"""`opened` checks every page for console messages, requests to elsewhere and overflow.

How soon a step shows is measured by tests/benchmarks/ui_speed.py."""

import shutil

import pytest

from orchestrator.wording import printable
from tests.browser import DESKTOP, PHONE, chromium, opened
from tests.reporting.pictures import seeing_run
from tests.reporting.synthetic import HOSTILE, hostile_run, improving_run
from tests.ui.folders import add_step, episode, planned_run, reply, serving, sweep

pytestmark = pytest.mark.slow
both_widths = pytest.mark.parametrize("size", [DESKTOP, PHONE])


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def see(page, selector, text):
    """Waits for it, and checks that the page fits its window."""
    page.locator(selector, has_text=text).first.wait_for()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def tab_to(page, selector):
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("each => document.activeElement.matches(each)", selector):
            return
    pytest.fail(f"the Tab key never reaches {selector}")


def enter(page, selector):
    tab_to(page, selector)
    with page.expect_navigation():
        page.keyboard.press("Enter")


@both_widths
def test_a_live_run_updates_without_losing_what_the_reader_did(browser, tmp_path, size):
    run = planned_run(tmp_path / "run").evaluate(8).train(2).evaluate(20)
    with serving(run.path) as address, opened(browser, address, size) as page:
        rates, reward = (page.locator(f'.chart[data-key="{t}"]') for t in ("Rates", "Training reward"))  # fmt: skip
        rates.get_by_text("truncated").click()
        page.locator("#answers").get_by_label("change").select_option("better")
        page.mouse.move(0, 0)
        reward.locator(".plot").focus()
        run.train(reward_mean=0.875).evaluate(30)
        see(page, ".verdict", "+0.550")
        see(page, "#progress", "Step 3 of 20")
        page.keyboard.press("End")
        assert reward.locator(".readout").inner_text() == "step 3\nTraining reward: 0.875"
        page.keyboard.press("ArrowLeft")
        assert reward.locator(".readout").inner_text() == "step 2\nTraining reward: 0.5"
        assert rates.locator(".trace.off").get_attribute("data-label") == "truncated"
        assert page.inner_text("#answers output") == "Showing 4 of 22"
        run.end("killed")
        see(page, "#verdict", "The run was killed after 3 training steps")
        shutil.rmtree(run.path)
        see(page, "#empty", "There are no runs here yet")


@both_widths
def test_a_sweep_and_a_killed_run_by_keyboard(browser, tmp_path, size):
    folder, live = sweep(tmp_path / "sweep", "running")
    killed = add_step(planned_run(tmp_path / "killed"), [episode(), episode(sample=1)])
    add_step(killed, [episode()], [reply("other", 0)]).end("killed")
    with serving(tmp_path) as address, opened(browser, address, size) as page:
        tab_to(page, "[name=q]")
        page.keyboard.type("rate")
        page.locator("tr[data-key=killed]").wait_for(state="detached")
        tab_to(page, "th a[href*='sort=-score']")
        page.keyboard.press("Enter")
        see(page, "[aria-sort=descending]", "Held-out")
        assert [each[-6:] for each in page.locator(".name a").all_inner_texts()] == ["rate=2", "rate=1", "rate=3"]  # fmt: skip
        tab_to(page, "[value$='rate=1']")
        page.keyboard.press("Space")
        see(page, "#curves", "Of the ticked runs")
        assert page.locator(".legend .key").all_inner_texts() == ["rate=1"]

        enter(page, "#sweeps a")
        see(page, "#running", "rate=3")
        live.train(18).evaluate(40).end()
        see(page, "#verdict", "Best: rate=3")

        enter(page, ".bar a")
        see(page, "tr[data-key=killed] .status", "killed")
        enter(page, ".name a[href='/run/killed']")
        see(page, "#verdict", "was killed after 2 training steps")
        enter(page, ".tabs a[href^='/rollouts']")
        tab_to(page, ".rollout > summary")
        page.keyboard.press("Enter")
        for selector, text in ((".thinking", "I should count."), (".call", "wc -l a.py"), (".reason", "It checked first")):  # fmt: skip
            see(page, selector, text)
        enter(page, ".rollout a")
        enter(page, "header a[href^='/task']")
        see(page, ".pager", "Groups 1 to 2 of 2")
    folder.lock.release()


def test_rollouts_stay_on_their_step_or_follow_the_newest(browser, tmp_path):
    run = planned_run(tmp_path / "run").evaluate(8).train(text="\n  first")
    with serving(tmp_path, "token", time_limit_s=0) as address:
        login = {"username": "me", "password": "token", "send": "always"}
        with opened(browser, f"{address}/rollouts/run", http_credentials=login) as page:
            page.locator(".rollout > summary").first.click()
            run.train(text="second")
            see(page, "form", "of 2")
            assert page.locator(".rollout[open] .reply pre").text_content() == "\n  first"
            page.get_by_label("follow the newest").check()
            run.train(text="third")
            see(page, ".excerpt", "third")
            assert page.input_value("[name=step]") == "3"
            page.get_by_text("Pause").click()
            page.get_by_label("earlier steps too").check()
            page.get_by_label("Search", exact=True).fill("first")
            see(page, ".pager", "Groups 1 to 1 of 1")
            page.get_by_label("Search", exact=True).fill("")
            page.get_by_label("Source").select_option("held-out: sums")
            see(page, ".group h3", "task-0")
            assert page.inner_text("#live output") == "Paused"
    run.end()


def test_hostile_text_stays_text_also_when_it_arrives_in_an_update(browser, tmp_path):
    improving_run(tmp_path / "other")
    with serving(tmp_path) as address, opened(browser, address, PHONE, "dark") as page:

        def assert_is_text(selector):
            see(page, selector, "<script>alert(1)")
            assert (page.locator("script").count(), page.locator("img, #injected").count()) == (1, 0)  # fmt: skip

        hostile_run(tmp_path / "<img src=x> #?%é")
        assert_is_text(".outcome")
        page.locator(".name a", has_text="<img src=x>").click()
        assert_is_text(".notice pre")
        page.locator(".tabs a", has_text="Rollouts").click()
        page.get_by_label("Source").select_option("held-out: sums")
        assert_is_text(".group h3")
        page.locator(".group h3 a").first.click()
        page.get_by_text("Open or close all").click()
        assert_is_text(".reply pre")
        assert page.locator(".reply pre").all_text_contents() == [printable(HOSTILE)] * 2


def test_a_thumbnail_leads_to_a_larger_view(browser, tmp_path):
    run, _ = seeing_run(tmp_path / "run")
    width = "i => i.decode().then(() => i.naturalWidth)"
    with serving(run.path) as address, opened(browser, f"{address}/rollouts/", PHONE) as page:
        (thumbnail := page.locator("img").nth(1)).scroll_into_view_if_needed()
        assert thumbnail.evaluate(width) == 256
        with page.expect_navigation():
            thumbnail.click()
        assert page.locator("img").evaluate(width) == 600
