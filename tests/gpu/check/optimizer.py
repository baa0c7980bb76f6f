"""Compares each way to hold the optimizer's state with torch's unfused AdamW in float32."""

import math

import torch

from orchestrator.models.loading import trained_weights
from orchestrator.training.optimizer import Optimizer
from tests.gpu.check.setup import Setup

SETTINGS = {"learning_rate": 1e-3, "weight_decay": 0.1, "max_grad_norm": 1.0}
CASES = {
    "fused": ({"offload_optimizer": False}, 1e-3),
    "offloaded": ({"offload_optimizer": True}, 1e-3),
    "8-bit": ({"offload_optimizer": False, "optimizer": "adamw_8bit"}, 0.1),
    "8-bit, offloaded": ({"offload_optimizer": True, "optimizer": "adamw_8bit"}, 0.1),
}
"""The keys of `[training]`, and the allowed error as a share of the weights' change."""
# The first gradient is clipped, the second must be skipped, and the third is not clipped.
GRADIENT_SCALES = (1.0, math.nan, 1e-5)


def updates(context):
    with Setup(context) as setup:
        for name, (keys, tolerance) in CASES.items():
            with context.part(name):
                setup.free()
                error = _error(setup, setup.spec("qwen2", training=SETTINGS | keys))
                context.record(name, {"error": error})
                context.require(error <= tolerance, f"{name}: its error is {error:.2g}")


def _error(setup, spec):
    weights, config = trained_weights(setup.model(spec)), spec.training
    optimizer = Optimizer(weights, config)
    start = {name: weight.detach().float() for name, weight in weights.items()}
    copies = {name: weight.clone() for name, weight in start.items()}
    plain = torch.optim.AdamW(
        [{"params": [c], "weight_decay": config.weight_decay * (c.ndim > 1)} for c in copies.values()],
        lr=config.learning_rate,
        betas=(config.adam_beta1, config.adam_beta2),
        foreach=False,
    )  # fmt: skip
    for step, scale in enumerate(GRADIENT_SCALES, start=1):
        gradients = [scale * torch.randn_like(weight) for weight in weights.values()]
        torch.autograd.backward([*weights.values()], gradients)
        if math.isfinite(optimizer.update(step)):
            for copy, gradient in zip(copies.values(), gradients, strict=True):
                copy.grad = gradient.float()
            torch.nn.utils.clip_grad_norm_(copies.values(), config.max_grad_norm)
            plain.step()
        else:
            assert math.isnan(scale), f"the norm of update {step} is not finite"
            optimizer.note_skipped()

    state, errors, changes = optimizer.tensors(), [], []
    for name, weight in weights.items():
        master = state[f"{name}.master"].to(weight.device)
        assert torch.equal(weight, master.to(weight.dtype)), f"{name} differs from its master copy"
        errors.append((master - copies[name]).norm())
        changes.append((copies[name] - start[name]).norm())
    return float(torch.stack(errors).norm() / torch.stack(changes).norm())
