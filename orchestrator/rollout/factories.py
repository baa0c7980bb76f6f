"""Builds the chat template or the remote client that a config describes."""

import sys
from typing import TYPE_CHECKING

from orchestrator.config.model import ModelConfig
from orchestrator.config.run import Config
from orchestrator.inference.openai import OpenAIClient
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.openai_model import OpenAIChatModel

if TYPE_CHECKING:
    from orchestrator.models.source import ModelSource


DEFAULT_SERVED_CONTEXT = 32_768
"""For a served model that states none, whose replies might otherwise never end."""


def load_chat(source: "ModelSource", config: ModelConfig) -> Renderer:
    tokenizer = source.tokenizer()
    tokenizer.chat_template = config.chat_template or tokenizer.chat_template
    return Renderer(tokenizer, config.chat_template_kwargs, source.declared_eos_ids())


def context_length(source: "ModelSource") -> int:
    return getattr(source.text_config(), "max_position_embeddings", None) or sys.maxsize


def served_context_length(source: "ModelSource") -> int:
    context = context_length(source)
    return context if context < sys.maxsize else DEFAULT_SERVED_CONTEXT


def vocabulary_size(source: "ModelSource") -> int:
    return getattr(source.text_config(), "vocab_size", None) or sys.maxsize


def remote_chat_model(config: Config) -> OpenAIChatModel:
    topology, rollout = config.topology, config.rollout
    assert topology.url
    client = OpenAIClient(
        topology.url, topology.api_key_env, rollout.concurrency, rollout.timeout_s
    )
    return OpenAIChatModel(client, config.model.base, config.model.chat_template_kwargs)
