"""The `generate` stage and `rlrun generate`, on scripted endpoints and on a tiny model."""

import json
import threading
import tracemalloc
from collections import Counter

import pytest

import orchestrator.api
from orchestrator.records import Task
from tests.configs import faults, plan
from tests.endpoints import bodies, endpoint
from tests.loopback import Reply
from tests.project import Run, read_lines, rlrun, write_lines
from tests.scripted import ScriptedProject

KEY = "sk-0123456789abcdefghij"
EXACT = "environment.graders=[{kind='exact'}]"


def said(content, finish_reason="stop", **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return Reply(body={"choices": [choice]})


class Teacher(ScriptedProject):
    """Has 6 training tasks by default. `say` takes a task's number, how often it has been asked
    before, and the messages after its prompt."""

    def __init__(self, folder):
        super().__init__(folder)
        self.out, self.asked, self._lock = folder / "rows.jsonl", Counter(), threading.Lock()
        self.set_tasks(6)

    def set_tasks(self, count):
        rows = [{"prompt": str(n), "answer": n} for n in range(count + 2)]
        write_lines(self.folder / "train.jsonl", rows[:count])
        write_lines(self.folder / "eval.jsonl", rows[count:])

    def serving(self, say):
        def answer(request):
            prompt, *rest = request.body["messages"]
            with self._lock:
                before = self.asked[number := int(prompt["content"])]
                self.asked[number] += not rest
            reply = say(number, before, rest)
            return said(reply) if isinstance(reply, str) else reply

        return endpoint(answer)

    def settings(self, server):
        remote = f"topology={{engine='openai', url='{server.url}/v1'}}"
        return remote, f"environment.eval='{self.folder}/eval.jsonl'", "evaluation=", EXACT

    def generate(self, say, *arguments, overrides=(), expect=0):
        with self.serving(say) as self.server:
            command = ("generate", "-o", self.out, *arguments)
            return self.run(*self.settings(self.server), *overrides, command=command, expect=expect)


@pytest.fixture
def teacher(tmp_path):
    return Teacher(tmp_path)


def replies(rows):
    return [row["messages"][-1]["content"] for row in rows]


def right_n_times(number, before, _):
    return str(number) if before < number else f"wrong {before}"


def test_the_bare_command_keeps_one_right_reply_and_never_samples_held_out_tasks(teacher):
    run = teacher.generate(right_n_times)
    assert teacher.asked == dict.fromkeys(range(6), 4)
    assert replies(read_lines(teacher.out)) == ["1", "2", "3", "4", "5"]
    assert "warning" not in run.result.stderr
    (record,) = run.summary["generation"]
    assert (record["tasks"], record["samples"], record["kept"]) == (6, 24, 5)
    assert record["dropped"] == {"below_pass": 10, "duplicate": 9}
    assert record["ci95"][0] < record["pass_rate"] == pytest.approx(14 / 24)
    assert "24 samples of 6 tasks, with a pass rate of 0.583" in run.result.stdout
    for report in ("report.md", "report.html"):
        assert "10 short of a pass" in (run.path / report).read_text()
    assert "wrong 3" in rlrun("show", run.path, "--limit", 24).stdout
    lenient = "environment.graders=[{kind='length', min=1}]"
    assert "10 up" in rlrun("regrade", run.path, "--set", lenient).stdout

    pairs = read_lines(run.path / "stages/generate/pairs.jsonl")
    assert [pair["chosen"] for pair in pairs] == [
        [{"role": "assistant", "content": n}] for n in "123"
    ]
    assert all(pair["rejected"][0]["content"].startswith("wrong") for pair in pairs)
    assert pairs[0]["prompt"] == [{"role": "user", "content": "1"}]


def test_tasks_are_filtered_by_pass_rate_and_keep_their_own_columns(teacher):
    train = teacher.folder / "train.jsonl"
    train.write_text(train.read_text().replace("}", ', "version": 1.10}'))
    teacher.generate(right_n_times, "--min-pass-rate", 0.25, "--max-pass-rate", 0.75)
    assert read_lines(teacher.out) == [
        {"prompt": str(n), "answer": n, "version": 1.1, "pass_rate": n / 4, "mean_reward": n / 4, "scored_samples": 4}
        for n in (1, 2, 3)
    ]  # fmt: skip
    assert "1.10" in teacher.out.read_text()


def test_without_graders_every_finished_reply_is_kept(teacher):
    answers = [said("a"), said("b", reasoning_content="Hm"), said("c", "length"), said("<think>d"), said(" ")]  # fmt: skip
    run = teacher.generate(
        lambda _, before, __: answers[before], "-n", 5, overrides=["environment.graders="]
    )
    rows = read_lines(teacher.out)
    assert sorted(replies(rows)) == ["a"] * 6 + ["b"] * 6
    assert sum(row["messages"][-1].get("reasoning_content") == "Hm" for row in rows) == 6
    (record,) = run.summary["generation"]
    assert record["dropped"] == {"cut_off": 6, "unfinished": 6, "empty": 6}
    assert record["pass_rate"] is record["mean_reward"] is None


def test_a_tool_episode_becomes_one_row_and_secrets_are_redacted(teacher, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", KEY)
    teacher.write("tools.py", 'def look(n: int) -> str:\n    """Looks."""\n    return str(n)')

    def say(number, before, rest):
        if rest:
            return str(number)
        arguments = json.dumps({"n": number}) if before else "{broken"
        call = {"id": f"c{before}", "function": {"name": "look", "arguments": arguments}}
        return said(f"With {KEY}", tool_calls=[call])

    tools = f"environment.tools=['{teacher.folder}/tools.py:look']"
    run = teacher.generate(say, "--keep", 4, overrides=[tools])
    row = read_lines(teacher.out)[2]
    assert [each["role"] for each in row["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert row["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"n": 2}
    assert row["tools"][0]["function"]["name"] == "look"
    assert run.summary["generation"][0]["dropped"] == {"duplicate": 12, "malformed_call": 6}
    saved = [teacher.out, *filter(lambda each: each.is_file(), run.path.rglob("*"))]
    assert not any(KEY.encode() in file.read_bytes() for file in saved)


def test_an_outage_is_counted_and_is_no_wrong_answer(teacher):
    def say(number, before, _):
        is_down = number == 0 or (number == 1 and before)
        return said("", "content_filter") if is_down else str(number)

    run = teacher.generate(say, "--rows", "tasks")
    rates = [(row["answer"], row["pass_rate"], row["scored_samples"]) for row in read_lines(teacher.out)]  # fmt: skip
    assert rates == [(1, 1, 1), *((n, 1, 4) for n in range(2, 6))]
    (record,) = run.summary["generation"]
    assert (record["pass_rate"], record["dropped"]["outage"], record["rows"]["pairs"]) == (1, 7, 0)
    assert "7 got no reward" in run.result.stdout
    assert "content filter" in record["outage_cause"]


def test_a_resume_samples_only_what_an_outage_cost(teacher):
    teacher.set_tasks(12)
    is_down = True

    def say(number, *_):
        return said("", "content_filter") if is_down and number >= 4 else str(number)

    with teacher.serving(say) as server:
        settings = *teacher.settings(server), "rollout.concurrency=4"
        run = teacher.run(*settings, command=("generate", "-o", teacher.out), expect=1)
        assert "over rollout.max_error_rate" in run.result.stderr
        assert not teacher.out.exists()
        assert max(teacher.asked) == 9, "it stops after three chunks of two tasks"
        is_down, teacher.asked = False, Counter()
        run.resume("--force", "--set", "rollout.concurrency=64")
    assert teacher.asked == dict.fromkeys(range(4, 12), 4)
    assert replies(read_lines(teacher.out)) == list(map(str, range(12)))


def test_no_qualifying_row_is_an_error_and_choosing_again_samples_nothing(teacher):
    with teacher.serving(lambda *_: "no") as server:
        command = ("generate", "-o", teacher.out)
        run = teacher.run(*teacher.settings(server), command=command, expect=1)
        assert "no reply qualifies. Of 24 samples, 24 short of a pass" in run.result.stderr
        assert not teacher.out.exists()
        run.resume("--force", "--set", "stages.0.min_reward=0")
        assert (len(bodies(server)), replies(read_lines(teacher.out))) == (24, ["no"] * 6)

        other = f"stages.0.output='{teacher.folder}/other.jsonl'"
        run.resume("--force", "--set", "rollout.temperature=0.5", "--set", other)
        assert len(bodies(server)) == 48
    assert list((run.path / "superseded/rollouts/generate/generate").glob("step-*"))


@pytest.mark.parametrize(
    ("say", "advice", "useless"),
    [
        (lambda n, before, _: "no" if before else said(str(n), "length"), "6 would otherwise qualify", "stronger model"),
        (lambda *_: said("no", "length"), "`min_reward` (the highest reward was 0)", "keep_cut_off"),
    ],
)  # fmt: skip
def test_the_error_names_what_is_in_the_way_and_not_the_commonest_flaw(
    teacher, say, advice, useless
):
    error = " ".join(teacher.generate(say, expect=1).result.stderr.split())
    assert advice in error
    assert useless not in error
    assert "--force --set stages.0.KEY=VALUE" in error


def test_a_continuous_reward_keeps_every_tasks_best_and_has_no_pass_rate(teacher):
    teacher.write("value.py", "def score(completion, **_):\n    return float(completion)")
    graders = [
        f"environment.graders=[{{kind='python', function='{teacher.folder}/value.py:score'}}]"
    ]

    def say(number, before, _):
        return str(4 * number + before % 4)

    run = teacher.generate(say, "--max-pass-rate", 0.9, overrides=graders, expect=1)
    assert "the bounds on the pass rate need `min_reward`" in run.result.stderr
    run = teacher.generate(say, overrides=graders)
    assert replies(read_lines(teacher.out)) == ["3", "7", "11", "15", "19", "23"]
    assert run.summary["generation"][0]["pass_rate"] is None
    assert "wrong replies may be kept" in run.result.stderr


def test_a_users_file_is_never_overwritten(teacher):
    train = teacher.folder / "train.jsonl"
    before = train.read_bytes()
    for out in (train, train / "below.jsonl", teacher.folder / "rows.csv"):
        teacher.out = out
        teacher.generate(right_n_times, expect=2)
    teacher.out = teacher.folder / "run-4/summary.json"
    assert "run's own files" in teacher.generate(right_n_times, expect=2).result.stderr
    assert (train.read_bytes(), teacher.asked) == (before, {})

    teacher.out = teacher.folder / "taken.jsonl"

    def take_the_name(number, *_):
        teacher.out.write_text("mine")
        return str(number)

    assert "already exists" in teacher.generate(take_the_name, expect=1).result.stderr
    assert teacher.out.read_text() == "mine"


def test_the_command_takes_a_pipelines_own_stage_and_its_teacher(teacher):
    with teacher.serving(right_n_times) as server:
        remote, *others = teacher.settings(server)
        stages = (
            "stages=[{kind='generate'}, {kind='sft', data='stage:generate'}, "
            f"{{kind='generate', samples=2, tasks=3, model={{base='big'}}, {remote}}}]"
        )
        command = ("generate", "-o", teacher.out, "--stage", "generate-2")
        run = teacher.run(stages, *others, "model.chat_template='{{ 1 }}'", command=command)
    assert {body["model"] for body in bodies(server)} == {"big"}
    assert list(teacher.asked.values()) == [2, 2, 2]
    assert "warning" not in run.result.stderr


def test_the_python_api_generates(teacher):
    with teacher.serving(right_n_times) as server:
        overrides = {
            "topology": {"engine": "openai", "url": f"{server.url}/v1"},
            "environment.eval": str(teacher.folder / "eval.jsonl"),
            "environment.graders": [{"kind": "exact"}],
            "training": None,
        }
        experiment = orchestrator.api.load(teacher.config, overrides)
        run = experiment.generate(teacher.out, teacher.folder / "run", rows="pairs", samples=3)
    assert len(read_lines(teacher.out)) == run.summary["generation"][0]["rows"]["pairs"] == 2


@pytest.mark.soak
def test_memory_does_not_grow_with_the_samples(teacher):
    def peak(tasks):
        teacher.set_tasks(tasks)
        teacher.out = teacher.folder / f"{tasks}.jsonl"
        tracemalloc.start()
        teacher.generate(
            lambda _, before, __: f"{before} {'word ' * 4000}",
            overrides=["environment.graders=", "rollout.concurrency=8"],
        )
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(8)  # it imports what the others need
    # Both files are larger than the buffer in which a checksum is computed.
    assert peak(360) - peak(120) < teacher.out.with_name("360.jsonl").stat().st_size / 10


@pytest.mark.parametrize(
    ("overrides", "key", "message"),
    [
        (["stages.0.min_pass_rate=0.9", "stages.0.max_pass_rate=0.1"], "stages.0.min_pass_rate", "swap"),
        (["environment.graders=", "stages.0.min_reward=1"], "stages.0.min_reward", "needs rewards"),
        (["environment.train=", "environment.eval='{folder}/eval.jsonl'"], "environment.train", "held-out"),
        (["stages.0.output_rows='pairs'"], "stages.0.output_rows", "without `output`"),
        (["stages=[{{kind='generate', samples=1}}, {{kind='dpo', data='stage:generate'}}]"], "stages.0.samples", "2 or more"),
        (["stages=[{{kind='generate', min_gap=1}}, {{kind='sft', data='stage:generate'}}]"], "stages.0.min_gap", "nothing reads"),
        (["environment.graders=[{{kind='length', max=3}}]", "stages.0.max_pass_rate=0.5"], "stages.0.min_reward", "pass rates"),
    ],
)  # fmt: skip
def test_validation_names_what_cannot_work(teacher, overrides, key, message):
    overrides = [each.format(folder=teacher.folder) for each in overrides]
    found = faults(teacher.config, "evaluation=", "stages=[{kind='generate'}]", *overrides)
    assert [each["key"] for each in found if message in each["message"]] == [key], found


# With a model


def test_the_plan_counts_the_samples(project):
    stages = "stages=[{kind='generate', rollout={temperature=0.7}}, {kind='generate', tasks=10, samples=3}]"
    planned = plan(project.config, stages)
    assert [job["name"] for job in planned["jobs"]] == ["preflight", "generate", "generate-2"]
    assert (planned["generated_rollouts"], planned["max_generated_tokens"]) == (798, 4 * 798)
    assert planned["peak_memory_bytes"]
    assert not planned["notices"]
    assert "Generation: 798 rollouts" in rlrun("plan", project.config, "--set", stages).stdout
    sweep = rlrun(
        "sweep", project.config, "--set", stages, "--set", "sweep.seeds=[0, 1]", "--dry-run"
    )
    assert "Generation: 1,596 rollouts" in sweep.output


def trained_and_sampled(run, model):
    """For each row, the tokens that SFT trains on, and those of the sample that it came from."""
    from transformers import AutoTokenizer

    from orchestrator.rollout.chat_templates import Renderer
    from orchestrator.rollout.demonstrations import encode_demonstration

    renderer = Renderer(AutoTokenizer.from_pretrained(model), {}, frozenset())
    samples = run.rollouts("generate")
    for row in read_lines(run.path / "stages/generate/replies.jsonl"):
        own = next(each for each in samples if each["messages"] == row["messages"])
        (sampled,) = own["segments"]
        (trained,) = encode_demonstration(renderer, Task("", row)).segments
        (from_text,) = encode_demonstration(renderer, Task("", {"messages": row["messages"]})).segments  # fmt: skip
        ids = sampled["prompt_token_ids"] + sampled["response_token_ids"]
        yield trained.token_ids, ids, from_text.token_ids


def test_sft_trains_on_the_tokens_that_were_sampled(project):
    run = project.run(
        "rollout.max_new_tokens=64",
        "environment.graders=",
        command=("generate", "-o", project.folder / "rows.jsonl", "--tasks", 8, "-n", 16),
    )
    trained, sampled, from_text = zip(*trained_and_sampled(run, project.model), strict=True)
    assert trained == sampled
    assert from_text != sampled, "no reply has a second spelling, so this shows nothing"


@pytest.mark.extras
@pytest.mark.parametrize(
    ("ids", "trained"),
    [
        ([[6, 7, 1]], "a b </s>"),
        ("[[6, 7, 1]]", "a b </s>"),
        pytest.param([[6, 8, 1]], "ab </s>", id="the text was edited"),
        pytest.param([[6, 7]], "ab </s>", id="no end"),
        pytest.param([[6, 9999, 7, 1]], "ab </s>", id="another tokenizer"),
        pytest.param([[6, 7, 1], [6, 1]], "ab </s>", id="a reply was removed"),
        ([6, 7, 1], None),
    ],
)
def test_sampled_tokens_are_used_only_if_they_are_the_reply(ids, trained):
    from orchestrator.data.prompts import RowError
    from orchestrator.rollout.chat_templates import Renderer
    from orchestrator.rollout.demonstrations import encode_demonstration
    from tests import tiny

    renderer = Renderer(tiny.tokenizer(), {}, frozenset())
    row = Task("", {"prompt": "x", "completion": "ab", "sampled_token_ids": ids})
    if trained is None:
        with pytest.raises(RowError, match="a list of token ids for each reply"):
            encode_demonstration(renderer, row)
        return
    (segment,) = encode_demonstration(renderer, row).segments
    assert [tiny.VOCABULARY[n] for n in segment.response_token_ids] == trained.split()


def test_rounds_of_rejection_sampling_use_new_weights_and_seeds_and_feed_pairs(project):
    generate = "{kind='generate', tasks=8, keep_cut_off=true, min_reward=0}"
    run = project.run(
        f"stages=[{generate}, {{kind='sft', data='stage:generate', batch_size=2}}, {generate}, "
        "{kind='dpo', data='stage:generate-2', batch_size=2, validation_rows=0}]"
    )
    first, second = (
        [each for each in run.rollouts("generate") if each["stage"] == name]
        for name in ("generate", "generate-2")
    )
    assert [{each["weights_version"] for each in own} for own in (first, second)] == [{0}, {2}]
    assert {each["seed"] for each in first}.isdisjoint(each["seed"] for each in second)
    held_out = {each["task_id"] for each in run.rollouts("eval")}
    assert held_out.isdisjoint(each["task_id"] for each in first + second)
    assert [line["stage"] for line in run.metrics] == ["sft", "sft", "dpo", "dpo"]


def test_a_local_teacher_and_an_endpoint_write_rows_for_another_model(project, tmp_path):
    from tests import tiny

    other = tmp_path / "teacher"
    tiny.model("gpt2").save_pretrained(other)
    tiny.tokenizer("<system>" + tiny.TEMPLATE).save_pretrained(other)
    keys = "kind='generate', tasks=4, keep_cut_off=true, min_reward=0"
    with endpoint(lambda _: said("abc")) as server:
        run = project.run(
            "model.lora={rank=2}",
            f"stages=[{{{keys}, model={{base='big'}}, topology={{engine='openai', url='{server.url}/v1'}}}}, "
            "{kind='sft', data='stage:generate', batch_size=2}, "
            f"{{{keys}, model={{base='{other}'}}}}, {{kind='sft', data='stage:generate-2'}}]",
        )
    assert replies(read_lines(run.path / "stages/generate/replies.jsonl")) == ["abc"] * 4
    sample = next(each for each in run.rollouts("generate") if each["stage"] == "generate-2")
    system = tiny.VOCABULARY.index("<system>")
    assert (sample["weights_version"], sample["segments"][0]["prompt_token_ids"][0]) == (0, system)
    assert {each["segments"][0]["prompt_token_ids"][0] for each in run.rollouts("eval")} == {
        tiny.BOS
    }
    assert "already finished" in run.resume().stderr


def test_an_interrupted_stage_ends_with_the_same_rows(project):
    marker = project.folder / "interrupt"
    project.reward(f"""
        import os, signal
        with open({str(project.folder / "graded")!r}, "a") as file:
            file.write(".")
            count = file.tell()
        if count == 20 and os.path.exists({str(marker)!r}):
            os.kill(os.getpid(), signal.SIGINT)
        return random.random()
    """)

    def generate(name, expect):
        command = ("generate", "-o", project.folder / name, "--tasks", 12, "--keep-cut-off")
        return project.run("rollout.concurrency=4", command=command, expect=expect)

    marker.touch()
    stopped = generate("resumed.jsonl", expect=130)
    chunks = {file: file.stat().st_ino for file in stopped.path.glob("rollouts/generate/*/step-*")}
    assert 0 < len(chunks) < 6
    stopped.resume()
    assert {file: file.stat().st_ino for file in chunks} == chunks
    whole = generate("whole.jsonl", expect=0)
    assert Run(stopped.path).summary["generation"] == whole.summary["generation"]
    assert read_lines(project.folder / "resumed.jsonl") == read_lines(
        project.folder / "whole.jsonl"
    )
