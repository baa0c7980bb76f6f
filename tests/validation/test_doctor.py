import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from orchestrator.sandbox.local import apparmor
from orchestrator.validation import doctor
from tests.configs import MINIMAL, model_folder, plan, write
from tests.project import rlrun


class Endpoint(BaseHTTPRequestHandler):
    def do_GET(self):
        is_known = self.headers["Authorization"] == "Bearer right-key"
        self.send_response(404 if self.path != "/v1/models" else 200 if is_known else 401)
        self.end_headers()
        self.wfile.write(b"the key is right-key")

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        is_known = self.headers["Authorization"] == "Bearer right-key"
        self.send_response(404 if self.path != "/v1/chat/completions" else 200 if is_known else 401)
        self.end_headers()
        self.wfile.write(b'{"choices": [{"message": {"content": "the key is right-key"}}]}')

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Endpoint) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    script = "#!/bin/sh\necho '0, GPU-aa, 81559, NVIDIA H100'; echo '1, GPU-bb, 15360, Tesla T4'"
    write(tmp_path / "bin" / "nvidia-smi", script).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.extras
def test_the_doctor_tries_the_training_libraries():
    result = rlrun("doctor")
    assert result.exit_code == 0
    assert "imports, and sees" in result.stdout


@pytest.mark.extras
def test_a_gpu_that_torch_does_not_see_is_a_problem(two_gpus, monkeypatch):
    monkeypatch.setattr(doctor, "TORCH_PROBE", "print(0)")
    result = rlrun("doctor")
    assert result.exit_code == 1
    assert "NVIDIA H100, 85.5 GB" in result.stdout
    assert "sees no GPU" in result.stdout


@pytest.mark.parametrize(
    ("visible", "device"),
    [("0,1", "NVIDIA H100"), ("1", "Tesla T4"), ("GPU-b", "Tesla T4"), ("", "this machine")],
)
def test_a_plan_is_made_for_the_first_visible_gpu(two_gpus, tmp_path, monkeypatch, visible, device):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    path = write(tmp_path / "c.toml", MINIMAL)
    assert plan(path, f"model.base={model_folder(tmp_path / 'm')}")["memory"][0]["device"] == device


@pytest.mark.parametrize(
    ("key", "route", "is_up", "message"),
    [
        ("right-key", "v1", True, "ok      services"),
        ("wrong-key", "v1", True, "answers 401; check the key in TEST_KEY"),
        ("", "v1", True, "TEST_KEY is not set"),
        ("right-key", "v2", True, "answers 404"),
        ("right-key", "v1", False, "/v1/models cannot be reached"),
    ],
)
def test_a_service_is_asked_and_no_key_is_shown(
    server, tmp_path, monkeypatch, key, route, is_up, message
):
    monkeypatch.setattr(doctor, "TORCH_PROBE", "print(1)")
    monkeypatch.setenv("TEST_KEY", key)
    url = f"http://127.0.0.1:{server.server_port}/{route}"
    topology = f"[topology]\nengine = 'openai'\nurl = '{url}'\napi_key_env = 'TEST_KEY'"
    if not is_up:
        server.shutdown()
        server.server_close()
    tasks = MINIMAL.replace("arithmetic", "locations")  # whose grader needs no extra
    result = rlrun("doctor", write(tmp_path / "c.toml", tasks, topology))
    assert message in result.stdout
    assert result.exit_code == (not message.startswith("ok"))
    assert "-key" not in result.output


