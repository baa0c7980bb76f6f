"""An episode's tokens, exactly as the model saw and sampled them."""

import sys
from itertools import accumulate

from orchestrator.inference.protocol import Sample
from orchestrator.records import Segment
from orchestrator.rollout.chat import Chat
from orchestrator.rollout.policy import NoRoomError

# A tokenizer takes hundreds of bytes of memory for each character, so a long text is first
# counted in pieces. A cut between two pieces adds far fewer tokens than are allowed for here.
PIECE_CHARACTERS, TOKENS_PER_CUT = 2**15, 64


class Tape:
    def __init__(self, chat: Chat) -> None:
        self.segments: list[Segment] = []
        self._chat = chat
        self._text = ""

    def context_for(self, prompt: str, max_tokens: int = sys.maxsize) -> list[int]:
        """Ids for a rendered conversation. What is already on tape is never encoded again,
        which could change its ids. Raises `NoRoomError` for one that is far over `max_tokens`."""
        is_continued = self._continues(prompt)
        new_text = prompt[len(self._text) :] if is_continued else prompt
        if self._surely_exceeds(new_text, max_tokens):
            raise NoRoomError(
                f"the prompt has more than {max_tokens:,} tokens, which leaves no room for a reply"
            )
        if is_continued:
            return self.segments[-1].token_ids + self._chat.encode(new_text)
        return self._chat.encode_prompt(prompt)

    def record(self, prompt: str, context: list[int], sample: Sample) -> None:
        if not self._continues(prompt):  # the first turn, or the template rewrote history
            self.segments.append(Segment(context))
        segment = self.segments[-1]
        observed = context[len(segment.token_ids) :]
        segment.response_token_ids += observed + sample.token_ids
        segment.loss_mask += [0] * len(observed) + [1] * len(sample.token_ids)
        segment.logprobs += [0.0] * len(observed) + sample.logprobs
        self._text = prompt + self._chat.decode(sample.token_ids)

    def _continues(self, prompt: str) -> bool:
        return bool(self.segments) and prompt.startswith(self._text)

    def _surely_exceeds(self, text: str, max_tokens: int) -> bool:
        if len(text) <= PIECE_CHARACTERS or max_tokens == sys.maxsize:
            return False
        starts = range(0, len(text), PIECE_CHARACTERS)
        pieces = (text[start : start + PIECE_CHARACTERS] for start in starts)
        counts = (len(self._chat.encode(piece)) - TOKENS_PER_CUT for piece in pieces)
        return any(total > max_tokens for total in accumulate(counts))
