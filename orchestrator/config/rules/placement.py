"""Rules for hardware, topology, engine and executor."""

from collections.abc import Iterator

from orchestrator.config.issues import Issue
from orchestrator.config.run import Config

TYPE, ENGINE, URL, EXECUTOR = "topology.type", "topology.engine", "topology.url", "compute.executor"
GPU_COUNT, NODES, PARALLEL = "compute.gpu_count", "compute.nodes", "topology.tensor_parallel"
INFERENCE, TRAINING, REFERENCE = SPLIT = (
    "topology.gpus_for_inference",
    "topology.gpus_for_training",
    "topology.gpus_for_reference",
)


def _keys_are_honoured(config: Config) -> Iterator[Issue]:
    compute, topology = config.compute, config.topology
    is_split, is_vllm = topology.type != "colocated", topology.engine == "vllm"
    split = '"single_node_split" or "multi_node"'
    on_cpus = {
        "topology.cpu_trainers": topology.cpu_trainers > 1,
        "topology.cpu_replicas": topology.cpu_replicas > 1,
        "topology.cpu_reference": topology.cpu_reference,
    }
    # A key, its value if it asks for something, whether that can be given, and by what.
    demands = (
        (INFERENCE, topology.gpus_for_inference, is_split, TYPE, split),
        (TRAINING, topology.gpus_for_training, is_split, TYPE, split),
        (REFERENCE, topology.gpus_for_reference, is_split, TYPE, split),
        *((key, is_asked, is_split, TYPE, split) for key, is_asked in on_cpus.items()),
        *((key, asked, not compute.gpu_count, GPU_COUNT, "0") for key, asked in on_cpus.items()),
        ("topology.cpu_replicas", topology.cpu_replicas > 1, not topology.url, URL, "left out"),
        ("rollout.max_staleness", config.rollout.max_staleness, is_split, TYPE, split),
        (NODES, compute.nodes > 1, topology.type == "multi_node", TYPE, '"multi_node"'),
        (PARALLEL, topology.tensor_parallel > 1, is_vllm, ENGINE, '"vllm"'),
        ("topology.vllm", topology.vllm, is_vllm, ENGINE, '"vllm"'),
        (URL, topology.url, topology.engine != "builtin", ENGINE, '"vllm" or "openai"'),
        (INFERENCE, topology.gpus_for_inference, not topology.url, URL, "left out"),
        (PARALLEL, topology.tensor_parallel > 1, not topology.url, URL, "left out"),
        ("topology.vllm", topology.vllm, not topology.url, URL, "left out"),
        ("topology.api_key_env", topology.api_key_env, topology.url, URL, "a URL"),
        (TYPE, is_split, topology.engine != "openai", ENGINE, '"builtin" or "vllm"'),
        ("compute.slurm", compute.slurm, compute.executor == "slurm", EXECUTOR, '"slurm"'),
        ("compute.ray", compute.ray, compute.executor == "ray", EXECUTOR, '"ray"'),
    )
    for key, is_asked, can_be_given, decider, needed in demands:
        if is_asked and not can_be_given:
            message = f"can't be honoured unless {decider} is {needed}; set that, or remove this"
            yield Issue(key, message, related=(decider,))


def _nodes_can_be_reached(config: Config) -> Iterator[Issue]:
    if config.topology.type != "multi_node":
        return
    if config.compute.nodes < 2:
        message = 'multi_node needs 2 or more; for one node, use type = "single_node_split"'
        yield Issue(NODES, message, related=(TYPE,))
    if config.compute.executor == "local":
        message = 'the local executor has one node, and multi_node needs more; use "ray" or "slurm"'
        yield Issue(EXECUTOR, message, related=(TYPE,))


def _split_adds_up(config: Config) -> Iterator[Issue]:
    compute, topology = config.compute, config.topology
    inference, training = topology.gpus_for_inference, topology.gpus_for_training
    reference = topology.gpus_for_reference
    used = (inference or 0) + (training or 0) + reference
    wants_gpus = used or compute.gpu_count or (compute.gpu_type and compute.gpu_count is None)
    if topology.type == "colocated" or not wants_gpus:
        return
    total = (compute.gpu_count or 0) * compute.nodes
    grounds = (*SPLIT, GPU_COUNT, NODES, TYPE)
    free = total - reference
    example = f", such as {free // 2} and {free - free // 2}" if free > 1 else ""
    if not training or not (inference or topology.url):
        yield Issue(
            INFERENCE if training else TRAINING,
            f"{topology.type} needs a GPU for each role; set gpus_for_inference and "
            f"gpus_for_training to 1 or more{example}",
            related=grounds,
        )
    elif used != total:
        each = f"{compute.nodes} nodes x {compute.gpu_count} = " if compute.nodes > 1 else ""
        there = f"is {each}{total}" if compute.gpu_count is not None else "is not set"
        fixes = [f"set gpu_count = {used // compute.nodes}"] if used % compute.nodes == 0 else []
        if (rest := total - (inference or 0) - reference) > 0:
            fixes.append(f"set gpus_for_training = {rest}")
        elif example:
            fixes.append(f"lower gpus_for_inference and gpus_for_training{example}")
        yield Issue(
            INFERENCE,
            f"the split takes {used} GPUs ({inference or 0} for inference + {training} for "
            f"training + {reference} for the reference), but compute.gpu_count {there}; "
            f"{', or '.join(fixes) or 'make them agree'}",
            related=grounds,
        )


def _reference_is_used(config: Config) -> Iterator[Issue]:
    if config.algorithm.kl_coef or not config.has_rl_stage:
        return
    if config.topology.cpu_reference:
        message = "has no effect, since algorithm.kl_coef is 0; remove it, or set kl_coef"
        yield Issue("topology.cpu_reference", message, "warning", related=("algorithm.kl_coef",))
    if config.topology.gpus_for_reference:
        yield Issue(
            REFERENCE,
            "the reference model is needed only for KL, and algorithm.kl_coef is 0, so these "
            "GPUs would idle; give them to training, or set kl_coef",
            "warning",
            related=("algorithm.kl_coef",),
        )


def _endpoint_is_named(config: Config) -> Iterator[Issue]:
    if config.topology.engine == "openai" and not config.topology.url:
        message = 'is required by engine = "openai"; set it, as in "http://localhost:8000/v1"'
        yield Issue(URL, message, related=(ENGINE,))


def _endpoint_can_honour(config: Config) -> Iterator[Issue]:
    if not config.topology.is_remote or not (model := config.model):
        return
    settings = {
        "model.revision": model.revision,
        "model.dtype": model.dtype != "auto",
        "model.chat_template": model.chat_template,
        "rollout.max_prompt_tokens": config.rollout.max_prompt_tokens,
    }
    for key in (key for key, is_set in settings.items() if is_set):
        message = "has no effect on an endpoint, which has its own model and tokenizer; remove it"
        yield Issue(key, message, "warning", related=(ENGINE,))


RULES = (
    _keys_are_honoured,
    _nodes_can_be_reached,
    _split_adds_up,
    _reference_is_used,
    _endpoint_is_named,
    _endpoint_can_honour,
)
