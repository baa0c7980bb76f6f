"""Who is answered, what can be reached, and that nothing is changed. And the command itself."""

import os
import signal
import socket
import subprocess
import sys
from http.client import HTTPConnection

import httpx
import pytest

from orchestrator.store import files
from orchestrator.store.lock import FileLock
from orchestrator.ui.confinement import confined
from tests.project import rlrun
from tests.reporting.synthetic import improving_run
from tests.ui.folders import Reader, planned_run, serving, sweep

PRIVATE = "not-for-the-page"


def get(address, target="/", method="GET", **headers):
    """Sends the target as it is written."""
    connection = HTTPConnection(address.removeprefix("http://"))
    connection.request(method, target, headers=headers)
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    return response.status, text, response.headers


def test_only_loopback_is_answered_but_on_any_port(tmp_path):
    with serving(tmp_path) as address:
        for host in ("localhost:9999", "127.0.0.1", "[::1]:80", "LOCALHOST"):  # as through a tunnel
            assert get(address, Host=host)[0] == 200
        for host in ("example.invalid", "localhost.example.invalid:80", "localhost:1@example.invalid", "127.0.0.1.example.invalid", "0.0.0.0", ""):  # fmt: skip
            assert [get(address, t, Host=host)[0] for t in ("/", "/ui.js")] == [403, 403]


def test_a_token_is_needed_for_everything(tmp_path):
    with serving(tmp_path, "right") as address, httpx.Client(base_url=address, trust_env=False) as client:  # fmt: skip
        for wrong in ("", "Bearer", "Bearer righ", "Basic ???", "Basic é", "Bearer é", "right"):
            status, _, headers = get(address, "/ui.css", Authorization=wrong)
            assert (status, headers["WWW-Authenticate"][:5]) == (401, "Basic")
        assert get(address, Authorization="Bearer right", Host="gpu-node:8600")[0] == 200
        assert [client.get("/", auth=("me", each)).status_code for each in ("right", "wrong")] == [200, 401]  # fmt: skip


def test_every_response_has_a_strict_policy_and_only_reads_are_allowed(tmp_path):
    with serving(tmp_path) as address:
        asked = [("/", "GET"), ("/", "HEAD"), ("/none", "GET"), ("/", "POST"), ("/", "DELETE")]
        found = [get(address, *each) for each in asked]
    assert [status for status, _, _ in found] == [200, 200, 404, 405, 405]
    for _, _, headers in found:
        policy = headers["Content-Security-Policy"]
        assert (policy.startswith("default-src 'none'"), "unsafe" in policy) == (True, False)


def test_no_address_leaves_the_folder(tmp_path):
    improving_run(tmp_path / "runs/run")
    outside = planned_run(tmp_path / "private").train(text=PRIVATE).end().path
    (tmp_path / "runs/link").symlink_to(outside)
    names = ["../private", "%2e%2e/private", "..%2Fprivate", "%252e%252e/private", "run/../../private", outside, "link", "run%00"]  # fmt: skip
    targets = [f"/{page}/{name}" for page in ("run", "rollouts", "log", "sweep") for name in names]
    targets += [f"/rollouts/run?source={s}" for s in ("../../../private/rollouts/train/rl", "train/..")]  # fmt: skip
    targets += ["/compare?run=run&run=../private", "/../private/run.json", "/run/run/config.toml"]
    with serving(tmp_path / "runs") as address:
        assert {get(address, target)[0] for target in targets} == {404}
        assert "Links that lead outside the folder are not followed: link" in get(address)[1]


@pytest.mark.parametrize(
    "name",
    ["run.json", "config.toml", "plan.json", "metrics.jsonl", "evaluations.jsonl", "logs", "logs/run.log", "rollouts", "rollouts/train/rl", "rollouts/train/rl/step-000001.jsonl", "rollouts/eval/sums/step-000000.jsonl"],
)  # fmt: skip
def test_no_link_in_a_run_leaves_the_folder(tmp_path, name):
    run = planned_run(tmp_path / "runs/run").evaluate(1, 2).train().evaluate(2, 2).end()
    run.folder.logs.mkdir()
    run.folder.log.touch()
    link, outside = run.path / name, tmp_path / "runs-private"
    link.symlink_to(link.rename(outside))
    read = Reader(tmp_path / "runs")
    pages = [read(f"/{page}") for page in ("run/run", "log/run", "rollouts/run")]
    assert any("it leads outside the folder that is served" in page for page in pages)
    link.unlink()
    link.symlink_to(outside.rename(tmp_path / "runs/.moved"))
    assert not any("cannot be shown" in read(f"/{page}/run") for page in ("run", "log", "rollouts"))


def test_no_name_in_a_file_leaves_the_folder(tmp_path):
    folder, _ = sweep(tmp_path / "runs/sweep")
    planned_run(tmp_path / "private").end("failed", PRIVATE)
    trials = [folder.record()["trials"][0] | {"name": "../../../private"}]
    files.write_json(folder.path / "sweep.json", folder.record() | {"trials": trials})
    shown = Reader(tmp_path / "runs")("/sweep/sweep")
    assert ("leads outside" in shown, PRIVATE in shown) == (True, False)


def test_a_confined_path_cannot_write_or_wait_for_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(PermissionError, match="not a regular file"):
        (confined(tmp_path) / "pipe").read_bytes()
    with pytest.raises(OSError, match="only read"):
        (confined(tmp_path) / "new").write_text("x")
    assert [each.name for each in tmp_path.iterdir()] == ["pipe"]


def test_reading_changes_nothing_and_leaves_the_locks_alone(tmp_path):
    def state():
        return {path: (s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path in [tmp_path, *tmp_path.rglob("*")] for s in [path.stat()]}  # fmt: skip

    folder, live = sweep(tmp_path / "sweep", "running")
    killed = planned_run(tmp_path / "killed").train().end("killed")
    with (killed.path / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "r')
    before = state()
    assert len(Reader(tmp_path).crawl(24)) == 24
    assert state() == before
    assert not FileLock(live.folder.lock.file).try_acquire()
    assert killed.folder.lock.try_acquire()
    for each in (killed.folder, live.folder, folder):
        each.lock.release()


def test_the_command_refuses_what_it_cannot_serve(tmp_path):
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for arguments, said in (
            ([tmp_path, "--port", port], f"port {port}: address already in use; choose another --port"),
            ([tmp_path, "--host", "0.0.0.0"], "so it needs a token"),
            ([tmp_path / "none"], "there is no folder"),
            ([tmp_path / "file"], "Not a directory"),
        ):  # fmt: skip
            result = rlrun("ui", *arguments)
            assert (result.exit_code, said in result.stderr) == (2, True), result.stderr


def test_the_command_serves_runs_without_any_extra_until_it_is_stopped(tmp_path):
    improving_run(tmp_path / "runs/mine")
    hidden = ["torch", "transformers", "numpy", "starlette", "uvicorn", "datasets"]
    program = f"import sys; sys.modules.update(dict.fromkeys({hidden})); from orchestrator.__main__ import main; main()"  # fmt: skip
    command = [sys.executable, "-c", program, "ui", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:  # fmt: skip
        try:
            address = server.stdout.readline().strip()
            assert all("Better on sums" in get(address, t)[1] for t in ("/", "/run/mine"))
        finally:
            server.send_signal(signal.SIGTERM)
        assert (server.wait(60), "Traceback" in server.stderr.read()) == (143, False)
