"""The local sandbox against plain processes, and grading against the human-eval package:

python -m tests.benchmarks.sandbox_speed [HumanEval.jsonl.gz]
"""

import asyncio
import gzip
import json
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from orchestrator.config.sandbox import SandboxConfig
from orchestrator.runtime.hardware import usable_cpu_count
from orchestrator.sandbox.base import command_environment
from orchestrator.sandbox.burst import run_burst

ROUNDS = 7
CONFIG = "[environment]\nkind = 'dataset'\ngraders = [{ kind = 'unit_tests' }]"
HUMAN_EVAL = """
import sys
from human_eval.evaluation import evaluate_functional_correctness
assert evaluate_functional_correctness(sys.argv[1], [1], problem_file=sys.argv[2])["pass@1"] == 1
"""


def lifecycles_per_s(code, n, **settings):
    burst = asyncio.run(run_burst(SandboxConfig(**settings), n, code, lambda _: None))
    assert not burst.errors, burst.errors
    return burst.lifecycles_per_s


def bare_processes_per_s(code, n):
    """No scratch folder, limits or clean-up."""
    options = {"capture_output": True, "check": True, "env": command_environment("/nonexistent")}
    started = time.perf_counter()
    with ThreadPoolExecutor(usable_cpu_count()) as pool:
        list(pool.map(lambda _: subprocess.run([sys.executable, "-c", code], **options), range(n)))
    return n / (time.perf_counter() - started)


def seconds(*command, passes=0):
    started = time.perf_counter()
    output = subprocess.run([sys.executable, *command], capture_output=True, check=True).stdout
    assert output.count(b'"reward": 1.0') == passes
    return time.perf_counter() - started


def compare(title, unit, ours, peers):
    """Each round runs every side, since a shared machine's speed drifts."""
    rounds = [[measure() for measure in (ours, *peers.values())] for _ in range(ROUNDS)]
    print(f"{title}: {statistics.median(each[0] for each in rounds):.1f} {unit}")
    for index, name in enumerate(peers, start=1):
        ratios = sorted((r[index] / r[0]) ** (1 if unit == "s" else -1) for r in rounds)
        print(
            f"  {name}: {statistics.median(each[index] for each in rounds):.1f} {unit}, "
            f"{statistics.median(ratios):.1f}x ({ratios[0]:.1f} to {ratios[-1]:.1f})"
        )


def compare_lifecycles(code, n, preload):
    compare(
        code,
        "a second",
        lambda: lifecycles_per_s(code, 600, preload=preload),
        {
            "the subprocess backend": lambda: lifecycles_per_s(code, n, backend="subprocess"),
            "subprocess.run": lambda: bare_processes_per_s(code, n),
        },
    )


def compare_grading(data, folder):
    rows = [json.loads(line) for line in gzip.decompress(data.read_bytes()).splitlines()]
    answered, config = folder / "rows.jsonl", folder / "config.toml"
    lines = (json.dumps(row | {"completion": row["canonical_solution"]}) for row in rows)
    answered.write_text("\n".join(lines))
    config.write_text(CONFIG)
    compare(
        "rlrun grade on HumanEval",
        "s",
        lambda: seconds("-m", "orchestrator", "grade", config, answered, passes=164),
        {"human-eval": lambda: seconds("-c", HUMAN_EVAL, answered, data)},
    )


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    compare_lifecycles("print(1)", 200, [])
    compare_lifecycles("import numpy; print(1)", 30, ["numpy"])
    if sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            compare_grading(Path(sys.argv[1]), Path(scratch))
