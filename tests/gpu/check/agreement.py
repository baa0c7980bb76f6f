"""Compares the trainer and the sampler with the model's own forward pass, one sequence at a time.

The reference is that pass in float32. How far bfloat16 may be from it depends on the model and the
card, so the limit is a multiple of the error that the same plain pass has in bfloat16.
"""

import asyncio
import math
from dataclasses import replace

import torch

from orchestrator.inference.builtin import compilation, paged_attention
from orchestrator.inference.engine import EpisodeCache, SamplingParams
from orchestrator.models.architecture import uses_fused_path
from orchestrator.models.fused import varlen_attention
from orchestrator.models.loading import trained_weights
from orchestrator.models.quantization import FUSED_KERNEL
from orchestrator.records import ModelInput
from tests.gpu.check.setup import LORA, Setup, update

ALLOWED_ERROR_RATIO = 3
FLOAT32_ERROR = 1e-3
TEMPERATURE = 0.8
# AdamW's first moment is then the gradient itself, and the weights stay as they are.
KEEPS_GRADIENTS = {"adam_beta1": 0, "max_grad_norm": 0, "learning_rate": 0}
DECODING_SELF_CHECKS = (
    paged_attention.SELF_CHECK,
    paged_attention.FLOAT32_SELF_CHECK,
    compilation.GRAPH_SELF_CHECK,
    *(
        f"torch.compile of {name}"
        for name in ("before_attention", "after_attention", "merge_pages")
    ),
)
FAMILIES = {
    "qwen2": "tuned",
    "gemma2": "general",
    "gemma3": "general",
    "qwen3-moe": "general",
    "lfm2": "general",
}


def trainer(context):
    with Setup(context) as setup:
        several_passes = {"micro_batch_tokens": max(setup.sizes.prompt_tokens)}
        cases = {
            "all weights": setup.spec("qwen3"),
            "LoRA": setup.spec("qwen3", {"lora": LORA}),
            "checkpointing": setup.spec("qwen3-shallow", {}, several_passes | {"gradient_checkpointing": True}),
            "float32": setup.spec("qwen3-shallow", {"dtype": "float32"}, several_passes),
        }  # fmt: skip
        for name, spec in cases.items():
            with context.part(name):
                _compare_trainer(setup, name, spec, "tuned")
        setup.require_self_checks(varlen_attention.SELF_CHECK)


def sampler(context):
    with Setup(context) as setup:
        cases = {
            "all weights": setup.spec("qwen3"),
            "LoRA": setup.spec("qwen3-shallow", {"lora": LORA}),
            "float32": setup.spec("qwen3-shallow", {"dtype": "float32"}),
        }
        for name, spec in cases.items():
            with context.part(name):
                _compare_sampler(setup, name, spec)
        setup.require_self_checks(*DECODING_SELF_CHECKS)


def qlora(context):
    with Setup(context) as setup:
        spec = setup.spec("qwen3-shallow", {"lora": LORA, "quantization": "nf4"})
        with context.part("trainer"):
            _compare_trainer(setup, "trainer", spec, "tuned")
        with context.part("sampler"):
            _compare_sampler(setup, "sampler", spec)
        setup.require_self_checks(FUSED_KERNEL)


def families(context):
    with Setup(context) as setup:
        for name, path in FAMILIES.items():
            with context.part(f"{name} trainer"):
                _compare_trainer(setup, f"{name} trainer", setup.spec(name), path)
            with context.part(f"{name} sampler"):
                _compare_sampler(setup, f"{name} sampler", setup.spec(name), longest=20)


def plain_logprobs(model, prompt, reply, temperature):
    """The logprobs of the reply's tokens, and of the whole vocabulary at each of them."""
    ids = torch.tensor([[*prompt, *reply]], device=model.device)
    logits = model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
    logprobs = (logits.float() / temperature).log_softmax(-1)
    return logprobs.gather(1, ids[0, len(prompt) :, None])[:, 0], logprobs


def _compare_trainer(setup, name, spec, path):
    setup.free()
    data = setup.groups(setup.sizes.prompt_tokens[::3], setup.sizes.reply_tokens)
    trained = setup.trainer(replace(spec, training=spec.training.model_copy(update=KEEPS_GRADIENTS)))  # fmt: skip
    model = trained.local_model
    taken = "tuned" if uses_fused_path(model) else "general"
    setup.context.require(taken == path, f"{name}: it took the {taken} path, not the {path} one")
    scored = _flat(asyncio.run(trained.forward(data, TEMPERATURE)))
    logprobs = _flat(update(trained, data, TEMPERATURE).outputs)
    state = trained.workers.optimizers["policy"].tensors()
    gradients = {key: state[f"{key}.exp_avg"] for key in trained_weights(model)}

    exact, exact_gradients = _plain_update(setup.model(in_float32(spec)), data)
    plain, plain_gradients = _plain_update(setup.model(spec), data)
    figures = _compare_logprobs(setup, name, logprobs, plain, exact)
    # Each kind of weight counts alone, or the large matrices would hide a wrong norm or bias.
    errors = _gradient_errors(gradients, exact_gradients)
    plain_errors = _gradient_errors(plain_gradients, exact_gradients)
    for kind, error in errors.items():
        _require_close(setup, f"{name}: the gradient of {kind}", error, plain_errors[kind])
    gap = float((scored - logprobs).abs().max())
    setup.context.require(gap <= FLOAT32_ERROR, f"{name}: scoring and updating differ by {gap:.2g}")
    figures |= {"gradient_error": max(errors.values())}
    setup.context.record(name, figures | {"plain_gradient_error": max(plain_errors.values())})


