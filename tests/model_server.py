"""Servers, engines and a model for the tests of the chat API."""

import asyncio
import os
import select
import subprocess
import sys
from contextlib import contextmanager

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from orchestrator.inference.engine import Sample
from orchestrator.rollout.chat_templates import Renderer
from tests import tiny
from tests.project import ROOT

HELLO = [{"role": "user", "content": "hi"}]
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
DOUBLE = {"type": "function", "function": {"name": "double", "parameters": PARAMETERS}}
CALL = '<tool_call>\n{"name": "double", "arguments": {"a": 21}}\n</tool_call>'


def byte_tokenizer(template=tiny.TEMPLATE):
    """It can spell anything, a byte at a time."""
    tokens = [*tiny.SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=tiny.SPECIAL[2:],
        chat_template=template,
    )


class Reciting:
    """An engine that says its text, and notes what it was asked."""

    def __init__(self, chat, text):
        self.chat, self.text, self.asked = chat, text, []

    async def sample(self, prompt, params, affinity="", cache=None, on_token=None):
        prompt_ids = list(prompt.token_ids)
        self.asked.append((self.chat.decode(prompt_ids), params))
        ids = []
        for token in [*self.chat.encode(self.text), tiny.EOS][: params.max_new_tokens]:
            ids.append(token)
            await asyncio.sleep(0)
            if on_token:
                on_token(token)
            if token == tiny.EOS or any(stop in self.chat.decode(ids) for stop in params.stop):
                return Sample(ids, [0.0] * len(ids), "stop", 0)
        return Sample(ids, [0.0] * len(ids), "length", 0)


def save_tool_user(folder):
    """A model that has learnt by heart to greet, to call `double`, and to tell the result."""
    # The template shows only the end of the last message, so that there is little to learn.
    tokenizer = byte_tokenizer("<s><user>{{ messages[-1].content[-16:] }}</s><assistant>")
    chat, result = Renderer(tokenizer, {}), [*HELLO, {"role": "tool", "content": "42"}]
    lessons = [(HELLO, [], "Grüß dich!"), (HELLO, [DOUBLE], CALL), (result, [DOUBLE], "It is 42.")]
    model = tiny.model(vocab_size=len(tokenizer), hidden_size=64)
    rows = [chat.encode(f"{chat.render(*prompt)}{reply}</s>") for *prompt, reply in lessons]
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(60):
        optimizer.zero_grad()
        sum(model(ids := torch.tensor([row]), labels=ids).loss for row in rows).backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@contextmanager
def rlrun_serve(source, *arguments, variables=None, start_s=120):
    """Gives the process and its base URL."""
    command = [sys.executable, "-m", "orchestrator", "serve", source, "--port", "0", *arguments]
    with subprocess.Popen(
        [str(part) for part in command],
        cwd=ROOT,
        env=os.environ | (variables or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert select.select([process.stdout], [], [], start_s)[0], "it did not start"
            url = process.stdout.readline().strip()
            assert url, process.stderr.read()
            yield process, url
        finally:
            process.kill()
