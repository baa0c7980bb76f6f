"""Formats a plan for the terminal."""

from collections.abc import Iterator

from orchestrator.planning.images import ImageEstimate
from orchestrator.planning.memory.estimate import MemoryEstimate
from orchestrator.planning.plan import Plan
from orchestrator.wording import counted, size

LABELS = {
    "optimizer": "optimiser",
    "kv_cache": "KV cache",
    "packed_weights": "packed copy",
    "image_cache": "image cache",
}
PATHS = {
    "tuned": "rlrun's own forward pass, the fastest",
    "general": "the model's own layers, with shared prompts computed once where they allow it",
}


def plan_lines(plan: Plan) -> Iterator[str]:
    parameters = f" ({plan.parameters / 1e6:,.0f}M parameters)" if plan.parameters else ""
    yield f"Plan for {plan.name}{parameters}"
    width = max(len(job.name) for job in plan.jobs)
    for number, job in enumerate(plan.in_order(), start=1):
        yield f"  {number}. {job.name:{width}}  {job.description}"
        yield f"     {'':{width}}  where: {job.placement}"
    yield ""
    if plan.path:
        yield f"Path: {plan.path} ({PATHS[plan.path]})"
    yield from _budget(plan)
    if plan.images:
        yield from _images(plan.images)
    for memory in plan.memory:
        yield ""
        yield from _memory(memory, plan.prompt_tokens)
    if not plan.memory:
        yield "Disk and memory: not estimated, since the model's sizes are not known"


def _budget(plan: Plan) -> Iterator[str]:
    if plan.trains:
        steps = figure(plan.optimizer_steps, "optimiser step")
        sampled = _sampled(plan.training_rollouts, plan.max_completion_tokens)
        yield f"Training: {steps if plan.training_rollouts == 0 else f'{sampled}, {steps}'}"
    if plan.generated_rollouts != 0:
        yield f"Generation: {_sampled(plan.generated_rollouts, plan.max_generated_tokens)}"
    if plan.evaluations:
        sampled = _sampled(plan.evaluation_rollouts, plan.max_evaluation_tokens)
        yield f"Evaluation: {counted(plan.evaluations, 'round')}, {sampled}"
    if plan.trains:
        kept = f", {plan.checkpoints_kept} kept" if plan.checkpoints else ""
        yield f"Checkpoints: {figure(plan.checkpoints, 'save')}{kept}"
    if disk := plan.disk:
        parts = {
            "model": disk.model_bytes,
            "checkpoints": disk.checkpoint_bytes,
            "rollouts": disk.rollout_bytes,
        }
        listed = ", ".join(f"{name} {size(value)}" for name, value in parts.items() if value)
        yield f"Disk: about {size(disk.total_bytes)} ({listed or 'rollouts not counted'})"


def _images(images: ImageEstimate) -> Iterator[str]:
    width, height = images.size
    tiles = f" in {images.tiles} tiles" if images.tiles > 1 else ""
    cost = f"one of {width} x {height} becomes {images.pixels:,} pixels{tiles}"
    cost += f", and {counted(images.tokens, 'token')}"
    if images.is_assumed:
        count = "one is counted in each prompt" if images.in_prompt else "none is counted"
        yield f"Images: not known before a launch, and {count}; {cost}"
    else:
        later = f" and {images.in_later_turn} in each later turn" if images.in_later_turn else ""
        yield f"Images: up to {images.in_prompt} in a prompt{later}; {cost}"
    if images.one_tile_advice:
        yield f"  {images.one_tile_advice}"


def _sampled(rollouts: int | None, tokens: int | None) -> str:
    most = "" if tokens is None else f", at most {counted(tokens, 'sampled token')}"
    return figure(rollouts, "rollout") + most


def figure(number: int | None, noun: str) -> str:
    return f"an unknown number of {noun}s" if number is None else counted(number, noun)


def _memory(memory: MemoryEstimate, prompt_tokens: int) -> Iterator[str]:
    role = "" if memory.role == "all" else f" for {memory.role}"
    each = f"each of {memory.devices} x " if memory.devices > 1 else ""
    fit = ""
    if memory.capacity_bytes:
        fit = f" of {size(memory.capacity_bytes)}: {'fits' if memory.fits else 'DOES NOT FIT'}"
    yield f"Peak memory{role} on {each}{memory.device}: about {size(memory.peak_bytes)}{fit}"
    for part, value in memory.parts.items():
        if value:
            yield f"  {LABELS.get(part, part):12}{size(value):>10}"
    if memory.pass_tokens:
        yield (
            f"  A pass has up to {memory.pass_tokens:,} tokens. Unless training.micro_batch_tokens "
            "is set, passes grow to use free memory."
        )
    if memory.offloaded_bytes:
        offloaded, source = size(memory.offloaded_bytes), " from each GPU" if each else ""
        yield f"  {offloaded} of optimiser state is offloaded to the host{source}."
    basis = "An estimate" if memory.measured else "An estimate, never measured on such a set-up,"
    yield f"  {basis} for prompts of {prompt_tokens:,} tokens and replies that run to their limit."
    if sum(memory.parts.values()) > memory.peak_bytes:
        yield "  The parts are not all held at once, so the peak is less than their sum."
