"""A stand-in for Prime's API and its gateway, written from the source of `prime-sandboxes`."""

import json
import os
import secrets
import struct
import tempfile
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from unittest import mock

from prime_sandboxes._proto.command_session import command_session_pb2 as protocol

from orchestrator.config.sandbox import SandboxConfig
from tests.loopback import HANG_UP, Loopback, Reply
from tests.sandbox.machine import Machine, require_machines

KEY, IMAGE = "pit_0f3a9c1d7e5b42868ac4", "python:3.12-slim"
THEN, NEVER = "2020-01-01T00:00:00Z", "2999-01-01T00:00:00Z"
STREAM = {"Content-Type": "application/connect+proto"}
LOSE_REPLY = object()
"""A fault: the work is done, and then the connection is closed."""


@dataclass
class Box:
    id: str
    request: dict
    machine: Machine
    status: str = "RUNNING"
    error_type: str | None = None
    sessions: dict = field(default_factory=dict)

    def json(self):
        return {
            "id": self.id,
            "name": self.request["name"],
            "dockerImage": self.request.get("docker_image", IMAGE),
            "cpuCores": self.request["cpu_cores"],
            "memoryGB": self.request["memory_gb"],
            "diskSizeGB": self.request.get("disk_size_gb", 5),
            "diskMountPath": "/",
            "gpuCount": 0,
            "status": self.status,
            "errorType": self.error_type,
            "timeoutMinutes": self.request["timeout_minutes"],
            "createdAt": THEN,
            "updatedAt": THEN,
        }

    def fail(self, error_type, status="ERROR"):
        self.status, self.error_type = status, error_type
        self.machine.halt()


class PrimeServer(Loopback):
    def __init__(self):
        super().__init__(self._route)
        self.images = {IMAGE: {}}
        """The arguments of `Machine` for each image."""
        self.boxes, self.created, self.checkpoints = {}, [], {}
        self.operations, self.scripts = [], []
        self.faults = {}
        """For each operation, replies to give, one a request, in place of doing the work."""
        self.may_answer_create = threading.Event()
        self.may_answer_create.set()
        self.cuts = 0
        """How many more streams break off after their first output."""
        self._lock = threading.Lock()

    def error(self, status):
        return Reply(status, {"detail": f"no luck with {KEY}"})

    def close(self):
        self.may_answer_create.set()
        super().close()
        for machine in [box.machine for box in self.created] + [*self.checkpoints.values()]:
            machine.delete()

    def _route(self, request):
        operation, *arguments = self._operation(request)
        self.operations.append(operation)
        fault = self.faults[operation].pop(0) if self.faults.get(operation) else None
        if isinstance(fault, Reply):
            return fault
        is_gateway = request.path.startswith("/gateway/")
        if request.authorization != f"Bearer {f'token-{arguments[0]}' if is_gateway else KEY}":
            return self.error(401)
        try:
            reply = getattr(self, f"_{operation}")(request.body, *arguments)
        except KeyError:
            if operation in ("start", "connect"):
                return Reply(200, _last_frame(is_gone=True), STREAM)
            return Reply(404, {"code": "not_found", "message": "gone", "detail": "gone"})
        return HANG_UP if fault else reply if isinstance(reply, Reply) else Reply(200, reply)

    def _operation(self, request):
        match request.method, *request.path.removeprefix("/api/v1").split("/")[1:]:
            case "POST", "sandbox":
                return ("create",)
            case "DELETE", "sandbox":
                return ("bulk_delete",)
            case "POST", "sandbox", "status:batchGet":
                return ("statuses",)
            case "POST", "sandbox", "checkpoints:batchGet":
                return ("checkpoints",)
            case "GET", "sandbox", "checkpoints", checkpoint:
                return "get_checkpoint", checkpoint
            case "GET" | "DELETE" as method, "sandbox", box:
                return method.lower(), box
            case "POST", "sandbox", box, "auth":
                return "auth", box
            case "POST", "sandbox", box, "checkpoints":
                return "checkpoint", box
            case "PUT" | "GET" as method, "sandbox", box, "egress-policy":
                return f"{method.lower()}_network", box
            case "POST", "gateway", "user", box, "command_session.CommandSession", method:
                return method.lower(), box
        raise AssertionError(f"no route for {request.method} {request.path}")

    def _create(self, body):
        with self._lock:
            key = body["idempotency_key"]
            box = next((b for b in self.created if b.request["idempotency_key"] == key), None)
            box = box or self._new_box(body)
        self.may_answer_create.wait(60)
        return box.json()

    def _new_box(self, body):
        if checkpoint := self.checkpoints.get(body.get("checkpoint_id")):
            settings = checkpoint.settings | {"disk": checkpoint.root}
        else:
            settings = self.images.get(body.get("docker_image"))
        machine = Machine(has_network=body.get("network_allowlist") != [], **settings or {})
        machine.settings = settings
        box = Box(secrets.token_hex(8), body, machine)
        if settings is None:
            box.fail("IMAGE_PULL_FAILED")
        self.boxes[box.id] = box
        self.created.append(box)
        return box

    def _get(self, _, box):
        return self.boxes[box].json()

    def _statuses(self, body):
        boxes = [self.boxes[each] for each in body["sandbox_ids"]]
        rows = [{"sandbox_id": b.id, "status": b.status, "error_type": b.error_type} for b in boxes]
        return {"statuses": rows, "errors": []}

    def _delete(self, _, box):
        self.boxes[box].fail(None, "TERMINATED")
        del self.boxes[box]
        return {}

    def _bulk_delete(self, body):
        labels = set(body["labels"])
        found = [box.id for box in self.boxes.values() if labels <= set(box.request["labels"])]
        for box in found:
            self._delete(None, box)
        return {"succeeded": found, "failed": [], "message": ""}

    def _auth(self, _, box):
        route = {"gateway_url": f"{self.url}/gateway", "user_ns": "user", "job_id": box}
        return route | {"token": f"token-{box}", "expires_at": NEVER}

    def _put_network(self, body, box):
        """The change takes effect at the next poll."""
        self.boxes[box].policy = body
        return {"policy": body, "generation": 2, "applied_generation": 1, "applied": False}

    def _get_network(self, _, box):
        policy, machine = self.boxes[box].policy, self.boxes[box].machine
        machine.halt()
        machine.has_network = policy["allowlist"] != []
        return {"policy": policy, "generation": 2, "applied_generation": 2, "applied": True}

    def _checkpoint(self, body, box):
        source, checkpoint = self.boxes[box].machine, secrets.token_hex(8)
        saved = self.checkpoints[checkpoint] = Machine(source.root)
        saved.settings, saved.ttl_s = source.settings, body["ttl_seconds"]
        return self._get_checkpoint(None, checkpoint) | {"state": "PENDING"}

    def _get_checkpoint(self, _, checkpoint):
        self.checkpoints[checkpoint]
        fields = {"id": checkpoint, "sandbox_id": "", "state": "DURABLE", "docker_image": IMAGE}
        return fields | {"depth": 0, "created_at": THEN, "updated_at": THEN}

    def _checkpoints(self, body):
        found = [self._get_checkpoint(None, each) for each in body["checkpoint_ids"]]
        return {"checkpoints": found, "errors": []}

    def _running(self, box):
        if self.boxes[box].status != "RUNNING":
            raise KeyError(box)
        return self.boxes[box]

    def _start(self, body, box):
        request, box = protocol.StartRequest.FromString(body[5:]), self._running(box)
        name = request.session_uuid or secrets.token_hex(8)
        if name not in box.sessions:
            self.scripts.append(request.command.args[-1])
            process = box.machine.spawn([request.command.cmd, *request.command.args])
            box.sessions[name] = Session(process, request.stdin)
        return Reply(200, self._stream(box.sessions[name], 0), STREAM)

    def _connect(self, body, box):
        request = protocol.ConnectRequest.FromString(body[5:])
        session = self._running(box).sessions[request.session.session_uuid]
        return Reply(200, self._stream(session, request.after_sequence), STREAM)

    def _sendinput(self, body, box):
        request = protocol.SendInputRequest.FromString(body)
        session = self._running(box).sessions[request.session.session_uuid]
        if request.input_uuid not in session.inputs:
            session.inputs.add(request.input_uuid)
            try:
                session.process.stdin.write(request.input.stdin)
            except (OSError, ValueError):
                raise KeyError(box) from None
        return Reply(200, b"", {"Content-Type": "application/proto"})

    def _sendsignal(self, body, box):
        request = protocol.SendSignalRequest.FromString(body)
        self._running(box).sessions[request.session.session_uuid].process.signal(request.signal)
        return Reply(200, b"", {"Content-Type": "application/proto"})

    def _stream(self, session, after):
        yield _frame(start={"pid": 100, "output_replay": True})
        for event in session.events(after):
            yield _frame(**event)
            if self.cuts:
                self.cuts -= 1
                return
        yield _last_frame(is_gone=session.exit_code is None)


