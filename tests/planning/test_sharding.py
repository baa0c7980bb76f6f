"""The plan keeps a model whole on each rank where there is room, and counts what that takes."""

import pytest

from orchestrator.models.shape import Architecture
from tests.configs import MINIMAL, SEVEN_B, model_folder, only_fault, plan, write

PARAMETERS = Architecture(SEVEN_B).shape.parameters
LORA = "model.lora={rank=8}"


@pytest.fixture
def path(tmp_path):
    split = """
        [training]
        gradient_checkpointing = true
        [compute]
        gpu_type = "H200"
        gpu_count = 8
        [topology]
        type = "single_node_split"
        gpus_for_inference = 4
        gpus_for_training = 4
    """
    model = MINIMAL.replace("org/model", str(model_folder(tmp_path / "model")))
    return write(tmp_path / "c.toml", model, split)


def trainer(path, *overrides):
    planned = plan(path, *overrides)
    return planned["jobs"][2]["full_sharding"], planned["memory"][0]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ((), False),
        (("compute.gpu_type=H100",), True),
        (("compute.gpu_type=L40S", LORA), False),
        (("compute.gpu_type=A10 16GB", LORA), True),
        (("compute.gpu_type=Unknown",), True),
        (("topology.full_sharding=true",), True),
    ],
)
def test_the_model_stays_whole_only_where_it_fits(path, overrides, expected):
    full_sharding, memory = trainer(path, *overrides)
    assert (full_sharding, memory["fits"] is not False) == (expected, True)


def test_what_stays_whole_is_counted(path):
    def parts(*overrides):
        values = (f"topology.full_sharding={value}" for value in ("true", "false"))
        return [trainer(path, value, *overrides)[1]["parts"] for value in values]

    sharded, whole = parts()
    assert whole["gradients"] - sharded["gradients"] == 6 * PARAMETERS
    sharded, whole = parts(LORA)
    assert sharded["weights"] < PARAMETERS < 2 * PARAMETERS < whole["weights"]
    assert whole["optimizer"] == 4 * sharded["optimizer"]


def test_a_quantized_base_is_never_sharded(path):
    quantized = LORA, "model.quantization=nf4"
    assert trainer(path, *quantized, "compute.gpu_type=Unknown")[0] is False
    assert "cannot be true" in only_fault(path, *quantized, "topology.full_sharding=true")


def test_one_rank_has_nothing_to_shard(path):
    one = "topology.gpus_for_training=1", "compute.gpu_count=5", LORA
    assert "has no effect" in only_fault(path, *one, "topology.full_sharding=false")
