"""What is refused with QLoRA, the 8-bit optimizer and quantized checkpoints, and why."""

import json
import sys

import pytest

from tests.configs import MINIMAL, faults, model_folder, only_fault, plan, write
from tests.project import rlrun

NF4, LORA, VLLM = "model.quantization=nf4", "model.lora.rank=4", "topology.engine=vllm"
EIGHT_BITS = "training.optimizer=adamw_8bit"
SPLIT = "topology.type=single_node_split"


def stored(method, **settings):
    return {"quantization_config": {"quant_method": method, **settings}}


BNB = stored("bitsandbytes", load_in_4bit=True, bnb_4bit_quant_type="nf4")


def config(folder, model):
    model_folder(folder / "model", **model)
    return write(folder / "c.toml", MINIMAL.replace("org/model", "./model"))


@pytest.mark.parametrize(
    ("model", "overrides", "expected"),
    [
        ({}, [NF4], "error: model.quantization: 4-bit weights cannot be trained; set model.lora"),
        ({}, [NF4, LORA, VLLM], "error: model.quantization: `vllm` cannot load the same 4-bit"),
        ({}, [LORA, "stages=[{kind='rl', model.quantization='nf4'}]"], "set it in [model] for the whole run"),
        ({}, [NF4, LORA, "stages=[{kind='rl'}, {kind='rl', name='b', model.lora.rank=8}]"], "would round its update away"),
        ({}, [EIGHT_BITS, "compute.gpu_count=2"], "error: training.optimizer: needs a trainer of one rank, and this has 2"),
        ({}, [EIGHT_BITS, SPLIT, "topology.cpu_trainers=3"], "and this has 3"),
        ({}, ["training.offload_optimizer=true", "compute.gpu_count=0"], "warning: training.offload_optimizer: has no effect"),
        ({"num_experts": 8}, [NF4, LORA], "warning: model.quantization: saves little"),
        ({"dequantized_from": "nf4"}, [NF4, LORA], "error: model.quantization: this model was exported from a 4-bit one"),
        (BNB, [], "error: model.base: 4-bit weights cannot be trained; set model.lora"),
        (BNB, [LORA, VLLM], "error: model.base: `vllm` cannot load"),
        (stored("bitsandbytes", load_in_4bit=True, bnb_4bit_quant_type="fp4"), [NF4, LORA], "already in fp4"),
        (stored("bitsandbytes", load_in_8bit=True), [LORA], "quantized with 8-bit bitsandbytes, which cannot be trained"),
        (stored("awq"), [LORA], "error: model.base: is quantized with awq, which cannot be trained"),
        (stored("mxfp4"), [NF4, LORA], "already quantized with mxfp4"),
        (stored("mxfp4"), [VLLM], "cannot load the new weights into its quantized layers"),
    ],
)  # fmt: skip
def test_what_cannot_work_is_named(tmp_path, model, overrides, expected):
    assert expected in only_fault(config(tmp_path, model), *overrides)


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ({}, [NF4, LORA, EIGHT_BITS]),
        ({}, [NF4, LORA, SPLIT, "topology.cpu_trainers=2"]),
        (BNB, [LORA]),
        (BNB, [LORA, NF4]),
        (stored("mxfp4"), []),
        (stored("mxfp4"), [LORA, VLLM]),
        (stored("awq"), ["stages=[{kind='evaluate'}]"]),
    ],
)
def test_what_can_work_passes(tmp_path, model, overrides):
    assert faults(config(tmp_path, model), *overrides) == []


def test_servers_are_not_started_on_the_wrong_base_for_an_adapter(tmp_path):
    path, adapter = config(tmp_path, {}), tmp_path / "adapter"
    base = {"base_model_name_or_path": str(tmp_path / "model")}
    write(adapter / "adapter_config.json", json.dumps(base))
    write(adapter / "quantization_config.json", "{}")
    overrides = (f"model.base={adapter}", "stages=[{kind='evaluate'}]", SPLIT)
    assert "is an adapter of a 4-bit model" in only_fault(path, *overrides)
    assert faults(path, *overrides, NF4) == []


@pytest.mark.parametrize("setting", [NF4, EIGHT_BITS])
def test_without_bitsandbytes_a_launch_says_how_to_install_it(tmp_path, monkeypatch, setting):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    path, command = config(tmp_path, {}), "`pip install '.[quantization]'`"
    assert any(command in each for each in plan(path, LORA, setting)["notices"])
    result = rlrun("launch", path, "--run-dir", tmp_path / "run", "--set", LORA, "--set", setting)
    assert result.exit_code == 2
    assert command in result.output
    assert not (tmp_path / "run").exists()
