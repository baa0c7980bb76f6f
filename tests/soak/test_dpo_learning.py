"""DPO teaches a real model, at its default learning rate, to prefer right answers to wrong ones."""

import json
import random
import re
from collections import defaultdict

import pytest

from orchestrator.bundled import CONFIGS
from tests.project import ROOT, read_lines, write_lines
from tests.soak.launching import measured_launch

pytestmark = pytest.mark.soak

GSM8K = ROOT.parent / "shared/data/gsm8k/train-2000.jsonl"
STEP = re.compile(r"<<(\d{1,3})([-+*/])(\d{1,3})=(\d{1,3})>>")
QUESTIONS = 16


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


@pytest.mark.skipif(not GSM8K.exists(), reason="needs a copy of GSM8K")
@pytest.mark.parametrize("seed", [0, 1])
def test_dpo_learns_to_prefer_the_right_result(seed, tmp_path):
    rows = list(calculations())
    write_lines(tmp_path / "questions.jsonl", rows[:QUESTIONS])
    write_lines(tmp_path / "pairs.jsonl", rows[QUESTIONS:])
    (tmp_path / "config.toml").write_text(f"""
        extends = '{CONFIGS / "dpo.toml"}'
        seed = {seed}
        stages = [{{ kind = "dpo", data = "pairs.jsonl", validation_rows = 40 }}]
        training.steps = 5
        [evaluation]
        max_new_tokens = 12
        sets = [{{ name = "replies", data = "questions.jsonl", graders = [{{ kind = "math" }}] }}]
    """)
    run, _ = measured_launch(tmp_path / "config.toml", tmp_path / "run")

    replies = defaultdict(list)
    for rollout in run.rollouts("eval"):
        replies[rollout["messages"][0]["content"]].append(rollout["turns"][0]["text"])
    changed = {prompt: own for prompt, own in replies.items() if own[0] != own[-1]}
    print(f"{len(changed)} of {len(replies)} replies changed:", json.dumps(changed, indent=1))
    figures = {each["metric"]: each for each in run.summary["stages"][0]["figures"]}
    assert figures["accuracy"]["ci95"][0] > 0
    assert figures["margin"]["ci95"][0] > 0