def _plain_update(model, data):
    """The logprobs, and the gradient of GRPO's loss in an update whose ratios are all 1."""
    weights, logprobs = trained_weights(model), []
    totals = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights.values()]
    for datum in data:
        (segment,) = datum.segments
        ids = (part.token_ids for part in (segment.prompt, segment.response))
        own, _ = plain_logprobs(model, *ids, TEMPERATURE)
        loss = -datum.fields["advantages"] * own.mean() / len(data)
        for total, part in zip(totals, torch.autograd.grad(loss, [*weights.values()]), strict=True):
            total += part
        logprobs.append(own.detach())
    return torch.cat(logprobs).cpu(), dict(zip(weights, totals, strict=True))


def _gradient_errors(gradients, exact):
    """The relative error for each kind of weight, such as `q_proj.weight`, over all layers."""
    squares = {}
    for name, expected in exact.items():
        kind = ".".join(part for part in name.split(".") if not part.isdigit())
        difference = gradients[name].to(expected.device) - expected
        pair = torch.stack([difference.square().sum(), expected.square().sum()])
        squares[kind] = squares.get(kind, 0) + pair
    return {kind: float((error / whole).sqrt()) for kind, (error, whole) in squares.items()}


def _compare_sampler(setup, name, spec, longest=math.inf):
    """The second round has other weights, which a stale copy or CUDA graph would not see."""
    setup.free()
    model, exact_model = setup.model(spec), setup.model(in_float32(spec))
    engine, lengths = setup.engine(model), [min(n, longest) for n in setup.sizes.reply_tokens]
    turns = asyncio.run(_episodes(setup, engine, lengths))
    setup.context.record(name, compare_turns(setup, name, turns, model, exact_model))

    changed = _changed_weights(model)
    asyncio.run(engine.update_weights(changed, version=1))
    with torch.no_grad():
        for key, weight in trained_weights(exact_model).items():
            weight.copy_(changed[key])
    name = f"{name}, after an update"
    turns = asyncio.run(_episodes(setup, engine, lengths[:2]))
    setup.context.record(name, compare_turns(setup, name, turns, model, exact_model))
    asyncio.run(engine.sleep())


async def _episodes(setup, engine, lengths):
    """Groups of two-turn episodes. Their replies are uneven, so that second turns join a batch that
    is under way, each with the cache of its first."""

    async def episode(prompt, length):
        cache, turns = EpisodeCache(), []
        for limit in (length, min(length, 8)):
            params = SamplingParams(limit, TEMPERATURE, seed=hash(tuple(setup.tokens(4))))
            reply = await engine.sample(ModelInput.from_tokens(prompt), params, cache=cache)
            assert len(reply.token_ids) == limit, f"{len(reply.token_ids)} of {limit} tokens came"
            turns.append((prompt, reply))
            prompt = [*prompt, *reply.token_ids, *setup.tokens(5)]
        return turns

    prompts = [setup.tokens(count) for count in setup.sizes.prompt_tokens]
    episodes = await asyncio.gather(*(episode(p, length) for p in prompts for length in lengths))
    return [turn for turns in episodes for turn in turns]


@torch.no_grad()
def compare_turns(setup, name, turns, model, exact_model):
    plain, exact, surprise, variance = [], [], 0.0, 0.0
    for prompt, reply in turns:
        plain.append(plain_logprobs(model, prompt, reply.token_ids, TEMPERATURE)[0])
        own, vocabulary = plain_logprobs(exact_model, prompt, reply.token_ids, TEMPERATURE)
        exact.append(own)
        expected = (vocabulary.exp() * vocabulary).sum(-1, keepdim=True)
        surprise += float(own.sum() - expected.sum())
        variance += float((vocabulary.exp() * (vocabulary - expected).square()).sum())
    # Right logprobs do not show that the tokens were drawn by them, but their sum's z-score does.
    z_score = surprise / math.sqrt(variance)
    setup.context.require(abs(z_score) < 5, f"{name}: the draws have a z-score of {z_score:.1f}")
    sampled = _flat(reply for _, reply in turns)
    figures = _compare_logprobs(setup, name, sampled, torch.cat(plain).cpu(), torch.cat(exact).cpu())  # fmt: skip
    return figures | {"draws_z_score": z_score}


@torch.no_grad()
def _changed_weights(model):
    return {
        name: weight * (1 + 0.5 * torch.randn_like(weight))
        for name, weight in trained_weights(model).items()
    }


def _compare_logprobs(setup, name, logprobs, plain, exact):
    """The mean shows a small error everywhere, and the maximum a large one at a single token."""
    errors, plain_errors, figures = (logprobs - exact).abs(), (plain - exact).abs(), {}
    for summary in (torch.mean, torch.max):
        error, plain_error = float(summary(errors)), float(summary(plain_errors))
        _require_close(setup, f"{name}: the logprobs' {summary.__name__}", error, plain_error)
        figures[f"logprob_error_{summary.__name__}"] = error
        figures[f"plain_logprob_error_{summary.__name__}"] = plain_error
    return figures


def _require_close(setup, what, error, plain_error):
    setup.context.require(
        error <= max(ALLOWED_ERROR_RATIO * plain_error, FLOAT32_ERROR),  # which a NaN is not
        f"{what} has an error of {error:.2g}, where the plain path has {plain_error:.2g}",
    )


def in_float32(spec):
    return replace(spec, model=spec.model.model_copy(update={"dtype": "float32"}))


def _flat(results):
    return torch.tensor([value for result in results for value in result.logprobs])
