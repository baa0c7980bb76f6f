"""What a batch script asks for, and that text stays text in a real shell."""

import importlib.util
import json
import os
import re
import subprocess
import sys

import pytest

from orchestrator.bundled import CONFIGS
from orchestrator.config.compute import SbatchOption, slurm_time_seconds
from orchestrator.errors import RunError
from orchestrator.launch.slurm.ray_node import claim_folder
from orchestrator.launch.slurm.script import (
    SlurmRequest,
    log_pattern,
    quote_for_sbatch,
    render_script,
)
from tests.configs import MINIMAL, flags, model_folder, write
from tests.project import rlrun

NAMES = [
    "a b",
    'it\'s "so"',
    "$(touch x) `touch x` $HOME",
    "%j\n#SBATCH --hold",
    "a\r\nb\\",
    "\udcff",
    "{{ 1 }}*",
]


@pytest.fixture
def config(tmp_path):
    return write(
        tmp_path / "c.toml",
        MINIMAL.replace("org/model", str(model_folder(tmp_path / "m"))),
        "[compute]\nexecutor = 'slurm'",
    )


def scripts(config, *overrides):
    result = rlrun("plan", config, "--script", *flags(overrides))
    assert result.exit_code == 0, result.output
    found = result.stdout.split("#!/bin/bash")[1:]
    for script in found:
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    return found


def options(script):
    lines = (
        line.removeprefix("#SBATCH --")
        for line in script.splitlines()
        if line.startswith("#SBATCH")
    )
    return dict(line.partition("=")[::2] for line in lines)


def run_script(tmp_path, monkeypatch, folder, setup=None, shared=()):
    """Its exit code, and the arguments of the interpreter's last call."""
    python = write(tmp_path / "py 'thon", '#!/bin/sh\nprintf "%s\\0" "$@" "$SET_UP" > "$CALLED"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    script = render_script(SlurmRequest((), setup, False, 2, 1000), [], [folder], shared)
    assert "\r" not in script
    variables = os.environ | {"CALLED": str(tmp_path / "called"), "SLURMD_NODENAME": "node7"}
    code = subprocess.run(
        ["bash", write(tmp_path / "job.sh", script)], cwd=tmp_path, env=variables
    ).returncode
    return code, os.fsdecode((tmp_path / "called").read_bytes()).split("\0")[4:-1]


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_a_path_stays_text(tmp_path, monkeypatch, name):
    folder = write(tmp_path / name / "run.json", "").parent
    assert run_script(tmp_path, monkeypatch, folder, "export SET_UP=$((1 + 1))") == (
        0,
        [str(folder), "2"],
    )
    code, (failure, *_) = run_script(tmp_path, monkeypatch, folder, shared=[folder / "absent"])
    assert (code, failure) == (
        1,
        f"--failure=node7 cannot read {folder}/absent; it must be on a shared file system",
    )
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("setup", "code"),
    [("false\ntrue", 1), ("exit 0", 0), ("echo 'open", 2), ("absent-program", 127)],
)
def test_a_setup_that_fails_is_named(tmp_path, monkeypatch, setup, code):
    ended, (failure, *_) = run_script(tmp_path, monkeypatch, tmp_path, setup)
    assert (ended, failure) == (1, f"--failure=compute.slurm.setup ended with code {code} on node7")


def test_each_stage_asks_for_its_own(config, slurm):
    slurm.replace("sinfo", "echo gpu:a100:8")
    split = "topology={type='multi_node', gpus_for_inference=8, gpus_for_training=8}"
    wide = f"compute={{nodes=2, gpu_count=8, slurm.time='8'}}, {split}"
    first, second, last = scripts(
        config,
        "compute={executor='slurm', gpu_count=1, gpu_type='NVIDIA A100 80GB', slurm.account='a b'}",
        f"stages=[{{kind='rl'}}, {{kind='rl', {wide}}}]",
    )
    assert (
        options(first).items()
        >= {"gres": "gpu:a100:1", "nodes": "1", "signal": "B:USR1@300", "account": '"a b"'}.items()
    )
    assert (
        options(second).items()
        >= {
            "gres": "gpu:a100:8",
            "nodes": "2",
            "signal": "B:USR1@120",
            "cpus-per-task": "32",
        }.items()
    )
    evaluating, training = options(last), options(first)
    assert int(evaluating.pop("mem")[:-1]) < int(training.pop("mem")[:-1])
    assert evaluating == training
    assert ["srun" in script for script in (first, second, last)] == [False, True, False]
    assert first.strip().endswith("evaluate-before, rl, evaluate-after-rl.")


def gres(config, slurm, listing, *overrides):
    slurm.replace("sinfo", f"printf '{listing}\\n'")
    return options(*scripts(config, "compute.gpu_count=2", *overrides))["gres"]


@pytest.mark.parametrize(
    ("gpu_type", "listing", "expected"),
    [
        (
            "H100",
            r"(null)\ngpu:a100:4\ngpu:nvidia_h100_80gb_hbm3:8(S:0,1)",
            "nvidia_h100_80gb_hbm3",
        ),
        ("RTX 4090", "gpu:rtx3090:2(S:0),gpu:rtx4090:2(S:1),shard:rtx4090x:8", "rtx4090"),
        ("A100 80GB", r"gpu:a100:4\ngpu:a100-80:4\ngpu:a100_40gb:4", "a100-80"),
        ("A100", "gpu:a100_1g.10gb:7,gpu:A100_SXM:3", "A100_SXM"),
        ("A100 1g.10gb", "gpu:a100_1g.10gb:7,gpu:a100_3g.40gb:2,gpu:a100:3", "a100_1g.10gb"),
        ("H100", r"gpu:h100_nvl:2\ngpu:h100:8", "h100"),
        ("H100", "gpu:8(S:0-1)", None),
    ],
)
def test_the_gpu_type_is_the_clusters_own(config, slurm, gpu_type, listing, expected):
    asked = gres(config, slurm, listing, f"compute.gpu_type='{gpu_type}'")
    assert asked == (f"gpu:{expected}:2" if expected else "gpu:2")


