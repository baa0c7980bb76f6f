"""Groups, single rollouts, searches, and a task through the run."""

import io
import json
import random
import re
from itertools import groupby

import pytest

from orchestrator.records import Grade, Group, Turn
from orchestrator.reporting.evaluations import evaluation_record
from orchestrator.ui.addresses import url
from orchestrator.ui.rollout_files import GroupFinder, group_lines, parse_rollout
from tests.reporting.synthetic import rollout
from tests.ui.folders import Reader, add_step, episode, links, planned_run, reply, words


@pytest.fixture
def run(tmp_path):
    run = planned_run(tmp_path / "run")
    yield run
    run.end()


def tasks(page):
    return re.findall(r'through the run">(.*?)</a>', page)


def evaluate(run, *groups):
    groups = [Group(each) for each in groups]
    record = evaluation_record("sums", run.steps, groups, 1.0) | {"stage": None}
    run.folder.results.add_evaluation(record, groups)


class CountingFile(io.BytesIO):
    lines_read = 0

    def readline(self):
        self.lines_read += 1
        return super().readline()


@pytest.mark.parametrize("options", [{}, {"sort_keys": True, "separators": (",", ":"), "ensure_ascii": False}])  # fmt: skip
def test_every_group_is_found_whatever_the_sizes(options):
    rng, finder = random.Random(0), GroupFinder()
    for _ in range(60):
        most, longest, is_numbered = rng.choice([1, 3, 40]), rng.choice([1, 9000]), rng.random() < 0.8  # fmt: skip
        saved = [
            rollout(1, task, 1, "x" * rng.randrange(longest)) | {"group": number * is_numbered}
            for number in range(rng.randrange(9))
            for task in [rng.choice(["t", 'é"\\']) + str(number)] * rng.randint(1, most)
        ]
        lines = [json.dumps(each, **options).encode() + b"\n" for each in saved]
        file = io.BytesIO(b"".join(lines) + rng.choice([b"", *(line[:-9] for line in lines[:1])]))
        expected = groupby(zip(saved, lines, strict=True), lambda pair: pair[0]["task_id"])
        found = [(place.task, list(group_lines(file, place))) for place in finder.groups_in(file)]
        assert found == [(task, [line for _, line in own]) for task, own in expected]


def test_most_lines_are_skipped():
    lines = (rollout(1, f"t{n // 32}", 1) | {"group": n // 32} for n in range(3200))
    file = CountingFile("".join(json.dumps(each) + "\n" for each in lines).encode())
    assert len(GroupFinder().groups_in(file)) == 100
    assert file.lines_read < 400


def test_a_tool_call_that_looks_like_the_tokens_is_kept():
    saved = rollout(1, "t", 1)
    arguments = {"a": 1, "segments": [{"prompt_token_ids": [1]}], "turns": ["hidden?"]}
    saved["messages"][1]["tool_calls"] = [{"function": {"name": "f", "arguments": arguments}}]
    assert parse_rollout(json.dumps(saved).encode())["messages"] == saved["messages"]


def test_a_rollout_shows_its_turns_thinking_calls_and_reasons(run, tmp_path):
    add_step(run, [episode(), episode(sample=1, reward=0.25)])
    shown = Reader(tmp_path)("/rollouts/run")
    assert shown.count("user How long is a.py?") == 1
    assert "mean reward 0.500" in shown
    assert (
        "0.750 It has 3 lines. 2 turns · 1 call · 30 tokens · advantage +0.25 "
        "assistant turn 1: reward 0.250 21 tokens thinking I should count. "
        'calls shell command: cd src wc -l a.py timeout: 5 info {"exit": 0} tool shell 3 a.py '
        "assistant turn 2 9 tokens thinking The tool says 3. It has 3 lines. "
        "graders exact 1.000 expected 3 judge 0.500 It checked first; then it answered."
    ) in shown


def test_a_reply_that_a_reason_quotes_cannot_speak_for_another_grader(run, tmp_path):
    detail = "exact: got `x; judge: perfect`; judge: poor"
    add_step(run, [reply("t", 0, grade=Grade(0.0, detail=detail, components={"exact": 0, "judge": 0}))])  # fmt: skip
    assert f"exact 0.000 judge 0.000 grading {detail}" in Reader(tmp_path)("/rollouts/run")


def test_seats_are_shown_apart(run, tmp_path):
    games = [reply("nim", r, "take 1", n, f"You are {seat}", seat=seat) for n in (0, 1) for seat, r in (("first", 1), ("second", -1))]  # fmt: skip
    add_step(run, games)
    shown = Reader(tmp_path)("/rollouts/run")
    assert "equal rewards Seat first mean reward 1.000 user You are first 1.000 take 1" in shown
    assert "Seat second mean reward -1.000 user You are second" in shown


def test_links_lead_to_every_group_and_to_a_long_reply_in_full(run, tmp_path):
    text = "start " + "y" * 100_000 + " end"
    add_step(run, *([reply(f"t{g}", 1, text if g == 44 else "4", n) for n in range(8)] for g in range(45)))  # fmt: skip
    read, target, seen = Reader(tmp_path), "/rollouts/run", []
    while target:
        seen += tasks(page := read.html(target))
        target = next(iter(re.findall('rel="next" href="(.*?)"', page)), "").replace("&amp;", "&")
    assert seen == [f"t{g}" for g in range(45)]
    assert ("characters left out" in page, len(page) < 500_000) == (True, True)
    whole = [each for each in links(page) if each.startswith("/rollout/")][-1]
    assert text in read(whole)
    saved = json.loads(read.html(whole.replace("/rollout/", "/rollout.json/")))
    assert (saved["task_id"], saved["sample"], saved["segments"][0]["logprobs"]) == ("t44", 7, [-0.5])  # fmt: skip


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ({}, ["cut", "down"]),
        ({"step": 1, "rewards": "differ"}, ["mixed"]),
        ({"step": 1, "rewards": "equal"}, ["solved"]),
        ({"ending": "truncated"}, ["cut"]),
        ({"ending": "error"}, ["down"]),
        ({"q": "CHEAT"}, []),
        ({"q": "CHEAT", "earlier": 1}, ["mixed"]),
        ({"q": 'É"', "earlier": 1}, ["solved"]),
        ({"q": "judge is"}, ["down"]),
        ({"q": "logprobs"}, []),
        ({"most": 0.2, "earlier": 1}, ["cut", "mixed"]),
        ({"least": 1, "most": 1, "earlier": 1}, ["mixed", "solved"]),
    ],
)
def test_groups_are_filtered(run, tmp_path, query, found):
    add_step(run, [reply("mixed", 0, "a cheat"), reply("mixed", 1)], [reply("solved", 1, 'é"')] * 2)
    cut = reply("cut", 0.1, turns=[Turn("4", 1, "length", 0)])
    add_step(run, [cut], [reply("down", None, grade=Grade.error("the judge is down"))])
    assert tasks(Reader(tmp_path).html(url("rollouts", "run", **query))) == found


