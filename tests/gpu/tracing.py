"""The simulated GPU at real sizes, for counting operators, host waits, attention shapes and bytes.

Floating-point tensors are on the meta device, where they take no memory and no time, and they read
as zeros. Integer and boolean tensors keep their values, because lengths and indices decide shapes.
"""

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from tests.gpu import kernels
from tests.gpu.shapes import model_config
from tests.gpu.simulated import GPU, HOST, SimulatedGpu, map_tensors, tensors_in

META = torch.device("meta")
MAX_VALUES = 2**22
"""Beyond this size an integer or boolean tensor has no values either."""
MAX_HOST_ZEROS = 2**16
"""Beyond this size the zeros that a tensor reads as are views of a single one."""

aten = torch.ops.aten
CHECKS_OFFSETS = (kernels.flash_forward, kernels.flash_forward_into, kernels.flash_backward)


class TracedGpu(SimulatedGpu):
    def __init__(self, capacity=80 * 2**30, torch_version=None):
        super().__init__(capacity, torch_version)
        self._results = {}

    def upload(self, tensor, **options):
        keeps_values = not tensor.is_meta and _keeps_values(tensor, options.get("dtype"))
        return aten._to_copy(tensor if keeps_values else _without_values(tensor), **options)

    def download(self, inner):
        if not inner.is_meta:
            return inner
        if inner.numel() <= MAX_HOST_ZEROS:
            return torch.zeros_like(inner, device=HOST)
        return torch.zeros((), dtype=inner.dtype).expand(inner.shape)

    def download_into(self, target, inner, is_queued):
        if 0 not in target.stride():  # such as offloaded state, which the host has no room for
            super().download_into(target, inner, is_queued)

    def compute(self, operator, known, args, kwargs):
        if known.is_view or known.run in CHECKS_OFFSETS:
            return known.run(*args, **kwargs)
        if operator is aten.index.Tensor:
            args = args[0], self._without_masks(args[1])
        elif known.depends_on_values:
            return self._with_values(known, args, kwargs)
        tensors, written = tensors_in([*args, *kwargs.values()]), known.written(args, kwargs)
        if tensors and not any(each.is_meta for each in tensors):
            return self._with_values(known, args, kwargs)

        result = self._meta_result(operator, known, args, kwargs)
        needs_values = any(_keeps_values(each) for each in tensors_in(result))
        is_affordable = all(each.numel() <= MAX_VALUES for each in tensors)
        if written:
            if is_affordable and not any(each.is_meta for each in written):
                return self._with_values(known, args, kwargs)
            originals = iter(written)
            return map_tensors(lambda like: next(originals, like), result)
        if needs_values and is_affordable:
            return self._with_values(known, args, kwargs)
        return map_tensors(_blank, result)

    def _with_values(self, known, args, kwargs):
        result = known.run(*map_tensors(self.download, args), **map_tensors(self.download, kwargs))
        if known.writes:
            return result
        return map_tensors(lambda t: t if _keeps_values(t) else _without_values(t), result)

    def _meta_result(self, operator, known, args, kwargs):
        """Most meta kernels are written in Python, and slow. Every layer repeats the same calls."""
        key = operator, _signature(args), _signature(list(kwargs.items()))
        if key not in self._results:
            options = map_tensors(_without_values, kwargs)
            if "device" in options:
                options["device"] = META
            self._results[key] = known.run(*map_tensors(_without_values, args), **options)
        result = self._results[key]
        # An empty `out=` tensor takes the size of the result.
        for target, like in zip(known.written(args, kwargs), tensors_in(result), strict=False):
            if target.shape != like.shape:
                target.resize_(like.shape)
        return result

    def _without_masks(self, indices):
        return [
            part
            for index in indices
            for part in (
                self.download(index).nonzero().unbind(1)
                if index is not None and index.dtype == torch.bool
                else [index]
            )
        ]


def traced_model(name, dtype=torch.bfloat16, **changes):
    """A model of a real shape on the traced GPU. `changes` go into its config."""
    with META:
        model = AutoModelForCausalLM.from_config(model_config(name, **changes), dtype=dtype)
    return model.to(GPU).eval()


def _keeps_values(tensor, dtype=None):
    return not (dtype or tensor.dtype).is_floating_point and tensor.numel() <= MAX_VALUES


def _without_values(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def _blank(like):
    return torch.zeros_like(like, device=HOST) if _keeps_values(like) else _without_values(like)


def _signature(value):
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value
