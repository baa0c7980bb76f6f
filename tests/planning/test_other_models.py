"""What the plan counts for a stage's other models, and for those of its graders."""

import json

import pytest

from orchestrator.models.pass_memory import HEAD_CHUNK_ELEMENTS
from orchestrator.models.shape import Architecture
from tests.configs import MINIMAL, SEVEN_B, faults, flags, model_folder, only_fault, plan, write
from tests.project import rlrun, write_lines

COUNT, TABLE = Architecture(SEVEN_B).shape.parameters, 152064 * 3584
LORA, KEPT = "model.lora.rank=16", "training.offload_optimizer=false"
CLASSIFIER = {"architectures": ["Qwen2ForSequenceClassification"]}
SPLIT = (
    "compute.gpu_count=4",
    "topology={type='single_node_split', engine='vllm', gpus_for_inference=2, gpus_for_training=2}",
)


@pytest.fixture
def path(tmp_path):
    model_folder(tmp_path / "model")
    rows = [{"prompt": str(n), "chosen": "x", "rejected": "y"} for n in range(200)]
    write_lines(tmp_path / "pairs.jsonl", rows)
    config = MINIMAL.replace("org/model", "./model")
    return write(tmp_path / "c.toml", config, "[compute]\ngpu_type = 'H100'\ngpu_count = 1")


def memory(path, *overrides):
    return {each["role"]: each for each in plan(path, *overrides)["memory"]}


def weights(path, *overrides):
    return memory(path, *overrides)["all"]["parts"]["weights"]


def pair_stage(path, kind, more=""):
    return f"stages=[{{kind='{kind}', data='{path.with_name('pairs.jsonl')}'{more}}}]"


def graders(path, *keys, **changes):
    folder = model_folder(path.with_name("reward"), **CLASSIFIER, **changes)
    tables = [f"{{kind='reward_model', model='{folder}'{each}}}" for each in keys or [""]]
    return f"environment={{kind='arithmetic', graders=[{', '.join(tables)}]}}"


def test_dpos_reference_is_a_second_copy_unless_there_is_an_adapter(path):
    dpo, simpo = pair_stage(path, "dpo"), pair_stage(path, "dpo", ", loss='simpo'")
    assert weights(path, dpo) == 2 * weights(path, simpo) == 4 * COUNT
    assert weights(path, dpo, LORA) == weights(path, simpo, LORA)


def test_an_entropy_bonus_adds_a_chunk_of_logits_in_float32(path):
    bonuses = ("algorithm.entropy_coef=0", "algorithm.entropy_coef=0.01")
    plain, more = (memory(path, *SPLIT, each)["training"]["parts"]["logits"] for each in bonuses)
    assert more - plain == 4 * HEAD_CHUNK_ELEMENTS["gpu"]


def test_a_reward_model_has_no_output_head_and_samples_nothing(path):
    planned = plan(path, pair_stage(path, "reward_model"), KEPT)
    parts, count = planned["memory"][0]["parts"], COUNT - TABLE
    assert (parts["weights"], parts["optimizer"], parts["kv_cache"]) == (2 * count, 12 * count, 0)
    assert parts["logits"] < 10**8
    assert planned["disk"]["model_bytes"] == 2 * count
    assert planned["disk"]["checkpoint_bytes"] == 14 * count


def test_a_graders_model_is_counted_once_where_it_runs(path):
    size = 2 * (COUNT - TABLE)
    alone, beside = (memory(path, LORA, *each)["all"] for each in ((), (graders(path),)))
    assert size < beside["parts"]["graders"] < 1.1 * size
    assert beside["peak_bytes"] > alone["peak_bytes"] + 0.9 * size
    assert memory(path, LORA, graders(path, "", ", score='probability'"))["all"] == beside

    own = memory(path, LORA, graders(path, ", device='cuda:1'"))
    assert own["all"] == alone
    assert own["graders"]["parts"]["graders"] == beside["parts"]["graders"]
    split = memory(path, LORA, *SPLIT, graders(path, ", device='cuda:3'"))
    assert [role for role, each in split.items() if each["parts"]["graders"]] == ["training"]

    on_cpu = memory(path, LORA, "compute={gpu_count=0}", graders(path))["all"]
    assert 2 * size < on_cpu["parts"]["graders"] < 2.2 * size


