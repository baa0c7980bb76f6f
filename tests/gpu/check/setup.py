"""The device, the sizes, and the random models and data that the checks share."""

import asyncio
import gc
import logging
import random
import shutil
import time
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from orchestrator.algorithms.losses import PolicyLoss
from orchestrator.config.algorithm import AlgorithmConfig
from orchestrator.config.compute import ComputeConfig
from orchestrator.config.model import ModelConfig
from orchestrator.config.training import TrainingConfig
from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.models import self_check
from orchestrator.models.device import choose_device, set_up_libraries
from orchestrator.models.profiling import profiled
from orchestrator.models.source import ModelSource
from orchestrator.records import Segment
from orchestrator.training.datum import Datum
from orchestrator.training.spec import TrainerSpec
from orchestrator.training.trainer import local_trainers
from tests import tiny
from tests.gpu.shapes import model_config

STEPPED_ASIDE = "turned off"
"""The words with which rlrun warns that it has given up a fast path."""
LORA = {"rank": 16}

# All but the first have few layers, since they are checked for their values and not their speed.
FEW_LAYERS = {"num_hidden_layers": 2}
MODELS = {
    "qwen3": {},
    "qwen3-shallow": FEW_LAYERS | {"vocab_size": 8192},
    # It has Qwen2.5-0.5B's heads, of which seven share their keys, and biases.
    "qwen2": FEW_LAYERS | {"model_type": "qwen2", "num_attention_heads": 14, "num_key_value_heads": 2, "head_dim": 64},
    "gemma2": FEW_LAYERS | {"model_type": "gemma2", "final_logit_softcapping": 2.0},
    "gemma3": FEW_LAYERS | {"model_type": "gemma3_text", "sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"], "rope_parameters": None},
    "qwen3-moe": FEW_LAYERS | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 256},
    "lfm2": FEW_LAYERS | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
}  # fmt: skip
"""What each model changes in Qwen3-0.6B's config. The mixture uses all of its experts, because
rounding could otherwise send a token to different ones on the two paths."""
TINY = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 16, "initializer_range": 0.1}  # fmt: skip


@dataclass(frozen=True)
class Sizes:
    matrix: int
    prompt_tokens: tuple[int, ...]
    """The prompts and replies on which paths are compared. They end on and off the edges of the
    kernels' tiles and the cache's pages."""
    reply_tokens: tuple[int, ...]
    step: tuple[int, int, int]
    """Prompts, replies to each, and tokens in a reply."""
    long_sequence: int
    decoding_rows: tuple[int, ...]
    decoding_tokens: int


REAL = Sizes(8192, (1, 37, 256, 700), (1, 19, 64, 270), (32, 8, 512), 16_384, (8, 256), 256)
REHEARSAL = Sizes(64, (1, 7, 16, 70), (1, 3, 8, 20), (2, 2, 8), 128, (2, 4), 8)


