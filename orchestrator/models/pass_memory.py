"""The memory of a forward and backward pass, and how many tokens one takes by default.

The plan and the trainer both use these formulas. Importing this module does not import torch.
"""

from dataclasses import dataclass

from orchestrator.config.training import DEFAULT_MICRO_BATCH_TOKENS
from orchestrator.models.families import ComputePath
from orchestrator.models.shape import ModelShape

GPU_PASS_TOKENS: dict[ComputePath, int] = {"tuned": 16_384, "general": 8192}
"""The default where memory is ample. Less is known of what a model's own layers keep."""
UNKNOWN_LAYERS_PASS_TOKENS = 2048
"""For a model that cannot take a tree. Its layers may keep far more than the formulas say."""
PASS_TOKENS_STEP = 256
RESERVED_BYTES = 3_000_000_000
"""For the CUDA context, NCCL's buffers, and what a sleeping vLLM keeps."""
PASS_HEADROOM = 0.85
"""A default pass takes at most this share of the rest."""

HEAD_CHUNK_ELEMENTS = {"cpu": 2**20, "gpu": 2**26}
"""How many logits exist at a time."""
KEPT_LOGITS = {"cpu": 3 * 2**24, "gpu": 0}
"""Up to this many more are kept for the backward pass, which computes the others again."""
HEAD_BYTES_PER_ELEMENT = {"cpu": 16, "gpu": 12}
GATHERED_KEYS_PER_QUERY = 4
"""A call of variable-length attention gathers at most this many keys for each query of the pass."""
RECURRENCE_STEP = {"cpu": 16, "gpu": 64}
"""Linear attention hands its state from a prefix to a branch at multiples of this position."""
RECURRENT_BYTES = {"cpu": 128, "gpu": 96}
"""What torch's gated delta rule keeps of each value, all in float32. A CPU keeps more states."""


