"""A GPU simulated on the CPU, so that tests can run the code's GPU branches with real values.

Inside `with SimulatedGpu() as gpu`, a tensor on `GPU` wraps one on the CPU. As on CUDA, an operator
refuses tensors of both devices. `gpu` counts the operators, the bytes allocated, and each time that
the host would have to wait for the device.
"""

import copy
import math
import sys
import time
import weakref
from collections import Counter
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import varlen
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu import kernels

GPU = torch.device("meta", 0)
"""Autograd accepts no other device in a build without CUDA. The index tells it from the plain meta
device, on which libraries build models without weights."""
HOST = torch.device("cpu")
ALLOCATION_MULTIPLE = 512
MAX_POISONED_BYTES = 2**24
ROOT = Path(__file__).parents[2]
OWN_CODE = (f"{ROOT}/orchestrator/", f"{ROOT}/tests/")
SIMULATOR = (__file__, kernels.__file__)

aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
UNINITIALIZED = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}  # fmt: skip
# These take the host's 0-dim tensors as numbers. So do all pointwise operators.
TAKES_HOST_SCALARS = {aten.fill_, aten.masked_fill, aten.masked_fill_, aten.index_fill_, aten.floor_divide, aten.rsub, aten._fused_adamw_, aten._fused_adam_}  # fmt: skip


class AttentionCall(NamedTuple):
    kernel: str
    queries: tuple[int, ...]
    keys: tuple[int, ...]


class GpuTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_meta = False

    @staticmethod
    def __new__(cls, inner):
        tensor = Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=GPU
        )
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator is aten._has_compatible_shallow_copy_type.default:
            return True
        raise RuntimeError(f"{operator} was called outside the simulated GPU's block or thread")

    def __setitem__(self, index, value):
        if isinstance(value, int | float):  # for CUDA, torch makes this tensor on the host
            value = torch.tensor(value, dtype=self.dtype)
        super().__setitem__(index, value)

    def __deepcopy__(self, memo):
        result = self.detach().clone().requires_grad_(self.requires_grad)
        attributes = {name: value for name, value in vars(self).items() if name != "inner"}
        vars(result).update(copy.deepcopy(attributes, memo))
        return result

    def __repr__(self):
        return f"GpuTensor({self.inner})"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def new_tensor(self, data, dtype=None, device=GPU, **options):
        return torch.tensor(data, dtype=dtype or self.dtype, device=device, **options)

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("a tensor on the GPU must be copied to the host with .cpu() first")
        return self.detach().cpu().numpy()

    def untyped_storage(self):
        return self.inner.untyped_storage()

    def data_ptr(self):
        return self.inner.data_ptr() or self.untyped_storage()._cdata + self.storage_offset()


class Operator(NamedTuple):
    """What the simulation needs to know about one of torch's operators."""

    name: str
    run: object
    is_view: bool
    writes: tuple[tuple[int, str], ...]
    """The position and name of each argument that it changes."""
    takes_host_scalars: bool
    depends_on_values: bool
    """Whether its result is a Python number, or has a shape that only the values determine."""
    body: torch.DispatchKey | None
    """The key of its implementation, if that only calls other operators."""

    def written(self, args, kwargs):
        return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in self.writes])  # fmt: skip


@cache
def describe(operator):
    name, tags, keys = str(operator.overloadpacket), set(operator.tags), torch.DispatchKey
    arguments = enumerate(operator._schema.arguments)
    body, has_kernel = None, operator.has_kernel_for_dispatch_key
    if operator.namespace == "torch_attn":
        body = keys.CompositeExplicitAutograd
    elif has_kernel(keys.CompositeImplicitAutograd) and not has_kernel(keys.CPU):
        body = keys.CompositeImplicitAutograd  # these arrive whole only in inference mode
    return Operator(
        name=name,
        run=kernels.KERNELS.get(str(operator), operator),
        is_view=operator.is_view or torch.Tag.inplace_view in tags or name == "aten._unsafe_view",
        writes=tuple((at, a.name) for at, a in arguments if a.alias_info and a.alias_info.is_write),
        takes_host_scalars=torch.Tag.pointwise in tags
        or operator.overloadpacket in TAKES_HOST_SCALARS
        or name.startswith("aten._foreach_")
        or (name.endswith("_") and _is_pointwise(name[len("aten.") : -1])),
        depends_on_values=bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
        or name.startswith(("aten.unique", "aten._unique")),
        body=body,
    )  # fmt: skip


def _is_pointwise(name):
    """Not every in-place operator has the tag that its plain form has."""
    forms = getattr(aten, name, None)
    return bool(forms) and any(torch.Tag.pointwise in getattr(forms, form).tags for form in forms)


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return []


