"""`rlrun report` on a large run, against parsing its files once: python -m tests.benchmarks.report_size"""

import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.reporting.synthetic import SyntheticRun, rollout, step_line

STEPS, ROLLOUTS_PER_STEP, TOKENS = 10_000, 100, 64
EVALUATE_EVERY, TASKS = 100, 500
MOST_SECONDS, MOST_MEMORY, MOST_BYTES = 30, 10**9, 10**7
PARSE = """
import json, pathlib, sys
for file in pathlib.Path(sys.argv[1]).rglob("*.jsonl"):
    with file.open("rb") as lines:
        for line in lines:
            json.loads(line)
"""


def rollout_lines(rng):
    """One step's, with STEP where its number goes."""
    for number in range(ROLLOUTS_PER_STEP):
        text = " ".join(rng.choices(["so", "the", "sum", "is", "12", "<", "=", "then"], k=TOKENS))
        line = rollout("STEP", f"sum-{number // 10}", number % 2, text, number % 10)
        line["segments"][0] = {
            "prompt_token_ids": rng.choices(range(50_000), k=50),
            "response_token_ids": rng.choices(range(50_000), k=TOKENS),
            "loss_mask": [1] * TOKENS,
            "logprobs": [-rng.random() for _ in range(TOKENS)],
        }
        yield json.dumps(line)


def generate(path):
    rng, run = random.Random(0), SyntheticRun(path).evaluate(100, TASKS)
    lines = "\n".join(rollout_lines(rng))
    for step in range(1, STEPS + 1):
        reward, run.steps = 0.2 + 0.6 * step / STEPS + rng.gauss(0, 0.05), step
        line = step_line(
            step, rollouts=ROLLOUTS_PER_STEP, completion_tokens=ROLLOUTS_PER_STEP * TOKENS,
            reward_mean=reward, components={"math": reward, "format": rng.random()}, grad_norm=rng.lognormvariate(0, 0.5),
        )  # fmt: skip
        run.write("train/rl", [lines.replace('"STEP"', str(step))], "metrics.jsonl", line)
        if step % EVALUATE_EVERY == 0:
            run.evaluate(round(TASKS * reward), TASKS)
    run.end()


def measure(*arguments):
    """Wall seconds, CPU seconds and peak bytes of a Python process."""
    started = time.perf_counter()
    pid = os.posix_spawn(sys.executable, [sys.executable, *map(str, arguments)], os.environ)
    _, status, usage = os.wait4(pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def main(path):
    generate(path)
    stored = sum(file.stat().st_size for file in path.rglob("*.jsonl"))
    wall, cpu, memory = measure("-m", "orchestrator", "report", path)
    peer_wall, peer_cpu, _ = measure("-c", PARSE, path)
    size = (path / "report.html").stat().st_size
    print(f"{STEPS:,} steps, {STEPS * ROLLOUTS_PER_STEP:,} rollouts, {stored / 1e9:.1f} GB")
    print(f"the report: {wall:.1f} s, {cpu:.1f} s of CPU, {memory / 1e6:.0f} MB of memory")
    print(f"report.html: {size / 1e6:.1f} MB")
    print(f"parsing the files once: {peer_wall:.1f} s, {peer_cpu:.1f} s of CPU")
    print(f"the report against that: {wall / peer_wall:.3f}x, {cpu / peer_cpu:.3f}x in CPU")
    return wall < MOST_SECONDS and memory < MOST_MEMORY and size < MOST_BYTES


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(Path(scratch) / "run") else "a limit was passed")
