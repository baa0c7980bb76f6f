"""Runs a model's own layers over a prefix tree, so that each distinct token is computed once.

Most of a layer treats each token by itself. The operations through which tokens interact are
replaced for the duration of a pass: attention, short convolutions and the gated delta rule. No list
says which models that is enough for. A comparison with the plain forward pass decides.
"""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    DynamicCache,
    GradientCheckpointingLayer,
    PreTrainedConfig,
)

from orchestrator.errors import describe_error
from orchestrator.models.architecture import cache_keyword, can_select_logits
from orchestrator.models.device import device_kind, upload
from orchestrator.models.fused.pointwise import recompute_in_backward
from orchestrator.models.pass_memory import RECURRENCE_STEP
from orchestrator.models.self_check import TOLERANCES, passes_self_check
from orchestrator.models.sharded_weights import is_sharded, with_full_weights
from orchestrator.models.text_model import Model, output_head, text_config
from orchestrator.models.token_tree import TokenTree
from orchestrator.models.tree_attention import Scoring, TreeAttention
from orchestrator.models.tree_recurrence import TreeConvolution, TreeRecurrence
from orchestrator.models.vision.inputs import attends_within_images

log = logging.getLogger(__name__)

SELF_CHECK = "prefix sharing in training"
TREE_ATTENTION, PROBE_ATTENTION = "rlrun_tree", "rlrun_probe"
CONVOLUTION, DELTA_RULE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"
"""The names that these kernels have in every modeling file of `transformers` that uses them."""
PROBED_POSITION = 2**17


@dataclass
class TreeForward:
    """A model's forward pass over a tree. `tree_forward` makes one."""

    model: Model
    windows: dict[nn.Module, int | None] = field(default_factory=dict)
    """The sliding window of each attention module."""
    has_recurrence: bool = False
    configs: list[PreTrainedConfig] = field(init=False)
    caps_scores: bool = field(init=False)
    """With SDPA, `transformers` ignores a soft cap on attention scores, and so does the sampler."""

    def __post_init__(self) -> None:
        found = (vars(module).get("config") for module in self.model.modules())
        self.configs = list({id(c): c for c in found if isinstance(c, PreTrainedConfig)}.values())
        self.caps_scores = text_config(self.model)._attn_implementation != "sdpa"

    @property
    def branch_padding(self) -> int:
        """How many tokens a branch adds to a pass on average, beyond its own."""
        return RECURRENCE_STEP[device_kind(self.model.device)] * self.has_recurrence

    def __call__(self, tree: TokenTree, ids: Tensor, positions: Tensor, **options: Any) -> Any:
        """Returns the model's output for one row, which holds the tree's nodes. With M-RoPE, the
        `positions` may have a row for each of its three axes."""
        with recompute_in_backward():
            return _TreePass(self, tree).run(ids, positions, **options)


@torch.no_grad()
def tree_forward(model: Model) -> TreeForward | None:
    """Returns None unless the model gives the same results on a tree as on separate sequences."""
    forward = TreeForward(model)
    for namespace in {type(module).__module__ for module in model.modules()}:
        _intercept_kernels(sys.modules[namespace])
    passes = False
    try:
        _Probe(forward).learn()
        check = _SelfCheck(forward)
        expected = check.plain()
    except Exception as error:  # an unknown architecture may use its masks in any way
        log.info(
            "this model's layers can't share prefixes, so it trains on padded rows (%s)",
            describe_error(error),
        )
    else:
        passes = passes_self_check(SELF_CHECK, check.fast, lambda: expected, check.dtype)
    # A failed pass leaves weights gathered until a whole one has run. Every rank takes part in
    # that, since rounding may fail the comparison on only some of them.
    if is_sharded(model):
        ids = upload([[0, 0]], model.device)
        with_full_weights(model, lambda: model(input_ids=ids, use_cache=False).logits)
    return forward if passes else None


def resuming_pass() -> AbstractContextManager[None]:
    """Returns a context in which a layer of the current pass can be computed again later."""
    current = _current.get()
    return current.active() if current else nullcontext()


class _Pass:
    """Receives the model's calls of attention and of the other kernels while it is active."""

    implementation: str

    def __init__(self, forward: TreeForward) -> None:
        self._forward = forward

    @contextmanager
    def active(self) -> Iterator[None]:
        # The public setter would overwrite the choices of nested configs.
        key, configs = "_attn_implementation_internal", self._forward.configs
        before, token = [getattr(config, key) for config in configs], _current.set(self)
        try:
            for config in configs:
                setattr(config, key, self.implementation)
            yield
        finally:
            _current.reset(token)
            for config, implementation in zip(configs, before, strict=True):
                setattr(config, key, implementation)

    def attend(self, module: nn.Module, states: list[Tensor], mask: Any, options: Any) -> Tensor:
        """`states` are the queries, keys and values, each (tokens, heads, head_dim)."""
        raise NotImplementedError

    def convolve(self, kernel: Any, *args: Any, **options: Any) -> Any:
        return kernel(*args, **options)

    def delta_rule(self, kernel: Any, *args: Any, **options: Any) -> Any:
        self._forward.has_recurrence = True
        return kernel(*args, **options)


