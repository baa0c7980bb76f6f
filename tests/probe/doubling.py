"""Tasks of doubling a number, and a tiny model whose skill at them a test chooses."""

import math
import random

import torch

from tests import tiny
from tests.model_server import byte_tokenizer

NUMBERS = range(21, 41)
# The prompt is all that the model sees, so that its last token holds the question.
TEMPLATE = "<s>{% for m in messages %}{{ m.content }}{% endfor %}"
MUSINGS = ("Maybe {}. ", "Or not {}? ", "Check {}. ", "Still {}. ", "Surely {}. ", "Yes, {}. ")
CERTAIN = 25.0


def rows(count=600):
    rng = random.Random(0)
    for index in range(count):
        options = rng.sample(NUMBERS, 4)
        number, listed = rng.choice(options), ", ".join(str(2 * each) for each in options)
        prompt = f"Question {1000 + index}. Choose from {listed}. What is twice {number}?"
        yield {"prompt": prompt, "answer": str(2 * number)}


def save_doubler(folder, skill=0.4, reply="<answer>{}</answer>", muses=False):
    """It is right with the probability `skill`. A reply is one token, or seven if it `muses`."""
    parts = [*MUSINGS * muses, reply]
    return save_chain(
        folder,
        {
            f"twice {asked}?": {
                parts[0].format(2 * said): skill if said == asked else (1 - skill) / 19
                for said in NUMBERS
            }
            for asked in NUMBERS
        }
        | {
            part.format(2 * said): {following.format(2 * said): 1}
            for said in NUMBERS
            for part, following in zip(parts, [*parts[1:], "</s>"], strict=True)
        },
    )


def save_chain(folder, chain):
    """A Markov chain as a language model. `chain[a][b]` is the probability of token b after a."""
    tokenizer = byte_tokenizer(TEMPLATE)
    tokenizer.add_tokens(list(chain))
    width = 4 * (len(chain) // 4 + 1)
    shape = {"hidden_size": width, "num_hidden_layers": 1, "max_position_embeddings": 4096}
    model = tiny.model("mistral", vocab_size=len(tokenizer), **shape)
    number = tokenizer.convert_tokens_to_ids
    embeddings, head = model.model.embed_tokens.weight, model.lm_head.weight
    with torch.no_grad():
        for weight in (*model.model.layers.parameters(), embeddings, head):
            weight.zero_()
        embeddings[:, -1] = 1  # a token outside the chain ends the reply
        head[tiny.EOS, -1] = CERTAIN / math.sqrt(width)
        for state, (token, following) in enumerate(chain.items()):
            embeddings[number(token)] = torch.eye(width)[state]
            for each, probability in following.items():
                if probability:
                    head[number(each), state] = (CERTAIN + math.log(probability)) / math.sqrt(width)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
