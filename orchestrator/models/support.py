"""Tells from a model's `config.json` whether it is a causal language model that `transformers`
loads, without importing that."""

import re
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from orchestrator.models.families import VISION_FAMILIES

ENCODER = "an encoder, which reads its text in both directions"
KINDS_BY_CLASS = {
    r"Diffusion|^LLaDA|^Dream": "a diffusion model",
    r"Classification$|Reward(Model)?$": "a classifier or a reward model",
    r"For(MaskedLM|QuestionAnswering|MultipleChoice|NextSentencePrediction)$": ENCODER,
}
ENCODER_TYPES = frozenset(
    {"albert", "bert", "big_bird", "camembert", "deberta", "deberta-v2", "distilbert", "electra",
     "ernie", "megatron-bert", "modernbert", "mpnet", "rembert", "roberta", "roformer",
     "xlm-roberta", "xlm-roberta-xl"}
)  # fmt: skip
AUTO_TABLES = re.compile(
    r"^MODEL_FOR_(?:CAUSAL_LM|IMAGE_TEXT_TO_TEXT|MULTIMODAL_LM)_MAPPING_NAMES = .*?^\)", re.M | re.S
)
CLASSIFIER = "ForSequenceClassification"
NEEDED = "rlrun needs a causal language model"


def is_classifier(config: Mapping[str, Any]) -> bool:
    return any(each.endswith(CLASSIFIER) for each in _classes(config))


def sees_images(config: Mapping[str, Any]) -> bool | None:
    """Whether rlrun can give the model images, or None if its config is not at hand."""
    return why_no_images(config) is None if config else None


def why_no_images(config: Mapping[str, Any]) -> str | None:
    """The end of a sentence about the model, or None if nothing in its config rules images out."""
    if config and not isinstance(config.get("vision_config"), Mapping):
        return "cannot read images, since it has no vision tower"
    if config and str(config.get("model_type")) not in VISION_FAMILIES:
        known = ", ".join(sorted(VISION_FAMILIES))
        return f"cannot read images in rlrun, which knows only the vision towers of {known}"
    return None


def why_not_classifier(config: Mapping[str, Any]) -> str | None:
    """The end of a sentence about a model that is to score texts, or None if it may be able to."""
    if is_classifier(config) or not (classes := _classes(config)):
        return None
    return (
        f"is a {classes[0]:.80}, and not a sequence classifier, so its scores would be random; "
        "name a reward model, or train one in a `reward_model` stage"
    )


def why_unsupported(config: Mapping[str, Any], has_value_head: bool = False) -> str | None:
    """The end of a sentence about the model, or None if nothing in its config rules it out. A model
    that is to have a value head may also be a causal classifier with one label."""
    classes, family = _classes(config), str(config.get("model_type") or "")
    name = str(next(iter(classes), config.get("_class_name") or family))[:80]
    if has_value_head and is_classifier(config):
        labels = config.get("id2label")
        count = len(labels) if isinstance(labels, Mapping) else config.get("num_labels", 2)
        if count != 1:
            return f"is a classifier with {count} labels ({name}), and a value head has one"
        classes = []
    if kind := _other_kind(config, classes, family):
        return f"is {kind} ({name}), and {NEEDED}"
    known = language_models()
    if not (known and family) or not known.isdisjoint((family, *classes)):
        return None
    if config.get("auto_map"):
        return (
            f"needs code from its own repository ({name}), which rlrun never runs; look for a "
            "release that transformers supports itself, or upgrade transformers"
        )
    return (
        f"is of type `{family:.80}` ({name}), for which the installed transformers has no causal "
        "language model; if it is a new one, upgrade transformers"
    )


def _classes(config: Mapping[str, Any]) -> list[str]:
    listed = config.get("architectures")
    return [str(each) for each in listed] if isinstance(listed, list) else []


def _other_kind(config: Mapping[str, Any], classes: list[str], family: str) -> str | None:
    if "_diffusers_version" in config:
        return "a diffusion model"
    if config.get("is_encoder_decoder"):
        return "an encoder-decoder"
    for pattern, kind in KINDS_BY_CLASS.items():
        if classes and all(re.search(pattern, each) for each in classes):
            return kind
    is_bidirectional = config.get("use_bidirectional_attention") in (True, "all")
    is_encoder = family in ENCODER_TYPES and not config.get("is_decoder")
    return ENCODER if is_encoder or is_bidirectional or config.get("is_causal") is False else None


@cache
def language_models() -> frozenset[str]:
    """The types and classes of the installed `transformers` that generate text, or none if it is
    absent. They are read from its source, since importing it would take seconds."""
    if not ((spec := find_spec("transformers")) and spec.origin):
        return frozenset()
    try:
        source = (Path(spec.origin).parent / "models/auto/modeling_auto.py").read_text("utf-8")
    except OSError:
        return frozenset()
    tables = AUTO_TABLES.findall(source)
    names = frozenset(re.findall(r'"([^"]+)"', "".join(tables)))
    return names if names >= {"llama", "qwen3_vl"} else frozenset()  # its layout may have changed
