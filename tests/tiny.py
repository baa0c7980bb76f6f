"""Tiny models and tokenizers, built on the spot."""

import asyncio
import string

import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from orchestrator.config.run import Config
from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.inference.engine import SamplingParams
from orchestrator.records import Grade, ModelInput, Rollout, Segment, Turn

SPECIAL = ["<s>", "</s>", "<user>", "<assistant>", "<system>", "<unk>"]
BOS, EOS = 0, 1
# "ab" is a token beside "a" and "b", so decoding and encoding again can change ids.
VOCABULARY = [*SPECIAL, *"abcdefghijklmnopqrstuvwxyz0123456789 \n+=<>/", "ab"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SHAPE = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    # Large weights make attention matter, so that a wrong mask or position shows.
    "initializer_range": 0.2,
}
LLAMA_LIKE = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
ARCHITECTURES = {
    "llama": ("llama", LLAMA_LIKE | {"attention_dropout": 0.3}),
    "qwen2": ("qwen2", LLAMA_LIKE),
    "qwen2-window": ("qwen2", LLAMA_LIKE | WINDOWED | {"use_sliding_window": True}),
    "qwen3": ("qwen3", LLAMA_LIKE),
    "qwen3_moe": ("qwen3_moe", LLAMA_LIKE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "gemma": ("gemma", LLAMA_LIKE),
    "gemma2": ("gemma2", LLAMA_LIKE | WINDOWED | {"final_logit_softcapping": 2.0}),
    "gemma2-wide-window": ("gemma2", LLAMA_LIKE),
    "gemma3": ("gemma3_text", LLAMA_LIKE | WINDOWED),
    "gemma3-wide-window": ("gemma3_text", LLAMA_LIKE | WINDOWED | {"sliding_window": 28}),
    "gpt2": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 64}),
    "granite": ("granite", LLAMA_LIKE | {"logits_scaling": 2.0}),
    "mistral": ("mistral", LLAMA_LIKE | {"sliding_window": 6}),
    "mixtral": ("mixtral", LLAMA_LIKE | {"num_local_experts": 4}),
    "olmo2": ("olmo2", LLAMA_LIKE),
    "phi": ("phi", LLAMA_LIKE),
    "phi3": ("phi3", LLAMA_LIKE),
    "smollm3": ("smollm3", LLAMA_LIKE),
    # No fast path suits these.
    "llama-dynamic-rope": ("llama", LLAMA_LIKE | DYNAMIC_ROPE),
    "bloom": ("bloom", {}),
    "opt": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
    "mamba": ("mamba", {"state_size": 4}),
    "lfm2": ("lfm2", LLAMA_LIKE | {"layer_types": ["conv", "full_attention"]}),
    "minimax": ("minimax", LLAMA_LIKE | {"num_local_experts": 4}),
    "rwkv": ("rwkv", {}),
}  # fmt: skip


def tokenizer(template=TEMPLATE):
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    core = Tokenizer(models.BPE(vocabulary, [("a", "b")], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=SPECIAL[2:],
        chat_template=template,
    )


def model(architecture="llama", **changes):
    model_type, settings = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **(SHAPE | settings | changes))
    return AutoModelForCausalLM.from_config(config).eval()


def save(folder, architecture="llama", template=TEMPLATE, **changes):
    model(architecture, **changes).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder


def detokenize(ids):
    return "".join(VOCABULARY[i] for i in ids)


def config(**sections):
    return Config(**{"model": {"base": "tiny"}, "environment": {"kind": "arithmetic"}} | sections)


def sample_together(engine, requests):
    async def gather():
        return await asyncio.gather(
            *(engine.sample(ModelInput.from_tokens(ids), *rest) for ids, *rest in requests)
        )

    return asyncio.run(gather())


