"""The same GRPO steps, by `rlrun launch` and by TRL."""

import json
import math
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import tomli_w

from orchestrator.store.files import read_lines, write_lines
from tests.benchmarks.speed import workload as work
from tests.benchmarks.speed.isolation import call, run_module

GENERATIONS = ("dynamic", "static", "continuous")
TRL_PASS_TOKENS = {"cpu": 720, "cuda": 20_000}
PAGE_TOKENS = 32


@dataclass
class Steps:
    """The first step, which warms up, is left out of every figure but the memory."""

    seconds: list[float]
    rollouts: list[list[tuple[list[int], list[int]]]]
    peak_bytes: int
    planned_bytes: int | None = None

    @property
    def median_seconds(self):
        return statistics.median(self.seconds[1:])

    @property
    def sampled_tokens(self):
        return statistics.fmean(sum(len(reply) for _, reply in step) for step in self.rollouts[1:])

    def operations(self, costs):
        return statistics.fmean(map(costs.of_step, self.rollouts[1:]))


class TrlSettings(NamedTuple):
    """Those that change its speed and memory, and not its mathematics."""

    micro_batch: int
    generation: str

    def __str__(self):
        return f"micro-batch {self.micro_batch}, {self.generation} generation"


def micro_batches(workload):
    return [size for size in range(1, workload.rollouts + 1) if workload.rollouts % size == 0]


def usual_micro_batch(workload):
    room = TRL_PASS_TOKENS[workload.device] // (workload.prompt_tokens[1] + workload.new_tokens)
    return max(size for size in micro_batches(workload) if size <= max(1, room))


def rlrun_steps(workload):
    prompts, _ = call(_conversations, workload)
    return launched_steps(workload, prompts, partial(run_module, workload, "orchestrator"))


def launched_steps(workload, prompts, rlrun):
    """`rlrun` runs a command, and returns its peak memory."""
    with tempfile.TemporaryDirectory() as name:
        config, run = write_project(workload, prompts, Path(name)), Path(name, "run")
        peak = rlrun("launch", config, "--run-dir", run)
        metrics = list(read_lines(run / "metrics.jsonl"))
        assert not any(line["no_signal_rate"] or line["skipped_updates"] for line in metrics)
        rollouts = [[] for _ in metrics]
        for file in run.glob("rollouts/train/*/*.jsonl"):
            for line in read_lines(file):
                (segment,) = line["segments"]
                pair = segment["prompt_token_ids"], segment["response_token_ids"]
                rollouts[line["step"] - 1].append(pair)
        planned = json.loads((run / "plan.json").read_text())["peak_memory_bytes"]
    return Steps([line["step_seconds"] for line in metrics], rollouts, peak, planned)


def write_project(workload, prompts, folder):
    """Returns the config with which `rlrun launch` does the work."""
    write_lines(folder / "train.jsonl", ({"messages": each} for each in prompts))
    write_lines(folder / "eval.jsonl", [{"messages": [{"role": "user", "content": "hello"}]}])
    (folder / "config.toml").write_text(tomli_w.dumps(_rlrun_config(workload)))
    return folder / "config.toml"


def trl_steps(workload, settings):
    (seconds, rollouts), peak = call(train_with_trl, replace(workload, long_spin=True), settings)
    return Steps(seconds, rollouts, peak)


def _conversations(workload):
    from transformers import AutoTokenizer

    return work.conversations(workload, AutoTokenizer.from_pretrained(workload.model))


