"""What the plan counts for QLoRA, the 8-bit optimizer, offloading and a colocated vLLM."""

import re
from dataclasses import replace

import pytest

from orchestrator.models.shape import Architecture
from orchestrator.planning.memory.estimate import fits_on_host, with_offloading_decided
from orchestrator.planning.memory.workload import Workload
from orchestrator.validation.runner import validate_config
from tests.configs import MINIMAL, SEVEN_B, faults, flags, model_folder, only_fault, plan, write
from tests.project import rlrun

COUNT, TABLE = Architecture(SEVEN_B).shape.parameters, 152064 * 3584
CACHE_PER_TOKEN = 2 * 28 * 512 * 2
VLLM, LORA = "topology.engine=vllm", "model.lora.rank=16"
KEPT = "training.offload_optimizer=false"
LONG_REPLIES = ("rollout={max_new_tokens=8000, prompts_per_step=32}", "training.gradient_checkpointing=true")  # fmt: skip


@pytest.fixture
def path(tmp_path):
    model_folder(tmp_path / "model")
    config = MINIMAL.replace("org/model", "./model")
    return write(tmp_path / "c.toml", config, "[compute]\ngpu_type = 'H100'\ngpu_count = 1")


def memory(path, *overrides):
    return plan(path, *overrides)["memory"][0]


def training_job(path, *overrides):
    return next(job for job in plan(path, *overrides)["jobs"] if job["kind"] == "rl")


def with_layers(path, layers):
    return f"model.base={model_folder(path.with_name(f'{layers}'), num_hidden_layers=layers)}"


def suggested(path, *overrides):
    options = only_fault(path, *overrides).partition("it would fit with ")[2].split(", or with ")
    return [set(re.findall(r"--set (\S+)", each)) for each in options]


def test_qlora_takes_four_and_a_half_bits_for_each_weight_of_a_linear_layer(path):
    plain, small = (plan(path, LORA, *each) for each in ((), ("model.quantization=nf4",)))
    saved = plain["memory"][0]["parts"]["weights"] - small["memory"][0]["parts"]["weights"]
    assert saved == (COUNT - 2 * TABLE) * (2 - 4.5 / 8) - 2 * 3584 * 18944

    stored = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    published = model_folder(path.with_name("published"), quantization_config=stored)
    assert memory(path, LORA, f"model.base={published}") == small["memory"][0]
    exported = plan(path, LORA, "model.quantization=nf4", "stages=[{kind='rl'}, {kind='export'}]")
    assert exported["disk"]["model_bytes"] == small["disk"]["model_bytes"] + 2 * COUNT


def test_8_bit_moments_save_six_bytes_a_parameter_except_in_the_embedding(path):
    parts = memory(path, KEPT, "training.optimizer=adamw_8bit")["parts"]
    assert parts["optimizer"] == pytest.approx(12 * TABLE + 6.03 * (COUNT - TABLE), rel=1e-3)


def test_the_optimizer_is_offloaded_if_the_run_fits_only_so(path):
    offloaded, job = memory(path), training_job(path)
    assert (offloaded["fits"], memory(path, KEPT)["fits"]) == (True, False)
    assert (offloaded["offloaded_bytes"], offloaded["parts"]["optimizer"]) == (
        12 * COUNT,
        12 * TABLE,
    )
    assert job["offloads_optimizer"]
    assert job["host_bytes"] == training_job(path, KEPT)["host_bytes"] + 12 * COUNT
    assert "GB of optimiser state is offloaded to the host" in rlrun("plan", path).stdout
    assert {"training.offload_optimizer=true"} in suggested(path, KEPT)

    for roomy in (LORA, "compute.gpu_type=B200", "compute={gpu_count=0}"):
        assert not training_job(path, roomy)["offloads_optimizer"]
    assert training_job(path, LORA, "training.offload_optimizer=true")["offloads_optimizer"]


def test_it_is_offloaded_if_that_doubles_a_cache_that_is_too_small_for_the_batch(path):
    model = with_layers(path, 10)
    assert memory(path, model, VLLM, *LONG_REPLIES, KEPT)["fits"]
    assert training_job(path, model, VLLM, *LONG_REPLIES)["offloads_optimizer"]
    assert not training_job(path, model, VLLM)["offloads_optimizer"]
    shares = [memory(path, model, VLLM, *LONG_REPLIES, *e)["sampler_share"] for e in ((KEPT,), ())]
    assert shares[1] > 2 * shares[0]

    # The servers outlive a stage, so they must also fit beside one that offloads nothing.
    stages = "stages=[{kind='rl', name='a', training.offload_optimizer=false}, {kind='rl'}]"
    assert memory(path, model, VLLM, *LONG_REPLIES, stages)["sampler_share"] == shares[0]


