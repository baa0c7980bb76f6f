"""What must hold of a vLLM that the run starts."""

from typing import TYPE_CHECKING

from orchestrator.errors import InputError
from orchestrator.inference.vllm.installation import find_vllm
from orchestrator.jobs.stations import stations
from orchestrator.models.source import ModelSource
from orchestrator.planning.plan import Job

if TYPE_CHECKING:
    from orchestrator.jobs.workspace import Workspace


def check_vllm(job: Job, workspace: "Workspace") -> None:
    if not _starts_vllm(workspace) or not (job.kind == "rl" or job.sets):
        return
    find_vllm()
    if job.trains and not workspace.config.model.lora and not can_reload(workspace, workspace.base):
        raise InputError(
            "topology.engine: on a CPU, vLLM can't update an output head that is tied to the "
            'embeddings, as this model\'s is; set model.lora, or use engine = "builtin"'
        )


def can_reload(workspace: "Workspace", model: ModelSource) -> bool:
    """On a CPU, vLLM keeps a packed copy of a tied head, and a reload leaves that as it was."""
    if not _starts_vllm(workspace) or not getattr(
        model.text_config(), "tie_word_embeddings", False
    ):
        return True
    return bool(stations(workspace.config, workspace.cluster).replicas[0].gpus)


def _starts_vllm(workspace: "Workspace") -> bool:
    topology = workspace.config.topology
    return topology.engine == "vllm" and not topology.url
