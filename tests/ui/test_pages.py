"""What the pages about whole runs say, also of runs that change, are damaged or go."""

import json
import re
import shutil

import pytest

from orchestrator.bundled import TEMPLATES
from orchestrator.slurm_client import JobState
from orchestrator.store import files, run_folder
from orchestrator.ui.addresses import url
from orchestrator.ui.caching import ParsedLines
from tests.project import ROOT, rlrun
from tests.reporting.synthetic import SyntheticRun, hostile_run, improving_run
from tests.ui.folders import Reader, links, planned_run, sweep, words

PROBLEM = "This cannot be shown"


def rows(page):
    found = re.findall(r'<tr data-key="([^"]*)">(.*?)</tr>', page, re.DOTALL)
    return {name: words(row) for name, row in found}


@pytest.fixture
def runs(tmp_path):
    improving_run(tmp_path / "good")
    SyntheticRun(tmp_path / "old/killed").evaluate(4).train(3, reward_mean=0.9).end("killed")
    SyntheticRun(tmp_path / "failed").train(6, reward_mean=0.1, truncated_rate=1.0).end("failed", "no memory")  # fmt: skip
    live = planned_run(tmp_path / "live", tags={"idea": "shorter"}).evaluate(8).train(2)
    yield live
    live.folder.lock.release()


def test_the_table_gives_true_statuses_verdicts_and_findings(runs, tmp_path):
    table = rows(Reader(tmp_path).html("/"))
    assert "succeeded 10 0.500 0.750 +0.550" in table["good"]
    assert "Better on sums" in table["good"]
    assert "killed 3 0.900 0.100" in table["old/killed"]
    assert "failed 6 0.100 - - Mostly truncated no memory" in table["failed"]
    assert "idea=shorter running 2 / 20" in table["live"]


def test_a_run_that_waits_for_slurm_is_queued(tmp_path, monkeypatch):
    run = SyntheticRun(tmp_path / "run").end("killed")
    run.folder.update_run(slurm={"has_ended": False, "folder": str(run.path), "jobs": [{"id": "7"}]})  # fmt: skip
    state = JobState("queued", "job 7 is queued (Priority)")
    monkeypatch.setattr(run_folder, "query_job_state", lambda *_: state)
    read = Reader(tmp_path)
    assert "queued" in rows(read.html("/"))["run"]
    assert "job 7 is queued (Priority)" in read("/run/run")
    state = JobState("failed", "job 7 reached its time limit")
    assert "job 7 reached its time limit" in read("/run/run")


@pytest.mark.parametrize(
    ("query", "names"),
    [
        ("sort=name", ["failed", "good", "live", "old/killed"]),
        ("sort=-reward&rows=1", ["old/killed"]),
        ("sort=score&q=model", ["old/killed", "live", "good", "failed"]),
        ("q=BETTER+sums", ["good"]),
        ("q=idea%3Dshorter", ["live"]),
        ("status=killed", ["old/killed"]),
        ("status=killed&run=good&sort=name", ["good", "old/killed"]),
    ],
)
def test_the_table_is_sorted_and_filtered(runs, tmp_path, query, names):
    assert list(rows(Reader(tmp_path).html(f"/runs?{query}"))) == names


def test_ticked_runs_are_overlaid_and_compared(tmp_path):
    sweep(tmp_path / "sweep")
    read, names = Reader(tmp_path), ["sweep/trials/rate=1", "sweep/trials/rate=2"]
    page = read.html(url("runs", run=names, sort="name"))
    held_out = re.search(r'data-key="Held-out reward: sums".*?</figure>', page, re.DOTALL)[0]
    traces = re.findall(r"data-label=\"(.*?)\" data-readings='(.*?)'", held_out)
    assert [(name, json.loads(own)[-1][2].split()[0]) for name, own in traces] == [("rate=1", "0.25"), ("rate=2", "0.9")]  # fmt: skip
    assert "training.learning_rate 1.0 2.0" in words(page)
    (comparison,) = (each for each in links(page) if each.startswith("/compare"))
    assert "rate=2 is better than rate=1: +0.650" in read(comparison)
    assert "rate=1" not in re.findall('data-label="(.*?)"', read.html(url("runs", run=names[1])))


