import sys
import tomllib
from dataclasses import replace

import pytest

from orchestrator.config.run import Config
from orchestrator.errors import InputError
from orchestrator.inference.server import ServerSettings
from orchestrator.inference.vllm.command import REQUIREMENT, find_vllm, vllm_command
from tests.configs import MINIMAL, faults, model_folder, only_fault, plan, write
from tests.project import ROOT, rlrun

SETTINGS = ServerSettings("org/model", "abc", "10.0.0.2", 8001, "the-key", 4096, gpu_count=1)


def install(folder, release):
    write(folder / f"lib/python3.12/site-packages/vllm-{release}.dist-info/METADATA", "")
    program = write(folder / "bin/vllm", "#!/bin/sh\n")
    program.chmod(0o755)
    return program


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "own/bin/python"))
    monkeypatch.setenv("PATH", str(tmp_path / "links"))
    (link := tmp_path / "links/vllm").parent.mkdir()
    link.symlink_to(install(tmp_path / "apart", "0.35.1"))
    return link


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "config.toml", MINIMAL, '[topology]\nengine = "vllm"\n')


@pytest.mark.parametrize(
    ("release", "lora", "is_refused"),
    [("0.32.0", "rank=4", True), ("0.32.0", "target_modules=['q_proj']", False), ("0.35.0", "rank=4", False)],
)  # fmt: skip
def test_an_old_release_gets_no_adapter_on_keys_that_are_also_values(
    tmp_path, file, release, lora, is_refused
):
    install(tmp_path / "own", release)
    model = model_folder(tmp_path / "model", attention_k_eq_v=True)
    result = rlrun("plan", file, "--set", f"model.base={model}", "--set", f"model.lora.{lora}")
    assert ("also gives some layers' values" in " ".join(result.output.split())) == is_refused


def launch(settings=SETTINGS, model=None, **topology):
    config = Config(
        model={"base": "org/model", **(model or {})},
        environment={"kind": "arithmetic"},
        topology={"engine": "vllm", **topology},
    )
    return vllm_command(config, settings)


def test_the_command_holds_what_exactness_needs_and_never_the_key(program):
    command, variables = launch(tensor_parallel=2)
    assert command[:3] == [str(program), "serve", "org/model"]
    assert set(command) >= {
        "--host=10.0.0.2",
        "--port=8001",
        "--revision=abc",
        "--max-model-len=4096",
        "--dtype=bfloat16",
        "--tensor-parallel-size=2",
        "--generation-config=vllm",
        "--logprobs-mode=processed_logprobs",
        "--gpu-memory-utilization=0.85",
    }
    assert not {"--enable-sleep-mode", "--enable-lora"} & set(command)
    assert "the-key" not in f"{command}{SETTINGS}"
    assert variables["VLLM_API_KEY"] == "the-key"
    assert variables["PATH"].startswith(str(program.resolve().parent))


def test_without_a_limit_on_episodes_it_takes_the_longest_context_that_fits():
    assert "--max-model-len=-1" in launch(replace(SETTINGS, context_length=None)).command


def test_only_a_shared_gpu_has_sleep_mode_and_the_plans_share():
    shared = replace(SETTINGS, shares_gpus=True, memory_share=0.31)
    assert {"--enable-sleep-mode", "--gpu-memory-utilization=0.31"} <= set(launch(shared).command)
    on_cpu = " ".join(launch(replace(shared, gpu_count=0)).command)
    assert "--dtype=float32" in on_cpu
    assert "sleep" not in on_cpu
    assert "utilization" not in on_cpu


def test_the_plans_share_leaves_the_trainer_its_state(file, tmp_path):
    base = f"model.base={model_folder(tmp_path / 'model')}"
    settings = (base, "compute={gpu_type='H100', gpu_count=4}")
    (full,), (lora,) = (plan(file, *settings, *more)["memory"] for more in ([], ["model.lora={}"]))
    parameters = 7.6e9
    assert 2 * parameters < full["sampler_share"] * full["capacity_bytes"]
    assert 14 * parameters / 4 < (1 - full["sampler_share"]) * full["capacity_bytes"]
    assert full["sampler_share"] < lora["sampler_share"] < 0.85


