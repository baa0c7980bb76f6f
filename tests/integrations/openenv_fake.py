"""An OpenEnv server whose game pays 1 for each action and ends after two."""

import json
import random
import threading
from contextlib import suppress

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

TEXT = {
    "title": "Say",
    "properties": {"metadata": {}, "word": {"type": "string"}},
    "required": ["word"],
}
GARBLED = (
    '{"type": "observation", "data": {"obser',
    '{"type": "observation", "data": {"observation": {}, "reward": NaN, "done": true}}',
    '{"type": "observation", "data": {"observation": {}, "reward": "7", "done": true}}',
    '{"type": "observation", "data": {"observation": {}, "done": true}}',
    "[]",
)
REFUSALS = {
    "invalid": {
        "code": "VALIDATION_ERROR",
        "errors": [{"loc": ["word"], "msg": "no", "input": "invalid"}],
    },
    "bug": {"code": "VALIDATION_ERROR", "errors": [{"loc": ["hint"], "msg": "no", "input": 7}]},
    "illegal": {"code": "EXECUTION_ERROR", "message": "Illegal move"},
    "rude": {
        "code": "SESSION_ERROR",
        "message": "Unable to serialize unknown type: <class 'ValueError'>",
    },
}


class FakeOpenEnv:
    def __init__(self, sessions=1, schema=TEXT, fault_rate=0.0, lifetime=None, is_seeded=True):
        self.limit, self.open, self.received, self.faults = sessions, 0, [], 0
        self.authorizations, self.connections = set(), []
        self._schema, self._fault_rate, self._is_seeded = schema, fault_rate, is_seeded
        self._lifetime, self.more_fields = lifetime, {}
        self._random, self._lock = random.Random(0), threading.Lock()
        self._server = serve(self._session, "127.0.0.1", 0, process_request=self._http)
        self.url = f"http://127.0.0.1:{self._server.socket.getsockname()[1]}"
        self.settings = {"kind": "openenv", "url": self.url}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()

    @property
    def _is_gone(self):
        return self._lifetime is not None and len(self.received) > self._lifetime

    def _http(self, connection, request):
        self.authorizations.add(request.headers.get("Authorization"))
        if self._is_gone:
            return connection.respond(502, "")
        pages = {"/health": {"status": "healthy"}, "/schema": {"action": self._schema}}
        return (
            connection.respond(200, json.dumps(pages[request.path]))
            if request.path in pages
            else None
        )

    def _session(self, connection):
        with self._lock:
            is_full = self.open >= self.limit
            self.open += not is_full
        if is_full:
            connection.send(json.dumps({"type": "error", "data": {"code": "CAPACITY_REACHED"}}))
            return
        self.connections.append(connection)
        try:
            with suppress(ConnectionClosed):
                self._converse(connection)
        finally:
            with self._lock:
                self.open -= 1

    def _converse(self, connection):
        steps = 0
        for message in map(json.loads, connection):
            self.received.append(message)
            kind, data = message["type"], message.get("data", {})
            if kind == "close" or self._is_gone:
                return
            refusal = REFUSALS.get(data.get("word"))
            if isinstance(data.get("square"), list):  # Pydantic's errors repeat the input
                error = {"loc": ["game"], "msg": "Field required", "input": data}
                refusal = {"code": "VALIDATION_ERROR", "errors": [error]}
            if refusal:
                connection.send(json.dumps({"type": "error", "data": refusal}))
                if refusal["code"] == "SESSION_ERROR":
                    return
                continue
            steps += kind == "step"
            seed = data.get("seed") if self._is_seeded else len(self.received)
            observation = {
                "hint": f"step {steps}" if steps else f"seed {seed}",
                "metadata": {"secret": 1},
            } | self.more_fields
            result = {
                "observation": observation,
                "reward": 1 if steps else None,
                "done": steps == 2,
            }
            reply = json.dumps({"type": "observation", "data": result})
            if self._random.random() < self._fault_rate:
                self.faults += 1
                if self.faults % 3 == 0:
                    return
                if self.faults % 3 == 1:  # late for good
                    continue
                reply = GARBLED[self.faults // 3 % len(GARBLED)]
            connection.send(reply)
