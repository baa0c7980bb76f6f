"""The host memory that a job's weights need on a node whose GPUs do the work."""

from collections import Counter

from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.planning.memory.graders import ON_HOST
from orchestrator.planning.memory.vision import image_cache
from orchestrator.planning.memory.workload import Workload
from orchestrator.planning.placement import gpus_per_node, place_processes


def host_memory(work: Workload, stage: ResolvedStage) -> int:
    """In bytes, on the fullest node, and without what each process needs to run at all."""
    settings = stage.settings
    placement = place_processes(stage, max(1, gpus_per_node(settings)))
    replicas = max(Counter(slot.node for slot in placement.replicas).values(), default=0)
    # The ranks of a node hold one whole model between them, to load or to save it. An export may
    # hold it in float32. vLLM streams its weights, but the built-in servers each load theirs whole.
    largest = max(each.shape.parameters for each in (work, *work.trained, *work.frozen))
    passing = max(4 * largest, 0 if work.has_paged_cache else replicas * work.model_bytes)
    # A grader's model also passes through the host on its way to a GPU.
    passing = max([passing, *(each.peak_bytes for each in work.graders if each.place != ON_HOST)])
    passing += (work.grader_bytes(ON_HOST) + image_cache(work)).total()
    if not work.trains:
        return passing
    asleep = 0 if work.is_split or not work.child_processes else replicas * work.model_bytes
    offloaded = work.offloaded_bytes // max(1, len(placement.trainers))
    if work.shards == 1:  # each rank has all of an adapter's state
        offloaded = work.offloaded_bytes * max(
            (slot.processes for slot in placement.trainers), default=1
        )
    return passing + asleep + work.published_bytes + offloaded
