"""`rlrun ui` on a million rollouts, against parsing every line: python -m tests.benchmarks.ui_speed

Each page is opened in Chromium on a server that has just started. The files are in the operating
system's cache, for the peer too. The folder takes 3.6 GB, and is deleted afterwards."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from orchestrator.records import Segment
from orchestrator.reporting.metrics import PER_ENVIRONMENT
from orchestrator.store.files import fields_of
from tests.browser import chromium
from tests.reporting.synthetic import step_line
from tests.ui.folders import planned_run, reply

ROLLOUTS, GROUP_SIZE, TRAINING_TASKS = 1_000_000, 8, 10_000
PROMPT_TOKENS, TOKENS = 50, 56
EVALUATIONS, HELD_OUT_TASKS = 50, 500
MOST_OPENING_S, MOST_DELAY_S = 2, 3
OTHER_METRICS = (
    "failure_rate", "turns_mean", "tool_calls_mean", "logprob_gap_mean", "entropy", "scoring_seconds", "forward_seconds",
    "backward_seconds", "optimizer_seconds", "generating_seconds", "publishing_seconds",
)  # fmt: skip
PAGES = {
    "the table of runs": "/",
    "the run": "/run/run",
    "a step's rollouts": "/rollouts/run?step=100",
    "a training task": "/task/run?id=sum-4321",
    "a held-out task": "/task/run?id=task-321",
}


def group_text(rng):
    """A group's lines, with PLACE where they differ from another group's."""
    lines = []
    for sample in range(GROUP_SIZE):
        size = rng.randint(TOKENS // 2, TOKENS * 3 // 2)
        text = " ".join(rng.choices(["so", "the", "sum", "is", "12", "<", "=", "then"], k=size))
        prompt, response = (rng.choices(range(50_000), k=k) for k in (PROMPT_TOKENS, size))
        tokens = Segment(prompt, response, [1] * size, [-rng.random() for _ in response])
        saved = fields_of(reply("", rng.randrange(2), text, sample, "What is it? " * 15, segments=[tokens]))  # fmt: skip
        del saved["task_id"]
        lines.append('{"stage": "rl", PLACE, ' + json.dumps(saved, default=fields_of)[1:])
    return "\n".join(lines)


def generate(path, steps):
    rng, run = random.Random(0), planned_run(path, steps + 10)
    texts, groups = [group_text(rng) for _ in range(50)], ROLLOUTS // steps // GROUP_SIZE
    run.evaluate(100, HELD_OUT_TASKS, grader_scores={})
    for step in range(1, steps + 1):
        reward, run.steps = 0.2 + 0.6 * step / steps + rng.gauss(0, 0.03), step
        places = (f'"step": {step}, "group": {n}, "task_id": "sum-{(step * groups + n) % TRAINING_TASKS}"' for n in range(groups))  # fmt: skip
        line = step_line(step, rollouts=groups * GROUP_SIZE, reward_mean=reward, grad_norm=rng.lognormvariate(0, 0.5))  # fmt: skip
        line |= {key: rng.random() / 100 for key in OTHER_METRICS}
        line["environments"] = {"sums": {key: line[key] for key in PER_ENVIRONMENT}}
        run.write("train/rl", (rng.choice(texts).replace("PLACE", each) for each in places), "metrics.jsonl", line)  # fmt: skip
        if step % (steps // EVALUATIONS) == 0:
            run.evaluate(round(HELD_OUT_TASKS * reward), HELD_OUT_TASKS, grader_scores={})
    return run


@contextmanager
def new_server(folder):
    command = [sys.executable, "-m", "orchestrator", "ui", folder, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:  # fmt: skip
        try:
            yield server.stdout.readline().strip(), psutil.Process(server.pid)
        finally:
            server.terminate()


def opening_seconds(page, address):
    """Until the page is shown, and until nothing on it is still being searched for."""
    started = time.perf_counter()
    page.goto(address)
    shown = time.perf_counter() - started
    page.locator("#bar[data-unfinished]").wait_for(state="detached", timeout=120_000)
    assert page.locator(".chart, .group").count(), page.inner_text("main")
    return shown, time.perf_counter() - started


def step_delays(page, run):
    for pause in (0.1, 0.3, 0.5, 0.7, 0.9):  # a step may end anywhere between two updates
        time.sleep(pause)
        run.train()
        written = time.perf_counter()
        while f"Step {run.steps:,} of" not in page.inner_text("#progress"):
            time.sleep(0.02)
        yield time.perf_counter() - written


def parsing_seconds(path, share):
    """Every file is alike, so a share of them gives the time of all."""
    started = time.perf_counter()
    for file in sorted(path.glob("rollouts/train/*/*.jsonl"))[::share]:
        with file.open("rb") as lines:
            for line in lines:
                json.loads(line)
    return share * (time.perf_counter() - started)


def main(folder, steps, share):
    run, slowest = generate(folder / "run", steps), 0
    stored = sum(file.stat().st_size for file in folder.rglob("*.jsonl"))
    peer = parsing_seconds(run.path, share)
    print(f"{steps:,} steps, {ROLLOUTS:,} rollouts, {stored / 1e9:.1f} GB")
    print(f"parsing every line: {peer:.1f} s" + f", from one file in {share}" * (share > 1))
    with chromium() as browser:
        page = browser.new_page()
        for name, target in PAGES.items():
            with new_server(folder) as (address, server):
                before = sum(server.cpu_times()[:2])
                shown, whole = opening_seconds(page, address + target)
                cpu = sum(server.cpu_times()[:2]) - before
                again, slowest = opening_seconds(page, address + target)[1], max(slowest, shown)
                print(
                    f"{name}: opens in {shown:.2f} s ({shown / peer:.3f}x), complete in {whole:.2f} s, with "
                    f"{cpu:.2f} s of the server's CPU; again in {again:.2f} s; {server.memory_info().rss / 1e6:.0f} MB"
                )  # fmt: skip
                if name == "the run":
                    delay = max(step_delays(page, run))
                    print(f"a new step shows within {delay:.2f} s")
                page.goto("about:blank")
    run.end()
    return slowest < MOST_OPENING_S and delay < MOST_DELAY_S


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000, choices=[250, 1000, 5000, 12_500])
    parser.add_argument("--share", type=int, default=1, help="The peer parses one file in so many.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(Path(scratch), options.steps, options.share) else "a limit was passed")
