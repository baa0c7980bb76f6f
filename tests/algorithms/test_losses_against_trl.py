"""Each preset's loss and gradient, beside TRL's own code on the same off-policy tensors."""

import pytest
import torch

from orchestrator.algorithms.losses import PolicyLoss
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.training.datum import MicroBatch, Totals
from tests import tiny
from tests.algorithms.test_gdpo import gdpo, graded
from tests.trainers import GROUP_PRESETS

pytestmark = pytest.mark.slow

ROWS, WIDTH, MAX_TOKENS = 32, 9, 12
TRL_SETTINGS = {
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {
        "loss_type": "grpo",
        "importance_sampling_level": "sequence",
        "epsilon": 3e-4,
        "epsilon_high": 4e-4,
    },
    "cispo": {"loss_type": "cispo", "epsilon_high": 5.0},
    "rloo": {},
}
TRL_NAMES = {"dual_clip": "delta", "kl_bias_correction": "use_bias_correction_kl"}
# Far enough from the old policy that some tokens are clipped, and near enough that not all are.
DRIFT = {"gspo": 2e-3, "cispo": 1.5, "rloo": 0.15}


def trl_trainer(preset, beta, model_folder, tmp_path, rewards=None, **more):
    import trl
    from datasets import Dataset

    assert trl.__version__ == "1.20.0"
    family = "RLOO" if preset == "rloo" else "GRPO"
    arguments = getattr(trl, f"{family}Config")(
        output_dir=str(tmp_path),
        use_cpu=True,
        bf16=False,
        report_to=[],
        per_device_train_batch_size=ROWS,
        num_generations=4,
        max_completion_length=MAX_TOKENS,
        beta=beta,
        **TRL_SETTINGS[preset],
        **more,
    )
    trainer = getattr(trl, f"{family}Trainer")(
        model=str(model_folder),
        processing_class=tiny.tokenizer(),
        reward_funcs=rewards or (lambda completions, **_: [0.0] * len(completions)),
        args=arguments,
        train_dataset=Dataset.from_list([{"prompt": "a"}] * ROWS),
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


@pytest.mark.parametrize(
    ("preset", "beta", "cap", "options"),
    [
        *((preset, beta, None, {}) for preset in GROUP_PRESETS for beta in (0.0, 0.07)),
        ("grpo", 0.07, 2.0, {}),
        ("gspo", 0.0, 2.0, {}),
        ("dr_grpo", 0.07, 2.0, {"entropy_coef": 0.3}),
        ("dapo", 0.07, None, {"dual_clip": 1.4, "kl_bias_correction": False}),
    ],
)
def test_loss_and_gradient_equal_trls(preset, beta, cap, options, tiny_model, tmp_path):
    renamed = {TRL_NAMES.get(key, key): value for key, value in options.items()}
    trainer = trl_trainer(preset, beta, tiny_model, tmp_path, **renamed)
    torch.manual_seed(0)
    mask = torch.arange(WIDTH) < torch.randint(1, WIDTH + 1, (ROWS, 1))
    logprobs = (-3 * torch.rand(ROWS, WIDTH)).requires_grad_()
    old = logprobs.detach() + DRIFT.get(preset, 0.3) * torch.randn(ROWS, WIDTH)
    reference = logprobs.detach() + 0.3 * torch.randn(ROWS, WIDTH)
    advantages = torch.randn(ROWS)
    sampled = old + torch.randn(ROWS, WIDTH)
    if cap:
        trainer.use_vllm = trainer.vllm_importance_sampling_correction = True
        trainer.vllm_importance_sampling_mode = "token_truncate"
        trainer.vllm_importance_sampling_clip_max = cap

    loss = PolicyLoss(AlgorithmConfig(name=preset, kl_coef=beta, **options), MAX_TOKENS, cap)
    fields = {
        "advantages": advantages[:, None],
        "old_logprobs": old,
        "reference_logprobs": reference,
        "sampler_logprobs": sampled,
    }
    entropies = logprobs.square()
    ours, stats = loss(MicroBatch(logprobs, mask, fields, entropies), Totals(ROWS, int(mask.sum())))

    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (logprobs, entropies, None)
    ids = torch.zeros(ROWS, WIDTH, dtype=torch.long)
    theirs = trainer._compute_loss(
        trainer.model,
        {
            "prompt_ids": ids,
            "prompt_mask": torch.ones_like(ids),
            "completion_ids": ids,
            "completion_mask": mask.long(),
            "advantages": advantages,
            "old_per_token_logps": old,
            "old_logps": (old * mask).sum(1),
            "ref_per_token_logps": reference,
            "sampling_per_token_logps": sampled,
            "num_items_in_batch": mask.sum(),
        },
    )
    assert 0 < stats["clipped_tokens"] < mask.sum()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(
        torch.autograd.grad(ours, logprobs, retain_graph=True),
        torch.autograd.grad(theirs, logprobs),
        rtol=1e-4,
        atol=1e-7,
    )


def test_gdpo_gives_the_advantages_of_trls_normalize_then_sum(tiny_model, tmp_path):
    torch.manual_seed(0)
    weights = {"a": 1.0, "b": 0.3, "c": -2.0}
    table = torch.randn(ROWS, 3) * torch.tensor([1, 100, 0.01])
    table[torch.rand(ROWS, 3) < 0.25] = torch.nan
    table[:4], table[4:7], table[8] = 1.0, torch.nan, torch.nan  # a tie, a lone score, no score
    columns = [[None if each.isnan() else float(each) for each in own] for own in table.T]
    trainer = trl_trainer(
        "grpo",
        0.0,
        tiny_model,
        tmp_path,
        [lambda own=own, **_: own for own in columns],
        reward_weights=list(weights.values()),
        multi_objective_aggregation="normalize_then_sum",
    )
    theirs = trainer._generate_and_score_completions([{"prompt": "a"}] * ROWS)["advantages"]

    rollouts = [graded(weights, *row) for row in zip(*columns, strict=True)]
    ours = gdpo(weights, *(rollouts[start : start + 4] for start in range(0, ROWS, 4)))
    is_skipped = torch.tensor([each.grade.is_skipped for each in rollouts])
    assert ours == pytest.approx(theirs[~is_skipped].tolist(), abs=1e-4)
    assert not theirs[is_skipped].any()