def map_tensors(change, value):
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        return type(value)([map_tensors(change, each) for each in value])
    if isinstance(value, dict):
        return {name: map_tensors(change, each) for name, each in value.items()}
    return value


def is_on_gpu(tensor):
    return isinstance(tensor, GpuTensor)


def _unwrap(tensor):
    return tensor.inner if is_on_gpu(tensor) else tensor


class SimulatedGpu(TorchDispatchMode):
    """With `torch_version="2.11"`, variable-length attention has only what that release has."""

    def __init__(self, capacity=2 * 2**30, torch_version=None):
        super().__init__()
        self.capacity, self.torch_version = capacity, torch_version
        self.live_bytes = 0
        self.completed = 0
        """How often the device has caught up with the host."""
        self._storages, self._downloads, self._stand_ins = {}, [], ExitStack()
        self.reset()

    def reset(self):
        self.waits = Counter()
        """By the line of this repository that waits, and the cause."""
        self.operators = Counter()
        self.attention = Counter()
        self.peak_bytes = self.live_bytes

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and the guard would slow every operator

    def __enter__(self):
        for owner, replacements in _stand_ins(self):
            for name, value in replacements.items():
                self._stand_ins.enter_context(patch.object(owner, name, value, create=True))
        if self.torch_version == "2.11":
            self._stand_ins.enter_context(patch.dict(vars(varlen), varlen_attn=_old_varlen_attn()))
            vars(varlen).pop("varlen_attn_out", None)
        # Otherwise `torch.tensor(..., device=GPU)` would upload where no mode can see it.
        self._stand_ins.callback(torch._C._set_only_lift_cpu_tensors, False)
        torch._C._set_only_lift_cpu_tensors(True)
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._stand_ins.close()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        if GpuTensor not in types and kwargs.get("device") != GPU:
            return operator(*args, **kwargs)
        if operator is aten._has_compatible_shallow_copy_type.default:
            return True
        known = describe(operator)
        if known.body:
            TorchDispatchMode.__enter__(self)
            try:
                return operator._op_dk(known.body, *args, **kwargs)
            finally:
                TorchDispatchMode.__exit__(self, None, None, None)
        if not known.is_view:
            self.operators[known.name] += 1
        if operator is aten._to_copy.default:
            return self._to_copy(*args, **kwargs)
        if operator is aten.copy_.default:
            return self._copy(*args, **kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        self._check(operator, known, tensors, args, kwargs)
        return self._launch(operator, known, args, kwargs)

    def compute(self, operator, known, args, kwargs):
        """Runs an operator on the tensors inside the wrappers."""
        result = known.run(*args, **kwargs)
        if operator.overloadpacket in UNINITIALIZED and result.nbytes <= MAX_POISONED_BYTES:
            _poison(result)
        return result

    def wait(self, cause):
        frame = sys._getframe()
        while frame.f_back and not _is_own(frame.f_code.co_filename):
            frame = frame.f_back
        file = frame.f_code.co_filename.removeprefix(f"{ROOT}/")
        self.waits[f"{file}:{frame.f_lineno} {cause}"] += 1
        self.catch_up()

    def catch_up(self):
        """Finishes the downloads that were only queued."""
        self.completed += 1
        while self._downloads:
            target, values = self._downloads.pop(0)
            target.data.copy_(values)

    def _launch(self, operator, known, args, kwargs):
        inner_args, inner_kwargs = map_tensors(_unwrap, args), map_tensors(_unwrap, kwargs)
        is_for_host = kwargs.get("device") not in (None, GPU)
        if kwargs.get("device") == GPU:
            inner_kwargs["device"] = HOST
        result = self.compute(operator, known, inner_args, inner_kwargs)
        if is_for_host:  # such as `empty_like(tensor, device="cpu")`
            return self.download(result) if kwargs["device"] == HOST else result
        written = {id(each.inner): each for each in known.written(args, kwargs)}
        for each in written.values():
            if _layout(each) != _layout(each.inner):  # as after `unsqueeze_`, or with `out=`
                _set_data(each, self._allocated(each.inner))

        def wrap(inner):
            if id(inner) in written:
                return written[id(inner)]
            return GpuTensor(inner) if known.is_view else self._allocated(inner)

        result = map_tensors(wrap, result)
        if known.run is kernels.flash_backward:
            self._reach(self.live_bytes + kernels.flash_backward_workspace(*args))
        return result

    def _check(self, operator, known, tensors, args, kwargs):
        """Refuses what CUDA would, and counts the operator's waits."""
        on_host = [each for each in tensors if not is_on_gpu(each)]
        if operator.overloadpacket in INDEXING:
            self._check_indexing(known, *args, **kwargs)
        elif on_host and not operator.overloadpacket.__name__.endswith("_like"):
            are_numbers = known.takes_host_scalars and all(each.ndim == 0 for each in on_host)
            if not are_numbers or not all(map(is_on_gpu, known.written(args, kwargs))):
                raise _mixed_devices(known)
        elif known.depends_on_values and kwargs.get("output_size") is None:
            self.wait("item" if operator is aten._local_scalar_dense.default else known.name[5:])
        elif known.run in (kernels.flash_forward, kernels.flash_forward_into):
            if self.torch_version == "2.11" and kwargs.keys() & {"block_table", "num_splits"}:
                raise RuntimeError("torch 2.11 has neither block_table nor num_splits")
            queries, keys = args[:2] if known.run is kernels.flash_forward else args[1:3]
            self.attention[AttentionCall("varlen", tuple(queries.shape), tuple(keys.shape))] += 1

    def _check_indexing(self, known, target, indices, values=None, accumulate=False, unsafe=False):
        indices = tensors_in(indices)
        has_host_values = values is not None and not is_on_gpu(values)
        if not is_on_gpu(target) or (has_host_values and values.ndim):
            raise _mixed_devices(known)
        is_fill = has_host_values and not accumulate and [each.dtype for each in indices] == [torch.bool]  # fmt: skip
        for index in indices:
            if not is_on_gpu(index):
                self.wait("upload")
            elif index.dtype == torch.bool and not is_fill:
                self.wait("boolean index")
        if has_host_values and not is_fill:
            self.wait("upload")

    def _to_copy(self, source, device=None, non_blocking=False, **options):
        device = device or source.device
        if device not in (GPU, HOST):  # the plain meta device
            return aten._to_copy(source.inner, device=device, **options)
        if device == GPU and is_on_gpu(source):
            operator = aten._to_copy.default
            return self._allocated(self.compute(operator, describe(operator), (source.inner,), options))  # fmt: skip
        if device == GPU:
            self._count_upload(source, non_blocking)
            return self._allocated(self.upload(source, **options))
        target = aten._to_copy(self.download(source.inner), **options)
        return self._copy(target, source, non_blocking)

    def _copy(self, target, source, non_blocking=False):
        if is_on_gpu(target):
            if not is_on_gpu(source):
                self._count_upload(source, non_blocking)
            operator = aten.copy_.default
            self.compute(operator, describe(operator), (target.inner, _unwrap(source)), {})
        else:
            if not non_blocking and source.numel():
                self.wait("download")
            self.download_into(target, source.inner, non_blocking)
        return target

    def _count_upload(self, source, non_blocking):
        if not non_blocking and source.numel():
            self.wait("upload")
        for target, values in self._downloads:  # the device works through its queue in order
            if target.untyped_storage() is source.untyped_storage():
                target.copy_(values)

    def upload(self, tensor, **options):
        """Returns the inner tensor for a copy of one on the host."""
        return aten._to_copy(tensor, **options)

    def download(self, inner):
        """Returns an inner tensor's values."""
        return inner

    def download_into(self, target, inner, is_queued):
        if is_queued:
            self._downloads.append((target, self.download(inner).clone()))
            _poison(target)
        else:
            target.copy_(self.download(inner))

    def _allocated(self, inner):
        storage = inner.untyped_storage()
        key, size = (
            storage._cdata,
            -(-storage.nbytes() // ALLOCATION_MULTIPLE) * ALLOCATION_MULTIPLE,
        )
        growth = size - self._storages.get(key, (0,))[0]
        self._reach(self.live_bytes + growth)
        self.live_bytes += growth
        self._storages[key] = size, weakref.ref(storage, lambda _: self._free(key))
        return GpuTensor(inner)

    def _free(self, key):
        self.live_bytes -= self._storages.pop(key)[0]

    def _reach(self, total):
        if total > self.capacity:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {total - self.live_bytes:,} bytes, "
                f"with {self.live_bytes:,} of the simulated GPU's {self.capacity:,} in use."
            )
        self.peak_bytes = max(self.peak_bytes, total)


def _is_own(file):
    return file.startswith(OWN_CODE) and file not in SIMULATOR


def _mixed_devices(known):
    return RuntimeError(f"Expected all tensors to be on the same device, but {known.name} got some on the GPU and some on the host")  # fmt: skip


def _layout(tensor):
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _poison(tensor):
    """Makes it show if memory is read before it is written."""
    is_signed = tensor.dtype in (torch.int32, torch.int64)
    tensor.fill_(math.nan if tensor.is_floating_point() else -(2**30) if is_signed else 1)


def _set_data(tensor, values):
    """`tensor.data = values`. `Module.to` moves a parameter so, which keeps tied weights tied."""
    if is_on_gpu(tensor) == is_on_gpu(values):
        torch._C.TensorBase.data.__set__(tensor, values)
        if is_on_gpu(tensor):
            tensor.inner = values.inner
        return
    is_parameter, gradient = isinstance(tensor, nn.Parameter), tensor.grad
    other = values.detach().requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, other)
    if is_on_gpu(values):
        tensor.__class__, tensor.inner, tensor._is_param = GpuTensor, other.inner, is_parameter
    else:
        tensor.__class__ = nn.Parameter if is_parameter else Tensor
        del tensor.inner
    if gradient is not None:
        _set_data(gradient, gradient.to(values.device))
        tensor.grad = gradient