def test_a_runs_page_says_all_that_its_report_says(tmp_path):
    run = improving_run(tmp_path / "run")
    shown = Reader(tmp_path)("/run/run")
    assert "/task/run?id=task-0" in links(Reader(tmp_path).html("/run/run"))
    rlrun("report", run.path)
    sections = dict(re.findall(r'<section id="(\w+)">(.*?)</section>', run.folder.page.read_text(), re.DOTALL))  # fmt: skip
    assert {"verdict", "curves", "answers", "provenance"} < sections.keys()
    assert [name for name, own in sections.items() if words(own) not in shown] == ["rollouts"]


def test_no_template_needs_what_the_policy_forbids():
    own = [file for name in ("report", "ui") for file in (TEMPLATES / name).rglob("*.html.j2")]
    inline = [file.name for file in own if re.search(r"\s(style|on[a-z]+)=|<style|<script(?![^>]*src=)", file.read_text())]  # fmt: skip
    assert inline == ["base.html.j2"]  # in the blocks that the ui replaces


def test_a_sweep_is_ranked_while_it_runs(tmp_path):
    folder, live = sweep(tmp_path / "sweep", "running")
    read = Reader(tmp_path)
    assert "sweep running 2 succeeded, 1 running, 1 pending Best: rate=2" in read("/")
    assert "Running now" in read("/sweep/sweep")
    assert "/run/sweep/trials/rate=3" in links(read.html("/sweep/sweep"))
    live.end("killed")
    folder.lock.release()
    assert "sweep killed 2 succeeded, 1 killed, 1 pending" in read("/")
    assert "Running now" not in read("/sweep/sweep")


def test_the_folder_may_be_a_run_or_a_sweep_or_not_there_yet(tmp_path):
    folder, _ = sweep(tmp_path / "sweep")
    for path, said in ((folder.path, "Best: rate=2"), (folder.trial("rate=2").path, "Better on sums")):  # fmt: skip
        pages = Reader(path).crawl(14)
        assert said in words(pages["/"])
        assert [target for target, page in pages.items() if PROBLEM in page] == []
    read = Reader(tmp_path / "runs")
    assert "There are no runs here yet" in read("/")
    improving_run(tmp_path / "runs/first")
    assert "Better on sums" in read("/")


def test_a_folder_of_the_first_format_is_shown():
    pages = Reader(ROOT / "tests/fixtures/format-1").crawl(30)
    assert [target for target, page in pages.items() if PROBLEM in page] == []
    assert "No clear change" in words(pages["/run/run"])
    assert "user 1 x" in words(pages["/rollouts/run?source=train/rl&step=1"])


def test_a_page_is_sent_again_only_once_it_has_changed(runs, tmp_path):
    site = Reader(tmp_path).site
    targets = ["/", "/run/live", "/rollouts/live", "/task/live?id=sum-1", "/run/good"]

    def changed(action):
        etags = {target: site.respond(target).etag for target in targets}
        action()
        return [t for t in targets if site.respond(t, etags[t]).status != 304]

    assert changed(lambda: None) == []
    assert changed(runs.train) == targets[:-1]
    assert changed(runs.folder.lock.release) == targets[:-1]  # a kill changes no file
    assert "was killed after 3 training steps" in site.respond("/run/live").text


def test_a_half_written_line_waits_and_a_resume_rewinds(runs, tmp_path):
    read, metrics = Reader(tmp_path), runs.path / "metrics.jsonl"
    runs.train()
    whole = metrics.read_bytes()
    metrics.write_bytes(whole[:-40])
    assert "Step 2 of 20" in read("/run/live")
    metrics.write_bytes(whole)
    assert "Step 3 of 20" in read("/run/live")
    runs.folder.results.rewind("rl", 1, [])
    assert "Step 1 of 20" in read("/run/live")
    assert "of 1 First" in read("/rollouts/live?step=3")
    runs.steps = 1
    runs.train(3, text="anew", reward_mean=0.25)
    assert "Step 4 of 20 in rl · last reward 0.250" in read("/run/live")
    assert "anew" in read("/rollouts/live?step=3")


