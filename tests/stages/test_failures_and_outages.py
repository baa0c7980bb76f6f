"""A reply can't escape its score, and an outage is never scored."""

import json
import random
import re
import threading
from collections import Counter
from statistics import fmean

import pytest

from orchestrator.graders.judge import SAMPLE_REPLY
from orchestrator.openai_api import client
from tests.loopback import Loopback, Reply
from tests.project import rlrun, write_lines
from tests.scripted import ScriptedProject


@pytest.fixture
def scripted(tmp_path):
    return ScriptedProject(tmp_path)


def mean(run):
    return run.summary["evaluations"][-1]["mean_reward"]


def statuses(run):
    return Counter(rollout["grade"]["status"] for rollout in run.rollouts("eval"))


def right_below(count, otherwise):
    return lambda n, _: str(n) if n < count else otherwise


def python_environment(project, source):
    return f"environment={{kind='python', factory='{project.write('own.py', source)}:Own'}}"


RAISING = """
    class Own:
        def __init__(self, task):
            self.task = task
        def prepare(self):
            return self.task["prompt"]
        def advance(self, turn):
            return None, self.parse(turn.answer), True
        def parse(self, text):
            return int(text)
"""


def test_an_environments_exception_is_logged_once_with_its_traceback(scripted):
    run = scripted.evaluate(right_below(17, "many"), python_environment(scripted, RAISING))
    assert statuses(run) == {"ok": 17, "failed": 3}
    for text in (run.result.output, (run.path / "logs/run.log").read_text()):
        assert text.count("in parse\n        return int(text)") == 1


def test_an_exception_at_preflight_has_its_traceback(scripted):
    source = RAISING.replace('self.task["prompt"]', 'self.parse("prompt")')
    run = scripted.evaluate(right_below(0, ""), python_environment(scripted, source), expect=2)
    assert run.result.output.count("in parse\n        return int(text)") == 1


def test_a_model_that_makes_the_reward_raise_is_the_worse_one(scripted):
    scripted.reward("return float(int(completion) == task['answer'])")
    guessing = scripted.evaluate(right_below(70, "-1"), tasks=100)
    evading = scripted.evaluate(right_below(30, "I do not know"), tasks=100)
    assert (mean(guessing), mean(evading)) == (0.7, 0.3)
    assert (statuses(evading), evading.summary["evaluations"][0]["n"]) == (
        {"ok": 30, "failed": 70},
        100,
    )
    assert "invalid literal for int()" in evading.result.output
    assert "-0.400" in rlrun("compare", guessing.path, evading.path).output
    shown = rlrun("show", evading.path, "--worst").output
    assert "failed, so reward 0.000" in shown
    assert "return float(int(completion)" in shown


@pytest.mark.parametrize(
    "failure",
    [
        "return re.search('=', completion).group()",
        "raise ConnectionError('by the reply')",
        "raise TimeoutError",
        "return None",
        "return math.nan",
        "raise SystemExit(0)",
        "time.sleep(60)",
        "while True: pass",
    ],
)
def test_however_a_reward_fails_on_some_replies_they_score_lowest(scripted, failure):
    # The failures come first, before any reply has been scored.
    scripted.reward(
        f"import re\nif completion.startswith('='): return int(completion[1:]) % 2 - 0.25\n{failure}"
    )
    threads = threading.active_count()
    limit = f"environment.graders.0.timeout_s={1 if failure.startswith(('time', 'while')) else 60}"
    run = scripted.evaluate(lambda n, _: "no" if n < 3 else f"={n}", limit, tasks=40)
    grades = {r["messages"][1]["content"]: r["grade"] for r in run.rollouts("eval")}
    assert (statuses(run), grades["no"]["reward"]) == ({"ok": 37, "failed": 3}, -0.25)
    if failure.startswith("while"):
        assert threading.active_count() <= threads + 1


