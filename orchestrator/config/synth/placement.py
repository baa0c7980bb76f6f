"""The GPUs of a job, and how an RL job splits them."""

from orchestrator.config.synth.ledger import Ledger, is_count, show, within
from orchestrator.errors import did_you_mean

# synth-ai's client reads the older spelling, so that comes first.
TOPOLOGIES = ("topology", "compute.topology")
SPLIT = {
    "topology.gpus_for_inference": "gpus_for_vllm",
    "topology.gpus_for_training": "gpus_for_training",
    "topology.gpus_for_reference": "gpus_for_ref",
}
PLACEMENTS = ("none", "shared", "dedicated")
PLACEMENT_KEYS = ("reference.placement", *within(TOPOLOGIES, "reference_placement"))


def compute(ledger: Ledger) -> None:
    for key in within(["compute"], "gpu_type gpu_count nodes"):
        ledger.take(key, key)


def topology(ledger: Ledger) -> None:
    counts = [ledger.take(native, *within(TOPOLOGIES, name)) for native, name in SPLIT.items()]
    gpus, nodes = ledger.get("compute.gpu_count"), ledger.get("compute.nodes")
    # synth-ai never shares a GPU between server and trainer, so several GPUs imply a split.
    if is_count(nodes) and nodes > 1:
        implied = "multi_node"
    elif any(counts) or (is_count(gpus) and gpus > 1):
        implied = "single_node_split"
    else:
        implied = "colocated"
    layout = ledger.take("topology.type", *within(TOPOLOGIES, "type"), default=implied)
    ledger.sources["topology"] = next(iter(ledger.given(*TOPOLOGIES, "compute.gpu_count")), "")
    parallel = [*within(TOPOLOGIES, "tensor_parallel"), "vllm.tensor_parallel_size"]
    ledger.take("topology.tensor_parallel", *parallel)
    ledger.take("rollout.max_total_tokens", "vllm.max_model_len")
    if layout != "colocated" or ledger.given("vllm", *parallel):
        ledger.put("topology.engine", "vllm")
    _reference(ledger)


def _reference(ledger: Ledger) -> None:
    native = "topology.gpus_for_reference"
    stated = ledger.given(*PLACEMENT_KEYS)
    ledger.compare(stated, "error", settled_by=[native])
    ledger.dismiss(stated, f"`{native}` says whether the reference model has its own GPUs")
    parallel = ledger.count("reference.tp")
    ledger.dismiss(
        within(["reference"], "port tp health_max_wait_s health_interval_ms"),
        "the reference model is not a server here",
    )
    key, placement = next(iter(stated.items()), (PLACEMENT_KEYS[0], "none"))
    gpus, gpus_key = ledger.written(native) or 0, ledger.sources.get(native)
    if placement not in PLACEMENTS:
        ledger.report(
            key, f"{show(placement)} is not known{did_you_mean(str(placement), PLACEMENTS)}"
        )
    elif gpus_key and is_count(gpus) and placement != "dedicated":
        says = show(placement) if stated else 'missing, which means "none"'
        message = (
            f"keeps {gpus} of the GPUs for a reference model, but `{key}` is {says}; "
            'set that to "dedicated", or give the GPUs to training'
        )
        ledger.report(gpus_key, message, related=stated, settled_by=[native])
    elif placement == "dedicated" and type(gpus) is int and 0 <= gpus < (parallel or 1):
        message = (
            f'"dedicated" needs `gpus_for_ref` of {parallel or 1} or more, but it is {gpus}; '
            'raise that, or write "none"'
        )
        related = ledger.given(*within(TOPOLOGIES, "gpus_for_ref"), "reference.tp")
        ledger.report(key, message, related=related, settled_by=[native])
