import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from orchestrator.records import Group
from tests import tiny
from tests.trainers import Rl

WORDS, REPLY, ROLLOUTS = 20_000, 200, 4
ALL_LOGITS = WORDS * REPLY * ROLLOUTS


class LargestTensor(TorchDispatchMode):
    elements = 0
    has_seen_entropy = False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.has_seen_entropy |= function.overloadpacket is torch.ops.aten.special_entr
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize(
    "architecture", ["llama", "granite", "opt"], ids=["fused", "padded", "plain"]
)
@pytest.mark.parametrize("entropy_coef", [0, 0.1])
def test_a_step_never_holds_all_its_logits(architecture, entropy_coef):
    model = tiny.model(architecture, vocab_size=WORDS).bfloat16()
    group = Group([tiny.rollout([0], [7 + n] * REPLY, reward=n) for n in range(ROLLOUTS)])
    trainer = Rl(
        model,
        tiny.config(
            algorithm={"entropy_coef": entropy_coef}, training={"micro_batch_tokens": 4096}
        ),
    )
    with LargestTensor() as largest:
        assert trainer.step([group], 1)["grad_norm"] > 0
    assert 0 < largest.elements < ALL_LOGITS / 3
    assert largest.has_seen_entropy == bool(entropy_coef)