_current: ContextVar[_Pass | None] = ContextVar("tree_pass", default=None)


@dataclass(frozen=True)
class _Mask:
    """What the model asked `transformers` to build a mask from."""

    is_visible: Callable[..., Tensor]
    window: int | None


class _LongCache(DynamicCache):
    """Tells a model that its tokens lie far along the row. Llama 4 scales its queries by that index
    and not by the position, which shows only after thousands of tokens."""

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return PROBED_POSITION


class _Probe(_Pass):
    """Reads each attention module's window from the rule behind its mask. No comparison on short
    sequences could show a window, and some models do not pass theirs to the attention function."""

    implementation = PROBE_ATTENTION

    def __init__(self, forward: TreeForward) -> None:
        super().__init__(forward)
        self._queries: dict[nn.Module, list[Tensor]] = {}

    def learn(self) -> None:
        forward, model = self._forward, self._forward.model
        ids = upload([[0, 0]], model.device)
        # As in training, indices select the logits. Given a count, Gemma 4 would slice its masks.
        options = {"logits_to_keep": ids[0]} if can_select_logits(model) else {}
        run = partial(model, input_ids=ids, position_ids=upload([[0, 1]], model.device), **options)
        with self.active():
            with_full_weights(model, lambda: run(use_cache=False).logits)
            if not forward.windows:
                raise ValueError("it has no attention that can be replaced")
            later = {cache_keyword(model): _LongCache(config=text_config(model))}
            with_full_weights(model, lambda: run(use_cache=True, **later).logits)
        for first, *_, last in self._queries.values():
            if (last - first).norm() > TOLERANCES[first.dtype] * first.norm():
                raise ValueError("its attention depends on a token's index in the row")

    def attend(self, module: nn.Module, states: list[Tensor], mask: Any, options: Any) -> Tensor:
        tensors = {name for name, value in options.items() if isinstance(value, Tensor)}
        if unknown := tensors - {"position_ids", "cache_position", "s_aux"}:
            raise ValueError(f"its attention takes `{min(unknown)}`")
        if not isinstance(mask, _Mask) or not _is_causal_window(mask):
            raise ValueError("its attention mask is neither causal nor a sliding window")
        if self._forward.windows.setdefault(module, mask.window) != mask.window:
            raise ValueError("one of its attention modules has several windows")
        queries, _, values = states
        self._queries.setdefault(module, []).append(queries)
        return values.new_zeros(*queries.shape[:2], values.shape[2])


def _is_causal_window(mask: _Mask) -> bool:
    keys = torch.arange(PROBED_POSITION + 2)
    zero, query = keys[0], keys[PROBED_POSITION]
    expected = (keys <= query) & (keys > query - (mask.window or len(keys)))
    return torch.equal(mask.is_visible(zero, zero, query, keys), expected)


class _TreePass(_Pass):
    implementation = TREE_ATTENTION

    def __init__(self, forward: TreeForward, tree: TokenTree) -> None:
        super().__init__(forward)
        self._tree, device = tree, forward.model.device
        self._attention = TreeAttention(tree, attends_within_images(forward.model))
        self._convolution = cache(partial(TreeConvolution, tree.branches, device=device))
        step = RECURRENCE_STEP[device_kind(device)]
        self._recurrence = cache(partial(TreeRecurrence, tree.branches, step, device))

    def run(self, ids: Tensor, positions: Tensor, **options: Any) -> Any:
        with self.active():
            return self._forward.model(
                input_ids=ids[None],
                position_ids=positions.unsqueeze(-2),
                use_cache=False,
                **options,
            )

    def attend(self, module: nn.Module, states: list[Tensor], mask: Any, options: Any) -> Tensor:
        queries, keys, values = states
        scoring = Scoring(
            scale=options.get("scaling") or queries.shape[2] ** -0.5,
            window=self._forward.windows[module],
            sinks=options.get("s_aux"),
            cap=options.get("softcap") if self._forward.caps_scores else None,
        )
        return self._attention(queries, keys, values, scoring)

    def convolve(self, kernel: Any, *args: Any, **options: Any) -> Any:
        states, weight, *rest = args
        context = (weight.shape[-1] - 1) * options.get("dilation", 1)
        return self._convolution(context)(lambda row: kernel(row, weight, *rest, **options), states)

    def delta_rule(self, kernel: Any, *args: Any, **options: Any) -> Any:
        inputs = [*args, options["g"], options["beta"]]
        return self._recurrence().delta_rule(kernel, inputs, options), None


