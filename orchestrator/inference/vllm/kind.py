"""`engine = "vllm"`: stock `vllm serve` processes, or a vLLM server that is already running."""

from pathlib import Path

from orchestrator.config.settings import Settings
from orchestrator.inference.server import (
    ClientOptions,
    ServerClient,
    ServerCommand,
    ServerKind,
    ServerSettings,
)
from orchestrator.inference.vllm.client import VllmClient
from orchestrator.inference.vllm.command import find_vllm, vllm_command


class VllmEngineKind(ServerKind):
    matches_trainer = False
    has_paged_cache = True
    has_tensor_parallel = True
    health_route = "/health"

    def find_program(self) -> Path:
        return find_vllm()

    def command(self, settings: Settings, server: ServerSettings) -> ServerCommand:
        return vllm_command(settings, server)

    def client(self, url: str, key: str, options: ClientOptions, is_direct: bool) -> ServerClient:
        return VllmClient(url, key, options.connections, options.version, is_direct=is_direct)

    def can_sleep(self, on_gpus: bool) -> bool:
        return on_gpus

    def can_reload_tied_head(self, on_gpus: bool) -> bool:
        """On a CPU, vLLM keeps a packed copy of a tied head, which a reload does not replace."""
        return on_gpus