def test_beside_ranks_it_runs_on_the_host_which_the_plan_says_is_slow(path):
    def host_bytes(*overrides):
        return max(job["host_bytes"] for job in plan(path, LORA, *SPLIT, *overrides)["jobs"])

    assert host_bytes(graders(path)) > host_bytes() + 4 * (COUNT - TABLE)
    result = rlrun("validate", path, *flags([LORA, *SPLIT, graders(path)]))
    assert 'name a GPU that the run leaves free, such as "cuda:4"' in " ".join(
        result.output.split()
    )


def test_a_vllm_on_the_same_gpu_leaves_it_room(path):
    vllm = (LORA, "topology.engine=vllm")
    shares = [memory(path, *vllm, *each)["all"]["sampler_share"] for each in ((), (graders(path),))]
    assert shares[0] - shares[1] == pytest.approx(0.85 * 2 * (COUNT - TABLE) / 79 / 2**30, abs=0.02)


def test_one_that_does_not_fit_is_offered_the_cpu(path):
    small, moved = (LORA, "compute.gpu_type=RTX-4090", graders(path)), "environment.0.graders.0.device=cpu"  # fmt: skip
    assert f"--set {moved}" in only_fault(path, *small)
    assert faults(path, *small, moved) == []


def test_an_encoder_is_sized_too(path):
    sizes = {"dim": 768, "hidden_dim": 3072, "n_heads": 12, "n_layers": 6, "vocab_size": 30522}
    setting = graders(path)
    config = {"model_type": "distilbert", **sizes}
    write(path.with_name("reward") / "config.json", json.dumps(config))
    parts = memory(path, LORA, setting)["all"]["parts"]
    assert 2 * 66e6 < parts["graders"] < 2 * 66e6 + 2e8


def test_a_critic_is_trained_and_saved_beside_the_policy_at_its_own_size(path):
    alone, ppo = (plan(path, KEPT, *each) for each in ((), ("algorithm.name=ppo",)))
    before, after = (each["memory"][0]["parts"] for each in (alone, ppo))
    assert after["weights"] - before["weights"] == 2 * (COUNT - TABLE)
    assert after["optimizer"] - before["optimizer"] == 12 * (COUNT - TABLE)
    assert after["gradients"] == before["gradients"]
    disk = {name: size - alone["disk"][name] for name, size in ppo["disk"].items()}
    assert (disk["checkpoint_bytes"], disk["model_bytes"]) == (14 * (COUNT - TABLE), 0)

    small = model_folder(path.with_name("small"), num_hidden_layers=2)
    count = Architecture(SEVEN_B | {"num_hidden_layers": 2}).shape.parameters - TABLE
    own = weights(path, "algorithm.name=ppo", f"algorithm.critic.model={small}")
    assert own == 2 * (COUNT + count)


def teacher(path, keys=""):
    folder = model_folder(path.with_name("teacher"), num_hidden_layers=112)
    return f"stages=[{{kind='distill', teacher={{model='{folder}'{keys}}}}}]"


def test_a_teacher_has_its_own_size_dtype_and_quantization_even_beside_an_adapter(path):
    count = Architecture(SEVEN_B | {"num_hidden_layers": 112}).shape.parameters
    alone = weights(path, LORA)
    assert weights(path, LORA, teacher(path), "algorithm.kl_coef=0.1") == alone + 2 * count
    assert weights(path, LORA, teacher(path, ", dtype='float32'")) == alone + 4 * count
    assert weights(path, LORA, teacher(path, ", quantization='nf4'")) < alone + 0.7 * count

    own_gpus = "topology={type='single_node_split', engine='vllm', gpus_for_inference=1, gpus_for_training=1, gpus_for_reference=2}"
    split = memory(path, LORA, teacher(path), "compute.gpu_count=4", own_gpus)
    assert split["training"]["parts"]["weights"] == alone
    assert count <= split["reference"]["parts"]["weights"] < 1.1 * count


def test_a_teacher_that_does_not_fit_is_offered_4_bits(path):
    small = (LORA, "compute.gpu_type=L40S")
    assert 'with `quantization = "nf4"` for the teacher' in only_fault(path, *small, teacher(path))
    assert faults(path, *small, teacher(path, ", quantization='nf4'")) == []
