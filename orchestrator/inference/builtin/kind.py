"""`engine = "builtin"`: rlrun's own engine, either in the driver or as `rlrun serve` processes."""

import json

from orchestrator.config.settings import Settings
from orchestrator.inference.server import (
    ClientOptions,
    ServerClient,
    ServerCommand,
    ServerKind,
    ServerSettings,
)

KEY_VARIABLE = "RLRUN_REPLICA_KEY"


class BuiltinEngineKind(ServerKind):
    runs_in_driver = True
    accepts_hints = True

    def command(self, settings: Settings, server: ServerSettings) -> ServerCommand:
        from orchestrator.runtime.child_processes import python_module

        values = {
            "model.revision": server.revision,
            "model.dtype": settings.model.dtype,
            "model.quantization": settings.model.quantization,
            "model.added_tokens": settings.model.added_tokens,
            "model.max_pixels": settings.model.max_pixels or _saved_budget(server),
            "rollout.concurrency": settings.concurrency(on_gpu=bool(server.gpu_count)),
            "compute.gpu_count": server.gpu_count,
            "compute.gpu_type": settings.compute.gpu_type if server.gpu_count else None,
        }
        flags = [
            f"--set={key}={json.dumps(value, ensure_ascii=False)}"
            for key, value in values.items()
            if value is not None
        ]
        flags += [f"--host={server.host}", f"--port={server.port}", f"--api-key-env={KEY_VARIABLE}"]
        command = python_module("orchestrator", "serve", server.model, "--allow-updates", *flags)
        return ServerCommand(command, {KEY_VARIABLE: server.key})

    def client(self, url: str, key: str, options: ClientOptions, is_direct: bool) -> ServerClient:
        """`rlrun serve` speaks vLLM's API."""
        from orchestrator.inference.vllm.client import VllmClient

        return VllmClient(
            url,
            key,
            options.connections,
            options.version,
            is_direct=is_direct,
            processor=options.processor,
        )


def _saved_budget(server: ServerSettings) -> int | None:
    """An adapter may have been saved with a pixel budget, which its base model lacks."""
    if not (server.processor and (changed := server.processor.changed_settings)):
        return None
    most = server.processor.settings.cost()
    return changed.get("max_pixels") or (most.pixels if most else None)
