"""The models that graders and fixed seats run in the main process, and their memory."""

from typing import NamedTuple

from orchestrator.config.graders import LocalModel
from orchestrator.config.resolved_stage import ResolvedStage
from orchestrator.config.seats import FixedSeat
from orchestrator.config.settings import Settings
from orchestrator.inference.builtin.gpu_memory import SamplingMemory
from orchestrator.planning.inputs import Device, PlanInputs
from orchestrator.planning.placement import gpus_per_node, place_processes, trains_in_driver

ON_HOST, ON_OWN_GPU = "host", "graders"
MASK_BYTES = 3
"""For each pair of tokens in a padded row, there is a mask of booleans and one of numbers."""


class GraderModel(NamedTuple):
    keys: tuple[str, ...]
    """The tables of the graders that share it, as the file has them."""
    place: str
    """`ON_HOST` beside a run's GPUs, `ON_OWN_GPU`, or the role of the devices that it shares."""
    parameters: int
    peak_bytes: int


def grader_models(stage: ResolvedStage, inputs: PlanInputs) -> tuple[GraderModel, ...]:
    """It leaves out those whose sizes are unknown."""
    found: dict[LocalModel, GraderModel] = {}
    device = inputs.device(stage.settings)
    settings = stage.settings
    for key, user, model in (*settings.grader_models(), *settings.seat_models()):
        if shape := inputs.other_shapes.get((model.location, model.revision)):
            place = _place(model, stage, device)
            is_auto = model.dtype == "auto" and place != ON_HOST and device.has_bfloat16
            dtype_bytes = 2 if is_auto or model.dtype == "bfloat16" else 4
            is_seat = isinstance(user, FixedSeat)
            # A grader's model has no output head.
            parameters = (shape if is_seat else shape._replace(is_tied=True)).parameters
            longest = _longest_conversation(stage.settings, inputs)
            memory = SamplingMemory(shape, dtype_bytes)
            per_token = memory.activations_per_token
            in_pass = max(model.batch_tokens, longest) * (per_token + longest * MASK_BYTES)
            if is_seat and device.is_gpu and place != ON_HOST:  # it queues what does not fit
                in_pass += longest * memory.cache_per_token
            elif is_seat:  # on a CPU, it also has a packed copy of float32 weights
                rows = settings.concurrency(device.is_gpu)
                in_pass += rows * (longest * memory.cache_per_token + memory.state_per_row)
                in_pass += parameters * dtype_bytes * (dtype_bytes == 4)
            earlier = found.get(model.weights, GraderModel((), place, parameters, 0))
            found[model.weights] = earlier._replace(
                keys=(*earlier.keys, stage.written_key(key)),
                peak_bytes=max(earlier.peak_bytes, parameters * dtype_bytes + in_pass),
            )
    return tuple(found.values())


def _longest_conversation(settings: Settings, inputs: PlanInputs) -> int:
    replies = [each.max_new_tokens for each in inputs.set_sizes(settings)]
    reply = max([settings.rollout.max_new_tokens, *replies])
    tokens = inputs.prompt_tokens(settings) + settings.max_turns * reply
    return min(tokens, settings.rollout.max_total_tokens or inputs.context or tokens)


def _place(model: LocalModel, stage: ResolvedStage, device: Device) -> str:
    settings = stage.settings
    name = model.device or ("cuda" if device.is_gpu and trains_in_driver(settings) else "cpu")
    if name == "cpu":
        return ON_HOST if device.is_gpu else "all"
    index, count = int(name.partition(":")[2] or 0), max(1, gpus_per_node(settings))
    if not device.is_gpu or index >= count:
        return ON_OWN_GPU
    if settings.topology.type == "colocated":
        return "all"
    placement = place_processes(stage, count)
    for role, slots in (("sampling", placement.replicas), ("training", placement.trainers)):
        if any(slot.node == 0 and index in slot.gpus for slot in slots):
            return role
    return "reference"
