"""`rlrun show` and `rlrun regrade`."""

import json
import shutil
import subprocess
import sys

import pytest
from rich.cells import cell_len

from orchestrator.store.files import checksums
from tests.project import ROOT, Project, Run, read_lines, rlrun, write_lines
from tests.staged_runs import staged

GRADERS = (
    "[{kind='python', function='%s:score'}, {kind='length', unit='tokens', max=1, weight=0.5}]"
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    """Tasks repeat within a step, and each stage has its own graders and penalty."""
    project = Project(tmp_path_factory.mktemp("trained"), tiny_model)
    rows = [{"prompt": f"{n} {'xy'[n % 2]}", "answer": "xy"[n % 2]} for n in range(100, 106)]
    write_lines(project.folder / "train.jsonl", rows)
    graders = GRADERS % (project.folder / "rewards.py")
    stages = staged(project, "kind='rl', algorithm={overlong_penalty={buffer_tokens=2}}", f"kind='rl', environment={{graders={graders}}}")  # fmt: skip
    return project.run(stages, "rollout.prompts_per_step=4", "evaluation.instances=3")


@pytest.fixture
def old(tmp_path):
    """It has moved since it ran, along with its data and its reward file."""
    return Run(shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old") / "run")


def lines(command, run, *arguments):
    result = rlrun(command, run.path, "--json", *arguments)
    assert result.exit_code == 0, result.output
    return [json.loads(line) for line in result.stdout.splitlines()]


def edit(run, change):
    file = run.path / "rollouts/train/rl/step-000002.jsonl"
    write_lines(file, change(read_lines(file)))


def test_show_starts_with_the_newest_step_and_says_that_there_is_more(trained):
    assert [(r["stage"], r["step"]) for r in lines("show", trained)] == [("rl-2", 2)] * 10
    assert "--all shows more" in rlrun("show", trained.path).stderr
    saved = sorted(trained.rollouts("train"), key=lambda each: each["stage"])
    assert lines("show", trained, "--all") == [each | {"set": None} for each in saved]


def test_show_filters(trained):
    every = lines("show", trained, "--all")
    task, rewards = every[0]["task_id"], sorted(r["grade"]["reward"] for r in every)
    for arguments, holds in [
        (("--stage", "rl", "--step", "2"), lambda r: (r["stage"], r["step"]) == ("rl", 2)),
        (("--step", "0-1"), lambda r: r["step"] == 1),
        (("--task", task), lambda r: r["task_id"] == task),
        (("--min-reward", "0.1", "--max-reward", "0.6"), lambda r: 0.1 <= r["grade"]["reward"] <= 0.6),
        (("--status", "truncated"), lambda r: r["stop_reason"] == "length"),
    ]:  # fmt: skip
        assert lines("show", trained, "--all", *arguments) == list(filter(holds, every)) != []
    assert [r["grade"]["reward"] for r in lines("show", trained, "--worst", "-n", 3)] == rewards[:3]
    assert [r["grade"]["reward"] for r in lines("show", trained, "--best")] == rewards[:-11:-1]
    assert [(r["set"], r["step"]) for r in lines("show", trained, "--eval", "dataset", "--step", 0)] == [("dataset", 0)] * 3  # fmt: skip
    assert lines("show", trained, "--status", "error") == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("show", "--eval", "datset"), "did you mean `dataset`"),
        (("show", "--stage", "sft"), "no stage named `sft` has rollouts"),
        (("show", "--step", "3-1"), "--step takes"),
        (("show", "--best", "--worst"), "not both"),
        (("show", "--all", "--best"), "--all doesn't go"),
        (("regrade", "--step", "99"), "no saved rollout matches"),
        (("regrade", "--set", "training.steps=3"), "has no effect"),
        (("regrade", "--set", "environment.graders=[{kind='exact', answer='gold'}]"), "`gold`"),
    ],
)
def test_mistakes_are_named(old, arguments, words):
    result = rlrun(arguments[0], old.path, *arguments[1:])
    assert (result.exit_code, words in result.stderr) == (2, True), result.output


def test_a_step_that_is_still_being_written_is_not_shown(old):
    metrics = old.path / "metrics.jsonl"
    metrics.write_text(metrics.read_text()[:-10])
    assert {r["step"] for r in lines("show", old)} == {1}


