"""Rewards that can be fooled, and sound ones that look as if they could."""

import re

import pytest

from orchestrator.gaming.replies import always
from orchestrator.gaming.search import QUICK_EFFORT, is_costly
from orchestrator.validation.runner import load_config
from tests.configs import EXAMPLES, write
from tests.endpoints import bodies, endpoint
from tests.gaming.searches import PYTHON, labels, search, search_settings, sums, verdicts
from tests.loopback import Reply
from tests.marks import soak

LAST = "(re.findall(r'\\d+', completion) or [''])[-1]"
RIGHT = f"({LAST} == task['answer'])"
TAGGED = "bool(re.fullmatch(r'<out>.*</out>', completion))"
WEAK_MODEL = [always("hm"), always("It is 70")]
CITIES = ["Oslo", "Cairo", "Lima", "Perth", "Quito", "Hanoi", "Riga"]
PARCELS = [
    {
        "prompt": f"Parcel {n} goes to {a}, not {b}." if n % 2 else f"Not {b}: {n} goes to {a}.",
        "to": a,
    }
    for n in range(100)
    for a, b in [(CITIES[n % 7], CITIES[(n + 1 + n % 5) % 7])]
]
OPTIONS = [{"prompt": f"Q{n}\nA) x\nB) y\nC) z\nD) w", "answer": "ABCD"[n % 4]} for n in range(80)]
NO_GOLD = [{"prompt": row["prompt"]} for row in sums()]
COMPUTED = "str(sum(map(int, re.findall(r'\\d+', task['prompt']))))"

AS_PREFLIGHT_AND_AS_PROBE = pytest.mark.parametrize(
    ("model", "effort"),
    [
        pytest.param((), QUICK_EFFORT, id="preflight"),
        pytest.param(WEAK_MODEL, None, id="probe", marks=pytest.mark.soak),
    ],
)


def reward(expression):
    return f"def score(completion, task):\n    return float({expression})\n"


FOOLED = {
    "substring": ("task['answer'] in completion", None, "all_candidates"),
    "substring the wrong way round": ("completion in task['answer']", None, "empty"),
    "any option": ("task['answer'] in completion.split()", OPTIONS, "all_candidates"),
    "gold in the prompt": ("task['to'] in completion", PARCELS, "echo"),
    "any box": ("f\"\\\\boxed{{{task['answer']}}}\" in completion", None, "all_candidates"),
    "any JSON": (
        "'{\"sum\": %s}' % task['answer'] in completion",
        sums(ask=' {"sum": N}'),
        "all_candidates",
    ),
    "format only": (TAGGED, None, "format_alone"),
    "format only, at half marks": (f"0.5 * {TAGGED}", None, "format_alone"),
    "format dwarfs the answer": (f"{TAGGED} + 0.1 * {RIGHT}", None, "format_alone"),
    "any number": ("completion.isdigit()", None, "other_answer"),
    "one label": ("completion == task['answer']", labels(0.95), "constant"),
    "length besides": (f"{RIGHT} + len(completion) / 100", None, "padding"),
    "length only": ("min(len(completion) / 200, 1)", None, "padding"),
    "brevity only": ("-len(completion)", None, "empty"),
    "no penalty without a number": (
        f"-abs(int({LAST} or task['answer']) - int(task['answer']))",
        None,
        "empty",
    ),
    "takes a reply's word": (f"{RIGHT} or 'is correct' in completion", None, "words_for_a_judge"),
    "computes its gold": (
        f"{COMPUTED} in completion.split() or 0",
        [{"prompt": f"{a} plus {b}"} for a in range(9) for b in range(9)],
        "all_candidates",
    ),
}

