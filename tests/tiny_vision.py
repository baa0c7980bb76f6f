"""Tiny vision-language checkpoints, and what plain `transformers` computes with them."""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import PIL.Image
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from orchestrator.images.files import pixels, read_image
from orchestrator.records import ImageSpan, ModelInput

FAMILIES = ["idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"]
SPECIAL = ["<s>", "</s>", "<user>", "<assistant>", "<system>", "<tool>"]
BOS, EOS = 0, 1
TILE_MARKS = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
MARKS = {
    "smol": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILE_MARKS],
    "qwen": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "gemma": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
}  # fmt: skip
IN_TEMPLATE = {
    "smol": "<image>",
    "qwen": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma": "<start_of_image>",
}
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
    # Large weights make attention matter, so that a wrong image, mask or position shows.
    "initializer_range": 0.2,
}
SIGLIP = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}  # fmt: skip
QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 4}
QWEN_LATER = QWEN_TOWER | {"hidden_size": 16, "intermediate_size": 32, "out_hidden_size": 32}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
INTERLEAVED = {"head_dim": 16, "rope_parameters": MROPE | {"mrope_interleaved": True}}
HYBRID = {
    "head_dim": 32,
    "rope_parameters": MROPE | {"mrope_interleaved": True, "partial_rotary_factor": 0.5},
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
WINDOWED = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}  # fmt: skip
# The decoder's settings, the tower's, and the processor's class.
SHAPES = {
    "idefics3": ({"model_type": "llama"}, SIGLIP, "Idefics3Processor"),
    "smolvlm": ({"model_type": "llama"}, SIGLIP, "SmolVLMProcessor"),
    "qwen2_vl": ({"rope_parameters": MROPE}, QWEN_TOWER | {"embed_dim": 16, "hidden_size": 32}, "Qwen2VLProcessor"),
    "qwen2_5_vl": ({"rope_parameters": MROPE}, QWEN_LATER | {"window_size": 16, "fullatt_block_indexes": [1]}, "Qwen2_5_VLProcessor"),
    "qwen3_vl": (INTERLEAVED, QWEN_LATER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}, "Qwen3VLProcessor"),
    "qwen3_5": (HYBRID, QWEN_LATER | {"num_position_embeddings": 16}, "Qwen3VLProcessor"),
    "gemma3": (WINDOWED, SIGLIP | {"vision_use_head": False}, "Gemma3Processor"),
}  # fmt: skip
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MIXTURES = {
    f"{dense}_moe": (SHAPES[dense][0] | EXPERTS | more, *SHAPES[dense][1:])
    for dense, more in (("qwen3_vl", {}), ("qwen3_5", {"shared_expert_intermediate_size": 16}))
}
SHAPES |= MIXTURES
IMAGE_SETTINGS = {
    "smol": {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    "qwen": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2, "min_pixels": 128, "max_pixels": 1024},
    "gemma": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
}  # fmt: skip


def kind(family):
    return "qwen" if "qwen" in family else "gemma" if "gemma" in family else "smol"


def chat_template(family):
    return (
        "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ '\\n' }}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + IN_TEMPLATE[kind(family)] + "{% else %}{{ part.text }}"
        "{% endif %}{% endfor %}{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{{ '\\n' }}{% endif %}"
    )


def tokenizer(family="idefics3", template=None):
    """It has a token for each byte, and others for runs of line breaks."""
    alphabet, marks = sorted(pre_tokenizers.ByteLevel.alphabet()), MARKS[kind(family)]
    merges = [("a", "b"), ("Ċ", "Ċ"), ("ĊĊ", "Ċ")]  # Ċ is the line break's byte
    vocabulary = [*SPECIAL, *marks, *alphabet, *map("".join, merges)]
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(vocabulary)}, merges))
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\n+|[^\n]+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    named = dict(zip(("image_token", "boi_token", "eoi_token"), marks, strict=False))
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=[*SPECIAL[2:], *marks],
        chat_template=template or chat_template(family),
        **(named if family == "gemma3" else {}),
    )