def test_a_model_whose_every_reply_fails_scores_0(scripted):
    scripted.reward("return float(int(completion) == task['answer'])")
    run = scripted.evaluate(lambda *_: "I do not know")
    assert (mean(run), statuses(run)) == (0, {"failed": 20})


def test_a_watched_grader_that_fails_costs_only_its_own_score(scripted):
    scripted.write(
        "rewards.py", "def score(): return 1\ndef watch(completion): return int(completion) > -1"
    )
    graders = ", ".join(
        f"{{kind='python', name='{name}', function='{scripted.folder}/rewards.py:{name}', weight={weight}}}"
        for name, weight in (("score", 1), ("watch", 0))
    )
    run = scripted.evaluate(right_below(5, "no"), f"environment.graders=[{graders}]")
    assert (mean(run), run.summary["evaluations"][0]["components"]) == (
        1,
        {"score": 1, "watch": 0.25},
    )


@pytest.mark.parametrize("short_cut", ["", "if '=' not in completion: return 0\n"])
def test_a_reward_that_fails_on_everything_stops_the_run(scripted, short_cut):
    scripted.reward(f"{short_cut}return float(completion == task['anwser'])")
    run = scripted.evaluate(lambda n, _: f"={n}", expect=1)
    assert "KeyError: 'anwser'" in run.summary["error"]


def test_a_script_that_crashes_on_a_reply_scores_it_0(scripted):
    script = scripted.write(
        "grade.py", "import json, sys\nprint(min(1, int(json.load(sys.stdin)['completion']) + 1))"
    )
    grader = f"environment.graders=[{{kind='script', script='{script}'}}]"
    run = scripted.evaluate(right_below(3, "no"), grader, tasks=4)
    assert (mean(run), statuses(run)) == (0.75, {"ok": 3, "failed": 1})


def judging(answer):
    """`answer` takes the reply that is judged, and gives a score or a `Reply`."""

    def serve(request):
        if not request.body:
            return Reply()
        text = request.body["messages"][-1]["content"]
        reply = json.loads(text.splitlines()[1])["reply"]
        score = 10 if reply == SAMPLE_REPLY else answer(reply)
        if isinstance(score, Reply):
            return score
        label = re.search(r"(SCORE-\w+): N\Z", text)[1]
        return Reply(body={"choices": [{"message": {"content": f"{label}: {score}"}}]})

    return Loopback(serve)


@pytest.fixture
def judged(scripted, monkeypatch):
    monkeypatch.setattr(client, "FIRST_DELAY_S", 0.001)

    def run(answer, say, tasks):
        with judging(answer) as server:
            grader = (
                f"environment.graders=[{{kind='judge', url='{server.url}', model='m', rubric='r'}}]"
            )
            return scripted.evaluate(say, grader, tasks=tasks)

    return run


@pytest.mark.parametrize("fault", [Reply(503), Reply(500), Reply(400), "garbled"], ids=str)
def test_a_judge_that_is_down_for_a_fifth_of_its_calls_has_no_outage_scored(judged, fault):
    rng = random.Random(0)
    run = judged(lambda _: fault if rng.random() < 0.2 else 10, right_below(150, ""), tasks=150)
    assert (mean(run), statuses(run)) == (1, {"ok": 150})


@pytest.mark.parametrize(
    "fault",
    [Reply(400, {"error": {"code": "context_length_exceeded"}}), "garbled"],
    ids=["too long", "derailed"],
)
def test_a_reply_that_the_judge_can_never_score_has_failed(judged, fault):
    run = judged(lambda reply: fault if reply == "no" else 10, right_below(15, "no"), tasks=20)
    assert (mean(run), statuses(run)) == (0.75, {"ok": 15, "failed": 5})


def test_a_service_behind_a_short_cut_in_the_reward_is_still_an_outage(scripted):
    with Loopback(None) as closed:
        pass
    scripted.reward(f"""
        import httpx
        return 1 if completion == str(task["answer"]) else httpx.get("{closed.url}").json()
    """)
    assert statuses(scripted.evaluate(right_below(3, "no"), tasks=4)) == {"ok": 3, "error": 1}