def _old_varlen_attn():
    current = varlen.varlen_attn

    def varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, return_aux=None, scale=None, window_size=(-1, -1)):  # fmt: skip
        # That release does not compare the numbers of heads, and its kernel groups the queries.
        grouped = {} if torch.__version__ < "2.12" else {"enable_gqa": True}
        return current(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, return_aux=return_aux, scale=scale, window_size=window_size, **grouped)  # fmt: skip

    return varlen_attn


def _stand_ins(gpu):
    """Lists what replaces parts of torch while the simulated GPU is in use."""
    attention, generator = functional.scaled_dot_product_attention, torch.Generator

    class Event:
        def __init__(self, enable_timing=False, blocking=False):
            self._has_timing, self._recorded = enable_timing, None

        def record(self, stream=None):
            self._recorded, self._time = gpu.completed, time.perf_counter()

        def query(self):
            gpu.catch_up()
            return True

        def synchronize(self):
            gpu.wait("synchronize")

        def elapsed_time(self, end):
            for event in (self, end):
                kernels.require(event._has_timing, "both events need enable_timing")
                kernels.require(event._recorded is not None, "both events must be recorded")
                kernels.require(event._recorded < gpu.completed, "both events must be completed")
            return 1000 * (end._time - self._time)

    class Stream:
        def wait_stream(self, other):
            pass

        def synchronize(self):
            gpu.wait("synchronize")

    class Generator(generator):
        def __new__(cls, device="cpu"):
            return generator(HOST if torch.device(device) == GPU else device)

    def scaled_dot_product_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):  # fmt: skip
        if is_on_gpu(query):
            kernel = kernels.attention_kernel(query, key, value, attn_mask, is_causal)
            gpu.attention[AttentionCall(kernel, tuple(query.shape), tuple(key.shape))] += 1
            if kernel != "math" and not dropout_p and (enable_gqa or query.shape[1] == key.shape[1]):  # fmt: skip
                return kernels.fused_attention(query, key, value, attn_mask, is_causal, scale)
        return attention(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)  # fmt: skip

    def pin_memory(tensor):
        kernels.require(tensor.is_cpu, "only a tensor on the host can be pinned")
        return tensor.clone()

    cuda = {
        "mem_get_info": lambda device=None: (gpu.capacity - gpu.live_bytes, gpu.capacity),
        "memory_allocated": lambda device=None: gpu.live_bytes,
        "memory_reserved": lambda device=None: gpu.live_bytes,
        "max_memory_allocated": lambda device=None: gpu.peak_bytes,
        "reset_peak_memory_stats": lambda device=None: setattr(gpu, "peak_bytes", gpu.live_bytes),
        "synchronize": lambda device=None: gpu.wait("synchronize"),
        "current_stream": lambda device=None: Stream(),
        "get_device_capability": lambda device=None: (9, 0),
        "get_device_name": lambda device=None: "simulated GPU",
        "is_bf16_supported": lambda including_emulation=True: True,
        "Event": Event,
    }
    with_kernels = {
        "_get_fused_kernels_supported_devices": lambda: [HOST.type, GPU.type],
        "_get_foreach_kernels_supported_devices": lambda: [GPU.type],
    }
    return [
        (torch.cuda, cuda),
        (torch, {"Generator": Generator, "_has_compatible_shallow_copy_type": lambda *_: True}),
        (Tensor, {"data": property(torch._C.TensorBase.data.__get__, _set_data), "pin_memory": pin_memory}),
        (functional, {"scaled_dot_product_attention": scaled_dot_product_attention, "rms_norm": kernels.rms_norm}),
        (sys.modules["torch.optim.optimizer"], with_kernels),
        (torch.utils._foreach_utils, with_kernels | {"_foreach_supported_types": [Tensor, nn.Parameter, GpuTensor]}),
    ]  # fmt: skip