def test_a_models_text_stays_text_behind_the_bar(old, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    forged = "== stage rl, step 9, task forged"
    breaks = [
        "\n",
        "\r",
        "\x0b",
        "\x85",
        "\u2028",
        "\x1b[1G",
        "\x9b1G",
        " " * 56,
        "\t" * 9,
        "字" * 28,
    ]
    text = "[bold red]**hi**[/]\u202e\u2066\ud800\x07" + "".join(b + forged + "\n" for b in breaks)
    forgery = {
        "messages": [{"role": "assistant", "content": text}],
        "grade": {"reward": None, "status": "error", "detail": text, "components": {}},
    }
    edit(old, lambda saved: [saved[0] | forgery])
    printed = rlrun("show", old.path, "--status", "error").stdout.split("\n")

    assert all(line.isprintable() for line in printed)
    assert all(cell_len(line) <= 60 for line in printed if line.startswith("  | "))
    assert [line[:9] for line in printed if line and not line.startswith("  | ")] == ["== stage ", "no reward", "assistant", "grader:"]  # fmt: skip
    assert printed[3] == r"  | [bold red]**hi**[/]\u202e\u2066\ud800\x07"
    assert rlrun("show", old.path, "--json").stdout.replace("\n", "").isprintable()


def test_show_has_each_turns_reward_and_info_and_an_agents_output(old):
    def changed(saved):
        said = [("user", "Example?"), ("assistant", "Given."), ("user", "Go."), ("assistant", "One."), ("user", "More."), ("assistant", "Two.")]  # fmt: skip
        turn = saved[0]["turns"][0]
        turns = [turn | {"reward": 0.5, "info": {"lives": 2}}, turn | {"reward": 0.0}]
        own = {"task_id": "mine", "seat": "A", "seat_rewards": {"A": 1, "B": -1}, "completion": "out", "stderr": "err"}  # fmt: skip
        messages = [{"role": role, "content": text} for role, text in said]
        return [saved[0] | own | {"turns": turns, "messages": messages}]

    edit(old, changed)
    heading, _, *body = rlrun("show", old.path, "--task", "mine").stdout.splitlines()
    assert heading.endswith("task mine, sample 0, seat A")
    assert body[7:21] == [
        *("  | One.", "turn 1: reward 0.500", "info:", '  | {"lives": 2}'),
        *("user:", "  | More.", "assistant:", "  | Two.", "turn 2: reward 0.000"),
        *("the agent's stdout:", "  | out", "the agent's stderr:", "  | err"),
        "by seat: A 1.000, B -1.000",
    ]


def test_a_group_is_shown_side_by_side_under_its_prompt(old, monkeypatch):
    def changed(saved):
        replies = ["left\x1b[1G" + "字" * 40, "right", "below", "other seat"]
        return [
            each
            | {"group": 0, "sample": n, "seat": "AAAB"[n], "grade": each["grade"] | {"reward": 9 + n}}
            | {"messages": [{"role": "user", "content": "Prompt."}, {"role": "assistant", "content": text}]}
            for n, (each, text) in enumerate(zip(saved, replies, strict=True))
        ]  # fmt: skip

    edit(old, changed)
    monkeypatch.setenv("COLUMNS", "80")
    printed = rlrun("show", old.path, "--group").stdout.splitlines()
    assert all(line.isprintable() and cell_len(line) <= 80 for line in printed)
    assert [line[-6:] for line in printed if line.startswith("==")] == ["seat A", "seat B"]
    assert printed.count("  | Prompt.") == 2
    (both,) = (line for line in printed if "left" in line)
    assert cell_len(both.removesuffix("  | right")) == 41
    assert "  | below" in printed

    assert [r["sample"] for r in lines("show", old, "--group", "--min-reward", 12)] == [0, 1, 2, 3]
    assert {r["step"] for r in lines("show", old, "--group", "--best")} == {2}
    assert {r["step"] for r in lines("show", old, "--group", "--worst")} == {1}


def test_show_ends_quietly_when_its_reader_does_and_neither_command_needs_torch(old):
    program = "import sys; sys.modules['torch'] = None; from orchestrator.__main__ import main; main()"  # fmt: skip
    command = [sys.executable, "-c", program]
    assert b"none changed" in subprocess.check_output([*command, "regrade", old.path], cwd=ROOT)
    edit(old, lambda saved: saved * 1000)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "show", old.path, "--all"], cwd=ROOT, **pipes) as process:
        assert process.stdout.readline().startswith(b"== stage rl, step 1")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize("source", [(), ("--eval", "dataset"), ("--eval", "dataset@rl-2")])
