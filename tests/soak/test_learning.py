"""A real model learns, through the real command. Each test prints the figures in the docs."""

import json
import random
from statistics import fmean

import pytest

from orchestrator.bundled import CONFIGS
from orchestrator.data.prompts import prompt_messages
from orchestrator.reporting.confidence_intervals import paired_interval
from orchestrator.validation.runner import load_config
from tests.project import Run, rlrun, write_lines
from tests.soak.launching import measured_launch

pytestmark = pytest.mark.soak

SEEDS = (0, 1, 2)
LAST_NUMBER = """
import re

def score(completion, task):
    numbers = re.findall(r"\\d+", completion)
    return bool(numbers) and int(numbers[-1]) == task["total"]
"""


def launch_and_expect_a_gain(config, run_dir, *arguments):
    run, _ = measured_launch(config, run_dir, *arguments)
    assert run.summary["improvement"]["delta"] >= 0.2
    assert run.summary["improvement"]["ci95"][0] > 0
    assert max(line["logprob_gap_max"] for line in run.metrics) < 1e-3
    return run


def plain_replies(folder, conversations):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    inputs = tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**inputs, max_new_tokens=32, do_sample=False)
    return tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def base_with_more_room(tmp_path_factory):
    """The quickstart's base model, given four times the tokens."""
    config, path = CONFIGS / "quickstart.toml", tmp_path_factory.mktemp("base") / "run"
    room = f"evaluation.max_new_tokens={4 * load_config(config).rollout.max_new_tokens}"
    assert rlrun("eval", config, "--run-dir", path, "--set", room).exit_code == 0
    return Run(path).summary["evaluations"][0]["mean_reward"]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_quickstart_teaches_a_skill(seed, base_with_more_room, tmp_path):
    run, peak = measured_launch(CONFIGS / "quickstart.toml", tmp_path / "run", f"--set=seed={seed}")
    summary = run.summary
    print(f"with four times the tokens, the base model scores {base_with_more_room:.3f}")
    assert summary["evaluations"][-1]["mean_reward"] >= base_with_more_room + 0.3
    assert summary["verdict"] == "better"
    assert [each["is_worse"] for each in summary["slices"]] == [False] * 3
    assert summary["gain_sources"]["wrong"] >= 0.9 * summary["improvement"]["delta"]
    assert {each["kind"] for each in summary["findings"]} <= {"solved"}
    assert peak < 4e9


@pytest.mark.parametrize("seed", SEEDS)
def test_arithmetic_is_learned(seed, tmp_path):
    launch_and_expect_a_gain(CONFIGS / "arithmetic.toml", tmp_path / "run", "--set", f"seed={seed}")


@pytest.mark.parametrize("staleness", [0, 2])
def test_arithmetic_is_learned_in_a_split(staleness, tmp_path):
    split = ("--set=topology.type=single_node_split", f"--set=rollout.max_staleness={staleness}")
    run, _ = measured_launch(CONFIGS / "arithmetic.toml", tmp_path / "run", *split)
    assert run.summary["improvement"]["delta"] >= 0.2
    assert run.summary["improvement"]["ci95"][0] > 0
    assert max(line["staleness_max"] for line in run.metrics) == staleness
    assert max(s["logprob_gap_max"] for s in run.metrics if not s["staleness_max"]) < 1e-3


