import pytest

from tests.killing import survive_kills
from tests.staged_runs import LORA, two_stages

pytestmark = pytest.mark.soak


@pytest.mark.parametrize(
    "variant", [(), LORA, ("model.dtype=bfloat16",)], ids=["full", "lora", "bfloat16"]
)
def test_a_hundred_kills_change_no_bit(project, variant):
    hits = survive_kills(project, (*two_stages(project), *variant), kills=100)
    print(dict(hits))
    assert hits.total() == 100
    assert hits["a checkpoint's write"] >= 10
    assert min(hits["sft"], hits["rl"]) >= 1
