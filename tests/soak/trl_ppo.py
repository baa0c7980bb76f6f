"""Runs TRL's PPO trainer on a tiny model, and saves the tensors of each of its updates.

It is started with an older TRL on its path, since the installed one has no PPO.
"""

import inspect
import sys
from pathlib import Path

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl.experimental.ppo import PPOConfig, PPOTrainer

OF_THE_BATCH = ("rewards", "values", "advantages", "returns", "padding_mask", "padding_mask_p1")
OF_THE_UPDATE = ("vpred", "mb_values", "mb_return", "vf_loss", "vf_clipfrac", "micro_batch_inds")


def main(model, output):
    config = PPOConfig(
        output_dir=str(Path(output).parent),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
        save_strategy="no",
        num_sample_generations=0,
        per_device_train_batch_size=8,
        total_episodes=16,
        response_length=40,
        stop_token="eos",
        learning_rate=3e-3,
        gamma=0.9,
    )
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left", pad_token="<unk>")
    torch.manual_seed(0)
    reward, value = (
        AutoModelForSequenceClassification.from_pretrained(model, num_labels=1) for _ in range(2)
    )
    prompts = Dataset.from_dict({"input_ids": [[0, 2, 7 + n, 3] for n in range(16)]})
    policy = AutoModelForCausalLM.from_pretrained(model)
    trainer = PPOTrainer(
        config, tokenizer, policy, None, reward, prompts, value, eval_dataset=prompts
    )
    backward, updates = trainer.accelerator.backward, []

    def record(loss):
        own = inspect.currentframe().f_back.f_locals
        (gradient,) = torch.autograd.grad(own["vf_loss"], own["vpred"], retain_graph=True)
        tensors = {key: torch.as_tensor(own[key]).detach() for key in OF_THE_BATCH + OF_THE_UPDATE}
        updates.append(tensors | {"gradient": gradient})
        backward(loss)

    trainer.accelerator.backward = record
    trainer.train()
    settings = {key: getattr(config, key) for key in ("gamma", "lam", "cliprange_value")}
    torch.save({"file": trl.__file__, "updates": updates, **settings}, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
