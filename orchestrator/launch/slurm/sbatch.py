"""Hands scripts to SLURM: all of a submission's jobs, or none."""

import logging
import os
import re
import secrets
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from orchestrator.config.compute import SbatchOption
from orchestrator.errors import InputError
from orchestrator.launch.slurm.script import BatchJobPlan, SlurmRequest, log_file, log_pattern
from orchestrator.slurm_client import SLURM_PROGRAMS, SlurmError, run_slurm_command
from orchestrator.store import files
from orchestrator.store.permissions import restricted_copy
from orchestrator.store.run_folder import RunFolder

log = logging.getLogger(__name__)

JOB_ID = re.compile(r"^(?:Submitted batch job )?(\d+)(?:;\S*)?$", re.MULTILINE)


def require_slurm() -> None:
    for program in (each for each in SLURM_PROGRAMS if not shutil.which(each)):
        raise InputError(
            f'compute.executor is "slurm", and `{program}` is not on the PATH; run this on the '
            "cluster's login node, or add --set compute.executor=local --set compute.slurm="
        )


def capped_to_nodes(request: SlurmRequest) -> SlurmRequest:
    """An estimate must not make a job too large for every node."""
    partition = [str(each) for each in request.directives if each.name == "partition"]
    with suppress(SlurmError, ValueError):
        nodes = run_slurm_command(
            "sinfo", "--noheader", "--exact", "--format=%c %m", *partition
        ).splitlines()
        memory, cpus = max(  # memory first, since too few CPUs only slow a job down
            (min(request.memory_mib, int(memory)), min(request.cpus, int(cpus)))
            for cpus, memory in map(str.split, nodes)
        )
        cut = replace(request, cpus=cpus, memory_mib=memory)
        for wanted, asked in zip(request.options, cut.options, strict=True):
            if wanted != asked:
                log.warning("no node has room for %s, so the job asks for %s", wanted, asked)
        return cut
    return request


class Submission:
    """Its jobs are held until the block ends, so that none starts before its folder lists it."""

    def __init__(self, name: str, folder: Path, configs: list[Path]) -> None:
        self._name, self._folder = re.sub(r"[^A-Za-z\d_.]+", "-", name).strip("-")[:24], folder
        self._configs = configs
        self._token = secrets.token_hex(4)
        self._names: list[str] = []
        self.ids: list[str] = []

    def add(self, part: BatchJobPlan, script: str, *placing: SbatchOption) -> None:
        """The script's options are also passed here, where they outrank `SBATCH_` variables."""
        stage = re.sub(r"[^A-Za-z\d_.]+", "-", part.stage)
        stem = f"{self._token}-{len(self.ids) + 1}-{stage}"
        file = self._folder / f"{stem}.sh"
        with restricted_copy(file, self._configs) as draft:  # it quotes `setup`
            draft.write_text(script, encoding="utf-8", errors="backslashreplace")
        is_array = any(each.name == "array" for each in placing)
        self._log_name = f"{stem}{'-%a' * is_array}.log"
        self._names.append(f"{self._name or 'run'}-{stage}-{self._token}")
        options = (
            *("--parsable", "--hold", "--ignore-pbs", f"--job-name={self._names[-1]}"),
            f"--output={log_pattern(self._folder, self._log_name)}",
            *map(str, (*placing, *part.request.options)),
        )
        try:
            answer = run_slurm_command("sbatch", *options, str(file))
        except SlurmError as error:
            raise InputError(f"SLURM did not take the job for `{part.stage}`:\n{error}") from None
        if not (match := JOB_ID.search(answer)):
            raise InputError(f"`sbatch` gave no job's id, but: {answer.strip():.500}")
        self.ids.append(match[1])

    def entry(
        self, part: BatchJobPlan, folder: RunFolder, task: int | None = None
    ) -> dict[str, Any]:
        """Of the job that was added last, for `run.json`."""
        output = log_file(self._folder, self._log_name, task or 0)
        return {
            "id": self.ids[-1] if task is None else f"{self.ids[-1]}_{task}",
            "name": self._names[-1],
            "stage": part.stage,
            "jobs": [job.name for job in part.jobs],
            "log": os.path.relpath(output, folder.path),
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        is_released = False
        try:
            if error is None:
                run_slurm_command("scontrol", "release", ",".join(self.ids))
                is_released = True
        finally:
            # By name, since an sbatch that timed out may have been heard all the same.
            for name in () if is_released else reversed(self._names):
                with suppress(SlurmError):
                    run_slurm_command("scancel", f"--name={name}")


def record_jobs(folder: RunFolder, jobs: list[dict[str, Any]]) -> None:
    files.remove(folder.stop_request)
    record = {"folder": os.path.realpath(folder.path), "jobs": jobs, "has_ended": False}
    folder.update_run(slurm=record)
