"""`engine = "openai"`: any OpenAI-compatible endpoint, which can be evaluated but not trained."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from orchestrator.config.checks import CheckContext
from orchestrator.config.issues import Issue
from orchestrator.config.kind import EngineKind
from orchestrator.config.settings import Settings
from orchestrator.openai_api.extra_body import extra_body_issues

if TYPE_CHECKING:
    from orchestrator.openai_api.client import OpenAIClient

OWN_FIELDS = {
    "model": "model.base",
    "chat_template_kwargs": "model.chat_template_kwargs",
    "temperature": "evaluation.temperature",
    "top_p": "evaluation.top_p",
    "stop": "evaluation.stop",
    "max_tokens": "evaluation.max_new_tokens",
    "max_completion_tokens": "evaluation.max_new_tokens",
    "seed": "`seed`",
}


class OpenAIEngineKind(EngineKind):
    is_remote = True
    health_route = "/models"

    def check(self, context: CheckContext) -> Iterator[Issue]:
        settings, model = context.settings, context.settings.model
        if not settings.topology.url:
            message = 'is required by engine = "openai"; set it, as in "http://localhost:8000/v1"'
            yield context.error("topology.url", message, "topology.engine")
        if context.trains:
            yield context.error(
                "topology.engine",
                "an `openai` endpoint can be evaluated but not trained; choose another engine, "
                "or remove [training] and [algorithm] and use `rlrun eval`",
            )
        extra_body = settings.topology.extra_body
        yield from extra_body_issues(context, "topology.extra_body", extra_body, OWN_FIELDS)
        local_only = {
            "model.revision": model.revision,
            "model.dtype": model.dtype != "auto",
            "model.quantization": model.quantization,
            "model.chat_template": model.chat_template,
            "rollout.max_prompt_tokens": settings.rollout.max_prompt_tokens,
        }
        for key in (key for key, is_set in local_only.items() if is_set):
            message = (
                "has no effect on an endpoint, which has its own model and tokenizer; remove it"
            )
            yield context.warning(key, message, "topology.engine")

    def client(self, settings: Settings) -> "OpenAIClient":
        from orchestrator.openai_api.client import ConfigKeys, Endpoint, OpenAIClient

        topology = settings.topology
        assert topology.url
        endpoint = Endpoint(
            topology.url,
            settings.model.base,
            topology.api_key_env,
            settings.concurrency(on_gpu=False),
            settings.rollout.timeout_s,
            topology.extra_body or {},
            settings.model.max_pixels,
        )
        keys = ConfigKeys(
            "topology.url",
            "model.base",
            "topology.api_key_env",
            "rollout.concurrency",
            "topology.extra_body",
        )
        return OpenAIClient(endpoint, keys)
