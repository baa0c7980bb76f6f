"""A tiny teacher, and a server that echoes prompts with its logprobs as vLLM and SGLang do."""

import asyncio
import queue
import threading
from contextlib import contextmanager, suppress

import torch

from orchestrator.serving.serve import read_serve_target, serve
from orchestrator.validation.runner import config_errors
from tests import tiny
from tests.loopback import Reply


def teacher_model(architecture="qwen3", **changes):
    """It has another shape than the student."""
    return tiny.model(architecture, **{"hidden_size": 48, "initializer_range": 0.1} | changes)


def save_teacher(folder, **changes):
    teacher_model(**changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def echo_server(model, vocabulary=tiny.VOCABULARY, context=256, names=("big",)):
    def refusal(message):
        return Reply(400, {"error": {"message": message}})

    @torch.no_grad()
    def answer(request):
        if request.path == "/v1/models":
            return Reply(body={"data": [{"id": name, "max_model_len": context} for name in names]})
        body, ids = request.body, request.body["prompt"]
        assert request.path == "/v1/completions"
        assert (body["echo"], body["logprobs"], body["max_tokens"]) == (True, 1, 1)
        if len(ids) + 1 > context:
            return refusal(f"This model's maximum context length is {context} tokens.")
        if max(ids) >= len(vocabulary):
            return refusal(f"Token id {max(ids)} is out of vocabulary")
        rows = model(torch.tensor([ids])).logits[0, :, : len(vocabulary)].log_softmax(-1)
        ids = [*ids, int(rows[-1].argmax())]
        logprobs = {
            "tokens": [vocabulary[token] for token in ids],
            "token_logprobs": [None, *rows[range(len(rows)), ids[1:]].tolist()],
            "top_logprobs": [None, *({vocabulary[row.argmax()]: row.max().item()} for row in rows)],
        }
        return Reply(body={"choices": [{"logprobs": logprobs}]})

    return answer


@contextmanager
def rlrun_server(folder, key_env):
    """What `rlrun serve` runs, in a thread, so that torch is not imported again. Gives its URL."""
    target, started = read_serve_target(str(folder), [], config_errors), queue.Queue()

    async def run():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        with suppress(asyncio.CancelledError):
            await serve(
                target, "127.0.0.1", 0, key_env, False, lambda url: started.put((url, loop, task))
            )

    thread = threading.Thread(target=asyncio.run, args=[run()], daemon=True)
    thread.start()
    url, loop, task = started.get(timeout=120)
    try:
        yield url
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
