"""A stand-in for Collimate's daemon and gateway. It runs commands here, without isolation."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from orchestrator.config.sandbox import SandboxConfig
from tests.loopback import Loopback, Reply

TEMPLATE, KEY, KEY_VARIABLE = "py", "col_test_0123456789", "RLRUN_TEST_COLLIMATE_KEY"
MAX_OUTPUT_BYTES, MAX_TIMEOUT_S = 16 * 2**20, 3600
# Under root the code runs as another user, who may not see an interpreter in root's home.
PYTHON = "/usr/bin/python3" if os.getuid() == 0 else sys.executable


class CollimateServer(Loopback):
    def __init__(self, gateway=False, user=None):
        """`user` is the uid of the guest's shell, and needs root."""
        super().__init__(self._route)
        self.gateway, self.user, self.is_draining = gateway, user, False
        self.sessions = {}
        self.faults = {"health": [], "create": [], "exec": [], "delete": []}
        """Replies to give, one a request, in place of doing the work."""
        self.operations = []

    def config(self, **settings):
        key = {"gateway": True, "api_key_env": KEY_VARIABLE} if self.gateway else {}
        usual = {"urls": [self.url], "template": TEMPLATE, "python": PYTHON, **key}
        return SandboxConfig(backend="collimate", **usual | settings)

    def error(self, status, code, **headers):
        words = f"no luck with {KEY}"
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
        if operation == "create":
            return self.create_session(request.body)
        if session not in self.sessions:
            return self.error(404, "not_found" if self.gateway else "no_such_session")
        return self._exec(session, request.body) if operation == "exec" else self._delete(session)

    def create_session(self, body):
        if body.get("template" if self.gateway else "template_id") != TEMPLATE:
            return self.error(404, "not_found" if self.gateway else "no_template")
        session, folder = (
            secrets.token_hex(8),
            Path(tempfile.mkdtemp(prefix="collimate-")).resolve(),
        )
        folder.chmod(0o755)
        if self.user:
            os.chown(folder, self.user, self.user)
        self.sessions[session] = folder
        return Reply(201, {"id" if self.gateway else "session_id": session})

    def _exec(self, session, body):
        folder, script, timeout_s = self.sessions[session], body["command"], body["timeout_seconds"]
        if not isinstance(timeout_s, int) or timeout_s > MAX_TIMEOUT_S:
            return self.error(400, "bad_request")
        try:
            # The outer shell stays, with the script in its command line, as a guest's might.
            done = subprocess.run(
                ["sh", "-c", 'sh -c "$0"; exit $?', script],
                cwd=folder,
                env={"PATH": "/usr/local/bin:/usr/bin:/bin", "TMPDIR": str(folder), "GUEST": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=timeout_s,
                start_new_session=True,
                user=self.user,
            )
            exit_code, output = done.returncode, done.stdout[:MAX_OUTPUT_BYTES]
        except subprocess.TimeoutExpired:
            _kill_all_in(folder)
            exit_code, output = -1, b"timed out"
        except OSError:
            return self.error(500, "internal")
        text = output.decode(errors="replace")
        return Reply(200, {"stdout": text, "stderr": "", "exit_code": exit_code})

    def _delete(self, session):
        if folder := self.sessions.pop(session, None):
            _kill_all_in(folder)
            shutil.rmtree(folder, ignore_errors=True)
        return Reply(200, {"deleted": True})


def processes_in(folder):
    """Only what a session started works in its folder."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").readlink().is_relative_to(folder):
                found.append(int(process.name))
    return found


def _kill_all_in(folder):
    while found := processes_in(folder):
        for process in found:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)


@contextmanager
def running(gateway=False, user=None):
    with CollimateServer(gateway, user) as server, mock.patch.dict(os.environ, {KEY_VARIABLE: KEY}):
        yield server


@contextmanager
def serving(gateway):
    """Yields a `SandboxConfig` that is ready for use."""
    with running(gateway) as server:
        yield server.config()
