"""An episode's tokens, exactly as the model saw and sampled them."""

from orchestrator.inference.protocol import Sample
from orchestrator.records import Segment
from orchestrator.rollout.chat import Chat


class Tape:
    def __init__(self, chat: Chat) -> None:
        self.segments: list[Segment] = []
        self._chat = chat
        self._text = ""

    def context_for(self, prompt: str) -> list[int]:
        """Ids for a rendered conversation. What is already on tape is never encoded again,
        which could change its ids."""
        if self._continues(prompt):
            return self.segments[-1].token_ids + self._chat.encode(prompt[len(self._text) :])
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