def test_a_cache_does_not_hide_the_outage_of_a_rewards_service(scripted):
    with Loopback(lambda _: Reply(200 if len(service.requests) <= 5 else 500)) as service:
        scripted.write(
            "rewards.py",
            f"""
            import functools, urllib.request

            @functools.cache
            def score(completion):
                return urllib.request.urlopen("{service.url}").status == 200
        """,
        )
        assert statuses(scripted.evaluate(right_below(20, ""))) == {"ok": 5, "error": 15}


def test_an_evaluation_retries_an_outage_and_keeps_every_task(scripted):
    asked = Counter()

    def say(n, _):
        asked[n] += 1
        return Reply(400) if n == 0 or (n < 5 and asked[n] == 1) else str(n)

    scripted.reward("return float(int(completion) == task['answer'])")
    run = scripted.evaluate(say)
    assert (statuses(run), asked[0], asked[1], asked[5]) == ({"ok": 19, "error": 1}, 3, 2, 1)


def test_given_and_saved_replies_fail_as_in_a_run(scripted):
    scripted.reward("return 1")
    run = scripted.evaluate(lambda n, _: f"={n}" if n > 2 else "no", tasks=6)
    scripted.reward("return -int(completion.split('=')[1])")
    rows = write_lines(
        scripted.folder / "rows.jsonl", [{"completion": c} for c in ("no", "=1", "=4")]
    )
    graded = map(json.loads, rlrun("grade", scripted.config, rows).stdout.splitlines())
    assert [(each["reward"], each["status"]) for each in graded] == [
        (-4, "failed"),
        (-1, "ok"),
        (-4, "ok"),
    ]
    shown = rlrun("regrade", run.path, "--config", scripted.config).output
    assert "Mean reward 1.000 -> -4.500" in shown
    assert "3 now fail, and score lowest" in shown


@pytest.mark.parametrize(("slow", "status"), [("n == 0", "failed"), ("True", "error")])
def test_a_saved_reply_fails_at_the_time_limit_unless_all_reach_it(scripted, slow, status):
    scripted.reward("return 1")
    run = scripted.evaluate(lambda n, _: str(n), "rollout.timeout_s=0.5", tasks=40)
    source = f"""
        import asyncio
        async def score(completion):
            n = int(completion)
            await asyncio.sleep(99 if {slow} else 0)
            return -2
    """
    graders = f"[{{kind='python', function='{scripted.write('slow.py', source)}:score'}}]"
    shown = rlrun("regrade", run.path, "--set", f"environment.graders={graders}", "--json").stdout
    grades = [each["new"] for each in map(json.loads, shown.splitlines())]
    late = {(g["status"], g["reward"]) for g in grades if "over rollout.timeout_s" in g["detail"]}
    assert late == {(status, -2 if status == "failed" else None)}


def test_a_reply_that_breaks_a_grader_of_weight_0_gets_its_lowest_score(scripted):
    source = "def cost(completion): return -1 - int(completion)"
    monitor = f"{{kind='python', function='{scripted.write('cost.py', source)}:cost', weight=0}}"
    graders = f"environment.graders=[{{kind='regex', pattern='.'}}, {monitor}]"
    run = scripted.evaluate(right_below(3, "many"), graders, tasks=4)
    grades = [each["grade"] for each in run.rollouts("eval")]
    assert sorted((g["components"]["cost"], g["reward"]) for g in grades) == [(-3, 1), (-3, 1), (-2, 1), (-1, 1)]  # fmt: skip
    # In a comparison, it is also no better than any reply of the other evaluation.
    scores = json.loads((run.path / "evaluations.jsonl").read_text())["grader_scores"]["cost"]
    assert Counter(own[0] for own in scores.values()) == Counter([-1, -2, -3, None])


