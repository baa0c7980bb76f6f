"""The environment variables that lead an agent's clients to the model that is being trained."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from orchestrator.config.command import CommandSettings

if TYPE_CHECKING:
    from orchestrator.environments.base import ChatEndpointInfo

# The later names are those that LangChain, LlamaIndex and LiteLLM read.
OPENAI_URLS = ("OPENAI_BASE_URL", "OPENAI_API_BASE")
ANTHROPIC_URLS = ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE")
MODEL, SEED, REWARD_FILE = "RLRUN_MODEL", "RLRUN_SEED", "RLRUN_REWARD_FILE"
SEATS = "RLRUN_SEATS"
RESERVED_VARIABLES = frozenset({*OPENAI_URLS, *ANTHROPIC_URLS, MODEL, SEED, REWARD_FILE, SEATS})

STAND_IN_KEY = "rlrun-placeholder"
DEFAULTS = {
    "OPENAI_API_KEY": STAND_IN_KEY,
    "ANTHROPIC_API_KEY": STAND_IN_KEY,
    # The Agents SDK would upload each conversation to OpenAI, whatever the base URL is.
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
DIVERTING = ("OPENAI_PROXY", "ANTHROPIC_PROXY", "OPENAI_API_TYPE", "CLAUDE_CODE_USE_")
"""The starts of the names with which a client would send its calls elsewhere."""
NO_PROXY = ("no_proxy", "NO_PROXY")


def agent_variables(
    config: CommandSettings,
    inherited: Mapping[str, str],
    chat: "ChatEndpointInfo",
    seed: int,
    reward_file: Path,
) -> dict[str, str]:
    """`inherited` is rlrun's own environment, without its secrets."""
    variables = {name: text for name, text in inherited.items() if not name.startswith(DIVERTING)}
    variables |= DEFAULTS
    variables |= {name: os.environ[name] for name in config.pass_env if name in os.environ}
    variables |= config.env
    # NumPy accepts only 32-bit seeds.
    variables |= {SEED: str(seed % 2**32), REWARD_FILE: str(reward_file), "PWD": config.cwd}
    return variables | endpoint_variables(chat) | _without_proxy(chat.url, variables)


def endpoint_variables(chat: "ChatEndpointInfo") -> dict[str, str]:
    urls = dict.fromkeys(OPENAI_URLS, f"{chat.url}/v1") | dict.fromkeys(ANTHROPIC_URLS, chat.url)
    seats = {SEATS: json.dumps(chat.seat_urls)} if chat.seat_urls else {}
    return urls | seats | {MODEL: chat.model}


def _without_proxy(url: str, variables: Mapping[str, str]) -> dict[str, str]:
    """Clients differ in which spelling they read. `*` counts only when it stands alone."""
    listed = [host.strip() for name in NO_PROXY for host in variables.get(name, "").split(",")]
    hosts = dict.fromkeys(filter(None, [*listed, urlsplit(url).hostname, "localhost", "127.0.0.1"]))
    return dict.fromkeys(NO_PROXY, "*" if "*" in hosts else ",".join(hosts))
