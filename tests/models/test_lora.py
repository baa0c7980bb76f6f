"""What the settings of a LoRA adapter do."""

import pytest
import torch

from orchestrator.config.model import LoraConfig
from orchestrator.models.loading import add_lora
from tests import tiny


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"rank": 4}, 2 * 4), ({"rank": 4, "alpha": 2.0}, 0.5 * 4), ({"rank": 3, "alpha": 3.0}, 3)],
)
def test_an_adapter_adds_its_rank_scaled_by_alpha_to_the_layers_named(settings, expected):
    model = add_lora(tiny.model(), LoraConfig(target_modules=["v_proj"], **settings), None, 0)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    assert all(".v_proj." in name for name in trained)
    for each in trained.values():
        each.data.fill_(1)
    layer, one = model.get_base_model().model.layers[0].self_attn.v_proj, torch.eye(32)[0]
    assert (layer(one) - layer.base_layer(one)).tolist() == pytest.approx([expected] * 16)
