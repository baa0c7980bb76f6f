"""The work that both sides are given."""

import random
from dataclasses import dataclass

LEARNING_RATE, ADAM_BETAS, MAX_GRAD_NORM = 1e-6, (0.9, 0.99), 1.0
PROMPT_TOKENS = {"short": (50, 50), "long": (310, 320)}
ENOUGH_SECONDS = 45
PEOPLE = ("tom", "mia", "a baker", "the mayor", "our teacher", "my sister", "an old sailor")
DEEDS = ("found", "painted", "sold", "lost", "repaired", "borrowed", "counted", "hid")
THINGS = ("boats", "lamps", "maps", "apples", "clocks", "letters", "horses", "drums")
PLACES = ("by the river", "at the market", "in the tower", "near the mill", "on the hill")
# It draws a reply that runs to the token limit, so that both sides sample about as much.
REQUEST = "\nwrite a long story about it"

_rewards = random.Random(0)


@dataclass(frozen=True)
class Workload:
    model: str
    device: str
    prompts: int
    group_size: int
    new_tokens: int
    steps: int
    prompt_tokens: tuple[int, int] = PROMPT_TOKENS["short"]
    """The shortest and the longest, with the chat template."""
    dtype: str = "float32"
    max_pixels: int | None = None
    long_spin: bool = False
    """Whether idle threads wait as OpenMP's do by default, and not as rlrun has them wait."""

    @property
    def rollouts(self):
        return self.prompts * self.group_size

    def has_enough(self, seconds):
        """Whether a slow side can stop after these timed rounds, which are long enough to be steady."""
        return self.device == "cpu" and sum(seconds) >= ENOUGH_SECONDS


def score(completion):
    """It ignores the reply, so that no group's rewards are equal and none can be skipped."""
    return _rewards.random()


def conversations(workload, tokenizer):
    """Every step has these. They share the chat template's opening, and then differ at once."""
    shortest, longest = workload.prompt_tokens
    spacing = (longest - shortest) / max(1, workload.prompts - 1)
    return [
        _conversation(tokenizer, number, shortest + round(number * spacing))
        for number in range(workload.prompts)
    ]


def token_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def _conversation(tokenizer, number, tokens):
    rng = random.Random(number)
    events = (" ".join(map(rng.choice, (PEOPLE, DEEDS, THINGS, PLACES))) for _ in range(tokens))
    text = f"{number + 1} days ago {' and '.join(events)}"
    # A character is at most a token, so adding as many as are missing never adds too many.
    length = 0
    while True:
        messages = [{"role": "user", "content": text[:length] + REQUEST}]
        if (missing := tokens - len(token_ids(tokenizer, messages))) <= 0:
            return messages
        length += missing