def _rlrun_config(workload):
    on_gpu = workload.device == "cuda"
    grader = {"kind": "python", "function": f"{work.__file__}:score"}
    files = {"train": "train.jsonl", "eval": "eval.jsonl"}
    budget = {"max_pixels": workload.max_pixels} if workload.max_pixels else {}
    return {
        "model": {"base": workload.model, "dtype": workload.dtype, **budget},
        "compute": {"gpu_count": int(on_gpu)},
        "environment": {"kind": "dataset", **files, "graders": [grader]},
        "rollout": {
            "prompts_per_step": workload.prompts,
            "group_size": workload.group_size,
            "max_new_tokens": workload.new_tokens,
            **({"concurrency": workload.rollouts} if on_gpu else {}),
        },
        "training": {
            "steps": workload.steps,
            "learning_rate": work.LEARNING_RATE,
            "schedule": "constant",
            "adam_beta1": work.ADAM_BETAS[0],
            "adam_beta2": work.ADAM_BETAS[1],
            "max_grad_norm": work.MAX_GRAD_NORM,
        },
        "evaluation": {"max_new_tokens": 1},
    }


def train_with_trl(workload, settings, model=None):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    model = model or AutoModelForCausalLM.from_pretrained(workload.model, dtype=workload.dtype)
    rows = [
        {"prompt": messages, "ids": work.token_ids(tokenizer, messages)}
        for messages in work.conversations(workload, tokenizer)
    ]
    return train_on_rows(workload, settings, model, tokenizer, rows * workload.steps)


def train_on_rows(workload, settings, model, processor, rows):
    """TRL's seconds and rollouts in each step. A row has its prompt's tokens as `ids`."""
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOTrainer

    from orchestrator.models.device import limit_threads

    limit_threads()
    seconds, rollouts = [], []

    def reward(ids, completion_ids, **_):
        rollouts.append(list(zip(ids, completion_ids, strict=True)))
        return [work.score(each) for each in completion_ids]

    class Timer(TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.started = time.perf_counter()

        def on_step_end(self, arguments, state, control, **_):
            if workload.device == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - self.started)
            control.should_training_stop |= workload.has_enough(seconds[1:])

    with tempfile.TemporaryDirectory() as folder:
        GRPOTrainer(
            model,
            reward,
            _trl_config(workload, settings, folder),
            Dataset.from_list(rows),
            processing_class=processor,
            callbacks=[Timer()],
        ).train()
    return seconds, rollouts


def _trl_config(workload, settings, folder):
    from trl import GRPOConfig

    pages = math.ceil((workload.prompt_tokens[1] + workload.new_tokens) / PAGE_TOKENS) + 1
    generation = {
        "dynamic": {},
        "static": {"cache_implementation": "static"},
        "continuous": {
            "use_transformers_continuous_batching": True,
            # Left to itself, the cache takes half of the free memory.
            "transformers_continuous_batching_config": {
                "page_size": PAGE_TOKENS,
                "num_blocks": 2 * pages * workload.rollouts,
                "max_batch_tokens": 512 if workload.device == "cpu" else 8192,
            },
        },
    }
    return GRPOConfig(
        output_dir=folder,
        use_cpu=workload.device == "cpu",
        max_steps=workload.steps,
        shuffle_dataset=False,
        num_generations=workload.group_size,
        max_completion_length=workload.new_tokens,
        # One update for each batch, for which TRL computes no old logprobs.
        per_device_train_batch_size=settings.micro_batch,
        gradient_accumulation_steps=workload.rollouts // settings.micro_batch,
        **generation[settings.generation],
        # rlrun's mathematics.
        loss_type="grpo",
        beta=0.0,
        **({"router_aux_loss_coef": 0.0} if hasattr(GRPOConfig, "router_aux_loss_coef") else {}),
        temperature=1.0,
        top_k=0,
        learning_rate=work.LEARNING_RATE,
        lr_scheduler_type="constant",
        adam_beta1=work.ADAM_BETAS[0],
        adam_beta2=work.ADAM_BETAS[1],
        max_grad_norm=work.MAX_GRAD_NORM,
        bf16=False,
        # All that would cost it time.
        gradient_checkpointing=False,  # the name that older transformers know too
        generation_kwargs={"use_cache": True},
        optim="adamw_torch_fused",
        logging_strategy="no",
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
