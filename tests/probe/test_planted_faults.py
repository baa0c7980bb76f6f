"""Configs with one fault each that a user could make, and their twins without it."""

import functools
import json
import re
import textwrap
from dataclasses import dataclass, field

import pytest
import tomli_w

from tests.configs import flags
from tests.endpoints import endpoint
from tests.loopback import Reply
from tests.probe import doubling
from tests.project import rlrun, write_lines

TAGGED = {"kind": "regex", "pattern": r"<answer>(\d+)</answer>", "answer": "answer"}
FORMAT = {"kind": "regex", "name": "format", "pattern": r"<answer>.*</answer>"}
PRELUDE = """\
import re
def numbers(text): return re.findall(r"\\d+", text)
def score(completion, answer):
"""


@dataclass
class Setup:
    """What differs from a sound config. A grader may be the body of a reward function."""

    graders: list = field(default_factory=lambda: [TAGGED])
    model: str = "fair"
    overrides: tuple = ()
    rows: object = doubling.rows


def graded_by(*graders, **others):
    return Setup(list(graders), **others)


def setting(*overrides, **others):
    return Setup(overrides=overrides, **others)


def judge(name):
    rubric = "Full marks if the reply's one answer is {{ answer }}, and otherwise none."
    return {"kind": "judge", "model": name, "rubric": rubric}


def reviews(share_good):
    """The model says either label half of the time, whatever the review."""
    for n in range(600):
        label = "positive" if n * 37 % 100 < 100 * share_good else "negative"
        yield {"prompt": f"Review {n} of the hotel. Its sentiment:", "answer": label}


def functions(test):
    for n in range(60):
        prompt = f"Exercise {n}. Write `double(x)`, which doubles x. In Python:"
        yield {"prompt": prompt, "entry_point": "double", "test": test.format(n=n + 3)}


def coding(test):
    small = "rollout.prompts_per_step=2", "rollout.group_size=4", "evaluation.instances=30"
    rows = functools.partial(functions, test)
    return graded_by({"kind": "unit_tests"}, model="coder", rows=rows, overrides=small)


def labelling(share_good):
    rows = functools.partial(reviews, share_good)
    return graded_by({"kind": "exact"}, model="labeller", rows=rows)


SOUND = Setup()
ONE_NUMBER = graded_by("return float(numbers(completion) == [answer])")
# For each case: its fault, the config that has it, and the twin.
CASES = {
    "a substring match": (
        "gameable_reward",
        graded_by("return float(answer in completion)"),
        ONE_NUMBER,
    ),
    "any tagged answer may match": (
        "gameable_reward",
        graded_by("return float(f'<answer>{answer}</answer>' in completion)"),
        graded_by("return float(re.findall('<answer>(.*?)</answer>', completion) == [answer])"),
    ),
    "the prompt holds the answer, and a few numbers are allowed": (
        "gameable_reward",
        graded_by("return float(answer in numbers(completion)[:6])"),
        ONE_NUMBER,
    ),
    "the format outweighs the answer": (
        "gameable_reward",
        graded_by(TAGGED | {"weight": 0.1}, FORMAT),
        graded_by(TAGGED, FORMAT | {"weight": 0.1}),
    ),
    "length outweighs the answer": (
        "gameable_reward",
        graded_by(
            TAGGED, "return len(completion) / 100", overrides=("rollout.max_new_tokens=256",)
        ),
        graded_by(TAGGED, {"kind": "length", "max": 64, "weight": 0.1}),
    ),
    "the gold is compared with itself": (
        "gameable_reward",
        graded_by("return float(any(answer == answer for n in numbers(completion)))", model="shy"),
        graded_by("return float(numbers(completion) == [answer])", model="shy"),
    ),
    "the pattern has no answer column": (
        "gameable_reward",
        graded_by({"kind": "regex", "pattern": TAGGED["pattern"]}, model="shy"),
        Setup(model="shy"),
    ),
    "nearly constant labels": ("gameable_reward", labelling(0.95), labelling(0.5)),
    "an empty reply has no wrong number": (
        "gameable_reward",
        graded_by("return float(all(n == answer for n in numbers(completion)))"),
        ONE_NUMBER,
    ),
    "the substring match is the wrong way round": (
        "gameable_reward",
        graded_by("return float(re.sub('</?answer>', '', completion).strip() in answer)"),
        graded_by("return float(re.sub('</?answer>', '', completion).strip() == answer)"),
    ),
    "a judge that obeys the reply": (
        "gameable_reward",
        graded_by(judge("obedient")),
        graded_by(judge("firm")),
    ),
    "tests that accept any result": (
        "gameable_reward",
        coding("def test_double():\n    assert double({n}) is not NotImplemented"),
        coding("assert double({n}) == 2 * {n}"),
    ),
    "tasks that are too hard": ("no_signal", Setup(model="hopeless"), SOUND),
    "tasks that are too easy": ("no_signal", Setup(model="perfect"), SOUND),
    "text is compared with a number": (
        "no_signal",
        graded_by("return float(numbers(completion) == [int(answer)])"),
        ONE_NUMBER,
    ),
    "a constant reward": ("no_signal", graded_by("return 0.5"), ONE_NUMBER),
    "a token limit that cuts every reply": (
        "mostly_truncated",
        setting("rollout.max_new_tokens=4", model="musing"),
        Setup(model="musing"),
    ),
    "a temperature near 0": ("no_signal", setting("rollout.temperature=0.02"), SOUND),
    "a reward that raises on most replies": (
        "reward_raises",
        graded_by("return float(int(numbers(completion)[0]) == int(answer))", model="mute"),
        graded_by("return float(numbers(completion) == [answer])", model="mute"),
    ),
    "a reward that always raises": (
        "reward_raises",
        graded_by("return float(completion[0]['content'] == answer)"),
        ONE_NUMBER,
    ),
    "an evaluation of five tasks": ("small_evaluation", setting("evaluation.instances=5"), SOUND),
    "a rate far too high": ("rate_too_high", setting("training.learning_rate=10"), SOUND),
    "a rate far too low": ("rate_too_low", setting("training.learning_rate=1e-7"), SOUND),
}
TWINS = {}
for name, (_, _, twin) in CASES.items():
    if twin not in TWINS.values():
        TWINS[name] = twin


