"""Tiny sequence classifiers, and their scores by the grader and by transformers alone."""

import asyncio

import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from orchestrator.records import Attempt, Task, settle_failures
from tests import tiny
from tests.graders.building import running

ENCODER = {"intermediate_size": 64}
ARCHITECTURES = tiny.ARCHITECTURES | {
    "bert": ("bert", ENCODER),
    "roberta": ("roberta", ENCODER),
    "convbert": ("convbert", ENCODER | {"embedding_size": 32}),
}


def save(folder, architecture="llama", template=tiny.TEMPLATE, labels=("reward",), **changes):
    model_type, settings = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    settings = tiny.SHAPE | settings | {"id2label": dict(enumerate(labels))} | changes
    config = AutoConfig.for_model(model_type, **settings)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer = tiny.tokenizer(template)
    if architecture == "bert":
        marks = [("<s>", tiny.BOS), ("</s>", tiny.EOS)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", marks
        )
        tokenizer.init_kwargs["model_input_names"] = ["input_ids", "token_type_ids"]
        tokenizer.model_input_names = ["input_ids", "token_type_ids"]
    tokenizer.save_pretrained(folder)
    return folder


@torch.no_grad()
def plain_logits(folder, inputs, model=None):
    """The definition: one input at a time. Each is messages, a text, or a pair of texts."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = (model or AutoModelForSequenceClassification.from_pretrained(folder)).eval()

    def encode(each):
        if isinstance(each, list):
            return tokenizer.apply_chat_template(each, return_tensors="pt")
        texts = [each] if isinstance(each, str) else each
        return tokenizer(*([text] for text in texts), return_tensors="pt")

    return torch.cat([model(**encode(each)).logits for each in inputs])


def chat(prompt, reply):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


PROMPT = "1 + 2"
REPLIES = [" 3", " a much longer reply than that", "", " abc 12", " x"]
CHATS = [chat(PROMPT, reply) for reply in REPLIES]


def grade(model, conversations=CHATS, is_chat=False, **keys):
    async def run():
        async with running({"kind": "reward_model", "model": str(model)} | keys) as graders:
            attempts = [
                Attempt(each[-1]["content"], each, prompt_length=1, is_conversational=is_chat)
                for each in conversations
            ]
            return await graders.grade_groups([[(Task("t", {}), each) for each in attempts]])

    return settle_failures(asyncio.run(run()))


def scores(*arguments, **keys):
    grades = grade(*arguments, **keys)
    assert {each.status for each in grades} == {"ok"}, grades
    return [each.reward for each in grades]
