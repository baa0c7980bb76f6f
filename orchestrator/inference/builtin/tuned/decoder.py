"""A batch's next-token logits, from a cache that holds each family's prefix once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.inference.builtin.request import Tokens
from orchestrator.inference.builtin.tuned.attention import Past, Seating, seating_of
from orchestrator.inference.builtin.tuned.kernels import Kernels
from orchestrator.inference.builtin.tuned.prefill import prefill
from orchestrator.inference.builtin.tuned.sharing import families
from orchestrator.inference.builtin.tuned.shelf import SPARE_TOKENS, Shelf, States, closing_gaps


@dataclass(eq=False)
class SharedPrefix:
    length: int
    copy: States | None = None
    """Made for the first row that ends with a cache to fill, and used for the others too."""


class TunedDecoder:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._prefixes: list[SharedPrefix] = []
        self._prefix_of: list[SharedPrefix | None] = []
        self._seating: Seating | None = None

    def prefill(
        self, prompts: Sequence[Tokens], known: list[tuple[Tokens, Sequence[States]]], new: int
    ) -> Tensor:
        """A row for each prompt, with room for `new` more tokens if those are few."""
        index_of = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
        done = prefill(self._kernels.prefilling, list(index_of), known)
        indices = [index_of[prompt] for prompt in prompts]
        sharing = [family for family in families(prompts) if family.saved]
        self._own, self._shared = Shelf(done.states), Shelf(done.states)
        self._shared.reserve(len(sharing), max((f.shared for f in sharing), default=0), spare=0)
        self._prefix_of = [None] * len(prompts)
        for family in sharing:
            self._prefixes.append(SharedPrefix(family.shared))
            self._shared.append(done.states_of(indices[family.rows[0]], slice(family.shared)))
            for row in family.rows:
                self._prefix_of[row] = self._prefixes[-1]
        starts = self._starts()
        longest = max(len(prompt) - start for prompt, start in zip(prompts, starts, strict=True))
        self._own.reserve(len(prompts), longest, spare=min(new, SPARE_TOKENS))
        for index, start in zip(indices, starts, strict=True):
            self._own.append(done.states_of(index, slice(start, None)))
        return self._kernels.head(done.hidden)[0][indices]

    def absorb(self, other: "TunedDecoder") -> None:
        """Its rows go into free slots where there are any."""
        self._own.extend(other._own)
        self._shared.extend(other._shared)
        self._prefixes += other._prefixes
        self._prefix_of += other._prefix_of
        self._seating = None

    def select(self, rows: Tensor) -> None:
        """They must be in the order of `closing_gaps`."""
        self._own.keep(slots := rows.tolist())
        self._prefix_of = [self._prefix_of[slot] for slot in slots]
        used = set(self._prefix_of)
        kept = closing_gaps([slot for slot, each in enumerate(self._prefixes) if each in used])
        self._shared.keep(kept)
        self._prefixes = [self._prefixes[slot] for slot in kept]
        self._seating = None

    def copy_of(self, row: int) -> list[States]:
        own, prefix = self._own[row].clone(), self._prefix_of[row]
        if prefix is None:
            return [own]
        if prefix.copy is None:
            prefix.copy = self._shared[self._prefixes.index(prefix)].clone()
        return [prefix.copy, own]

    def advance(self, tokens: Tensor) -> Tensor:
        columns = tokens.new_tensor(self._own.lengths)
        positions, rows = columns + tokens.new_tensor(self._starts()), torch.arange(len(tokens))
        self._own.reserve(len(tokens), max(self._own.lengths) + 1)
        self._own.lengths = [length + 1 for length in self._own.lengths]
        (own, own_mask), rows = self._own.filled(), rows.to(tokens.device)
        shared = self._shared.filled() if self._prefixes else None

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            states = own[layer]
            states[0][rows, :, columns], states[1][rows, :, columns] = keys, values
            if not shared:
                return self._kernels.attend(queries, Past(states, own_mask), None, None)
            common = Past(shared[0][layer], shared[1])
            return self._kernels.attend(
                queries, Past(states, own_mask), common, self._seated(queries)
            )

        return self._kernels.head(self._kernels.decoding(tokens, positions, attend))[0]

    def _starts(self) -> list[int]:
        return [prefix.length if prefix else 0 for prefix in self._prefix_of]

    def _seated(self, queries: Tensor) -> Seating:
        if self._seating is None:
            slots = {prefix: slot for slot, prefix in enumerate(self._prefixes)}
            of_rows = [slots[prefix] if prefix else None for prefix in self._prefix_of]
            heads = self._kernels.decoding.kv_heads
            self._seating = seating_of(of_rows, heads, queries.shape[1] // heads, queries)
        return self._seating