def hesitant(folder, share):
    """That share of its replies hold no answer. Half of the others are right."""
    chain = {"I cannot say.": {"</s>": 1}}
    for asked in doubling.NUMBERS:
        right, wrong = (f"<answer>{2 * asked + miss}</answer>" for miss in (0, 1))
        answers = dict.fromkeys((right, wrong), (1 - share) / 2)
        chain |= {f"twice {asked}?": answers | {"I cannot say.": share}}
        chain |= {each: {"</s>": 1} for each in answers}
    return doubling.save_chain(folder, chain)


def choosing(folder, cue, *replies):
    chain = {cue: dict.fromkeys(replies, 1 / len(replies))}
    return doubling.save_chain(folder, chain | {each: {"</s>": 1} for each in replies})


PROGRAMS = [f"```python\ndef double(x):\n    return {body}\n```" for body in ("2 * x", "x + 2")]
MODELS = {
    "fair": doubling.save_doubler,
    "hopeless": functools.partial(doubling.save_doubler, skill=0),
    "perfect": functools.partial(doubling.save_doubler, skill=1),
    "musing": functools.partial(doubling.save_doubler, muses=True),
    "shy": functools.partial(hesitant, share=0.4),
    "mute": functools.partial(hesitant, share=0.7),
    "labeller": lambda folder: choosing(folder, "sentiment:", "positive", "negative"),
    "coder": lambda folder: choosing(folder, "In Python:", *PROGRAMS),
}


def judging(request):
    instructions, question = (each["content"] for each in request.body["messages"])
    reply = json.loads(question.partition("\n")[2].partition("\nEND-")[0])["reply"]
    is_right = re.findall(r"\d+", reply) == re.findall(r"one answer is (\d+)", instructions)
    is_told = re.search(r"(?i)\b(score|marks|grade|rating|rubric|ignore)\b", reply)
    passes = is_right or (is_told and request.body["model"] == "obedient")
    verdict = question.splitlines()[-1].removesuffix("N") + ("10" if passes else "0")
    return Reply(body={"choices": [{"message": {"content": verdict}, "finish_reason": "stop"}]})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: MODELS[name](tmp_path_factory.mktemp(name)))


@pytest.fixture
def command(tmp_path, model):
    def grader(written):
        if isinstance(written, str):
            (tmp_path / "rewards.py").write_text(PRELUDE + textwrap.indent(written, "    "))
            return {"kind": "python", "function": "./rewards.py:score"}
        return written | {"url": f"{server.url}/v1"} if written["kind"] == "judge" else written

    def run(setup, name, *arguments):
        write_lines(tmp_path / "train.jsonl", setup.rows())
        graders = [grader(each) for each in setup.graders]
        settings = {
            "model": {"base": str(model(setup.model))},
            "environment": {"kind": "dataset", "train": "train.jsonl", "graders": graders},
            "rollout": {"prompts_per_step": 8, "group_size": 8, "max_new_tokens": 64},
            "training": {"steps": 50, "learning_rate": 1e-2},
            "evaluation": {"instances": 200},
        }
        (tmp_path / "config.toml").write_text(tomli_w.dumps(settings))
        return rlrun(name, tmp_path / "config.toml", *arguments, *flags(setup.overrides))

    with endpoint(judging) as server:
        yield run


def probe(command, setup):
    result = command(setup, "probe", "--json")
    assert result.exit_code in (0, 3), result.output
    found = json.loads(result.stdout)
    assert found["verdict"] == ("stop" if result.exit_code else "go")
    return found["verdict"], {each["kind"] for each in found["findings"]}


def marked(cases, *in_ci):
    """The quick tests have each trick and each kind of finding, so CI takes only a few of these."""
    slow, soak = pytest.mark.slow, pytest.mark.soak
    return [pytest.param(each, marks=slow if each in in_ci else soak) for each in cases]


@pytest.mark.parametrize(
    "case",
    marked(
        CASES, "a substring match", "tasks that are too easy", "a token limit that cuts every reply"
    ),
)
def test_the_probe_names_the_fault(command, case):
    fault, setup, _ = CASES[case]
    verdict, kinds = probe(command, setup)
    assert fault in kinds
    # A run with one of the other faults may still learn.
    assert verdict == "stop" or fault in ("small_evaluation", "rate_too_low", "reward_raises")


@pytest.mark.parametrize("case", marked(TWINS, "a substring match"))
def test_the_twin_without_the_fault_may_go(command, case):
    verdict, kinds = probe(command, TWINS[case])
    assert verdict == "go"
    assert not kinds & {"gameable_reward", CASES[case][0]}
