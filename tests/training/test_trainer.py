"""What a `Trainer` does with any data and any loss."""

import asyncio

import pytest

from orchestrator.algorithms.losses import cross_entropy
from orchestrator.config.model import LoraConfig
from orchestrator.errors import InputError, RunError
from orchestrator.models.loading import add_lora
from orchestrator.records import Image, ImageSpan, ModelInput, Segment
from orchestrator.training.datum import Datum, DatumSegment, Totals
from tests import tiny
from tests.trainers import trainer, trainers


def datum(prompt, response, **fields):
    return Datum.from_segments([Segment(prompt, response, [1] * len(response))], fields)


def test_a_loss_gets_each_datums_fields_in_its_row_and_its_statistics_are_summed():
    data = [
        datum([0], [7, 8], whole=1.0, each=[0.25, 0.5], mixed=2.0),
        datum([0], [9], whole=3.0, each=[0.75], mixed=[4.0]),
        datum([0, 5], [7] * 9, whole=5.0, each=[1.0] * 9, mixed=6.0),
    ]
    seen = []

    def loss(batch, totals):
        seen.append((batch, totals))
        return -batch.logprobs.sum(), {"rows": len(batch.mask)}

    policy = trainer(tiny.model(), micro_batch_tokens=4)
    before = asyncio.run(policy.forward(data))
    result = asyncio.run(policy.update(data, loss, step=1))
    (first, totals), _ = seen
    assert totals == Totals(sequences=3, tokens=12)
    assert first.mask.tolist() == [[True, True], [True, False]]
    assert first.logprobs[1, 1] == 0
    assert {name: values.tolist() for name, values in first.fields.items()} == {
        "whole": [[1], [3]],
        "each": [[0.25, 0.5], [0.75, 0]],
        "mixed": [[2, 2], [4, 0]],
    }
    assert result.metrics()["rows"] == 3
    assert result.outputs == before
    assert result.loss == pytest.approx(-sum(sum(output.logprobs) for output in before))
    assert asyncio.run(policy.forward(data)) != before
    assert asyncio.run(policy.update_count()) == 1


@pytest.mark.parametrize("lora", [False, True])
def test_a_frozen_role_keeps_the_first_weights_and_refuses_updates(lora):
    model = add_lora(tiny.model(), LoraConfig(rank=4), None, 0) if lora else tiny.model()
    models = trainers(model, tiny.config(algorithm={"kl_coef": 0.1}))
    policy, reference, data = models["policy"], models["reference"], [datum([0], [7, 8])]
    assert (reference.local_model is model) == lora
    first = asyncio.run(policy.forward(data))
    asyncio.run(policy.update(data, cross_entropy, step=1))
    assert asyncio.run(reference.forward(data)) == first
    assert asyncio.run(policy.forward(data)) != first
    with pytest.raises(ValueError, match="the reference model is frozen"):
        asyncio.run(reference.update(data, cross_entropy, step=1))


def test_a_text_model_refuses_an_image():
    prompt = ModelInput((0, 2, 3), (ImageSpan(Image("ab", "image/png", 1, 1, b""), 1, 2),))
    data = [Datum([DatumSegment(prompt, ModelInput.from_tokens([7]), [1])])]
    policy = trainer(tiny.model())
    with pytest.raises(InputError, match="cannot read images"):
        asyncio.run(policy.update(data, cross_entropy, 1))
    assert asyncio.run(policy.update_count()) == 0


def test_malformed_data_are_refused():
    with pytest.raises(ValueError, match="`advantages` has 1 values, but the datum has 2"):
        datum([0], [7, 8]).with_fields(advantages=[1.0])
    with pytest.raises(ValueError, match="the loss mask has 1 values, but the response has 2"):
        Datum.from_segments([Segment([0], [7, 8], [1])])
    with pytest.raises(ValueError, match="a prompt needs at least one token"):
        datum([], [7])
    policy = trainer(tiny.model())
    with pytest.raises(ValueError, match="at least one datum"):
        asyncio.run(policy.update([], cross_entropy, 1))
    with pytest.raises(ValueError, match="the same fields"):
        asyncio.run(policy.update([datum([0], [7]), datum([0], [8], x=1.0)], cross_entropy, 1))


def test_a_sequence_beyond_the_models_context_is_refused():
    policy = trainer(tiny.model("gpt2", max_position_embeddings=8))
    assert len(asyncio.run(policy.forward([datum([0], [7] * 8)]))[0].logprobs) == 8
    data = [datum([0], [7]), datum([0, 5], [7] * 8)]
    for call in (policy.forward(data), policy.update(data, cross_entropy, 1)):
        with pytest.raises(InputError, match="has 10 tokens, and the policy model's context has 8"):
            asyncio.run(call)


def test_a_statistic_may_be_a_tensor_of_one_number():
    policy, data = (
        trainer(tiny.model(), micro_batch_tokens=1),
        [datum([0], [7, 8]), datum([5], [9])],
    )

    def update(statistic):
        def loss(batch, _):
            return -batch.logprobs.sum(), {"tokens": statistic(batch.mask)}

        return asyncio.run(policy.update(data, loss, 1))

    assert update(lambda mask: mask.sum()).stats == {"tokens": 3}
    with pytest.raises(RunError, match="statistic `tokens` must be one number, not 2"):
        update(lambda mask: mask)