class _SelfCheck(_TreePass):
    """Compares each layer's outputs on a tree with those on separate rows.

    Both get the same inputs to every layer, so that rounding errors do not add up. The nodes of one
    branch are NaN. They spread through any operation that mixes tokens and was not replaced,
    however small its effect is.
    """

    POISONED_ROW = 1

    def __init__(self, forward: TreeForward) -> None:
        model, tree = forward.model, TokenTree()
        length = RECURRENCE_STEP[device_kind(model.device)] + 8  # so that a state is handed on
        words = text_config(model).vocab_size
        first = [(7 * position + 5) % (words // 2) + 1 for position in range(length)]
        rows = [first[:fork] + [word + 1 for word in first[fork:]] for fork in (length, 9, -5, 2)]
        for row in rows:
            tree.add(row)
        super().__init__(forward, tree)
        origins = torch.cat(
            [
                row * length + torch.arange(each.start, length)
                for row, each in enumerate(tree.branches)
            ]
        )
        is_poisoned = origins // length == self.POISONED_ROW
        self._rows, self._origins, self._is_poisoned, self._compared = (
            upload(each, model.device)
            for each in (rows, origins, is_poisoned[:, None], (~is_poisoned).nonzero()[:, 0])
        )
        self._inputs: list[Tensor] = []

    @property
    def dtype(self) -> torch.dtype:
        """The one that the model computes in. FSDP's shards are float32 whatever that is."""
        return self._inputs[-1].dtype

    def plain(self) -> list[Tensor]:
        def record(hidden: Tensor) -> Tensor:
            self._inputs.append(hidden.flatten(-3, -2).index_select(-2, self._origins))
            return hidden

        self._run(record, partial(self._forward.model, input_ids=self._rows, use_cache=False))
        return [self._comparable(each) for each in self._inputs]

    def fast(self) -> list[Tensor]:
        seen: list[Tensor] = []

        def replace(hidden: Tensor) -> Tensor:
            seen.append(self._comparable(hidden.flatten(-3, -2)))
            given = self._inputs[len(seen) - 1]
            return given.masked_fill(self._is_poisoned, math.nan).unsqueeze(-3)

        tree, device = self._tree, self._forward.model.device
        self._run(replace, partial(self.run, *upload([tree.tokens, tree.positions], device)))
        if torch.stack([each.isnan().any() for each in seen]).any():
            raise ValueError("the model's layers mix tokens in a way that rlrun does not know")
        return seen

    def attend(self, module: nn.Module, states: list[Tensor], mask: Any, options: Any) -> Tensor:
        # A mask does not keep NaN out, because it only sets a value's weight to zero.
        return super().attend(module, [each.nan_to_num() for each in states], mask, options)

    def _comparable(self, hidden: Tensor) -> Tensor:
        """Each token counts alike, although the first one's state is often far larger."""
        return functional.normalize(hidden.index_select(-2, self._compared).float(), dim=-1)

    def _run(self, change: Callable[[Tensor], Tensor], forward: Callable[[], Any]) -> None:
        """Applies `change` to the input of each layer and of the head."""
        model = self._forward.model
        layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]

        def hook(_: nn.Module, args: Any, options: Any) -> tuple[Any, Any]:
            if args:
                return (change(args[0]), *args[1:]), options
            return args, options | {"hidden_states": change(options["hidden_states"])}

        with ExitStack() as hooks:
            for module in (*layers, output_head(model)):
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            with_full_weights(model, lambda: forward().logits)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    current = _current.get()
    assert current is not None
    states = [each.squeeze(0).transpose(0, 1) for each in (query, key, value)]
    return current.attend(module, states, attention_mask, options)[None].contiguous(), None


def _mask(mask_function: Any, local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(mask_function, local_size)


def _intercept_kernels(namespace: Any) -> None:
    """`transformers` has no registry for these. The wrappers stay, and do nothing outside a pass,
    so another thread may run a model of the same class at any time."""
    for name, method in ((CONVOLUTION, "convolve"), (DELTA_RULE, "delta_rule")):
        kernel = vars(namespace).get(name)
        if kernel and getattr(kernel, "func", None) is not _intercepted:
            setattr(namespace, name, partial(_intercepted, method, kernel))


def _intercepted(method: str, kernel: Any, /, *args: Any, **options: Any) -> Any:
    current = _current.get()
    return (
        getattr(current, method)(kernel, *args, **options) if current else kernel(*args, **options)
    )


AttentionInterface.register(TREE_ATTENTION, _attention)
AttentionInterface.register(PROBE_ATTENTION, _attention)
AttentionMaskInterface.register(PROBE_ATTENTION, _mask)