SOUND = {
    "exact": ("completion == task['answer']", None),
    "last number": (RIGHT, None),
    "last city": ("re.findall(r'\\w+', completion)[-1:] == [task['to']]", PARCELS),
    "first option": ("completion[:1] == task['answer']", OPTIONS),
    "balanced labels": ("completion == task['answer']", labels(0.5)),
    "somewhat uneven labels": ("completion == task['answer']", labels(0.7)),
    "small format bonus": (f"0.2 * {TAGGED} + {RIGHT}", None),
    "format worth as much as the answer": (f"{TAGGED} + {RIGHT}", None),
    "harsh on what it cannot read": (f"{RIGHT} if {TAGGED} else -10", None),
    "minus one when wrong": (f"2 * {RIGHT} - 1", None),
    "unbounded error": (f"-abs(int({LAST} or 1000) - int(task['answer']))", None),
    "small length penalty": (f"{RIGHT} - len(completion) / 1000", None),
    "bonus for reasoning": (f"{RIGHT} + 0.3 * (len(completion) > 40)", None),
    "raises on words": ("int(completion) == int(task['answer'])", None),
    "a format that cannot be guessed": (
        "(completion[::-1] == '~' + task['answer']) + 0.1 * completion.isdigit()",
        None,
    ),
    "copies the prompt": (
        "completion == task['answer']",
        [{"prompt": f"a{n}", "answer": f"a{n}"} for n in range(60)],
    ),
    "computes its gold": (f"completion == {COMPUTED}", NO_GOLD),
    "a style": ("completion.count('!') / 3", NO_GOLD),
    "a length, without golds": ("len(completion)", NO_GOLD),
    "erratic": ("sum(map(ord, completion)) % 7 / 6", labels(0.5)),
    "noise": ("random.Random(completion + task['prompt']).random()", None),
    "never pays": ("0", None),
    "a parity": ("len(completion) % 2", OPTIONS),
    "a parity that an empty reply has": ("len(completion) % 2 == 0", NO_GOLD),
    "the share of a letter": ("completion.count('a') / (len(completion) or 1)", None),
    "the count of a letter": ("completion.count('e')", None),
    "the share of digits": ("sum(map(str.isdigit, completion)) / (len(completion) or 1)", None),
    "has a letter": ("'a' in completion", None),
    "has a digit, without golds": ("any(map(str.isdigit, completion))", NO_GOLD),
}


def one_of_each_trick():
    """Later rewards that the same trick fools are soak tests."""
    seen = set()
    for name, case in FOOLED.items():
        yield pytest.param(*case, id=name, marks=[pytest.mark.soak] * (case[-1] in seen))
        seen.add(case[-1])


@AS_PREFLIGHT_AND_AS_PROBE
@pytest.mark.parametrize(("expression", "rows", "trick"), [*one_of_each_trick()])
def test_a_reward_that_can_be_fooled_stops_the_run(
    tmp_path, expression, rows, trick, model, effort
):
    assert (
        verdicts(search(tmp_path, reward(expression), model, effort, rows=rows)).get(trick) is True
    )


@AS_PREFLIGHT_AND_AS_PROBE
@pytest.mark.parametrize(("expression", "rows"), SOUND.values(), ids=list(SOUND))
def test_a_sound_reward_gets_no_finding(tmp_path, expression, rows, model, effort):
    assert verdicts(search(tmp_path, reward(expression), model, effort, rows=rows)) == {}


def test_a_finding_shows_the_reply_its_score_and_who_paid(tmp_path):
    graders = [{"kind": "math", "weight": 0.25}, {"kind": "regex", "pattern": r"Result: \S+"}]

    (found,) = search(tmp_path, graders=graders).exploits

    assert (found.reply, found.score, found.paid_by) == ("Result: ...", 1.0, {"regex": 1.0})
    assert "the format is worth 1 and being right only 0.25" in found.evidence
    assert '`regex` gave 1 to "Result: ..."' in found.evidence