def rollout(prompt, response, logprobs=None, reward=0.0, finish_reason="stop"):
    logprobs = logprobs or [0.0] * len(response)
    return Rollout(
        task_id="task",
        environment="test",
        sample=0,
        seed=0,
        messages=[],
        segments=[Segment(list(prompt), response, [1] * len(response), logprobs)],
        turns=[Turn("", len(response), finish_reason, 0)],
        grade=Grade.error("broken") if reward is None else Grade(reward),
        stop_reason="done",
        weights_version=0,
    )


def episode(*turns, final=0.0, salt=0):
    """A turn is its reward, and has two tokens, or is a list with the reward of each token. Turns
    are parted by an observation, and the third starts a new segment."""
    result = rollout([0, 5], [])
    result.turns = []
    for number, reward in enumerate(turns):
        by_token = reward if isinstance(reward, list) else None
        ids = [7 + (salt + 3 * number + n) % 30 for n in range(len(by_token or "ab"))]
        if number == 2:
            result.segments.append(Segment([0, 6]))
        segment, seen = result.segments[-1], [40] * (number not in (0, 2))
        segment.response_token_ids += seen + ids
        segment.loss_mask += [0] * len(seen) + [1] * len(ids)
        segment.logprobs = [0.0] * len(segment.loss_mask)
        total = sum(by_token or [reward])
        result.turns.append(Turn("", len(ids), "stop", 0, total, token_rewards=by_token))
    result.grade = Grade(final).plus("turns", sum(turn.reward for turn in result.turns))
    return result


PROMPTS = [[0, 2, 9, 10, 11, 12, 13, 14, 15, 3], [0, 2, 9, 10, 20, 3], [0], [0, 2, 30, 31, 32, 3]]


def sampled_rollouts(policy, temperature=1.0, group_size=4):
    """Groups of replies of uneven lengths, with uneven rewards."""
    requests = [
        (prompt, SamplingParams(3 + 4 * i, temperature, stop_token_ids={EOS}, seed=100 * g + i))
        for g, prompt in enumerate(PROMPTS)
        for i in range(group_size)
    ]
    samples = sample_together(BuiltinEngine(policy, detokenize), requests)
    return [
        rollout(prompt, sample.token_ids, sample.logprobs, reward=index * 7 % 5 / 4)
        for index, ((prompt, _), sample) in enumerate(zip(requests, samples, strict=True))
    ]


def plain_logprobs(policy, prompt, response, temperature=1.0):
    """The definition: one sequence alone, with no cache, mask or padding."""
    ids = torch.tensor([[*prompt, *response]])
    logits = policy(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 : -1].float()
    return (logits / temperature).log_softmax(-1)[range(len(response)), response]


def assert_logprobs_reproduce(model_folder, rollouts, temperature=1.0):
    """For saved rollouts that were sampled from the weights in that folder."""
    policy = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32).eval()
    segments = [segment for rollout in rollouts for segment in rollout["segments"]]
    assert segments
    for segment in segments:
        prompt, response = segment["prompt_token_ids"], segment["response_token_ids"]
        with torch.no_grad():
            fresh = plain_logprobs(policy, prompt, response, temperature)
        sampled = torch.tensor(segment["loss_mask"]).bool()
        assert (fresh - torch.tensor(segment["logprobs"]))[sampled].abs().max() < 1e-3
    for rollout in rollouts:
        trained = sum(sum(segment["loss_mask"]) for segment in rollout["segments"])
        assert trained == sum(turn["token_count"] for turn in rollout["turns"])


def agent_tokenizer(template=TEMPLATE, words=()):
    """It knows every printable character, and each of `words` as one token."""
    result = tokenizer(template)
    result.add_tokens([*(c for c in string.printable if c not in VOCABULARY), *words])
    return result


def save_agent(folder, template=TEMPLATE, words=()):
    """A model that often samples the `words`, such as whole tool calls, and ends its replies."""
    own = agent_tokenizer(template, words)
    policy = model("phi", vocab_size=len(own), max_position_embeddings=4096)
    with torch.no_grad():
        policy.lm_head.bias[[EOS, *own.convert_tokens_to_ids(list(words))]] = 4.0
    policy.save_pretrained(folder)
    own.save_pretrained(folder)
    return folder
