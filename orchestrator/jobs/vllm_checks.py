"""What must hold of a vLLM that the run starts."""

from typing import TYPE_CHECKING

from orchestrator.errors import InputError
from orchestrator.inference.vllm.command import find_vllm
from orchestrator.models.source import ModelSource
from orchestrator.planning.plan import Job
from orchestrator.stages.devices import assign_devices

if TYPE_CHECKING:
    from orchestrator.stages.resources import Resources


def check_vllm(job: Job, workspace: "Resources") -> None:
    if not _starts_vllm(workspace) or not (job.kind == "rl" or job.sets):
        return
    find_vllm()
    if job.trains and not workspace.config.model.lora and not can_reload(workspace, workspace.base):
        raise InputError(
            "topology.engine: on a CPU, vLLM can't update an output head that is tied to the "
            'embeddings, as this model\'s is; set model.lora, or use engine = "builtin"'
        )


def can_reload(workspace: "Resources", model: ModelSource) -> bool:
    """On a CPU, vLLM keeps a packed copy of a tied head, and a reload leaves that as it was."""
    if not _starts_vllm(workspace) or not getattr(
        model.text_config(), "tie_word_embeddings", False
    ):
        return True
    return bool(assign_devices(workspace.resolved, workspace.run.cluster).replicas[0].gpus)


def _starts_vllm(workspace: "Resources") -> bool:
    topology = workspace.config.topology
    return topology.engine == "vllm" and not topology.url
