"""The parts of a policy, for a run and for `rlrun serve` alike."""

import sys
from typing import TYPE_CHECKING

from orchestrator.config.model import ModelConfig
from orchestrator.config.run import Config
from orchestrator.rollout.chat import Chat
from orchestrator.rollout.openai_client import OpenAIClient
from orchestrator.rollout.openai_policy import OpenAIPolicy

if TYPE_CHECKING:
    from orchestrator.models.source import ModelSource

UNSTATED_CONTEXT = 32_768
"""For a served model that states none, whose replies might otherwise never end."""


def load_chat(source: "ModelSource", config: ModelConfig) -> Chat:
    tokenizer = source.tokenizer()
    tokenizer.chat_template = config.chat_template or tokenizer.chat_template
    return Chat(tokenizer, config.chat_template_kwargs, source.declared_eos_ids())


def context_length(source: "ModelSource") -> int:
    return getattr(source.text_config(), "max_position_embeddings", None) or sys.maxsize


def served_context(source: "ModelSource") -> int:
    context = context_length(source)
    return context if context < sys.maxsize else UNSTATED_CONTEXT


def vocabulary_size(source: "ModelSource") -> int:
    return getattr(source.text_config(), "vocab_size", None) or sys.maxsize


def remote_policy(config: Config) -> OpenAIPolicy:
    topology, rollout = config.topology, config.rollout
    assert topology.url
    client = OpenAIClient(
        topology.url, topology.api_key_env, rollout.concurrency, rollout.timeout_s
    )
    return OpenAIPolicy(client, config.model.base, config.model.chat_template_kwargs)