HARNESS = """
    import httpx

    class Own:
        def __init__(self, task):
            self.task = task

        def run(self, chat_url):
            messages = [{"role": "user", "content": self.task["prompt"]}]
            while True:
                answer = httpx.post(f"{chat_url}/v1/chat/completions", json={"model": "m", "messages": messages}, verify=False)
                reply = answer.raise_for_status().json()["choices"][0]["message"]["content"]
                if reply != "again":
                    return float(int(reply) == self.task["answer"])
                messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "go on"}]
"""


@pytest.mark.parametrize(("reply", "stop_reason"), [("again", "max_turns"), ("no", "error")])
def test_a_harness_that_raises_at_a_limit_or_on_a_reply_scores_0(scripted, reply, stop_reason):
    own = python_environment(scripted, HARNESS), "rollout.max_turns=3"
    run = scripted.evaluate(right_below(4, reply), *own)
    assert (mean(run), statuses(run)) == (0.2, {"ok": 4, "failed": 16})
    failed = [r for r in run.rollouts("eval") if r["grade"]["status"] == "failed"]
    assert {r["stop_reason"] for r in failed} == {stop_reason}
    assert all("in run" in r["grade"]["traceback"] for r in failed)
    assert "/r/" not in json.dumps(failed)


def test_a_harness_that_crashes_once_between_turns_is_played_again(scripted):
    source = HARNESS.replace("import httpx", "import httpx\n    crashed = set()").replace(
        "messages += [",
        """if self.task["answer"] < 4 and self.task["answer"] not in crashed:
                    raise RuntimeError(crashed.add(self.task["answer"]))
                messages += [""",
    )
    own = python_environment(scripted, source), "rollout.max_turns=3"
    run = scripted.evaluate(lambda n, rest: str(n) if rest else "again", *own, tasks=8)
    assert (mean(run), statuses(run)) == (1, {"ok": 8})


GAME = """
    import random, time
    rng = random.Random(0)

    class Own:
        def __init__(self, task):
            self.task, self.turns = task, 0

        def prepare(self):
            return self.task["prompt"]

        def advance(self, turn):
            self.turns += 1
            if self.turns == 1:
                return "again", 0.5, False
            TROUBLE
            return None, int(turn.text) - self.task["answer"], True
"""


@pytest.mark.parametrize("trouble", ["pass", "time.sleep(60 * (turn.text == 'no'))"])
def test_a_reply_that_breaks_or_hangs_its_environment_earns_nothing(scripted, trouble):
    own = python_environment(scripted, GAME.replace("TROUBLE", trouble))
    run = scripted.evaluate(
        right_below(38, "no"), own, "rollout={max_turns=2, timeout_s=1}", tasks=40
    )
    assert (mean(run), statuses(run)) == (0.475, {"ok": 38, "failed": 2})


def test_an_environment_that_fails_by_chance_has_no_outage_scored(scripted):
    own = python_environment(scripted, GAME.replace("TROUBLE", "assert rng.random() > 0.2"))
    run = scripted.evaluate(right_below(200, ""), own, "rollout.max_turns=2", tasks=200)
    assert (mean(run), statuses(run)["failed"]) == (0.5, 0)
    assert statuses(run)["ok"] > 195


def with_sql(project, opening="':memory:'"):
    tools = project.write(
        "tools.py",
        f"""
        import sqlite3, time
        calls = 0

        def sql(query: str):
            global calls
            calls += 1
            if query == "endless":
                time.sleep(60)
            if query == "drop":
                return "Only select is allowed."
            if query == "remote":
                raise ConnectionError("no such host")
            return sqlite3.connect({opening}).execute(query).fetchone()[0]
    """,
    )
    project.reward("return float(completion == str(task['answer']))")
    return f"environment.tools=['{tools}:sql']"