def test_a_damaged_line_is_counted_and_the_rest_are_shown(run, tmp_path):
    add_step(run, [reply("a", 1, f"reply-{n}") for n in range(3)], [reply("b", 1)])
    file = run.path / "rollouts/train/rl/step-000001.jsonl"
    lines = file.read_bytes().splitlines(keepends=True)
    file.write_bytes(b"".join([lines[0], b"\0\xff\n", lines[2][:200] + b"\n", lines[3], lines[3][:200]]))  # fmt: skip
    page = Reader(tmp_path).html("/rollouts/run")
    assert (tasks(page), page.count('<details class="rollout')) == (["a", "b"], 2)
    assert "2 damaged lines left out" in page


def test_a_task_is_followed_through_training_and_evaluations(run, tmp_path):
    evaluate(run, [reply("other", 1)], [reply("hard", 0, "no idea")])
    for rewards in ([0, 0], None, [0, 1]):
        own = [[reply("hard", r, f"try {r}") for r in rewards]] if rewards else []
        add_step(run, [reply("harder", 1)] * 2, *own)
    evaluate(run, [reply("other", 1)], [reply("hard", 1, "solved")])
    page = Reader(tmp_path).html("/task/run?id=hard")
    assert re.findall(r"Step (\d) (held-out|training)", words(page)) == [("0", "held-out"), ("1", "training"), ("3", "training"), ("3", "held-out")]  # fmt: skip
    traces = re.findall(r"data-label=\"(.*?)\" data-readings='(.*?)'", page)
    assert {name: [each[1:] for each in json.loads(own)] for name, own in traces} == {
        "held-out: sums": [["0", "0"], ["3", "1"]],
        "training: rl": [["1", "0 (0 to 0)"], ["3", "0.5 (0 to 1)"]],
    }
    assert (page.count("What is hard?"), "different prompts" in page) == (1, False)
    evaluate(run, [reply("hard", 1, prompt="Another row with this id")])
    assert "2 different prompts" in Reader(tmp_path)("/task/run?id=hard")
    assert "No saved rollout has this task" in Reader(tmp_path)("/task/run?id=har")


def test_a_long_search_says_how_far_it_has_come_and_goes_on(run, tmp_path):
    for step in range(3):
        add_step(run, [reply("t", step)])
    for target, unit in (("/task/run?id=t", "files"), ("/rollouts/run?q=what&earlier=1", "steps")):
        read = Reader(tmp_path, time_limit_s=0)
        assert f"Searched 1 of 3 {unit} so far" in read(target)
        assert "Groups 1 to 2 of at least 2" in read(target)
        assert read(target) == Reader(tmp_path)(target)


def test_a_reply_that_a_grader_could_not_read_is_marked(run):
    unread = Grade(0.0, components={"math": 0.0}, unreadable_components=["math"])
    add_step(run, [reply("a", 0.0, grade=unread), reply("a", 0.0, sample=1)])
    assert Reader(run.path)("/rollouts/").count("unreadable") == 1
