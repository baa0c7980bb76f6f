import pytest
import torch

from tests.gpu.simulated import GPU
from tests.gpu.tracing import TracedGpu, traced_model


@pytest.mark.parametrize(("name", "count"), [("qwen3-0.6b", 596_049_920), ("qwen3-8b", 8_190_735_360)])  # fmt: skip
def test_a_model_of_a_real_shape_takes_its_size(name, count):
    with TracedGpu() as gpu:
        model = traced_model(name)
        assert model.num_parameters() == count
        assert gpu.live_bytes == pytest.approx(2 * count, rel=1e-4)


def test_indices_keep_their_values_and_floats_read_as_zeros():
    with TracedGpu() as gpu:
        table = torch.randn(2**17, 2**16, device=GPU)
        ids = torch.tensor([5, 3, 5], device=GPU).add_(1)
        assert ids.unique().tolist() == [4, 6]
        assert table[ids][ids > 4].shape == (2, 2**16)
        assert table.argmax(-1)[:2].tolist() == [0, 0]
        assert table.norm().isfinite()
        assert table.norm().item() == 0
        assert gpu.peak_bytes == pytest.approx(2**35, rel=1e-3)


def test_offloaded_tensors_take_no_memory_on_the_host_either():
    with TracedGpu() as gpu:
        offloaded = torch.zeros_like(torch.empty(2**33, device=GPU), device="cpu")
        assert (offloaded.is_cpu, offloaded.untyped_storage().nbytes()) == (True, 4)
        assert gpu.live_bytes == 0
        state = offloaded.to(GPU, non_blocking=True)
        assert gpu.live_bytes == 2**35
        offloaded.copy_(state, non_blocking=True)
        assert not gpu.waits