def base_pass_tokens(device_kind: str, longest: int) -> int:
    """The default on a CPU, and on a GPU for a model of unknown sizes. It exceeds the longest
    sequence, so that several replies share even a long prompt."""
    return max(DEFAULT_MICRO_BATCH_TOKENS[device_kind], longest * 3 // 2)


@dataclass(frozen=True)
class PassMemory:
    """Every size is in bytes. `longest` is the length of the longest sequence."""

    shape: ModelShape
    path: ComputePath
    device_kind: str
    dtype_bytes: int
    has_lora: bool
    has_linear_head: bool
    gradient_checkpointing: bool
    takes_trees: bool = True
    """Only the loaded model shows this, so the plan assumes the larger passes."""
    has_wrapped_head: bool = False
    """Whether an adapter trains the head whole or in some rows, for which a pass copies it."""
    has_value_head: bool = False

    @property
    def layer_activations(self) -> int:
        """What one layer keeps of one token for the backward pass."""
        hidden, queries, keys, mlp = self._widths
        if self.path == "tuned":
            return (2 * hidden + 3 * queries + 3 * keys + 2 * mlp) * self.dtype_bytes
        recurrent = self.shape.recurrent_width * RECURRENT_BYTES[self.device_kind]
        # Each active expert gets copies of the hidden state.
        routed = 3 * self.shape.active_experts if self.shape.experts > 1 else 0
        if self.device_kind == "gpu":
            # This sizes passes, so it allows for the family that keeps most: four norms that save
            # float32 copies, as in Gemma.
            return ((18 + routed) * hidden + 8 * queries + 4 * mlp) * self.dtype_bytes + recurrent
        numbers = (6 + routed) * hidden + 5 * queries + 4 * mlp
        if self.has_lora:
            # The freed output of each adapter fragments the heap.
            numbers += 2 * hidden + queries + 2 * keys + 2 * mlp
        return numbers * self.dtype_bytes + recurrent

    @property
    def head_gradient(self) -> int:
        """It exists in the model's dtype before it is added to the float32 gradient."""
        copies = 2 if self.has_wrapped_head else self.has_linear_head and not self.has_lora
        return self.shape.embedding_parameters * self.dtype_bytes * copies

    @property
    def entropy_chunk(self) -> int:
        """An entropy bonus needs a second chunk in float32. It fits in the headroom of a pass."""
        return 0 if self.has_value_head else 4 * HEAD_CHUNK_ELEMENTS[self.device_kind]

    def activations(self, tokens: int, longest: int) -> int:
        hidden, queries, keys, mlp = self._widths
        is_gpu, is_fused = self.device_kind == "gpu", self.path == "tuned"
        per_token = self.shape.layers * self.layer_activations
        if self.gradient_checkpointing:
            per_token = self.shape.layers * hidden * self.dtype_bytes + self.layer_activations
        if is_gpu:  # the temporaries of the layer whose gradients are being computed
            gathered = GATHERED_KEYS_PER_QUERY * (2 * queries + 4 * keys) * is_fused
            per_token += (4 * hidden + max(4 * mlp, 4 * queries + gathered)) * self.dtype_bytes
            if is_fused and self.gradient_checkpointing:  # a recomputed layer keeps all of these
                per_token += (2 * hidden + mlp) * self.dtype_bytes
        if (self.shape.window and not is_fused) or not (is_gpu and self.dtype_bytes == 2):
            per_token += longest * self.dtype_bytes  # attention masks
        return tokens * per_token

    def forward_activations(self, tokens: int, longest: int) -> int:
        """Without gradients, only one layer's exist at a time."""
        hidden, queries, keys, mlp = self._widths
        is_gpu, is_fused = self.device_kind == "gpu", self.path == "tuned"
        gathered = GATHERED_KEYS_PER_QUERY * 2 * keys * (is_gpu and is_fused)
        numbers = 6 * hidden + max(4 * mlp, 4 * queries + gathered)
        if (self.shape.window and not is_fused) or not (is_gpu and self.dtype_bytes == 2):
            numbers += longest  # attention masks
        return tokens * numbers * self.dtype_bytes

    def logits(self, tokens: int) -> int:
        """For this many predicted tokens."""
        if self.has_value_head:  # it keeps their hidden states in float32
            return 4 * tokens * self.shape.hidden
        if self.has_linear_head:
            kind = self.device_kind
            kept = min(KEPT_LOGITS[kind], tokens * self.shape.vocabulary)
            return HEAD_CHUNK_ELEMENTS[kind] * HEAD_BYTES_PER_ELEMENT[kind] + 4 * kept
        return 2 * tokens * self.shape.vocabulary * self.dtype_bytes  # with their gradient

    def default_tokens(self, longest: int, spare_bytes: int | None) -> int:
        """The value of `training.micro_batch_tokens` if it is unset. `spare_bytes` is a GPU's
        memory less the weights, their gradients and the optimizer's state, if that is known."""
        if self.device_kind == "cpu":
            return base_pass_tokens("cpu", longest)
        usual = GPU_PASS_TOKENS[self.path] if self.takes_trees else UNKNOWN_LAYERS_PASS_TOKENS
        wanted = max(usual, longest * 3 // 2)
        if spare_bytes is None:
            return wanted
        fixed = self.head_gradient + self.logits(0)
        per_token = self.activations(1, longest) + self.logits(1) - self.logits(0)
        fitting = (PASS_HEADROOM * (spare_bytes - RESERVED_BYTES) - fixed) / per_token
        return min(wanted, max(1, int(fitting / PASS_TOKENS_STEP)) * PASS_TOKENS_STEP)

    @property
    def _widths(self) -> tuple[int, int, int, int]:
        shape = self.shape
        mlp = shape.mlp_width * shape.active_experts + shape.shared_width
        queries, keys, mlp = (
            int(each * shape.widening) for each in (shape.query_width, shape.kv_width, mlp)
        )
        return shape.hidden, queries, keys, mlp