class Session:
    """A process, and its output for replay. Like Prime's, its stdin stays open while it runs."""

    def __init__(self, process, has_stdin):
        self.process, self.inputs, self.exit_code = process, set(), None
        self._chunks, self._changed, self._has_ended = [], threading.Condition(), False
        if not has_stdin:
            process.stdin.close()
        threading.Thread(target=self._watch, daemon=True).start()

    def events(self, after):
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._has_ended or len(self._chunks) > after)  # noqa: B023
                if len(self._chunks) <= after:
                    break
            after += 1
            yield {"data": {"sequence": after, **self._chunks[after - 1]}}
        if self.exit_code is not None:
            yield {"end": {"exit_code": max(self.exit_code, -1), "output_sequence": after}}

    def _watch(self):
        errors = threading.Thread(target=self._read, args=["stderr"], daemon=True)
        errors.start()
        self._read("stdout")
        errors.join()
        self.exit_code = self.process.wait()
        self.process.stdin.close()
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _read(self, name):
        with getattr(self.process, name) as stream, suppress(OSError):
            while chunk := stream.read(2**16):
                with self._changed:
                    self._chunks.append({name: chunk})
                    self._changed.notify_all()


def _frame(**event):
    message = protocol.StartResponse(event=event).SerializeToString()
    return struct.pack(">BI", 0, len(message)) + message


def _last_frame(is_gone):
    message = json.dumps({"error": {"code": "not_found"}} if is_gone else {}).encode()
    return struct.pack(">BI", 2, len(message)) + message


@contextmanager
def running():
    """Points the package at the stand-in, and away from the user's own settings and caches."""
    require_machines()
    with PrimeServer() as server, tempfile.TemporaryDirectory() as home:
        variables = {
            name: value for name, value in os.environ.items() if not name.startswith("PRIME_")
        }
        variables |= {"PRIME_API_KEY": KEY, "PRIME_API_BASE_URL": server.url}
        variables |= {"HOME": home, "XDG_CACHE_HOME": home, "NO_PROXY": "127.0.0.1"}
        with mock.patch.dict(os.environ, variables, clear=True):
            yield server


@contextmanager
def serving():
    """Yields a `SandboxConfig` that is ready for use."""
    with running():
        yield SandboxConfig(backend="prime")