class Setup:
    """Prepares the process as a run would. At the end of its block, the check fails if a fast path
    has stepped aside, since the comparison was then of the plain path with itself."""

    def __init__(self, context):
        set_up_libraries()
        self.context = context
        self.is_gpu = not context.rehearsal
        self.sizes = REAL if self.is_gpu else REHEARSAL
        self.device = choose_device(ComputeConfig(gpu_count=int(self.is_gpu)))
        self._random = random.Random(0)
        self._log = BufferingHandler(capacity=10**6)
        self._handlers = (self._log, logging.StreamHandler())

    def __enter__(self):
        for handler in self._handlers:
            logging.getLogger("orchestrator").addHandler(handler)
        return self

    def __exit__(self, *_):
        for handler in self._handlers:
            logging.getLogger("orchestrator").removeHandler(handler)
        if self_check.outcomes:
            outcomes = {name: why or "passed" for name, why in self_check.outcomes.items()}
            self.context.record("self_checks", outcomes)
        self.require_fast_paths(record.getMessage() for record in self._log.buffer)

    def require_fast_paths(self, log_lines):
        for line in dict.fromkeys(log_lines):
            self.context.require(STEPPED_ASIDE not in line, line.strip())

    def require_self_checks(self, *names):
        """A fast path that was never tried would leave no warning."""
        for name in names if self.is_gpu else ():
            self.context.require(name in self_check.outcomes, f"{name} was never tried")

    def saved_model(self, name):
        """The folder of a random model in bfloat16. The first check that needs it builds it."""
        folder = Path(self.context.workspace, "models", name)
        if not folder.exists():
            changes = MODELS[name] | ({} if self.is_gpu else TINY)
            special = {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": tiny.EOS}
            config = model_config("qwen3-0.6b", **changes, **special)
            torch.manual_seed(0)
            with self.device:
                model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            _vary_norms_and_biases(model)
            draft = self.context.folder / name
            model.save_pretrained(draft)
            _tokenizer(config.vocab_size).save_pretrained(draft)
            folder.parent.mkdir(exist_ok=True)
            draft.rename(folder)
        return str(folder)

    def spec(self, name, model=(), training=()):
        """`model` and `training` are keys of those tables."""
        folder = self.saved_model(name)
        return TrainerSpec(
            ModelConfig(**{"base": folder, "dtype": "bfloat16", **dict(model)}),
            TrainingConfig(**{"schedule": "constant", **dict(training)}),
            ModelSource(folder),
        )

    def model(self, spec):
        return _with_nonzero_adapter(spec.load(self.device))

    def trainer(self, spec):
        trainer = local_trainers({"policy": spec}, self.device)["policy"]
        _with_nonzero_adapter(trainer.local_model)
        return trainer

    def engine(self, model, rows=16):
        return BuiltinEngine(model, detokenize=lambda _: "", max_batch=rows)

    def tokens(self, count):
        """Ids that every model here has."""
        return self._random.choices(range(len(tiny.SPECIAL), TINY["vocab_size"]), k=count)

    def groups(self, prompt_tokens, reply_tokens):
        """A datum for each of these replies to each of these prompts."""
        return [
            Datum.from_segments(
                [Segment(prompt, self.tokens(count), [1] * count, [0.0] * count)],
                {"advantages": self._random.choice((-1, 1)) * self._random.uniform(0.5, 1.5)},
            )
            for prompt in map(self.tokens, prompt_tokens)
            for count in reply_tokens
        ]

    def seconds(self, work):
        self._wait()
        started = time.perf_counter()
        work()
        self._wait()
        return time.perf_counter() - started

    def free(self):
        """Returns the memory of what has been dropped, and starts a new peak."""
        gc.collect()
        if self.is_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def profile(self, name, work):
        """If profiles are wanted, writes a trace of the work, and adds to one file of tables."""
        if self.context.profiles:
            draft, folder = self.context.folder / name, Path(self.context.profiles)
            with profiled(1, draft, self.device):
                self.seconds(work)
            shutil.move(draft / "trace.json.gz", folder / f"{name}.json.gz")
            with (folder / "operators.txt").open("a") as tables:
                tables.write(f"{name}\n{(draft / 'operators.txt').read_text()}\n")

    def _wait(self):
        if self.is_gpu:
            torch.cuda.synchronize()


def update(trainer, data, temperature=1.0):
    """One update with GRPO's loss."""
    loss = PolicyLoss(AlgorithmConfig(), max(datum.token_count for datum in data))
    return asyncio.run(trainer.update(data, loss, step=1, temperature=temperature))


@torch.no_grad()
def _vary_norms_and_biases(model):
    """They start as ones and zeros, which would hide a path that leaves them out."""
    for weight in model.parameters():
        if weight.ndim == 1:
            weight += 0.2 * torch.randn_like(weight)


@torch.no_grad()
def _with_nonzero_adapter(model):
    """A new adapter adds nothing, and half of it has no gradient. Every copy gets the same one."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.copy_(0.02 * torch.randn(weight.shape, generator=generator))
    return model


def _tokenizer(size):
    """It encodes single characters, and can decode whatever the model samples."""
    words = [*tiny.VOCABULARY, *(f" w{index}" for index in range(len(tiny.VOCABULARY), size))]
    vocabulary = {word: index for index, word in enumerate(words)}
    core = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=tiny.SPECIAL[2:],
        chat_template=tiny.TEMPLATE,
    )