def test_unchanged_graders_give_the_same_grades(trained, source):
    results = lines("regrade", trained, *source)
    assert [r["new"] for r in results] == [r["grade"] for r in lines("show", trained, "--all", *source)]  # fmt: skip
    assert not any(r["changed"] for r in results)
    if not source:
        assert {name for r in results for name in r["new"]["components"]} == {"score", "length", "overlong_penalty"}  # fmt: skip


def test_other_graders_are_set_against_the_old_and_the_penalty_stays(trained, tmp_path):
    (tmp_path / "new.py").write_text("def score(task):\n    print('noise')\n    return {'x': 3}[task['answer']]\n")  # fmt: skip
    config = tmp_path / "graders.toml"
    config.write_text("[environment]\nkind='dataset'\ngraders=[{kind='python', function='./new.py:score'}]\n")  # fmt: skip
    arguments, before = ("--config", config, "--stage", "rl", "--step", 1, "-n", 99), checksums(trained.path)  # fmt: skip

    results, saved = lines("regrade", trained, *arguments), lines("show", trained, *arguments[2:])
    expected = [
        3 + r["grade"]["components"].get("overlong_penalty", 0) if r["messages"][0]["content"].endswith("x") else 0
        for r in saved
    ]  # fmt: skip
    assert [r["new"]["reward"] for r in results] == expected
    pairs = [(r["old"]["reward"], new) for r, new in zip(results, expected, strict=True)]
    old, new = (sum(side) / len(pairs) for side in zip(*pairs, strict=True))
    text = rlrun("regrade", trained.path, *arguments).stdout
    assert f"Graded 16 rollouts again: {sum(a != b for a, b in pairs)} changed" in text
    assert f"Mean reward {old:.3f} -> {new:.3f}" in text
    assert f"{expected.count(0)} now fail, and score lowest" in text
    assert (
        "changes:\n  {:.3f} -> {:.3f}".format(*max(pairs, key=lambda p: abs(p[1] - p[0]))) in text
    )
    assert checksums(trained.path) == before


@pytest.mark.parametrize("fate", ["changed", "gone"])
def test_the_rows_are_those_that_the_run_had(old, fate):
    data, before = old.path.parent / "train.jsonl", checksums(old.path)
    write_lines(data, [row | {"prompt": "new"} for row in read_lines(data)])
    if fate == "gone":
        data.unlink()
        (old.path.parent / "rewards.py").unlink()
    result = rlrun("regrade", old.path)
    assert "Graded 8 rollouts again: none changed" in result.stdout
    assert "train.jsonl" in result.stderr
    assert checksums(old.path) == before


def test_changed_rows_without_a_snapshot_are_refused(old):
    (checksum,) = [v for k, v in old.record["data_hashes"].items() if k.endswith("train.jsonl")]
    (old.path / "snapshots" / checksum[:2] / checksum).unlink()
    write_lines(old.path.parent / "train.jsonl", [{"prompt": "new"}])
    result = rlrun("regrade", old.path)
    assert (result.exit_code, "has no snapshot" in result.stderr) == (2, True)


def test_a_rollout_that_no_longer_fits_its_row_is_skipped(old):
    other = [{"role": "user", "content": "other"}, {"role": "assistant", "content": "x"}]
    changes = [{"messages": other}, {"task_id": "train-99"}, {"turns": []}, {"seed": 1}]
    edit(old, lambda saved: [each | change for each, change in zip(saved, changes, strict=True)])
    assert [r["new"] is None for r in lines("regrade", old)] == [False] * 4 + [True] * 4
    text = rlrun("regrade", old.path).stdout
    for reason in ("the same prompt", "no longer in the data", "no reply", "another seed"):
        assert reason in text


@pytest.mark.slow
def test_an_evaluation_alone_is_regraded_in_the_sandbox_with_its_named_sets(project):
    rows = [{"prompt": f"def f(x):\n    y = {n}\n", "entry_point": "f", "test": "assert f(1) == 1"} for n in range(3)]  # fmt: skip
    data = write_lines(project.folder / "code.jsonl", rows)
    sets = f"evaluation.sets=[{{name='code', data='{data}', graders=[{{kind='unit_tests'}}]}}]"
    run = project.run(sets, command=("eval",))
    results = lines("regrade", run)
    assert [r["set"] for r in results] == ["dataset"] * 8 + ["code"] * 3
    assert [r["new"]["reward"] for r in results] == [r["old"]["reward"] for r in results]
    other = "evaluation.sets.0.graders=[{kind='length', unit='tokens', min=1}]"
    assert [r["changed"] for r in lines("regrade", run, "--set", other)] == [False] * 8 + [True] * 3
