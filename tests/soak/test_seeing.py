"""SmolVLM-256M learns from pictures. Each test prints its figures in docs/benchmarks.md."""

import random
import time
from statistics import fmean

import pytest
import torch
from transformers import AutoProcessor, Idefics3ForConditionalGeneration

from orchestrator.bundled import CONFIGS
from orchestrator.environments.shapes import GRADER, REPLY_START
from orchestrator.images.files import file_content, pixels
from orchestrator.validation.runner import load_config
from tests.project import Run, rlrun, write_lines

pytestmark = pytest.mark.soak

CONFIG = CONFIGS / "shapes.toml"
MAX_SECONDS = 30 * 60


def run_command(folder, *arguments):
    started = time.process_time()
    result = rlrun(*arguments, "--run-dir", folder)
    seconds = time.process_time() - started
    assert result.exit_code == 0, result.output
    summary = Run(folder).summary
    scores = [each["mean_reward"] for each in summary["evaluations"]]
    print(f"{folder.name}: {seconds:.0f} s, {scores}, {summary.get('improvement')}")
    assert seconds < MAX_SECONDS
    return Run(folder)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("seeing"), {}

    def trained(seed):
        if seed not in runs:
            runs[seed] = run_command(
                folder / f"seed-{seed}", "launch", CONFIG, f"--set=seed={seed}"
            )
        return runs[seed]

    return trained


@pytest.fixture(scope="module")
def tasks():
    """Those of training, and the held-out ones."""
    return load_config(CONFIG).environment[0].split_tasks()


@pytest.fixture(scope="module")
def shuffled(tasks, tmp_path_factory):
    """The same config, with the pictures shuffled among the tasks of each set."""
    folder = tmp_path_factory.mktemp("shuffled")
    for name, own in zip(("train", "eval"), tasks, strict=True):
        rows = []
        for task, other in zip(own, random.Random(0).sample(own, len(own)), strict=True):
            (folder / f"{other.id}.bmp").write_bytes(file_content(other.row["image"]))
            rows.append(task.row | {"image": f"{other.id}.bmp"})
        write_lines(folder / f"{name}.jsonl", rows)
    (folder / "config.toml").write_text(f"""
        extends = '{CONFIG}'
        [environment]
        kind = "dataset"
        train = "train.jsonl"
        eval = "eval.jsonl"
        continue_final_message = true
        graders = [{{ kind = "regex", pattern = '{GRADER["pattern"]}', answer = "answer" }}]
    """)
    return folder / "config.toml"


def first_word(reply):
    return reply.removeprefix(REPLY_START).split()[0].strip(".,")


def first_words(run, is_trained):
    """What each held-out reply has after its start."""
    rollouts = (each for each in run.rollouts("eval") if bool(each["step"]) == is_trained)
    return {each["task_id"]: first_word(each["messages"][-1]["content"]) for each in rollouts}


@pytest.mark.parametrize("seed", [0, 1])
def test_the_model_learns_to_see_where_a_shape_is(trained, seed):
    run = trained(seed)
    assert run.summary["improvement"]["ci95"][0] > 0
    assert max(line["logprob_gap_max"] for line in run.metrics) < 1e-3
    # The base model already names a side in every reply, so no gain comes from the format.
    assert set(first_words(run, is_trained=False).values()) <= {"left", "right"}
    assert run.summary["evaluations"][0]["mean_reward"] >= 0.5


def test_with_shuffled_pictures_nothing_is_gained(shuffled):
    run = run_command(shuffled.with_name("control"), "launch", shuffled)
    assert run.summary["improvement"]["ci95"][0] <= 0


def test_plain_transformers_gives_the_saved_model_the_summarys_score(trained, tasks):
    run, replies = trained(0), {}
    model = Idefics3ForConditionalGeneration.from_pretrained(
        run.path / "model", dtype=torch.float32
    )
    processor = AutoProcessor.from_pretrained(run.path / "model")
    for task in tasks[1]:
        user, started = task.row["messages"]
        shown = [{"type": "image"}, {"type": "text", "text": user["content"]}]
        conversation = [{"role": "user", "content": shown}]
        prompt = processor.apply_chat_template(conversation, add_generation_prompt=True)
        text, images = f"{prompt} {started['content']}", [pixels(task.row["image"])]
        inputs = processor(text=text, images=images, return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=2, do_sample=False)
        reply = processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        replies[task.id] = first_word(reply)
    score = fmean(replies[task.id] == task.row["answer"] for task in tasks[1])
    print(f"with plain transformers, the model scores {score:.3f}")
    assert replies == first_words(run, is_trained=True)
    assert score == pytest.approx(run.summary["evaluations"][-1]["mean_reward"])


@pytest.mark.parametrize("seed", [0, 1])
def test_with_shuffled_pictures_the_trained_model_is_at_chance(trained, shuffled, seed):
    folder, model = shuffled.with_name(f"scored-{seed}"), trained(seed).path / "model"
    (scored,) = run_command(folder, "eval", shuffled, "--model", model).summary["evaluations"]
    assert scored["ci95"][0] < 0.5 < scored["ci95"][1]
