"""The stage against TRL's `RewardTrainer`, and the grader against its `GRPOTrainer`."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from orchestrator.algorithms.preference import BradleyTerryLoss
from orchestrator.config.model import ModelConfig
from orchestrator.config.training import TrainingConfig
from orchestrator.models.source import ModelSource
from orchestrator.records import Task
from orchestrator.rollout.chat_templates import load_renderer
from orchestrator.stages.reward_model import RewardModelStage
from orchestrator.training.spec import TrainerSpec
from orchestrator.training.trainer import local_trainers
from orchestrator.training.worker import OPTIMIZER_FILE
from tests import tiny
from tests.reward_models.classifiers import CHATS, PROMPT, REPLIES, chat, save, scores
from tests.trainers import CPU, flat

pytestmark = pytest.mark.slow

ON_CPU = {"use_cpu": True, "bf16": False, "report_to": [], "gradient_checkpointing": False}
TEXTS = [("1 + 2", " 3", " 12 or so"), ("say a", " a a a", " b"), ("7", " seven", " sev")]


def as_messages(prompt, chosen, rejected):
    asked, first = chat(prompt, chosen)
    return {"prompt": [asked], "chosen": [first], "rejected": chat(prompt, rejected)[1:]}


def as_text(prompt, chosen, rejected):
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def own_update(folder, rows, center_coef, pass_tokens):
    """The result and the gradient, of which AdamW's first moment is a tenth."""
    source, model = ModelSource(str(folder)), ModelConfig(base=str(folder))
    stage = RewardModelStage(kind="reward_model", apply_chat_template=False)
    encode = stage.encoder(SimpleNamespace(base=source, renderer=load_renderer(source, model)))
    data = [
        replace(datum, unit=n) for n, row in enumerate(rows) for datum in encode(Task(str(n), row))
    ]
    training = TrainingConfig(micro_batch_tokens=pass_tokens, max_grad_norm=1e9)
    spec = TrainerSpec(model, training, source, has_value_head=True)
    (trainer,) = local_trainers({"policy": spec}, CPU).values()
    result = asyncio.run(trainer.update(data, BradleyTerryLoss(center_coef), 1))
    asyncio.run(trainer.save(saved := folder / f"saved-{pass_tokens}"))
    state = load_file(saved / OPTIMIZER_FILE)
    return result, 10 * flat(state[name] for name in sorted(state) if name.endswith(".exp_avg"))


@pytest.mark.parametrize(
    ("architecture", "layout", "margins", "center_coef"),
    [
        ("llama", as_messages, None, 0.0),
        ("qwen3", as_messages, [0.5, 0.0, 2.0], 0.05),
        ("gpt2", as_text, [1.0, 0.2, 0.0], 0.0),
    ],
)
def test_loss_and_gradient_equal_trls(architecture, layout, margins, center_coef, tmp_path):
    import trl
    from datasets import Dataset

    folder = save(tmp_path / "model", architecture)
    rows = [layout(*each) | ({"margin": margins[n]} if margins else {}) for n, each in enumerate(TEXTS)]  # fmt: skip
    arguments = trl.RewardConfig(
        str(tmp_path), center_rewards_coefficient=center_coef or None, **ON_CPU
    )
    peer = trl.RewardTrainer(
        str(folder),
        arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=tiny.tokenizer(),
    )
    model = peer.model.eval()
    loss, outputs = peer.compute_loss(model, peer.data_collator(list(peer.train_dataset)), True)
    loss.backward()
    expected = flat(weight.grad for _, weight in sorted(model.named_parameters()))
    differences = torch.sub(*outputs.logits.detach().chunk(2))

    for pass_tokens in (1, 1000):
        result, gradient = own_update(folder, rows, center_coef, pass_tokens)
        assert result.loss == pytest.approx(loss.item(), rel=1e-5)
        assert result.stats == pytest.approx(
            {
                "accuracy": float((differences > 0).float().mean()),
                "margin": float(differences.mean()),
            },
            abs=1e-5,
        )
        assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("is_chat", [True, False])
def test_scores_equal_those_of_trls_grpo(is_chat, tiny_model, tmp_path):
    import trl
    from datasets import Dataset

    folder = save(tmp_path / "reward", template=tiny.TEMPLATE if is_chat else None)
    peer = trl.GRPOTrainer(
        model=str(tiny_model),
        processing_class=tiny.tokenizer(),
        reward_funcs=str(folder),
        args=trl.GRPOConfig(str(tmp_path), **ON_CPU),
        train_dataset=Dataset.from_list([{"prompt": PROMPT}] * 8),
    )
    peer.reward_funcs[0].eval()
    # TRL does not let the tokenizer start a plain text with its mark.
    prompts = [each[:1] if is_chat else f"<s>{PROMPT}" for each in CHATS]
    completions = [each[1:] for each in CHATS] if is_chat else REPLIES
    inputs = [{"prompt": each} for each in prompts]
    expected = peer._calculate_rewards(inputs, prompts, completions, [[1]] * len(CHATS))[:, 0]
    assert scores(folder, CHATS, is_chat) == pytest.approx(expected.tolist(), abs=1e-5)
