"""Checks rlrun on this machine's first GPU, offline, and writes the results to one JSON file.
It exits with 1 if a check does not pass. A speed that misses its target is only recorded."""

import argparse
import os
import re
import signal
import sys
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from zipfile import ZipFile

from tests.gpu.check.runner import ROOT, Check, run_checks

HERE = "tests.gpu.check"
MACHINE = Check("machine", f"{HERE}.machine:describe", 30, is_prerequisite=True)
CHECKS = (
    Check("attention", f"{HERE}.attention:trees", 6),
    Check("trainer", f"{HERE}.agreement:trainer", 15),
    Check("sampler", f"{HERE}.agreement:sampler", 60),
    Check("optimizer", f"{HERE}.optimizer:updates", 10),
    Check("qlora", f"{HERE}.agreement:qlora", 25),
    Check("families", f"{HERE}.agreement:families", 30),
    Check("waits", f"{HERE}.waits:count", 12),
    Check("memory", f"{HERE}.memory:against_the_plan", 35),
    Check("resume", f"{HERE}.launches:kill_and_resume", 50),
    Check("step", f"{HERE}.launches:step", 40),
    Check("trl", f"{HERE}.speed:trl_step", 45),
    Check("trainer-speed", f"{HERE}.speed:long_sequences", 15),
    Check("decoding-speed", f"{HERE}.speed:decoding", 18),
    Check("cudnn", f"{HERE}.speed:cudnn", 10),
)
TUNING = (
    Check("tune-trainer", f"{HERE}.tuning:trainer", 60),
    Check("tune-decoding", f"{HERE}.tuning:decoding", 120),
)
MINUTES = 7.8
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def parse(arguments):
    parser = argparse.ArgumentParser(f"python -m {HERE}", description=__doc__)
    option = parser.add_argument
    names, others = (", ".join(check.name for check in each) for each in (CHECKS, TUNING))
    option("checks", nargs="*", metavar="CHECK", help=f"default: {names}; also {others}")
    option("--output", type=Path, default="gpu-check.json", help="default: %(default)s")
    option("--minutes", type=float, default=MINUTES, help="for all checks; default: %(default)s")
    option("--profile", type=Path, metavar="FOLDER", help="profile the two speed checks into it")
    option("--kit", type=Path, metavar="FOLDER", help="default: .gpu-kit, if it exists")
    option("--rehearse", action="store_true", help="run the same code on the CPU, at tiny sizes")
    options = parser.parse_args(arguments)
    if unknown := set(options.checks) - {check.name for check in (MACHINE, *CHECKS, *TUNING)}:
        parser.error(f"no check is named {min(unknown)}; there are {names}, {others}")
    if not 0 < options.minutes < float("inf"):
        parser.error("--minutes must be a number above 0")
    if options.output.is_dir():
        parser.error(f"--output: {options.output} is a folder")
    options.wheels = sorted((options.kit or ROOT / ".gpu-kit").glob("*.whl"))
    if options.kit and not options.wheels:
        parser.error(f"--kit: {options.kit} has no wheels")
    ours = f"3.{sys.version_info.minor}"
    tags = (re.search(r"-cp3(\d+)-cp3", wheel.name) for wheel in options.wheels)
    if others := {f"3.{tag[1]}" for tag in tags if tag} - {ours}:
        mismatch = (
            f"{options.wheels[0].parent} is for Python {min(others)}, and this is {ours}; "
            f"`make gpu-kit KIT='--python-version {ours}'` gathers one for it"
        )
        if options.kit:
            parser.error(mismatch)
        # The machine that gathered a kit for another one may have all it needs itself.
        print(f"The kit is not used: {mismatch}", flush=True)
        options.wheels = []
    return options


def environment(wheels, site):
    """Unpacks the wheels for the checks' processes alone. That needs no pip, and leaves the
    machine's packages as they are."""
    for wheel in wheels:
        with ZipFile(wheel) as archive:
            archive.extractall(site)
    path = filter(None, (str(ROOT), str(site), os.environ.get("PYTHONPATH")))
    # Without bytecode, each of a score of processes would compile torch and transformers again.
    return (
        os.environ | OFFLINE | {"PYTHONPATH": os.pathsep.join(path), "PYTHONDONTWRITEBYTECODE": ""}
    )


def one_gpu(rehearsal):
    """With several in sight, TRL would spread its work over all of them."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    order = os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # as rlrun and nvidia-smi number them
    return {"CUDA_VISIBLE_DEVICES": "" if rehearsal else first, "CUDA_DEVICE_ORDER": order}


def main(arguments=None):
    options = parse(arguments)
    named = [check for check in (*CHECKS, *TUNING) if check.name in options.checks]
    chosen = named if options.checks else CHECKS
    header = {
        "rehearsal": options.rehearse,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "kit": [wheel.name for wheel in options.wheels],
    }
    if options.rehearse:
        header["note"] = "This ran on a CPU at tiny sizes. No figure here says anything of a GPU."
    for folder in filter(None, (options.output.parent, options.profile)):
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as workspace:
        settings = {
            "workspace": workspace,
            "rehearsal": options.rehearse,
            "profiles": options.profile and str(options.profile.resolve()),
        }
        variables = environment(options.wheels, Path(workspace, "site-packages"))
        variables |= one_gpu(options.rehearse)
        seconds = 60 * options.minutes
        report = run_checks([MACHINE, *chosen], settings, options.output, header, seconds, variables)  # fmt: skip
    passed = sum(each["status"] == "passed" for each in report["checks"].values())
    where = "in a rehearsal on the CPU" if options.rehearse else f"in {report['seconds']:.0f} s"
    print(f"{passed} of {len(report['checks'])} checks passed {where}; see {options.output}")
    return int(not report["passed"])


if __name__ == "__main__":
    for ending in (signal.SIGTERM, signal.SIGHUP):  # so that the running check is ended too
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