@pytest.mark.parametrize(("rank", "size"), [(1, 1), (4, 8), (16, 16), (257, 320)])
def test_an_adapter_gets_the_next_rank_that_vllm_takes(rank, size):
    flags = {"--enable-lora", f"--max-lora-rank={size}"}
    assert flags <= set(launch(model={"lora": {"rank": rank}}).command)
    assert flags <= set(launch(replace(SETTINGS, adapter_rank=rank)).command)


def test_options_of_every_type_become_flags():
    options = {
        "enforce-eager": True,
        "enable_prefix_caching": False,
        "disable_log_stats": False,
        "cudagraph_capture_sizes": [1, 2],
        "compilation_config": {"cudagraph_mode": "NONE"},
        "attention_config.use_trtllm_attention": False,
        "kv_cache_memory_bytes": "8G",
    }
    assert " ".join(launch(vllm=options).command).partition(" --host")[0].split(" --")[2:] == [
        "enforce-eager",
        "no-enable-prefix-caching",
        "cudagraph-capture-sizes 1 2",
        'compilation-config={"cudagraph_mode": "NONE"}',
        "attention-config.use_trtllm_attention=false",
        "kv-cache-memory-bytes=8G",
    ]


def test_a_missing_or_unsupported_vllm_is_named_with_its_install_command(program, tmp_path):
    program.unlink()
    with pytest.raises(InputError, match=r"not installed.*pip install 'rlrun\[train,vllm]'"):
        find_vllm()
    program.symlink_to(install(tmp_path / "new", "0.36.0"))
    with pytest.raises(InputError, match=r"is vLLM 0\.36, which is not supported"):
        find_vllm()
    assert install(tmp_path / "own", "0.32.0+cu129") == find_vllm()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["vllm"] == [REQUIREMENT]


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["rollout.top_p=0.9"], "rollout.top_p: vLLM reports logprobs after top-p"),
        (["rollout.temperature=0.005"], "rollout.temperature: vLLM samples only from 0.01 to 2"),
        (["evaluation.temperature=2.5"], "evaluation.temperature"),
        (["model.lora.rank=513"], "at most 512"),
        (["model.lora.target_modules=['q_proj', 'lm_head']"], "`lm_head`"),
        (["model.lora={}", "model.dtype=float32", "compute.gpu_count=1"], "no LoRA in float32"),
        (["topology.vllm={logprobs-mode='raw_logprobs'}"], "would change the samples"),
        (["topology.vllm={logprobs_mod='raw_logprobs'}"], "would change the samples"),
        (["topology.vllm={'speculative_config.method'='ngram'}"], "would change the samples"),
        (["topology.vllm={quantization='fp8'}"], "differ from the trainer's"),
        (["topology.vllm={no_enable_lora=true}"], "set model.lora"),
        (["topology.vllm={'mm_processor_kwargs.max_pixels'=9}"], "set model.max_pixels"),
        (["model.lora={}", "model.train_vision=true"], "an adapter's layers in the vision tower"),
        (["topology.vllm={host='a'}"], "starts and reaches the server"),
        (["topology.vllm={hf_token='a'}"], "export HF_TOKEN"),
        (["topology.vllm={'port=1 x'=true}"], "is not an option"),
    ],
)
def test_what_vllm_cannot_honour_is_refused_at_validation(file, overrides, said):
    assert said in only_fault(file, *overrides)


def test_what_it_can_honour_is_not(file):
    options = "topology.vllm={max_num_seqs=8, gpu_memory_utilization=0.5, watermark=0.1}"
    assert not faults(file, options, "evaluation={temperature=2, top_p=0.9}", "rollout.stop=a")
    assert not faults(file, "topology.engine=builtin", "rollout={top_p=0.9, temperature=3}")
