import pytest

from orchestrator.bundled import CONFIGS
from tests.configs import model_folder, plan

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")  # fmt: skip


@pytest.mark.parametrize(
    ("name", "sizes", "is_tied", "billions"),
    [
        ("one-gpu", (1536, 8960, 28, 12, 2), True, 1.5),
        ("eight-gpus", (3584, 18944, 28, 28, 4), False, 7.6),
        ("four-nodes", (5120, 27648, 64, 40, 8), False, 32.8),
    ],
)
def test_an_example_fits_its_gpus(tmp_path, name, sizes, is_tied, billions):
    shape = dict(zip(SIZES, sizes, strict=True), tie_word_embeddings=is_tied)
    planned = plan(CONFIGS / f"{name}.toml", f"model.base={model_folder(tmp_path, **shape)}")
    assert round(planned["parameters"] / 1e9, 1) == billions
    assert {memory["fits"] for memory in planned["memory"]} == {True}
    assert not planned["notices"]