@pytest.mark.parametrize(
    ("tool", "settings", "programs"),
    [
        ("vllm", "[topology]\nengine = 'vllm'", ["vllm"]),
        ("slurm", "[compute]\nexecutor = 'slurm'", ["sbatch", "squeue", "scancel", "scontrol"]),
    ],
)
def test_a_missing_program_is_a_problem_only_for_a_config_that_needs_it(
    tmp_path, monkeypatch, tool, settings, programs
):
    monkeypatch.setitem(doctor.EXTRAS, "train", (("not-installed",), "training"))
    monkeypatch.setattr("sys.executable", str(tmp_path / "bin/python"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    path = write(tmp_path / "c.toml", MINIMAL, settings)
    assert f"absent  {tool}" in rlrun("doctor").stdout
    assert f"problem {tool}" in rlrun("doctor", path).stdout
    for program in programs:
        write(tmp_path / "bin" / program, "#!/bin/sh").chmod(0o755)
    assert f"ok      {tool}" in rlrun("doctor", path).stdout


def test_a_missing_ray_is_a_problem_for_its_executor(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "TORCH_PROBE", "print(1)")
    monkeypatch.setitem(doctor.EXTRAS, "ray", (("not-installed",), "Ray"))
    result = rlrun("doctor", write(tmp_path / "c.toml", MINIMAL, "[compute]\nexecutor = 'ray'"))
    assert result.exit_code == 1
    assert "problem ray" in result.stdout
    assert "pip install '.[ray]'" in result.stdout


@pytest.fixture
def no_torch(monkeypatch):
    monkeypatch.setattr(doctor, "TORCH_PROBE", "print(1)")


@pytest.mark.parametrize(
    ("environment", "status"),
    [
        ("kind = 'arithmetic'", "absent "),
        ("kind = 'shapes'", "problem"),
        ("kind = 'sokoban', view = 'picture'", "problem"),
        ("kind = 'dataset', eval = 'a.jsonl', images = 'photo', graders = [{kind = 'exact'}]", "problem"),
    ],
)  # fmt: skip
def test_a_missing_pillow_is_a_problem_only_with_images(tmp_path, monkeypatch, environment, status):
    for extra in ("train", "vision"):
        monkeypatch.setitem(doctor.EXTRAS, extra, (("not-installed",), extra))
    path = write(tmp_path / "c.toml", f"model.base = 'org/model'\nenvironment = {{{environment}}}")
    assert f"{status} vision" in rlrun("doctor", path).stdout


def test_the_isolation_and_the_container_runtimes_are_named(tmp_path, monkeypatch, no_torch):
    write(tmp_path / "apptainer", "#!/bin/sh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(apparmor, "SWITCH", write(tmp_path / "switch", "1\n"))
    report = rlrun("doctor").stdout
    assert "`local` starts, and isolates with namespaces" in report
    assert f"apptainer ({tmp_path}/apptainer)" in report
    assert "AppArmor" not in report  # bubblewrap is already allowed


@pytest.mark.parametrize("switch", ["0", "1"])
def test_apparmors_restriction_comes_with_its_commands(tmp_path, monkeypatch, no_torch, switch):
    refusal = "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1"
    write(tmp_path / "bwrap", refusal).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(apparmor, "SWITCH", write(tmp_path / apparmor.SWITCH.name, switch))
    report = rlrun("doctor").stdout
    assert "uid map: Permission denied" in report
    profile = f'profile bwrap "{tmp_path}/bwrap" flags=(unconfined) {{ userns, }}'
    commands = [
        f"echo 'abi <abi/4.0>, {profile}' | sudo tee /etc/apparmor.d/bwrap",
        "sudo apparmor_parser -r /etc/apparmor.d/bwrap",
        "sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0",
    ]
    shown = [line.strip() for line in report.splitlines() if line.strip() in commands]
    assert shown == commands * (switch == "1")


@pytest.mark.parametrize(
    ("extra", "setting"),
    [
        ("train", ""),
        ("wandb", "tracking.wandb = {}"),
        ("tensorboard", "tracking.tensorboard = true"),
        ("quantization", "stages = [{kind = 'rl', training.optimizer = 'adamw_8bit'}]"),
        ("sweep", "sweep.search.ranges.seed = [1, 2]"),
        ("data", "evaluation.sets = [{name = 'a', data = 'a.parquet'}]"),
    ],
)
def test_a_missing_extra_is_a_problem_if_the_config_needs_it(tmp_path, monkeypatch, extra, setting):
    for name in doctor.EXTRAS:
        monkeypatch.setitem(doctor.EXTRAS, name, (("not-installed",), name))
    tasks = "model.base = 'org/model'\nenvironment = {kind = 'locations'}\n"
    lines = rlrun("doctor", write(tmp_path / "c.toml", tasks, setting)).stdout.splitlines()
    assert {line.split()[1] for line in lines if line.startswith("problem")} == {"train", extra}


def test_the_server_of_a_stage_is_asked(server, tmp_path, no_torch):
    url = f"http://127.0.0.1:{server.server_port}/v1"
    stage = f"[[stages]]\nkind = 'generate'\ntopology = {{engine = 'openai', url = '{url}'}}"
    result = rlrun("doctor", write(tmp_path / "c.toml", MINIMAL, stage))
    assert "problem services" in result.stdout
