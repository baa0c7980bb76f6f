"""Checks `[compute]` and `[topology]`: the split of GPUs, the executor, and memory."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.compute import (
    CPU_OPTIONS,
    MEMORY_OPTIONS,
    SbatchOption,
    slurm_time_seconds,
)
from orchestrator.config.issues import Issue
from orchestrator.config.kind import EngineKind
from orchestrator.config.registry import ENGINES, load_kind
from orchestrator.config.settings import Settings
from orchestrator.models.shape import Architecture
from orchestrator.planning.inputs import GIB, GPU_GIB, PlanInputs
from orchestrator.planning.placement import gpus_per_node
from orchestrator.validation.context import RunContext
from orchestrator.wording import either, size

TYPE, ENGINE, URL = "topology.type", "topology.engine", "topology.url"
EXTRA_BODY = "topology.extra_body"
EXECUTOR, NODES = "compute.executor", "compute.nodes"
GPU_COUNT, GPU_TYPE = "compute.gpu_count", "compute.gpu_type"
TENSOR_PARALLEL = "topology.tensor_parallel"
INFERENCE = "topology.gpus_for_inference"
TRAINING = "topology.gpus_for_training"
REFERENCE = "topology.gpus_for_reference"

MAX_TENSOR_PARALLEL = 64
MAX_CPU_GRADER_PARAMETERS = 500_000_000
HOST_AND_PORT = re.compile(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}")

# The sbatch options that rlrun sets itself, each with the config key that controls it, if any.
RESERVED_SBATCH_OPTIONS = {
    "partition": "compute.slurm.partition",
    "account": "compute.slurm.account",
    "time": "compute.slurm.time",
    "signal": "compute.slurm.notice_s",
    "job-name": "name",
    "nodes": NODES,
    "array": "sweep.parallel",
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"), GPU_COUNT),
    **dict.fromkeys(("output", "error", "input", "open-mode", "export", "export-file")),
    **dict.fromkeys(("get-user-env", "clusters", "dependency", "kill-on-invalid-dep", "hold")),
    **dict.fromkeys(("requeue", "no-requeue", "ntasks", "ntasks-per-node", "ntasks-per-gpu")),
    **dict.fromkeys(("tasks-per-node", "wrap", "wait", "quiet", "test-only")),
    **dict.fromkeys(("help", "usage", "version")),
}
# These replace what rlrun would request, so they must be spelled in full for it to recognize them.
RESOURCE_OPTIONS = (*MEMORY_OPTIONS, *CPU_OPTIONS, "gres")
GPUS_IN_GRES = re.compile(r"(?:^|,)gpu(?::[^:,]+?)??(?::(\d{1,9}))?(?=,|$)")


def check_prerequisites(context: CheckContext) -> Iterator[Issue]:
    """Many of these keys only work when another key has a certain value."""
    settings = context.settings
    compute, topology = settings.compute, settings.topology
    # An engine's further options are in a table that is named after it.
    option_tables = {name: f"topology.{name}" for name in ENGINES if getattr(topology, name, None)}
    keys_in_use = {
        **dict.fromkeys(option_tables.values(), True),
        TYPE: topology.type != "colocated",
        URL: topology.url,
        NODES: compute.nodes > 1,
        INFERENCE: topology.gpus_for_inference,
        TRAINING: topology.gpus_for_training,
        REFERENCE: topology.gpus_for_reference,
        TENSOR_PARALLEL: topology.tensor_parallel > 1,
        "topology.cpu_trainers": topology.cpu_trainers > 1,
        "topology.cpu_replicas": topology.cpu_replicas > 1,
        "topology.cpu_reference": topology.cpu_reference,
        "topology.api_key_env": topology.api_key_env,
        EXTRA_BODY: topology.extra_body,
        "rollout.max_staleness": settings.rollout.max_staleness,
        "compute.slurm": compute.slurm,
        "compute.ray": compute.ray,
    }
    on_cpus = ("topology.cpu_trainers", "topology.cpu_replicas", "topology.cpu_reference")
    split = (INFERENCE, TRAINING, REFERENCE, *on_cpus, "rollout.max_staleness")
    own_servers = ("topology.cpu_replicas", INFERENCE, TENSOR_PARALLEL, *option_tables.values())
    # The key that decides, the value that it must have, whether it has, and the keys that need it.
    prerequisites = (
        (TYPE, '"single_node_split" or "multi_node"', topology.type != "colocated", split),
        (TYPE, '"multi_node"', topology.type == "multi_node", (NODES,)),
        (GPU_COUNT, "0", not compute.gpu_count, on_cpus),
        *(
            (ENGINE, f'"{name}"', topology.engine == name, (key,))
            for name, key in option_tables.items()
        ),
        (URL, "left out", not topology.url, own_servers),
        (URL, "set", topology.url, ("topology.api_key_env",)),
        (EXECUTOR, '"slurm"', compute.executor == "slurm", ("compute.slurm",)),
        (EXECUTOR, '"ray"', compute.executor == "ray", ("compute.ray",)),
    )
    for other, value, is_met, keys in prerequisites:
        for key in () if is_met else keys:
            if keys_in_use[key]:
                yield _unmet(context, key, other, value)
    yield from _engine_support_issues(context, keys_in_use)


def _engine_support_issues(context: CheckContext, keys_in_use: dict[str, Any]) -> Iterator[Issue]:
    supports: dict[str, Callable[[EngineKind], bool]] = {
        TENSOR_PARALLEL: lambda kind: kind.has_tensor_parallel,
        URL: lambda kind: kind.health_route is not None,
        TYPE: lambda kind: not kind.is_remote,
        EXTRA_BODY: lambda kind: kind.is_remote,
    }
    for key, is_supported in supports.items():
        if keys_in_use[key] and not is_supported(context.settings.topology.engine_kind):
            names = (
                f'"{name}"' for name, path in ENGINES.items() if is_supported(load_kind(path)())
            )
            yield _unmet(context, key, ENGINE, " or ".join(names))


def _unmet(context: CheckContext, key: str, other: str, value: str) -> Issue:
    message = f"cannot be used unless {other} is {value}; change that, or remove this"
    return context.error(key, message, other)


def check_multi_node(context: CheckContext) -> Iterator[Issue]:
    compute = context.settings.compute
    if context.settings.topology.type != "multi_node":
        return
    if compute.nodes < 2:
        message = 'multi_node needs 2 or more; for one node, use type = "single_node_split"'
        yield context.error(NODES, message, TYPE)
    if compute.executor == "local":
        message = 'the local executor has one node, and multi_node needs more; use "ray" or "slurm"'
        yield context.error(EXECUTOR, message, TYPE)


def check_gpu_split(context: CheckContext) -> Iterator[Issue]:
    compute, topology = context.settings.compute, context.settings.topology
    inference, training = topology.gpus_for_inference or 0, topology.gpus_for_training or 0
    reference = topology.gpus_for_reference
    used = inference + training + reference
    wants_gpus = used or compute.gpu_count or (compute.gpu_type and compute.gpu_count is None)
    if topology.type == "colocated" or not wants_gpus:
        return
    total = (compute.gpu_count or 0) * compute.nodes
    related = (INFERENCE, TRAINING, REFERENCE, GPU_COUNT, NODES, TYPE)
    free = total - reference
    example = f", such as {free // 2} and {free - free // 2}" if free > 1 else ""
    if not training or not (inference or topology.url):
        yield context.error(
            INFERENCE if training else TRAINING,
            f"{topology.type} needs a GPU for each role; set gpus_for_inference and "
            f"gpus_for_training to 1 or more{example}",
            *related,
        )
    elif used != total:
        product = f"{compute.nodes} nodes x {compute.gpu_count} = " if compute.nodes > 1 else ""
        available = "is not set" if compute.gpu_count is None else f"is {product}{total}"
        fixes = [f"set gpu_count = {used // compute.nodes}"] if used % compute.nodes == 0 else []
        if free > inference:
            fixes.append(f"set gpus_for_training = {free - inference}")
        elif example:
            fixes.append(f"lower gpus_for_inference and gpus_for_training{example}")
        yield context.error(
            INFERENCE,
            f"the split takes {used} GPUs ({inference} for inference + {training} for "
            f"training + {reference} for the reference), but compute.gpu_count {available}; "
            f"{', or '.join(fixes) or 'make them agree'}",
            *related,
        )


@requires(Access.FILES)
def check_sharding(run: RunContext) -> Iterator[Issue]:
    key = "topology.full_sharding"
    stages = [each for each in run.config.resolved_stages if each.trains]
    given = [each for each in stages if each.settings.topology.full_sharding is not None]
    has_ranks = any(
        max(each.settings.training_gpus, each.settings.topology.cpu_trainers) > 1 for each in given
    )
    for stage in given:
        shape = run.plan_inputs.stages[stage.name].shape
        is_quantized = stage.settings.model.quantization or (shape and shape.is_4bit)
        if stage.settings.topology.full_sharding and is_quantized:
            message = "cannot be true for a quantized model, which every rank holds whole"
            yield stage.located(Issue(key, message, related=("model.quantization",)))
        elif not has_ranks:
            message = "has no effect on a trainer of one rank; remove it"
            yield stage.located(Issue(key, message, "warning", (GPU_COUNT, TRAINING)))


def check_ray_address(run: RunContext) -> Iterator[Issue]:
    ray = run.config.compute.ray
    if ray and ray.address not in (None, "auto") and not HOST_AND_PORT.fullmatch(str(ray.address)):
        message = (
            'must be "auto" or the head\'s host and port, such as "10.0.0.1:6379", and rlrun must '
            "run on one of the cluster's nodes; Ray Client and the job server are not supported"
        )
        yield Issue("compute.ray.address", message, "warning", blocks_launch=True)


def check_slurm(context: CheckContext) -> Iterator[Issue]:
    compute = context.settings.compute
    if not (slurm := compute.slurm):
        return
    for number, text in enumerate(slurm.directives):
        if conflict := _directive_conflict(SbatchOption.read(text), compute.gpu_count):
            yield context.error(f"compute.slurm.directives.{number}", conflict)
    if slurm.gres_type and any(SbatchOption.read(each).name == "gres" for each in slurm.directives):
        message = "has no effect beside a --gres directive; remove one of the two"
        yield context.error("compute.slurm.gres_type", message, "compute.slurm.directives")
    elif slurm.gres_type and not any(gpus_per_node(each.settings) for each in context.run.views):
        message = f"has no effect, since no job asks for a GPU; set {GPU_COUNT}, or remove it"
        yield context.warning("compute.slurm.gres_type", message, GPU_COUNT, GPU_TYPE)
    limit_s = slurm_time_seconds(slurm.time) if slurm.time else None
    if slurm.notice_s and limit_s and slurm.notice_s >= limit_s:
        message = f"uses up the job's whole time limit of {limit_s} s; lower it, or raise `time`"
        yield context.error("compute.slurm.notice_s", message, "compute.slurm.time")


def _directive_conflict(option: SbatchOption, gpus: int | None) -> str | None:
    if option.name == "gres" and gpus is not None:
        asked = sum(int(count or 1) for count in GPUS_IN_GRES.findall(option.value or ""))
        if asked != gpus:
            return f"requests {asked} GPUs a node, but compute.gpu_count is {gpus}; make them agree"
    if option.name in RESOURCE_OPTIONS:
        return None
    # sbatch also accepts a prefix of an option's name.
    known = (*RESERVED_SBATCH_OPTIONS, *RESOURCE_OPTIONS)
    meant = next((each for each in known if each.startswith(option.name)), None)
    if meant is None:
        return None
    if meant in RESOURCE_OPTIONS:
        return f"is short for --{meant}; write it in full"
    key = RESERVED_SBATCH_OPTIONS[meant]
    fix = f"set {key}" if key else "remove it"
    return f"--{meant} clashes with how rlrun submits its jobs; {fix}"


@requires(Access.FILES)
def check_tensor_parallel(context: CheckContext) -> Iterator[Issue]:
    settings, architecture = context.settings, Architecture(context.model_json)
    degree = settings.topology.tensor_parallel
    if settings.topology.url:
        return
    if reasons := list(_why_not_parallel(degree, settings, architecture)):
        usable = either(_tensor_parallel_sizes(settings, architecture))
        message = f"{degree} {', and '.join(reasons)}; {usable} would work"
        yield context.error(TENSOR_PARALLEL, message, INFERENCE, GPU_COUNT, TYPE)


def _tensor_parallel_sizes(settings: Settings, architecture: Architecture) -> tuple[int, ...]:
    sizes = range(1, MAX_TENSOR_PARALLEL + 1)
    return tuple(each for each in sizes if not any(_why_not_parallel(each, settings, architecture)))


def _why_not_parallel(degree: int, settings: Settings, architecture: Architecture) -> Iterator[str]:
    gpus, heads, kv_heads = settings.inference_gpus, architecture.heads, architecture.kv_heads
    per_node = settings.compute.gpu_count or gpus
    if degree > max(per_node, 1):
        yield f"is more than the GPUs of one node ({per_node})"
    elif gpus % degree:
        yield f"does not divide the {gpus} inference GPUs"
    # Key/value heads are either divided among the GPUs or replicated evenly across them.
    if heads and kv_heads and (heads % degree or (kv_heads % degree and degree % kv_heads)):
        yield f"cannot split the model's {heads} attention heads and {kv_heads} key/value heads"


@requires(Access.FILES)
def check_memory(run: RunContext) -> Iterator[Issue]:
    """`validate` does not look at this machine, so it checks only a GPU that the config names."""
    for context in run.stages:
        settings, inputs = context.settings, run.plan_inputs.stages[context.stage.name]
        knows_device = Access.MACHINE in run.access or settings.compute.gpu_type
        if inputs.shape and knows_device and (context.trains or settings.set_names):
            yield from map(context.stage.located, _memory_issues(context, inputs))


def _memory_issues(context: CheckContext, inputs: PlanInputs) -> Iterator[Issue]:
    """Never an error, since the figure is an estimate."""
    from orchestrator.planning.memory.estimate import estimate_memory, fits_on_host
    from orchestrator.planning.memory.graders import ON_HOST
    from orchestrator.planning.memory.suggestions import suggest_settings
    from orchestrator.planning.memory.workload import Workload

    settings = context.settings
    workload = Workload.of(context.stage, inputs, context.trains)
    if workload is None:
        return
    device, gpu_type = workload.device, settings.compute.gpu_type
    if device.capacity is None:
        if device.is_gpu:
            fix = f'add its size to the name, as in "{device.name} 48GB"'
            reason = f"this GPU is not known; {fix}" if gpu_type else "name a GPU"
            yield context.note(GPU_TYPE, f"skipped the check of memory: {reason}")
        return
    if not fits_on_host(workload):
        yield context.warning(
            "training.offload_optimizer",
            f"needs {size(workload.offloaded_bytes)} of host memory besides the model, and this "
            f"machine has {size(workload.host_memory or 0)} in all; remove it",
            "model",
        )
    for each in workload.graders:
        if each.place == ON_HOST and each.parameters > MAX_CPU_GRADER_PARAMETERS:
            yield Issue(
                f"{each.keys[0]}.device",
                "the model runs on the CPU, where it will be slow; name a GPU that the run leaves "
                f'free, such as "cuda:{max(1, gpus_per_node(settings))}"',
                "note",
            )
    worst = max(estimate_memory(workload), key=lambda memory: memory.peak_bytes)
    if worst.fits:
        return
    sizes = _tensor_parallel_sizes(settings, Architecture(context.model_json))
    options = []
    for changes, quantized in suggest_settings(workload, sizes):
        flags = " ".join(f"--set {key}={str(value).lower()}" for key, value in changes.items())
        tables = [f'`quantization = "nf4"` for the {role}' for role in quantized]
        options.append(" and ".join(filter(None, [flags, *tables])))
    fix = f"it would fit with {', or with '.join(options)}"
    if not options:
        larger = (name for name, gib in GPU_GIB.items() if gib * GIB >= worst.peak_bytes)
        more = "more GPUs" + next((f", a GPU such as {name}" for name in larger), "")
        needed = more if device.is_gpu else "more memory"
        fix = f"no setting saves enough, so it takes {needed} or a smaller model"
    if images := workload.images:
        fix += f". An image takes {images.tokens:,} tokens, which model.max_pixels may lower"
    yield context.warning(
        GPU_TYPE if gpu_type and device.is_gpu else "model.base",
        f"{'the run' if worst.role == 'all' else worst.role} needs an estimated "
        f"{size(worst.peak_bytes)} of memory, which does not fit in the {size(device.capacity)} "
        f"of {device.name}; {fix}",
        *("model", "rollout", "training", "topology", "compute"),
    )


@requires(Access.FILES)
def check_engine_speed(run: RunContext) -> Iterator[Issue]:
    """On a GPU, only the tuned path has a paged cache and a captured decoding step."""
    for context in run.stages:
        settings, inputs = context.settings, run.plan_inputs.stages[context.stage.name]
        shape, is_builtin = inputs.shape, settings.topology.engine_kind.runs_in_driver
        if not (shape and is_builtin and context.trains and context.stage.spec.samples_rollouts):
            continue
        needs_builtin = shape.is_4bit or settings.model.quantization
        if shape.path != "tuned" and inputs.device(settings).is_gpu and not needs_builtin:
            message = (
                f"the built-in engine samples this model on its {shape.path} path, which is slow "
                'on a GPU; engine = "vllm" should be several times faster'
            )
            yield context.stage.located(context.note(ENGINE, message))


RUN_CHECKS = (check_sharding, check_ray_address, check_memory, check_engine_speed)
STAGE_CHECKS = (
    check_prerequisites,
    check_multi_node,
    check_gpu_split,
    check_slurm,
    check_tensor_parallel,
)
