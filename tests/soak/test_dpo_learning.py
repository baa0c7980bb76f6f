"""DPO teaches a real model to prefer right results to wrong ones, and results to preambles."""

import json
import random
import re
from collections import defaultdict

import pytest

from orchestrator.bundled import CONFIGS
from tests.project import ROOT, read_lines, write_lines
from tests.soak.launching import measured_launch

GSM8K = ROOT.parent / "shared/data/gsm8k/train-2000.jsonl"
STEP = re.compile(r"<<(\d{1,3})([-+*/])(\d{1,3})=(\d{1,3})>>")

pytestmark = [
    pytest.mark.soak,
    pytest.mark.skipif(not GSM8K.exists(), reason="needs a copy of GSM8K"),
    pytest.mark.parametrize("seed", [0, 1]),
]


def calculations():
    """The steps of GSM8K's solutions. Each wrong result is another step's, of as many digits, so
    neither a reply's length nor its number alone gives the preference away."""
    steps = (found for row in read_lines(GSM8K) for found in STEP.findall(row["answer"]))
    # One of 3 + 4 and 4 + 3 could be trained on, and the other held out.
    distinct = {(*sorted((a, b)), sign): (f"{a} {sign} {b}", c) for a, sign, b, c in steps}
    rng, results = random.Random(0), defaultdict(list)
    for _, result in distinct.values():
        results[len(result)].append(result)
    for sum_, result in rng.sample(list(distinct.values()), 600):
        wrong = rng.choice([each for each in results[len(result)] if each != result])
        replies = {"chosen": f"{sum_} = {result}", "rejected": f"{sum_} = {wrong}"}
        yield {"prompt": f"What is {sum_}?", "answer": result, **replies}


def preamble(calculation):
    return f"To find {calculation.partition(' = ')[0]}, we need to follow these steps:"


def launch(folder, rows, seed, questions, training):
    """The first `questions` rows are held out, for the model to answer."""
    write_lines(folder / "questions.jsonl", rows[:questions])
    write_lines(folder / "pairs.jsonl", rows[questions:])
    (folder / "config.toml").write_text(f"""
        extends = '{CONFIGS / "dpo.toml"}'
        seed = {seed}
        stages = [{{ kind = "dpo", data = "pairs.jsonl", validation_rows = 40 }}]
        training = {{ {training} }}
        [evaluation]
        max_new_tokens = 12
        sets = [{{ name = "replies", data = "questions.jsonl", graders = [{{ kind = "math" }}] }}]
    """)
    run, _ = measured_launch(folder / "config.toml", folder / "run")

    replies = defaultdict(list)
    for rollout in run.rollouts("eval"):
        replies[rollout["messages"][0]["content"]].append(rollout["turns"][0]["text"])
    changed = {prompt: own for prompt, own in replies.items() if own[0] != own[-1]}
    print(f"{len(changed)} of {len(replies)} replies changed:", json.dumps(changed, indent=1))
    return run


def test_dpo_learns_to_prefer_the_right_result(seed, tmp_path):
    run = launch(tmp_path, list(calculations()), seed, questions=16, training="steps = 5")
    figures = {each["metric"]: each for each in run.summary["stages"][0]["figures"]}
    assert figures["accuracy"]["ci95"][0] > 0
    assert figures["margin"]["ci95"][0] > 0


def test_dpo_changes_what_the_model_writes(seed, tmp_path):
    """The rejected replies begin as the model's own do, so it starts with the other preference."""
    rows = [row | {"rejected": preamble(row["chosen"])} for row in calculations()]
    run = launch(tmp_path, rows, seed, questions=48, training="steps = 10, learning_rate = 1e-5")
    assert run.summary["improvement"]["ci95"][0] > 0
