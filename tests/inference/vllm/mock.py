"""A loopback server that answers as vLLM does, and can be told to answer otherwise."""

import asyncio
import threading
from urllib.parse import parse_qs, urlsplit

from orchestrator.inference.engine import SamplingParams
from orchestrator.inference.vllm.client import VllmClient
from orchestrator.records import ModelInput
from tests.loopback import Loopback, Reply

KEY, PROMPT, STOP = "the-key-of-this-server", [11, 12], 9
PARAMS = SamplingParams(3, 0.6, stop_token_ids=frozenset({STOP}), seed=5)


class MockVllm(Loopback):
    context = 8

    def __init__(self):
        super().__init__(self._route)
        self.adapters, self.label, self.weights, self.is_halted = {}, "default", "base", False
        self.sleeping = set()
        self.replies = iter(())
        """The ids of the next replies, if they are not the usual ones."""
        self.faults = {}
        """By path: a reply, or a function of the usual one."""
        self.flowing, self.arrived = threading.Event(), threading.Semaphore(0)
        self.flowing.set()

    def play(self, act, connections=8, **options):
        async def run():
            client = VllmClient(f"{self.url}/v1/", KEY, connections, **options)
            try:
                async with asyncio.timeout(20):
                    await client.start()
                    return await act(client)
            finally:
                self.flowing.set()
                await client.close()

        return asyncio.run(run())

    async def held_sample(self, client):
        """Under way until `flowing` is set."""
        self.flowing.clear()
        task = asyncio.ensure_future(client.sample(ModelInput.from_tokens(PROMPT), PARAMS))
        assert await asyncio.to_thread(self.arrived.acquire, timeout=20)
        return task

    def change_choice(self, **changes):
        def change(reply):
            reply.body["choices"][0] |= changes
            return reply

        self.faults["/v1/completions"] = change

    @property
    def posts(self):
        return [each.path for each in self.requests if each.method == "POST"]

    def _route(self, request):
        path = urlsplit(request.path).path
        if path.startswith("/v1") and request.authorization != f"Bearer {KEY}":
            return Reply(401, {"error": "Unauthorized"})
        fault = self.faults.get(path, lambda usual: usual)
        return fault(Reply(200, self._usual(path, request))) if callable(fault) else fault

    def _usual(self, path, request):
        body, query = request.body, parse_qs(urlsplit(request.path).query)
        match path:
            case "/v1/completions":
                return self._completion(body)
            case "/v1/models":
                return {
                    "data": [
                        {"id": n, "max_model_len": self.context} for n in ("base", *self.adapters)
                    ]
                }
            case "/v1/load_lora_adapter":
                self.adapters[body["lora_name"]] = body["lora_path"]
                return b"Success: LoRA adapter added successfully."
            case "/v1/unload_lora_adapter":
                del self.adapters[body["lora_name"]]
                return b"Success: LoRA adapter removed successfully."
            case "/pause" | "/resume":
                self.is_halted = path == "/pause"
            case "/sleep":
                self.is_halted, self.sleeping = True, {"weights", "kv_cache"}
                self.weights = "discarded" if query["level"] == ["2"] else self.weights
            case "/wake_up":
                self.sleeping -= set(query.get("tags", self.sleeping))
                self.is_halted = bool(self.sleeping)
            case "/is_sleeping":
                return {"is_sleeping": self.is_halted}
            case "/collective_rpc":
                is_there = "weights" not in self.sleeping
                self.weights = body["kwargs"]["weights_path"] if is_there else "nowhere"
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/weight_info":
                return {"weight_version": self.label}
            case "/reset_prefix_cache":
                return {"success": True}
        return b""

    def _completion(self, body):
        first_label = self.label
        if not self.flowing.is_set():
            self.arrived.release()
            self.flowing.wait(20)
        ids = next(self.replies, [40, STOP])[: body["max_tokens"]]
        choice = {
            "prompt_token_ids": body["prompt"],
            "token_ids": ids,
            "logprobs": {"token_logprobs": [-0.5 * (body["temperature"] or 1)] * len(ids)},
            "finish_reason": "stop" if ids[-1] in body["stop_token_ids"] else "length",
            "weight_versions": [{"version": each} for each in (first_label, self.label)],
        }
        return {"model": body["model"], "choices": [choice]}


def adapter(folder):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text("{}")
    return folder