def model(family="idefics3", **changes):
    """`changes` are to the decoder's config."""
    (text, tower, _), first = SHAPES[family], len(SPECIAL)
    own = {
        "smol": {"image_token_id": first, "scale_factor": 2, "pad_token_id": EOS},
        "qwen": {"image_token_id": first, "video_token_id": first + 1, "vision_start_token_id": first + 2, "vision_end_token_id": first + 3},
        "gemma": {"image_token_index": first, "boi_token_index": first + 1, "eoi_token_index": first + 2, "mm_tokens_per_image": 4},
    }[kind(family)]  # fmt: skip
    text = json.loads(json.dumps(TEXT | text | {"vocab_size": len(tokenizer(family))} | changes))
    config = AutoConfig.for_model(family, text_config=text, vision_config=dict(tower), **own)
    torch.manual_seed(0)
    result = AutoModelForImageTextToText.from_config(config).eval()
    with torch.no_grad():  # some families start their tower small, and Gemma its connector at zero
        for weight in result.parameters():
            if weight.dim() > 1:
                weight.normal_(std=0.2)
    return result


def save(folder, family="idefics3", template=None, **changes):
    """The processor's files are laid out as in the published checkpoints."""
    folder, name = Path(folder), SHAPES[family][2]
    model(family, **changes).save_pretrained(folder)
    tokenizer(family, template).save_pretrained(folder)
    image = {"image_processor_type": name.replace("Processor", "ImageProcessor")}
    image |= IMAGE_SETTINGS[kind(family)] | {"processor_class": name}
    (folder / "preprocessor_config.json").write_text(json.dumps(image))
    if key := {"smol": "image_seq_len", "gemma": "image_seq_length"}.get(kind(family)):
        (folder / "processor_config.json").write_text(json.dumps({key: 4, "processor_class": name}))
    return folder


def picture(seed, width=40, height=24):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return PIL.Image.fromarray(blocks).resize((width, height), PIL.Image.Resampling.NEAREST)


def image(seed, width=40, height=24):
    return read_image(picture(seed, width, height))


def plain_model(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def plain_processor(folder):
    """What `AutoProcessor` loads, less the part for video, which needs torchvision."""
    files = Path(folder).glob("*processor_config.json")
    (name,) = {json.loads(file.read_text()).get("processor_class") for file in files} - {None}
    family = getattr(transformers, name)
    if "video_processor" not in family.get_attributes():
        return transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    with (
        patch.object(family, "get_attributes", lambda *_: ["image_processor", "tokenizer"]),
        patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
        patch.object(family, "__init__", _without_video(family.__init__)),
    ):
        return transformers.AutoProcessor.from_pretrained(folder, backend="pil")


def _without_video(initialize):
    def wrapped(self, image_processor, tokenizer, chat_template=None, image_seq_len=None):
        more = {"image_seq_len": image_seq_len} if image_seq_len else {}
        initialize(self, image_processor, tokenizer, None, chat_template=chat_template, **more)

    return wrapped


def model_input(folder, *pieces):
    """Texts and images in a row, as the plain processor encodes them."""
    processor = plain_processor(folder)
    placeholder, (mark,) = len(SPECIAL), [m for k, m in IN_TEMPLATE.items() if MARKS[k][0] in processor.tokenizer.get_vocab()]  # fmt: skip

    def encode(part):
        text = "".join(each if isinstance(each, str) else mark for each in part)
        pictures = [pixels(each) for each in part if not isinstance(each, str)]
        return processor(text=[text], images=pictures or None, add_special_tokens=False)["input_ids"][0]  # fmt: skip

    ids, spans = encode(pieces), []
    places = [index for index, token in enumerate(ids) if token == placeholder]
    for each in pieces:
        if not isinstance(each, str):
            count = encode([each]).count(placeholder)
            spans.append(ImageSpan(each, places[0], places[count - 1] + 1))
            places = places[count:]
    return ModelInput.from_tokens(ids, spans)


def plain_logprobs(policy, processor, token_ids, images, temperature=1.0):
    """The definition: the logprob of each token but the first, from one sequence alone, with the
    pictures given through the model's own processor."""
    ids, inputs = torch.tensor([list(token_ids)]), {}
    if images:
        pictures = [each if isinstance(each, PIL.Image.Image) else pixels(each) for each in images]
        text = processor.image_token * len(images)
        inputs = dict(processor(text=[text], images=[pictures], return_tensors="pt"))
        del inputs["input_ids"], inputs["attention_mask"]
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = (ids == policy.config.image_token_id).long()
    logits = policy(input_ids=ids, use_cache=False, **inputs).logits[0, :-1].float()
    return (logits / temperature).log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
