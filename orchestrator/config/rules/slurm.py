"""Rules for `executor = "slurm"`."""

import re
from collections.abc import Iterator

from orchestrator.config.compute import SbatchOption, slurm_time_seconds
from orchestrator.config.issues import Issue
from orchestrator.config.run import Config

OPTIONS_WITH_KEYS = {
    "partition": "compute.slurm.partition",
    "account": "compute.slurm.account",
    "time": "compute.slurm.time",
    "signal": "compute.slurm.notice_s",
    "job-name": "name",
    "nodes": "compute.nodes",
    "array": "sweep.parallel",
    **dict.fromkeys(
        ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"), "compute.gpu_count"
    ),
}
OTHER_OWN_OPTIONS = (
    "output", "error", "input", "open-mode", "export", "export-file", "get-user-env", "clusters",
    "dependency", "kill-on-invalid-dep", "hold", "requeue", "no-requeue", "ntasks",
    "ntasks-per-node", "ntasks-per-gpu", "tasks-per-node", "wrap", "wait", "quiet", "test-only",
    "help", "usage", "version",
)  # fmt: skip
# These take the place of what rlrun would ask for, so it must be able to recognise them.
MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
CPU_OPTIONS = ("cpus-per-task", "cpus-per-gpu")
REPLACING_OPTIONS = (*MEMORY_OPTIONS, *CPU_OPTIONS, "gres")
GPUS_IN_GRES = re.compile(r"(?:^|,)gpu(?::[^:,]+?)??(?::(\d{1,9}))?(?=,|$)")


def _directives_are_free(config: Config) -> Iterator[Issue]:
    for number, text in enumerate(config.compute.slurm.directives if config.compute.slurm else ()):
        if clash := _clash(SbatchOption.read(text), config.compute.gpu_count):
            yield Issue(f"compute.slurm.directives.{number}", clash)


def _clash(directive: SbatchOption, gpus: int | None) -> str | None:
    name = directive.name
    if name == "gres" and gpus is not None:
        asked = sum(int(count or 1) for count in GPUS_IN_GRES.findall(directive.value or ""))
        if asked != gpus:
            return f"has {asked} GPUs a node, and compute.gpu_count is {gpus}; make them agree"
    if name in REPLACING_OPTIONS:
        return None
    # sbatch also takes the beginning of an option's name.
    known = (*OPTIONS_WITH_KEYS, *OTHER_OWN_OPTIONS, *REPLACING_OPTIONS)
    meant = next((option for option in known if option.startswith(name)), None)
    if meant in REPLACING_OPTIONS:
        return f"is short for --{meant}; write it in full"
    fix = f"set {OPTIONS_WITH_KEYS[meant]}" if meant in OPTIONS_WITH_KEYS else "remove it"
    return meant and f"--{meant} clashes with how rlrun submits its jobs; {fix}"


def _notice_is_within_the_limit(config: Config) -> Iterator[Issue]:
    slurm = config.compute.slurm
    limit_s = slurm_time_seconds(slurm.time) if slurm and slurm.time else None
    if slurm and slurm.notice_s and limit_s and slurm.notice_s >= limit_s:
        message = f"leaves nothing of the job's {limit_s} s; lower it, or raise `time`"
        yield Issue("compute.slurm.notice_s", message, related=("compute.slurm.time",))


RULES = (_directives_are_free, _notice_is_within_the_limit)
