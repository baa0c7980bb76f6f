"""A stand-in for Collimate's daemon and gateway."""

import os
import secrets
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

from orchestrator.config.sandbox import SandboxConfig
from tests.loopback import Loopback, Reply
from tests.sandbox.machine import Machine, require_machines

TEMPLATE, KEY, KEY_VARIABLE = "py", "col_test_0123456789", "RLRUN_TEST_COLLIMATE_KEY"
IMAGE = "python:3.12-slim"
MAX_OUTPUT_BYTES, MAX_TIMEOUT_S = 16 * 2**20, 3600


@dataclass
class Template:
    image: str = IMAGE
    has_network: bool = True
    machine: Machine | None = None
    """The one that it was baked in."""
    phases: list = field(default_factory=lambda: ["Live"])
    """What polls see in turn. The last one stays."""
    error: str = ""


class CollimateServer(Loopback):
    def __init__(self, gateway=False, user=None, socket_path=None):
        """`user` is the uid of the guest's shell, and needs root."""
        super().__init__(self._route, socket_path)
        self.gateway, self.user, self.is_draining = gateway, user, False
        self.sessions, self.templates = {}, {TEMPLATE: Template()}
        self.faults = {name: [] for name in ("health", "create", "exec", "delete", "bake", "poll")}
        """Replies to give, one a request, in place of doing the work."""
        self.operations = []

    def config(self, **settings):
        key = {"gateway": True, "api_key_env": KEY_VARIABLE} if self.gateway else {}
        usual = {"urls": [self.url], "template": TEMPLATE, **key}
        return SandboxConfig(backend="collimate", **usual | settings)

    def error(self, status, code, words=f"no luck with {KEY}", **headers):
        body = (
            {"code": code, "message": words}
            if self.gateway
            else {"error_code": code, "error": words}
        )
        return Reply(status, body, headers)

    def close(self):
        super().close()
        for session in list(self.sessions):
            self._delete(session)
        for template in self.templates.values():
            if template.machine:
                template.machine.delete()

    def _route(self, request):
        noun = "sandboxes" if self.gateway else "sessions"
        match request.method, request.path.split("/")[1:]:
            case "GET", ["v1", "health"]:
                operation, session = "health", None
            case "POST", ["v1", route] if route == noun:
                operation, session = "create", None
            case "POST", ["v1", route, session, "exec"] if route == noun:
                operation = "exec"
            case "DELETE", ["v1", route, session] if route == noun:
                operation = "delete"
            case "POST", ["v1", "templates"] if self.gateway:
                operation = "bake"
            case "GET", ["v1", "templates", template] if self.gateway:
                operation = "poll"
            case _:
                return self.error(404, "not_found")
        self.operations.append(operation)
        if self.faults[operation]:
            return self.faults[operation].pop(0)
        if operation == "health":
            status = {"status": "draining" if self.is_draining else "ok"}
            return Reply(200, status if self.gateway else status | {"templates": [TEMPLATE]})
        if self.gateway and request.authorization != f"Bearer {KEY}":
            return self.error(401, "unauthorized")
        if self.is_draining and operation != "delete":
            return self.error(503, "draining")
        if operation in ("bake", "poll"):
            return self._bake(request.body) if operation == "bake" else self._poll(template)
        if operation == "create":
            return self.create_session(request.body)
        if session not in self.sessions:
            return self.error(404, "not_found" if self.gateway else "no_such_session")
        return self._exec(session, request.body) if operation == "exec" else self._delete(session)

    def create_session(self, body):
        template = self.templates.get(body.get("template" if self.gateway else "template_id"))
        if not template or template.phases != ["Live"]:
            return self.error(404, "not_found" if self.gateway else "no_template")
        if "egress" in body and not template.has_network:
            return self.error(400, "bad_request", "template is vsock-only")
        session, disk = secrets.token_hex(8), template.machine and template.machine.root
        has_network = template.has_network and body.get("egress") != {"mode": "none"}
        self.sessions[session] = Machine(disk, has_network, self.user)
        return Reply(201, {"id" if self.gateway else "session_id": session})

    def _bake(self, body):
        name, ready = f"t-{body['name']}", body.get("ready", {})
        if name not in self.templates:
            machine = Machine(has_network=ready.get("network", False))
            exit_code, output = machine.run(ready["cmd"]) if "cmd" in ready else (0, b"")
            machine.halt()
            error = output.decode() * bool(exit_code)
            if body["image"] != IMAGE:
                error = f"manifest unknown, with {KEY}"
            phases = ["Pending", "Converting", "Distributing", "Failed" if error else "Live"]
            self.templates[name] = Template(IMAGE, machine.has_network, machine, phases, error)
        return Reply(202, {"id": name, "name": body["name"], "phase": "Pending"})

    def _poll(self, name):
        if not (template := self.templates.get(name)):
            return self.error(404, "not_found")
        phase = template.phases.pop(0) if template.phases[1:] else template.phases[0]
        status = {"id": name, "image": template.image, "phase": phase, "error": template.error}
        return Reply(
            200, status | {"converge_state": "converged" if phase == "Live" else "converging"}
        )

    def _exec(self, session, body):
        timeout_s = body["timeout_seconds"]
        if not isinstance(timeout_s, int) or timeout_s > MAX_TIMEOUT_S:
            return self.error(400, "bad_request")
        exit_code, output = self.sessions[session].run(body["command"], timeout_s)
        if session not in self.sessions:
            return self.error(410, "session_gone")
        if exit_code is None:
            exit_code, output = -1, b"timed out"
        text = output[:MAX_OUTPUT_BYTES].decode(errors="replace")
        return Reply(200, {"stdout": text, "stderr": "", "exit_code": exit_code})

    def _delete(self, session):
        if machine := self.sessions.pop(session, None):
            machine.delete()
        return Reply(200, {"deleted": True})


@contextmanager
def running(gateway=False, user=None, socket_path=None):
    require_machines()
    server = CollimateServer(gateway, user, socket_path)
    with server, mock.patch.dict(os.environ, {KEY_VARIABLE: KEY}):
        yield server


@contextmanager
def serving(gateway):
    """Yields a `SandboxConfig` that is ready for use."""
    with running(gateway) as server:
        yield server.config()
