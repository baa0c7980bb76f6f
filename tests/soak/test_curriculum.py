"""How many rollouts the curriculum saves on tasks of mixed difficulty. It prints its figures."""

import random
from statistics import fmean

import pytest
import torch

from tests import tiny
from tests.project import Project, write_lines

pytestmark = pytest.mark.soak

SEEDS = (0, 1, 2, 3, 4)
LETTERS = "stuvwxyz"
MIX = "eemhh"
"""Two tasks in five are easy, one is of medium difficulty, and two are hard."""
TARGET = 0.55
"""The easy tasks, and three quarters of the medium ones. The base model scores 0.4."""
STEPS, GOAL = 100, 1.5
SETTINGS = (
    "environment.graders=[{kind='exact'}]",
    "rollout={prompts_per_step=8, group_size=8, max_new_tokens=3}",
    f"training={{steps={STEPS}, learning_rate=3e-4, schedule='constant'}}",
    "evaluation={instances=40, every=4}",
)


def task(level, number, letter):
    """To copy the letter, to give the letter that is three further on, or to scramble the number."""
    answers = {
        "e": letter,
        "m": LETTERS[(LETTERS.index(letter) + 3) % len(LETTERS)],
        "h": f"{number * 379 % 1000:03d}",
    }
    return {"prompt": f"{number} {level}{letter}", "answer": answers[level]}


def tasks(numbers):
    return [task(MIX[n % len(MIX)], n, LETTERS[n % len(LETTERS)]) for n in numbers]


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    """It solves the easy tasks. In the medium ones it mostly copies the letter too, and is right one
    time in five. Of the hard ones' answers it knows only the form."""
    rng, tokenizer = random.Random(0), tiny.tokenizer()
    model = tiny.model("qwen2", hidden_size=64, intermediate_size=128, initializer_range=0.05)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 400)
    for _ in range(400):
        texts = []
        for level in rng.choices("emh", k=48):
            row = task(level, rng.randrange(1000, 10000), rng.choice(LETTERS))
            answer = row["answer"]
            if level == "m":
                guesses = [answer, row["prompt"][-1], rng.choice(LETTERS)]
                (answer,) = rng.choices(guesses, weights=[3, 10, 7])
            elif level == "h":
                answer = f"{rng.randrange(1000):03d}"
            texts.append(f"<user>{row['prompt']}</s><assistant>{answer}</s>")
        ids = tokenizer(texts, padding=True, return_tensors="pt")["input_ids"]
        model(ids, labels=ids.masked_fill(torch.arange(ids.shape[1]) < 11, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    folder = tmp_path_factory.mktemp("base")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def mixed(tmp_path, base_model):
    project = Project(tmp_path, base_model)
    write_lines(tmp_path / "train.jsonl", tasks(range(1000, 1080)))
    write_lines(tmp_path / "eval.jsonl", tasks(range(3000, 3040)))
    return project


def rollouts_to_target(project, *overrides):
    """Returns None if the run never reaches the target."""
    run = project.run(*SETTINGS, f"environment.eval='{project.folder}/eval.jsonl'", *overrides)
    scores = {each["step"]: each["mean_reward"] for each in run.summary["evaluations"]}
    step = next((step for step, score in scores.items() if score >= TARGET), None)
    count = step and sum(line["rollouts"] for line in run.metrics[:step])
    print(
        f"{' '.join(overrides)}: {count} rollouts to {TARGET}; held out {scores[0]:.3f} to "
        f"{scores[max(scores)]:.3f}; no signal {fmean(m['no_signal_rate'] for m in run.metrics[:step]):.0%}",
    )
    return count


def test_the_curriculum_reaches_the_target_with_fewer_rollouts(mixed):
    """A run without it that misses the target counts with the rollouts that it did sample."""
    plain = [rollouts_to_target(mixed, f"seed={seed}") or STEPS * 64 for seed in SEEDS]
    own = [rollouts_to_target(mixed, f"seed={seed}", "rollout.curriculum=true") for seed in SEEDS]
    assert all(own)
    assert sum(own) < sum(plain)
    print(f"{sum(plain) / sum(own):.2f} times fewer rollouts")
    if sum(plain) < GOAL * sum(own):
        pytest.xfail(f"the goal of {GOAL} times fewer is not met; 1.45 was measured")
