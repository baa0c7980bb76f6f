"""Finds a cluster's own name for a type of GPU. Each site chooses these names freely."""

import logging
import re

from orchestrator.config.compute import GpuType
from orchestrator.errors import InputError
from orchestrator.slurm_client import SlurmError, run_slurm_command

log = logging.getLogger(__name__)

BINDING = re.compile(r"\([^)]*\)")
"""The sockets of a resource, as in `gpu:a100:4(S:0,1)`."""


def find_gres_type(gpu_type: str, *sinfo_options: str) -> str | None:
    """Returns the name to put in `--gres`, or None if any GPU must do. A job that gets another type
    refuses to train. Raises `InputError` if the cluster has no such name, or several."""
    try:
        listing = run_slurm_command("sinfo", "--noheader", "--format=%G", *sinfo_options)
    except SlurmError as error:
        log.warning("the job asks for any GPU, since their types cannot be listed: %s", error)
        return None
    names = _gres_types(listing)
    if not names:
        log.warning(
            "the job asks for any GPU, since SLURM lists no types here; if the nodes differ, "
            "choose them with compute.slurm.partition or a --constraint in compute.slurm.directives"
        )
        return None
    fits = {name: fit for name in names if (fit := _fit(GpuType.read(gpu_type), name))}
    best = [name for name, fit in fits.items() if fit == max(fits.values())]
    if len(best) == 1:
        return best[0]
    found = f"could be any of {', '.join(best)}" if best else f"is none of {', '.join(names)}"
    raise InputError(
        f"compute.gpu_type: among the GPUs that `{' '.join(('sinfo', *sinfo_options))}` lists, "
        f"{gpu_type} {found}; set compute.slurm.gres_type to the one that you mean"
    )


def _gres_types(listing: str) -> list[str]:
    resources = (each.split(":") for each in re.split(r"[,\s]+", BINDING.sub("", listing)))
    typed = {parts[1] for parts in resources if parts[0] == "gpu" and len(parts) > 2}
    return sorted(typed - {"no_consume"})


def _fit(wanted: GpuType, name: str) -> tuple[int, ...] | None:
    """How well a site's name fits, for comparison with others. None if it is another GPU."""
    offered = GpuType.read(name.replace("_", " "))
    own, other = set(wanted.words), set(offered.words)
    model = next((word for word in wanted.words if not word.isalpha()), None)
    is_model = model in other if model else own <= other
    is_other_size = wanted.gib and offered.gib and wanted.gib != offered.gib
    if not is_model or is_other_size or ("MIG" in own) != ("MIG" in other):
        return None
    return len(own & other), wanted.gib == offered.gib, -len(other - own)