def querying(query):
    return lambda n, rest: rest[-1]["content"] if rest else ("sql", {"query": query(n)})


@pytest.mark.parametrize("limit", ["rollout.timeout_s=2", "rollout.tool_timeout_s=1"])
def test_a_tool_call_that_never_returns_is_stopped_and_the_model_is_told(scripted, limit):
    say = querying(lambda n: f"select {n}" if n < 4 else "endless")
    run = scripted.evaluate(say, with_sql(scripted), limit)
    assert (mean(run), statuses(run)) == (0.2, {"ok": 20})
    told = Counter(rollout["messages"][2]["content"] for rollout in run.rollouts("eval"))
    assert told["Error: the call gave no result within 1 s, and was stopped"] == 16


@pytest.mark.parametrize(("query", "status"), [("selec", "ok"), ("remote", "failed")])
def test_bad_calls_of_a_tool_that_works_score_0(scripted, query, status):
    run = scripted.evaluate(
        querying(lambda n: f"select {n}" if n < 4 else query), with_sql(scripted)
    )
    assert (mean(run), statuses(run)[status] >= 16) == (0.2, True)
    assert "in sql" in rlrun("show", run.path, "--worst").output


@pytest.mark.parametrize(
    ("opening", "tasks", "first"),
    [
        ("'/no/such/db'", 20, "select 0"),
        ("'/no/such/db'", 2, "select 0"),
        ("open(f'/no/such/{calls}')", 20, "select 0"),
        ("'/no/such/db'", 60, "drop"),
    ],
    ids=["one error", "few tasks", "many errors", "one call turned away"],
)
def test_a_tool_that_fails_on_every_call_stops_the_run(scripted, opening, tasks, first):
    say = querying(lambda n: f"select {n}" if n else first)
    run = scripted.evaluate(say, with_sql(scripted, opening), tasks=tasks, expect=1)
    assert re.search(
        "the tool `sql` has failed on.*(unable to open|No such file)", run.summary["error"]
    )


@pytest.mark.parametrize("broken", ["'/no/such/db'", "open(f'/no/such/{calls}')"])
@pytest.mark.parametrize(("is_down", "scored"), [("calls > 8", 8), ("8 < calls <= 16", 20)])
def test_a_tool_that_goes_down_midway_has_no_outage_scored(scripted, broken, is_down, scored):
    tool = with_sql(scripted, f"{broken} if {is_down} else ':memory:'")
    run = scripted.evaluate(querying(lambda n: f"select {n}"), tool, "rollout.concurrency=1")
    assert (mean(run), statuses(run)["ok"]) == (1, scored)


def test_an_episodes_async_methods_run_in_one_task(scripted):
    closed = scripted.folder / "closed"
    own = python_environment(
        scripted,
        f"""
        import anyio, contextvars
        variable = contextvars.ContextVar("variable")

        class Own:
            def __init__(self, task):
                self.task = task

            async def prepare(self):
                self.token = variable.set(1)
                self.group = await anyio.create_task_group().__aenter__()
                self.group.start_soon(anyio.sleep_forever)
                return self.task["prompt"]

            async def grade(self, messages):
                if messages[-1]["content"] == "no":
                    await anyio.sleep_forever()
                return variable.get()

            async def close(self):
                self.group.cancel_scope.cancel()
                await self.group.__aexit__(None, None, None)
                variable.reset(self.token)
                with open({str(closed)!r}, "a") as file:
                    print(self.task["prompt"], file=file)
    """,
    )
    run = scripted.evaluate(right_below(39, "no"), own, "rollout.timeout_s=1", tasks=40)
    assert statuses(run) == {"ok": 39, "failed": 1}
    assert "not cleaned up" not in run.result.output
    assert set(closed.read_text().split()) == set(map(str, range(40)))