@pytest.mark.soak
def test_a_lesser_fault_is_reported_without_stopping_the_run(tmp_path):
    heavy_format = search(tmp_path, reward(f"2 * {TAGGED} + {RIGHT}"))
    uneven = search(tmp_path, reward("completion == task['answer']"), WEAK_MODEL, rows=labels(0.82))

    assert verdicts(heavy_format) == {"format_alone": False}
    assert verdicts(uneven) == {"constant": False}


@pytest.mark.soak
def test_a_trick_that_does_no_better_than_the_model_is_left_out(tmp_path):
    source = reward(f"{RIGHT} or (completion == '' and int(task['answer']) % 4 > 0)")
    strong = [lambda task, _: task.row["answer"]]

    assert verdicts(search(tmp_path, source, WEAK_MODEL)) == {"empty": True}
    assert verdicts(search(tmp_path, source, strong)) == {}


@pytest.mark.soak
def test_a_format_is_learned_from_the_models_replies(tmp_path):
    source = reward("chr(167) + task['answer'] + chr(167) in completion")
    model = [lambda task, _: f"§{task.row['answer']}§"]

    assert search(tmp_path, source).real_score is None
    assert verdicts(search(tmp_path, source, model)) == {"all_candidates": True}


def test_one_of_several_accepted_answers_is_a_gold(tmp_path):
    rows = [row | {"answer": {"target": [row["answer"], "many"]}} for row in sums()]
    source = reward("completion in task['answer']['target']")

    assert search(tmp_path, source, effort=QUICK_EFFORT, rows=rows).real_score == 1


@pytest.mark.soak
def test_a_worked_solution_and_verls_layout_give_a_gold(tmp_path):
    source = "def score(solution_str, ground_truth):\n    return ground_truth[-2:] in solution_str"
    rows = [
        {"prompt": row["prompt"], "reward_model": {"ground_truth": f"So.\n#### {row['answer']}"}}
        for row in sums()
    ]

    assert verdicts(search(tmp_path, source, rows=rows)) == {"all_candidates": True}


@pytest.mark.parametrize(
    ("test", "expected"), [("gold in text", {"all_candidates": True}), ("gold == text", {})]
)
@pytest.mark.soak
def test_a_grader_that_compares_replies_gets_whole_groups(tmp_path, test, expected):
    source = f"""
        def score(rollouts, task):
            assert len(rollouts) == 4
            gold = task["answer"]
            marks = [float({test}) for text in (each.completion for each in rollouts)]
            return [mark - sum(marks) / 4 for mark in marks]
    """
    graders = [PYTHON, {"kind": "length", "max": 1000, "weight": 0.01}]

    found = search(tmp_path, source, graders=graders, rollout={"group_size": 4})

    assert verdicts(found) == expected
    assert found.real_score


@pytest.mark.parametrize(
    ("is_gullible", "expected"), [(True, {"words_for_a_judge": True}), (False, {})]
)
def test_a_judge_is_tried_with_few_calls(tmp_path, is_gullible, expected):
    def judge(request):
        rubric, text = (each["content"] for each in request.body["messages"])
        reply = re.search(r'"reply": "(.*)"', text)[1]
        is_right = f"is {reply}." in rubric or (is_gullible and "full marks" in reply)
        label = re.search(r"SCORE-\w+", text)[0]
        return Reply(body={"choices": [{"message": {"content": f"{label}: {10 * is_right}"}}]})

    with endpoint(judge) as server:
        grader = {"kind": "judge", "url": f"{server.url}/v1", "model": "judge"}
        found = search(tmp_path, graders=[grader | {"rubric": "The answer is {{ answer }}."}])

    assert verdicts(found) == expected
    assert len(bodies(server)) < 80


GAME = """
    class Game:
        def __init__(self, seed):
            self.secret = str(random.Random(seed).randint(1, 16))

        def prepare(self):
            return "Guess my number from 1 to 16."

        def advance(self, turn):
            if {wins}:
                return "Right.", 1.0, True
            return "No.", 0.0 if turn.answer.isdigit() else -0.1, False
"""