def test_lines_that_are_rewritten_in_place_are_read_again(tmp_path):
    file, lines = tmp_path / "metrics.jsonl", ParsedLines()
    for text in ("1\n2\n", "1\n2\n3\n4", "1\n7\n3\n4\n5\n", "", "8\r\n9\r\n"):
        file.write_bytes(text.encode())
        assert lines.of(file) == list(files.read_lines(file))


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("run.json", "{", "run.json is damaged"),
        ("run.json", '{"format": 99}', "a newer rlrun wrote"),
        ("plan.json", "[", "plan.json is damaged"),
        ("metrics.jsonl", '{"stage": "rl"}\n1, 2\n', "metrics.jsonl:2: this line is damaged"),
        ("metrics.jsonl", "[1]\n", "not as rlrun writes it"),
        ("evaluations.jsonl", "{}\n", "not as rlrun writes it"),
    ],
)
def test_a_damaged_run_says_why_and_harms_no_other(tmp_path, file, content, cause):
    improving_run(tmp_path / "good")
    path, read = improving_run(tmp_path / "bad").path / file, Reader(tmp_path)
    sound = path.read_bytes()
    path.write_text(content)
    table = rows(read.html("/"))
    assert ("unreadable" in table["bad"], cause in table["bad"]) == (True, True)
    assert "Better on sums" in table["good"]
    assert cause in read("/run/bad")
    assert "What is sum-10?" in read("/rollouts/bad")
    path.write_bytes(sound)
    assert "Better on sums" in read("/run/bad")


def test_a_run_may_vanish(tmp_path):
    path, read = improving_run(tmp_path / "run").path, Reader(tmp_path)
    assert "Better" in read("/run/run")
    shutil.rmtree(path)
    for page in ("run", "rollouts", "task", "log", "rollout", "rollout.json"):
        assert "there is no run `run`" in read(f"/{page}/run", 404)


@pytest.mark.parametrize("name", ["a b#c?d&e=f%2F..", "<b id=injected>\"'", "é\n\\中", "caf\udce9", "ui.js"])  # fmt: skip
def test_odd_names_and_hostile_text_stay_text(tmp_path, name):
    hostile_run(tmp_path / name)
    pages = Reader(tmp_path).crawl(16)
    assert {re.match(r"/(\w*)", target)[1] for target in pages} >= {"run", "rollouts", "task", "log"}  # fmt: skip
    for page in (page for target, page in pages.items() if ".json" not in target):
        assert PROBLEM not in page
        assert (page.count("<script"), re.findall("<img|<b id|\x1b", page)) == (1, [])


def test_many_runs_are_read_over_several_requests(runs, tmp_path):
    site = Reader(tmp_path, time_limit_s=0).site
    pages = [site.respond("/") for _ in range(9)]
    assert [page.text.count("Reading…") for page in pages[:4]] == [3, 2, 1, 0]
    assert (pages[0].etag, "data-unfinished" in pages[0].text) == (None, True)
    assert words(pages[-1].text) == Reader(tmp_path)("/")


def test_the_log_is_shown_without_secrets(runs, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "sk-live-0123456789abcdef")
    runs.folder.logs.mkdir()
    runs.folder.log.write_text("early\n" + "step\n" * 50_000 + "key sk-live-0123456789abcdef\n")
    shown = Reader(tmp_path)("/log/live")
    assert ("key [MY_API_KEY]" in shown, "early" in shown, "The end of" in shown) == (True, False, True)  # fmt: skip


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ("/runs?sort=size", "`sort` must be name"),
        ("/rollouts/live?step=x", "`step` must be a number"),
        ("/rollouts/live?least=nan", "`least` must be a number"),
        ("/run/%ff", "not valid UTF-8"),
    ],
)
def test_a_wrong_address_is_explained(runs, tmp_path, target, said):
    assert said in Reader(tmp_path)(target, 400)