@pytest.mark.soak
def test_a_tiny_model_learns_to_avoid_replies_that_make_the_reward_raise(project):
    """Every other reply earns the same, so only the failures can teach anything."""
    project.reward("return {'a': 1, 'b': 1, 'c': 1}[completion]")
    run = project.run(
        "rollout={prompts_per_step=4, group_size=16, max_new_tokens=1}", "training.steps=25"
    )
    rates = [line["failure_rate"] for line in run.metrics]
    assert rates[0] > 0.7
    assert fmean(rates[-3:]) < 0.1
    assert run.summary["improvement"]["before"] < 0.2 < 0.9 < run.summary["improvement"]["after"]


def test_a_run_in_which_every_reply_fails_stops(project):
    project.reward("return int(completion + 'x' * (len(completion) > 1))")
    run = project.run("training.steps=50", expect=1)
    assert "every reply of the first 3 steps has failed" in run.summary["error"]
    assert "invalid literal" in run.summary["error"]
    assert [line["failure_rate"] for line in run.metrics] == [1, 1, 1]


def test_a_resumed_run_knows_that_its_reward_has_worked(project):
    project.reward("return {'a': 1}[completion]")
    sizes = "rollout={prompts_per_step=2, group_size=3, max_new_tokens=1}"
    settings = (
        sizes,
        "seed=5",
        "evaluation={instances=40, temperature=1.0}",
        "training={learning_rate=1e-3, schedule='constant'}",
    )
    whole = project.run(*settings, "training.steps=8")
    rates = [line["failure_rate"] for line in whole.metrics]
    # Three steps in which every reply fails would stop a run that had never scored one.
    before_the_streak = next(n for n in range(1, 6) if rates[n : n + 3] == [1, 1, 1])
    part = project.run(*settings, f"training.steps={before_the_streak}")
    part.resume("--set", "training.steps=8")
    assert [line["failure_rate"] for line in part.metrics] == rates


def test_an_environment_is_not_vouched_for_by_another_stages(project):
    (own := project.folder / "own.py").write_text(
        "class Good:\n    def prepare(self): return 'x'\n    def grade(self, messages): return 1\n"
        "class Bad(Good):\n    def grade(self, messages): raise RuntimeError('offline')\n"
    )
    good, bad = (
        f"environment={{kind='python', factory='{own}:{name}'}}" for name in ("Good", "Bad")
    )
    run = project.run(good, f"stages=[{{kind='rl'}}, {{kind='evaluate', {bad}}}]", expect=1)
    assert "got a reward. The cause: grade: RuntimeError: offline" in run.summary["error"]


@pytest.mark.parametrize(
    "algorithm",
    [
        "{name='grpo'}",
        "{name='dapo', mask_truncated=false, overlong_penalty={buffer_tokens=3, factor=5}}",
        "{name='rloo', kl_coef=50, kl_in='reward'}",
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_whichever_replies_fail_none_lifts_the_mean_or_is_favoured(project, algorithm, seed):
    project.reward(f"""
        rng = random.Random({seed})
        share, shift = rng.uniform(0.1, 0.8), [-9, -0.5, 3][{seed}]
        rng.seed(f"{seed} {{completion}} {{task['prompt']}}")
        return 1 / 0 if rng.random() < share else shift + rng.random()
    """)
    sizes = "rollout={prompts_per_step=4, group_size=4, max_new_tokens=4}", "training.steps=4"
    run = project.run(f"algorithm={algorithm}", f"seed={seed}", *sizes)
    assert sum(line["failures"] for line in run.metrics) > 4
    for line in run.metrics:
        own = [r for r in run.rollouts("train") if r["step"] == line["step"]]
        scores = [r["grade"]["reward"] for r in own if r["grade"]["status"] == "ok"]
        failed = [r for r in own if r["grade"]["status"] != "ok"]
        lowest = [min([0, *scores])] * len(failed)
        assert line["reward_mean"] <= fmean(scores + lowest) + 1e-12
        assert all((r["advantage"] or 0) <= 0 for r in failed)
