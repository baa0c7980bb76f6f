"""The real routes over an engine without torch. It answers with the number in its weights'
folder and its own pid, and takes a prompt's first id as the hundredths of a second per token.
At 99 it spends them computing, and answers nothing meanwhile. At 98 it breaks, and idles on."""

import asyncio
import os
import sys
import time
from types import SimpleNamespace

from orchestrator.inference.engine import Sample
from orchestrator.serving.address import listen
from orchestrator.serving.model_server import ChatService, run_model_server
from orchestrator.serving.token_api import ServedModel, TokenApi


class Engine:
    max_batch, adapters, error, weights = 8, (), "", 0
    is_paused = is_sleeping = False

    async def sample(self, prompt, params, affinity, cache, on_token, adapter):
        assert not self.is_sleeping
        (slowness,) = prompt.token_ids
        print("sampling", flush=True)
        while slowness == 98:
            self.error = "the engine is dead"
            sum(range(10**5))
            await asyncio.sleep(0.01)
        for _ in range(params.max_new_tokens):
            end = time.monotonic() + slowness / 100
            while slowness == 99 and time.monotonic() < end:
                pass
            await asyncio.sleep(end - time.monotonic())
            on_token(0)
        ids = [self.weights, *[os.getpid()] * (params.max_new_tokens - 1)]
        return Sample(ids, [0.0] * len(ids), "length", 0)

    async def update_weights(self, folder, version):
        self.weights = int(folder.name)

    async def sleep(self):
        print("asleep", flush=True)
        self.is_sleeping = True

    async def wake(self):
        self.is_sleeping = False

    async def pause(self, drains=True):
        pass

    resume = forget_prefixes = pause


async def main():
    listener = listen("127.0.0.1", int(sys.argv[1]), "--host", "--port")
    served = ServedModel(
        "stub", Engine(), SimpleNamespace(decode_within_text=lambda _: ""), 10**9, 1000
    )
    chat = ChatService(SimpleNamespace(name="stub"), 0)
    async with run_model_server(
        chat, listener, os.environ["KEY"], TokenApi(served, allows_updates=True)
    ):
        await asyncio.Event().wait()


asyncio.run(main())
