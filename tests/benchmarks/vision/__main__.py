"""A GRPO step on a model that sees, by `rlrun launch` and by TRL, one after the other on the same
cores. Each step has new images of one tile, and the vision tower is frozen. Times are the median of
the steps after the first. It exits with 1 if the floor is missed."""

import argparse
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from tests.benchmarks.speed import training
from tests.benchmarks.speed.isolation import MeasurementError, call, run_module
from tests.benchmarks.speed.training import Steps, TrlSettings
from tests.benchmarks.speed.workload import Workload
from tests.benchmarks.vision.work import conversation, draw_images, train_with_trl

WORKLOAD = Workload("HuggingFaceTB/SmolVLM-256M-Instruct", "cpu", prompts=2, group_size=8, new_tokens=16, steps=3)  # fmt: skip
FLOOR, TOKENS_TOLERANCE = 3, 0.1


def show(name, steps):
    timed = ", ".join(f"{each:.2f}" for each in steps.seconds[1:])
    print(
        f"  {name}: {steps.median_seconds:.2f} s (of {timed}), {steps.peak_bytes / 1e9:.2f} GB, "
        f"{steps.sampled_tokens:,.0f} tokens sampled"
    )
    return steps


def is_met(ours, peer):
    prompts = [{tuple(ids) for ids, _ in side.rollouts[-1]} for side in (ours, peer)]
    if prompts[0] != prompts[1]:
        raise MeasurementError("the sides had different prompts")
    if abs(ours.sampled_tokens / peer.sampled_tokens - 1) > TOKENS_TOLERANCE:
        raise MeasurementError("the sides sampled different numbers of tokens")
    ratio = peer.median_seconds / ours.median_seconds
    print(f"    speed: {ratio:.2f}x, at least {FLOOR}x: {'met' if ratio >= FLOOR else 'MISSED'}")
    return ratio >= FLOOR


def measure(workload, settings, folder):
    (files, pixels), _ = call(draw_images, workload, folder)
    print(
        f"A step on {workload.model} in float32: {workload.prompts} new images of {pixels:,} pixels "
        f"x {workload.group_size} samples, up to {workload.new_tokens} new tokens"
    )
    prompts = [conversation(image=each) for each in files]
    launch = partial(run_module, workload, "orchestrator")
    ours = show("rlrun", training.launched_steps(replace(workload, max_pixels=pixels), prompts, launch))  # fmt: skip
    (*steps, tiles), peak = call(train_with_trl, replace(workload, long_spin=True), settings, files)
    peer = show(f"TRL ({settings}, {tiles:.0f} tiles encoded in a step)", Steps(*steps, peak))
    return ours, peer


def parse():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.vision", description=__doc__)
    option, sizes = parser.add_argument, ("prompts", "group_size", "new_tokens", "steps")
    option("--model", default=WORKLOAD.model, help="a hub id or a folder, of SmolVLM's family")
    for name in sizes:
        usual = getattr(WORKLOAD, name)
        option(f"--{name.replace('_', '-')}", type=int, default=usual, help=f"default: {usual}")
    option("--micro-batch", type=int, help="TRL's rollouts in a pass; default: a group")
    options = parser.parse_args()
    model = str(Path(options.model).resolve()) if Path(options.model).is_dir() else options.model
    workload = replace(WORKLOAD, model=model, **{name: getattr(options, name) for name in sizes})
    if min(workload.prompts, workload.new_tokens, workload.steps - 1, workload.group_size - 1) < 1:
        parser.error("sizes must be at least 1, and --steps and --group-size at least 2")
    if options.micro_batch not in (None, *training.micro_batches(workload)):
        parser.error(f"--micro-batch must divide the {workload.rollouts} rollouts of a step")
    return workload, TrlSettings(options.micro_batch or workload.group_size, "dynamic")


def main():
    sys.stdout.reconfigure(line_buffering=True)
    try:
        with tempfile.TemporaryDirectory() as folder:
            return int(not is_met(*measure(*parse(), folder)))
    except MeasurementError as error:
        print(f"a measurement failed:\n{error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
