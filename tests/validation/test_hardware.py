import pytest

from tests.configs import MINIMAL, faults, model_folder, only_fault, write

EIGHT_GPUS = """
    [compute]
    gpu_count = 8
    [topology]
    type = "single_node_split"
    engine = "vllm"
    gpus_for_inference = 4
    gpus_for_training = 4
"""
TWO_NODES = ("topology.type=multi_node", "compute.nodes=2", "compute.executor=ray")


@pytest.fixture
def cluster(tmp_path):
    model_folder(tmp_path / "model")
    return write(tmp_path / "c.toml", MINIMAL.replace("org/model", "./model"), EIGHT_GPUS)


@pytest.mark.parametrize(
    "overrides",
    [
        (),
        (
            "topology.tensor_parallel=4",
            "rollout.max_staleness=2",
            "topology.vllm={enforce_eager=true}",
        ),
        (*TWO_NODES, "topology.gpus_for_inference=8", "topology.gpus_for_training=8"),
        ("topology.gpus_for_inference=3", "topology.gpus_for_reference=1", "algorithm.kl_coef=0.1"),
        ("topology={type='single_node_split', cpu_trainers=3}", "compute.gpu_count=0"),
        ("topology={engine='vllm', tensor_parallel=2}",),
        ("compute.executor=slurm", "compute.slurm={time='1-12:00:00'}"),
    ],
)
def test_a_sound_gpu_config_validates_without_a_gpu(cluster, overrides):
    assert faults(cluster, *overrides) == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["topology.gpus_for_inference=64"],
            "takes 68 GPUs (64 for inference + 4 for training + 0 for the reference), but compute.gpu_count is 8",
        ),
        (["topology.gpus_for_training=2"], "set gpu_count = 6, or set gpus_for_training = 4"),
        (["compute.gpu_count="], "compute.gpu_count is not set; set gpu_count = 8"),
        (TWO_NODES, "is 2 nodes x 8 = 16"),
        (["topology.gpus_for_training=0"], "needs a GPU for each role"),
        (
            ["topology.type=multi_node", "compute.executor=ray"],
            "compute.nodes: multi_node needs 2 or more",
        ),
        (
            [*TWO_NODES, "compute.gpu_count=4", "compute.executor=local"],
            "the local executor has one node",
        ),
        (["compute.gpu_count=4", "compute.nodes=2"], 'unless topology.type is "multi_node"'),
        (
            [
                "topology.gpus_for_inference=6",
                "topology.gpus_for_training=2",
                "topology.tensor_parallel=4",
            ],
            "4 does not divide the 6 inference GPUs; 1 or 2 would work",
        ),
        (
            ["compute.gpu_count=12", "topology.gpus_for_inference=8", "topology.tensor_parallel=8"],
            "28 attention heads and 4 key/value heads; 1, 2 or 4 would",
        ),
        (
            ["compute.gpu_count=11", "topology.gpus_for_inference=7", "topology.tensor_parallel=7"],
            "key/value heads; 1 would",
        ),
        (
            [*TWO_NODES, "compute.nodes=4", "compute.gpu_count=2", "topology.tensor_parallel=4"],
            "more than the GPUs of one node (2)",
        ),
        (
            ["topology.gpus_for_inference=3", "topology.gpus_for_reference=1"],
            "warning: topology.gpus_for_reference",
        ),
        (
            ["topology.gpus_for_inference=5", "topology.gpus_for_training=3"],
            "warning: rollout.prompts_per_step: the 32 rollouts of an update do not divide among 3 training GPUs, so their shares will differ; prompts_per_step = 3 or 6",
        ),
        (["training.updates_per_step=16"], "error: rollout.prompts_per_step: the 2 rollouts"),
        (
            ["topology.engine=builtin", "topology.tensor_parallel=2"],
            "topology.tensor_parallel: cannot be used",
        ),
        (["topology.engine=builtin", "topology.vllm={a=1}"], "topology.vllm: cannot be used"),
        (["topology={gpus_for_training=8}"], "topology.gpus_for_training: cannot be used"),
        (["topology={url='http://localhost:1'}"], "topology.url: cannot be used"),
        (["topology={}", "rollout.max_staleness=1"], "rollout.max_staleness: cannot be used"),
        (["topology.cpu_trainers=2"], "unless compute.gpu_count is 0"),
        (["compute.slurm.partition=a"], 'unless compute.executor is "slurm"'),
        (["compute.ray={}"], 'unless compute.executor is "ray"'),
        (["compute.executor=slurm", "compute.slurm.time=2h"], "not a time that SLURM accepts"),
        (["topology={engine='openai'}"], "topology.url: is required"),
        (
            ["topology={engine='openai', url='http://localhost:1'}", "training.steps=3"],
            "can be evaluated but not trained",
        ),
        (["topology.url=http://me:secret@localhost"], "contains a password"),
        (
            ["topology.url=http://localhost"],
            "gpus_for_inference: cannot be used unless topology.url is left out",
        ),
        (["topology.vllm={max-model-len=9}"], "set rollout.max_total_tokens"),
        (
            ["topology={engine='vllm', url='http://localhost'}", "topology.api_key_env=sk-123"],
            "not contain the secret",
        ),
    ],
)
def test_a_contradiction_is_reported_once_with_values_that_would_work(cluster, overrides, message):
    assert message in only_fault(cluster, *overrides)


def test_more_gpus_than_there_are_validate_anywhere_and_are_refused_before_anything_starts(
    project, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    split = "topology={type='single_node_split', gpus_for_inference=4, gpus_for_training=4}"
    sets = ("compute.gpu_count=8", split)
    assert faults(project.config, *sets) == []
    run = project.run(*sets, expect=2)
    assert "compute.gpu_count: asks for 8 GPUs" in run.result.stderr
    assert not run.path.exists()