@pytest.mark.parametrize(
    ("gpu_type", "said"),
    [("A10", "none of a100_40gb, a100_80gb, big;"), ("A100", "any of a100_40gb, a100_80gb;")],
)
def test_an_unclear_gpu_type_is_refused_until_it_is_named(config, slurm, gpu_type, said):
    listing, wanted = "gpu:a100_40gb:4,gpu:a100_80gb:4,gpu:big:8", f"compute.gpu_type={gpu_type}"
    assert gres(config, slurm, listing, wanted, "compute.slurm.gres_type=big") == "gpu:big:2"
    result = rlrun("plan", config, "--script", "--set", wanted)
    assert result.exit_code == 2
    assert f"{said} set compute.slurm.gres_type" in " ".join(result.output.split())


def test_a_node_of_the_largest_example_needs_a_few_copies_of_its_model(tmp_path, slurm):
    sizes = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64}
    model = model_folder(tmp_path / "m", num_attention_heads=40, num_key_value_heads=8, **sizes)
    on_slurm = "compute.executor=slurm", "compute.ray=", f"model.base={model}"
    (script,) = scripts(CONFIGS / "four-nodes.toml", *on_slurm)
    weights_mib = 2 * 32.8e9 / 2**20
    assert 2 * weights_mib < int(options(script)["mem"].removesuffix("M")) < 5 * weights_mib


def test_a_split_has_a_cpu_for_each_process_and_directives_replace_estimates(config):
    split = "topology={type='single_node_split', cpu_trainers=3, cpu_replicas=2}"
    assert options(*scripts(config, split))["cpus-per-task"] == "6"
    own = "compute.slurm.directives=['-c 9', '--mem-per-cpu=2G', '--gres=gpu:big:2,disk:9']"
    asked = options(*scripts(config, own, "compute.gpu_count=2"))
    assert (asked["cpus-per-task"], asked["gres"], "mem" in asked) == (
        "9",
        "gpu:big:2,disk:9",
        False,
    )


@pytest.mark.parametrize(
    ("directive", "said"),
    [
        ("--qos=a\n--hold", "line break"),
        ("--qos=a --output=x", "one option"),
        ("--exclusive -H", "one option"),
        ("hetjob", "one option"),
        ("--comment=it's", "cannot be read"),
        ("--out=x", "--output clashes"),
        ("-t 5", "set compute.slurm.time"),
        ("--no-requeue", "remove it"),
        ("--gres=gpu:4", "requests 4 GPUs"),
        ("--cpus-per-t=4", "write it in full"),
    ],
)
def test_a_bad_directive_is_refused(config, directive, said):
    result = rlrun(
        "validate",
        config,
        *flags([f"compute.slurm.directives=[{json.dumps(directive)}]", "compute.gpu_count=1"]),
    )
    assert (result.exit_code, said in result.output) == (2, True), result.output


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ('compute.slurm.partition="a\\nb"', "line break"),
        ("compute.slurm={time='2', notice_s=120}", "uses up the job's whole time limit"),
        ("compute.slurm={gres_type='a', directives=['--gres=gpu:1']}", "beside a --gres"),
        ("compute.slurm.gres_type=a", "no job asks for a GPU"),
        ("stages=[{kind='rl', compute.executor='local'}]", "cannot differ between stages"),
        ("sweep.grid={'compute.executor'=['slurm', 'local']}", "for all trials"),
        ("sweep.grid={compute=[{executor='slurm'}, {executor='local'}]}", "for all trials"),
    ],
)
def test_other_faults(config, override, said):
    assert said in rlrun("validate", config, "--set", override).output


def test_ray_gets_no_home_that_another_user_made(tmp_path, monkeypatch):
    claim_folder(tmp_path)
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(RunError, match="another user's"):
        claim_folder(tmp_path)


def test_slurms_own_notations(tmp_path):
    times = {
        "5": 300,
        "5:30": 330,
        "1:00:05": 3605,
        "1-2": 93600,
        "1-0:5": 86700,
        "0": None,
        "INFINITE": None,
    }
    assert {time: slurm_time_seconds(time) for time in times} == times
    assert (
        quote_for_sbatch(SbatchOption.read("""--comment 'a "b" #'""")) == r'--comment="a \"b\" \#"'
    )
    assert log_pattern(tmp_path / "5%j", "%a.log") == f"{tmp_path}/5%%j/%a.log"
    assert log_pattern(tmp_path / "\\%j", "x.log") == f"{tmp_path}/\\\\%j/x.log"


def test_a_batch_script_has_every_key_of_slurm(tmp_path):
    slurm = """
        [compute]
        executor = "slurm"
        slurm = { partition = "p", account = "a", time = "9", notice_s = 7, setup = "module load x", directives = ["--qos=low"] }
    """
    model = MINIMAL.replace("org/model", str(model_folder(tmp_path / "model")))
    script = rlrun("plan", write(tmp_path / "c.toml", model, slurm), "--script").stdout
    for option in ("partition=p", "account=a", "time=9", "signal=B:USR1@7", "qos=low"):
        assert f"#SBATCH --{option}\n" in script
    assert "module load x" in script


def test_the_modules_that_a_script_runs_on_the_nodes_exist(config):
    (script,) = scripts(config, "topology.type=multi_node", "compute.nodes=2")
    modules = set(re.findall(r" -m ([\w.]+)", script))
    assert len(modules) == 2
    assert all(map(importlib.util.find_spec, modules))
