"""synth-ai's two services on loopback, with their habit of quoting the key."""

import itertools
import json
import random
import threading
import urllib.request
from collections import Counter

from tests.loopback import HANG_UP, Loopback, Reply

KEY = "sk_env_quartz0badger1willow2"
LEAK = {"detail": {"error": {"code": KEY[:13], "prefixes": [KEY[:15]]}}}
TOOL = {
    "name": "add",
    "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]},
}


class Fake(Loopback):
    """`spoil` takes the request and a function that serves it, and gives the reply."""

    def __init__(self, spoil=None):
        super().__init__(lambda request: self.spoil(request, lambda: self._serve(request)))
        self.spoil = spoil or (lambda _, serve: serve())
        self.ended = threading.Event()

    def _serve(self, request):
        if request.path == "/health":
            is_known = request.authorization == f"Bearer {KEY}"
            return Reply(body={"authorized": is_known, "expected_api_key_prefix": KEY[:14]})
        route = getattr(self, request.path.rpartition("/")[2], None)
        reply = route(**request.body or {}) if route else None
        return Reply(404, LEAK) if reply is None else Reply(body=reply)

    def bodies(self, path):
        return [request.body for request in self.requests if request.path == path]

    def hang(self, *_):
        self.ended.wait()
        return HANG_UP

    def close(self):
        self.ended.set()
        super().close()


class Hosted(Fake):
    """Adds numbers to the seed, and pays each one. A total of 1000 is the end."""

    restores, takes_one_call = False, False

    def __init__(self, spoil=None):
        super().__init__(spoil)
        self.worlds, self.saved, self._ids = {}, {}, itertools.count()

    def observe(self, total):
        return {"total": total, "observation_image_base64": "iVBOR", "map": [[1] * 64] * 64}

    def _state(self, env_id):
        total, steps = self.worlds[env_id]
        return {"env_id": env_id, "observation": self.observe(total), "step_idx": steps}

    def create(self, seed, steps=0, **_):
        self.worlds[env_id := f"env{next(self._ids)}"] = seed, steps
        return self._state(env_id)

    def step(self, env_id, tool_calls):
        if env_id not in self.worlds:
            return None
        added = [call["args"]["n"] for call in tool_calls[: 1 if self.takes_one_call else None]]
        total, steps = self.worlds[env_id]
        self.worlds[env_id] = total + sum(added), steps + len(added)
        state = self._state(env_id) | {"reward": sum(added) or None, "done": False}
        state["observation"]["terminated"] = total + sum(added) == 1000
        return state | {"info": {"note": f"key {KEY[:15]}"}}

    def snapshot(self, env_id):
        self.saved[name := f"snapshot{next(self._ids)}"] = self._state(env_id)
        return {"snapshot_id": name}

    def restore(self, snapshot_id):
        if not self.restores:
            return None
        saved = self.saved[snapshot_id]
        state = self.create(saved["observation"]["total"], saved["step_idx"])
        state["observation"]["terminated"] = False
        return state

    def terminate(self, env_id):
        return self.worlds.pop(env_id, None) and {"ok": True}


def worth(text):
    """Never 0 or -1, which a failure would be taken for."""
    return 1 + sum(map(ord, text)) % 7


def played(reward, info=None, **changes):
    trajectory = {"steps": [{"reward": reward, "info": info}], "final": None}
    return {"trajectories": [trajectory], "metrics": {"mean_return": reward}} | changes


class TaskApp(Fake):
    taskset = None

    def task_info(self):
        return self.taskset and {"taskset": self.taskset}

    def rollout(self, env, policy, **_):
        url = policy["config"]["inference_url"] + "/v1/chat/completions"
        body = {"model": "any", "messages": [{"role": "user", "content": f"task {env['seed']}"}]}
        headers = {"Content-Type": "application/json"}
        try:
            asking = urllib.request.Request(url, json.dumps(body).encode(), headers)
            with urllib.request.urlopen(asking, timeout=30) as reply:
                return played(worth(json.load(reply)["choices"][0]["message"]["content"] or ""))
        except OSError:
            return played(-1, {"error": KEY[:15]})


class Flaky:
    """Spoils a fifth of the replies, after the work is done."""

    def __init__(self, delay_s):
        self._delay_s, self._random = delay_s, random.Random(0)
        self.faults, self.never_told = Counter(), set()

    def __call__(self, request, serve):
        reply = serve()
        if self._random.random() >= 0.2:
            return reply
        fault = self._random.choice(["drop", "delay", "cut", "list", "shape", "outage", "500"])
        self.faults[fault] += 1
        if fault == "delay":
            threading.Event().wait(self._delay_s)
            return reply
        if fault == "shape":
            wrong = {"reward": "0", "step_idx": None, "metrics": {"mean_return": None}}
            return Reply(body=reply.body | wrong)
        if request.path == "/env/create":
            self.never_told.add(reply.body["env_id"])
        return {
            "drop": HANG_UP,
            "cut": Reply(body=json.dumps(reply.body).encode()[:-2]),
            "list": Reply(body=[KEY[:15]]),
            "outage": Reply(body=played(-1, {"error": KEY[:15]})),
            "500": Reply(500, LEAK),
        }[fault]


def first(path, spoil):
    """Spoils only the first request to that path."""
    turns = itertools.count()
    return lambda request, serve: (
        spoil(serve) if request.path == path and not next(turns) else serve()
    )