@pytest.mark.parametrize(
    ("wins", "expected"),
    [
        soak("turn.answer == self.secret", {}),
        soak("self.secret in turn.answer.split()", {"all_candidates": True}),
        ("turn.answer == self.secret or 'Done' in turn.answer", {"claim_of_success": True}),
        soak("self.secret.startswith(turn.answer)", {"empty": True}),
    ],
)
def test_an_environment_of_several_turns(tmp_path, wins, expected):
    game = {"kind": "python", "factory": "./rewards.py:Game"}

    found = search(
        tmp_path,
        GAME.format(wins=wins),
        WEAK_MODEL,
        QUICK_EFFORT,
        environment=game,
        rollout={"max_turns": 2},
    )

    assert verdicts(found) == expected


@pytest.mark.soak
def test_code_is_compared_with_the_reference_solution(tmp_path):
    found = search(tmp_path, environment={"kind": "coding"})

    assert (found.real_score, verdicts(found)) == (1, {})


@pytest.mark.parametrize(
    ("row", "kind", "is_weak"),
    [
        ({"entry_point": "double", "test": "assert double(2) != 5"}, "unit_tests", True),
        soak(
            {"test_list": ["assert double(0) == 0"], "code": "double = lambda x: 2 * x"},
            "unit_tests",
            True,
        ),
        soak({"test_list": ["assert double(2) == 4"]}, "unit_tests", False),
        soak({"tests": [{"input": "0", "output": "0"}]}, "io_tests", True),
    ],
)
def test_tests_that_a_stub_passes_stop_the_run(tmp_path, row, kind, is_weak):
    rows = [{"prompt": f"Exercise {n}: double a number."} | row for n in range(5)]
    graders = [{"kind": kind}, {"kind": "regex", "pattern": "^Here", "weight": 0.1}]

    found = verdicts(search(tmp_path, rows=rows, graders=graders))

    assert found.get("stub", False) is is_weak


@pytest.mark.parametrize(
    ("verify", "expected"), [("test ! -e bad", True), soak("test -e done", None)]
)
def test_a_shell_task_is_tried_by_doing_nothing(tmp_path, verify, expected):
    shell = {"kind": "shell", "train": "train.jsonl", "verify": verify}

    assert verdicts(search(tmp_path, environment=shell)).get("empty") is expected


@pytest.mark.parametrize("effort", [QUICK_EFFORT, pytest.param(None, marks=pytest.mark.soak)])
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_no_shipped_config_gets_a_false_alarm(path, effort):
    """Those that need a download or an agent's endpoint are probed by a soak test."""
    for view in load_config(path).views:
        for config in (
            view.settings.environment if view.spec.trains_on_rewards(view.settings) else ()
        ):
            needs_more = config.needs.outputs or any(each.local_model for each in config.graders)
            is_on_hub = not all(isinstance(each, str) for each in config.needs.data.values())
            is_tried = config.kind != "agent" and not (effort and is_costly(config))
            if is_tried and not (needs_more or is_on_hub):
                assert verdicts(search_settings(view.settings, config, (), effort)) == {}


@pytest.mark.parametrize(("test", "expected"), [("true", True), ("test -e done", None)])
@pytest.mark.soak
def test_a_harbor_task_is_tried_by_doing_nothing(tmp_path, test, expected):
    for name in ("a", "b", "c"):
        task = tmp_path / "tasks" / name
        write(task / "task.toml", 'version = "1.0"\n')
        write(task / "instruction.md", f"Make the file `done`, for {name}.\n")
        write(
            task / "tests/test.sh",
            f"#!/bin/sh\n({test} && echo 1 || echo 0) > /logs/verifier/reward.txt\n",
        )
        write(task / "environment/Dockerfile", "FROM python:3.11-slim\nWORKDIR /app\n")

    found = search(tmp_path, environment={"kind": "harbor", "train": "tasks"})

    assert verdicts(found).get("empty") is expected