def test_the_arithmetic_recipe_learns_on_a_users_file_and_reward_and_the_model_holds_up(tmp_path):
    rng, rows = random.Random(0), {}
    while len(rows) < 600:
        b, a = sorted(rng.sample(range(2, 60), 2))
        change, total = rng.choice([(f"picks up {b} more", a + b), (f"drops off {b}", a - b)])
        # On a wording that the base model hardly ever gets right, learning would depend on luck.
        text = f"A bus has {a} passengers and {change}. How many passengers does the bus have now?"
        rows[text] = {"text": text, "total": total}
    write_lines(tmp_path / "bus.jsonl", rows.values())
    (tmp_path / "rewards.py").write_text(LAST_NUMBER)
    config = tmp_path / "config.toml"
    config.write_text(f"""
        extends = '{CONFIGS / "arithmetic.toml"}'
        [environment]
        kind = "dataset"
        train = "bus.jsonl"
        prompt = "{{{{ text }}}}"
        graders = [{{ kind = "python", function = "./rewards.py:score" }}]
    """)
    run = launch_and_expect_a_gain(config, tmp_path / "run")

    questions = [r["messages"][:1] for r in run.rollouts("eval") if r["step"] > 0]
    replies = plain_replies(run.path / "model", questions)
    answered = [
        rows[q[0]["content"]] | {"completion": r} for q, r in zip(questions, replies, strict=True)
    ]
    grades = rlrun("grade", config, write_lines(tmp_path / "replies.jsonl", answered)).stdout
    score = fmean(json.loads(line)["reward"] for line in grades.splitlines())
    print(f"loaded with from_pretrained, the model scores {score:.3f}")
    assert score == run.summary["evaluations"][-1]["mean_reward"]


def test_qlora_learns_and_its_export_scores_the_same_in_plain_transformers(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(f"""
        extends = '{CONFIGS / "arithmetic.toml"}'
        stages = [{{ kind = "rl" }}, {{ kind = "export" }}]
        model = {{ quantization = "nf4", lora = {{ rank = 16 }} }}
        training.learning_rate = 2e-4
    """)
    run, _ = measured_launch(config, tmp_path / "run")
    assert run.summary["improvement"]["ci95"][0] > 0
    assert max(line["logprob_gap_max"] for line in run.metrics) < 1e-3

    evaluated = [each for each in run.rollouts("eval") if each["step"] > 0]
    questions = [prompt_messages(each["messages"]) for each in evaluated]
    replies = plain_replies(run.path / "exports/export", questions)
    assert replies == [each["turns"][0]["text"] for each in evaluated]


def test_the_own_data_example_learns(tmp_path):
    launch_and_expect_a_gain(CONFIGS / "own-data" / "config.toml", tmp_path / "run")


def test_the_code_example_learns_against_unit_tests_in_the_sandbox(tmp_path):
    run, _ = measured_launch(CONFIGS / "code.toml", tmp_path / "run")
    assert run.summary["improvement"]["ci95"][0] > 0
    assert max(line["error_rate"] for line in run.metrics) == 0


def test_sft_and_then_rl_each_gain(tmp_path):
    run, _ = measured_launch(CONFIGS / "sft-then-rl.toml", tmp_path / "run")
    report = (run.path / "report.md").read_text()
    for stage in run.summary["stages"][:2]:
        assert stage["improvement"]["ci95"][0] > 0
        assert f"| {stage['improvement']['delta']:+.3f} |" in report
    assert (run.path / "exports/export/README.md").exists()


@pytest.mark.parametrize("seed", SEEDS)
def test_rl_wins_more_games_of_sokoban_than_its_warm_up(seed, tmp_path):
    run, _ = measured_launch(CONFIGS / "sokoban.toml", tmp_path / "run", "--set", f"seed={seed}")
    for part in (run.summary, *run.summary["stages"]):
        assert part["improvement"]["ci95"][0] > 0
    assert max(line["logprob_gap_max"] or 0 for line in run.metrics) < 1e-3

    wins, games = {}, sorted(run.rollouts("eval"), key=lambda game: (game["step"], game["task_id"]))
    for game in games:
        wins.setdefault(game["step"], []).append(game["grade"]["components"]["solved"])
    _, before, after = wins.values()
    low, high = paired_interval(before, after)
    print(f"RL: solve rate {fmean(before):.3f} to {fmean(after):.3f} ({low:+.3f} to {high:+.3f})")
    assert low > 0
    assert min(len(game["turns"]) for game in games) >= 2