def test_it_is_not_offloaded_by_default_to_a_host_that_is_too_small(path):
    result = validate_config(path, [], "validate")
    stage = result.config.resolved_stages[0]
    work = Workload.of(stage, result.plan_inputs.for_stage(stage.name), trains=True)
    small, large = (replace(work, host_memory=size * 10**9) for size in (64, 128))
    assert with_offloading_decided(large).offload_optimizer
    assert not with_offloading_decided(small).offload_optimizer
    assert not fits_on_host(replace(small, offload_optimizer=True))


def test_a_card_that_is_too_small_is_offered_qlora_and_a_larger_one_8_bit_moments(path):
    qlora = {LORA, "model.quantization=nf4"}
    small = ("compute.gpu_type=A10 16GB", "rollout.concurrency=64")
    assert qlora in suggested(path, *small)
    assert qlora | {"topology.engine=builtin"} in suggested(path, *small, VLLM)
    offered = suggested(path, KEPT, "compute.gpu_type=H200 120GB")
    assert {"training.optimizer=adamw_8bit"} in offered


def test_suggestions_take_account_of_a_sharding_that_the_config_sets(path):
    small = ("compute={gpu_count=8, gpu_type='A10 16GB'}", with_layers(path, 60), LORA)
    split = "topology={type='single_node_split', engine='builtin', gpus_for_inference=4, gpus_for_training=4}"
    assert "nf4" in only_fault(path, *small, split)
    assert "nf4" not in only_fault(path, *small, split, "topology.full_sharding=true")

    whole = ("compute={gpu_count=8, gpu_type='A100 40GB'}", split, "topology.full_sharding=false")
    options = suggested(path, *whole)
    assert {"topology.full_sharding=true"} in options
    assert [faults(path, *whole, *each) for each in options] == [[]] * len(options)


def test_the_plan_prints_the_size_of_a_pass_and_what_each_gpu_offloads(path):
    def printed(*overrides):
        return rlrun("plan", path, *flags(overrides)).stdout

    assert "A pass has up to 2,048 tokens" in printed("training.micro_batch_tokens=2048")
    assert "on a QLoRA adapter" in printed(LORA, "model.quantization=nf4")
    several = printed("compute.gpu_count=4", "training.offload_optimizer=true")
    assert "15.2 GB of optimiser state is offloaded to the host from each GPU" in several


def test_a_sleeping_server_nccl_and_fragmentation_are_counted(path):
    def overhead(*overrides):
        parts = memory(path, with_layers(path, 8), KEPT, *overrides)["parts"]
        return parts["runtime"]

    small = "training.micro_batch_tokens=4096"
    parts = memory(path, with_layers(path, 8), KEPT, small)["parts"]
    assert 0.05 * parts["gradients"] < parts["runtime"] - 1e9 < 0.06 * sum(parts.values())
    assert overhead(small, VLLM) - overhead(small) == 1.5e9
    split = "topology={type='single_node_split', engine='vllm', gpus_for_inference=2, gpus_for_training=1}"
    one, two = (
        plan(path, "compute.gpu_count=3", split, f"topology.tensor_parallel={size}")["memory"][1]
        for size in (1, 2)
    )
    assert two["parts"]["runtime"] - one["parts"]["runtime"] == 0.5e9


@pytest.mark.parametrize(
    ("overrides", "tokens"),
    [
        (["rollout.max_total_tokens=30000"], 30000),
        (["rollout={max_prompt_tokens=900, max_new_tokens=100}"], 1000),
        (["rollout={max_prompt_tokens=900, max_new_tokens=100}", "evaluation.max_new_tokens=4000"], 4900),
    ],
)  # fmt: skip
def test_vllm_is_planned_with_room_for_the_longest_episode_that_it_is_started_with(
    path, overrides, tokens
):
    assert (
        memory(path, LORA, VLLM, *overrides)["parts"]["kv_cache"] == (tokens + 32) * CACHE_PER_TOKEN
    )


def test_vllm_is_advised_for_a_model_off_the_tuned_path_on_a_gpu(path):
    other = (LORA, f"model.base={model_folder(path.with_name('other'), model_type='gemma2')}")
    assert 'engine = "vllm" should be' in rlrun("plan", path, *flags(other)).output
    for quiet in ((LORA,), (*other, VLLM), (*other, "model.quantization=nf4")):
        assert faults(path, *quiet) == []
        assert 'engine = "vllm"' not in rlrun("plan", path, *flags(quiet)).output
