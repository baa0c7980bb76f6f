"""The `teacher` key of a `distill` stage: a model that the run loads, or one on a server."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import (
    BeforeValidator,
    Discriminator,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    Tag,
)

from orchestrator.config.model import Quantization
from orchestrator.config.section import (
    PolicySource,
    Section,
    Text,
    Url,
    VariableName,
    referenced_stage,
)
from orchestrator.config.traits import Trait

if TYPE_CHECKING:
    from orchestrator.algorithms.teachers import ServerTeacher
    from orchestrator.models.source import ModelSource
    from orchestrator.stages.resources import Resources


class LocalTeacherConfig(Section):
    """A teacher that the run loads. It is frozen, and is placed like the reference model."""

    model: PolicySource
    """A hub id, a model's or an adapter's folder, or `stage:NAME`."""
    revision: Text | None = None
    """A branch, tag or commit on the hub. The config saved with a run pins the commit."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a GPU that supports it, and otherwise float32."""
    quantization: Quantization | None = None
    """`nf4` holds its linear layers in 4 bits, whole on each rank. It needs the `quantization`
    extra."""

    @property
    def is_on_hub(self) -> bool:
        return not (Path(self.model).is_absolute() or referenced_stage(self.model))

    def weights(self, policy: "ModelSource") -> "ModelSource":
        """An earlier stage's output lies beside the policy's. If it is an adapter, it has the same
        base."""
        from orchestrator.models.source import ModelSource

        if policy.adapted and Path(self.model).parent == Path(policy.location).parent:
            return replace(policy, location=self.model)
        return ModelSource(self.model, self.revision, max_pixels=policy.max_pixels)


class ServerTeacherConfig(Section):
    """A teacher on a running vLLM, SGLang or `rlrun serve`."""

    url: Annotated[Url, Trait.OPERATIONAL]
    """The server's base URL. Without a path, that is `/v1`."""
    model: Text | None = None
    """The teacher's name at that server. Default: the only one that it lists."""
    api_key_env: Annotated[VariableName | None, Trait.OPERATIONAL] = None
    """The environment variable that holds the server's key."""
    concurrency: Annotated[PositiveInt, Trait.OPERATIONAL] = 16
    """The most requests at once. Each has one rollout."""
    timeout_s: Annotated[PositiveFloat, Trait.OPERATIONAL] = 120.0
    """The time limit for one request."""
    outage_timeout_s: Annotated[NonNegativeFloat, Trait.OPERATIONAL] = 60.0
    """How long a step waits for a server that is down, before the run stops."""

    def connect(self, resources: "Resources") -> "ServerTeacher":
        from orchestrator.algorithms.teachers import ServerTeacher
        from orchestrator.openai_api.client import Endpoint

        parts = urlsplit(self.url)
        url = parts._replace(path=parts.path.rstrip("/") or "/v1").geturl()
        endpoint = Endpoint(
            url, self.model or "", self.api_key_env, self.concurrency, self.timeout_s
        )
        student = resources.renderer, resources.vocabulary_size
        return resources.run.close_at_end(ServerTeacher(endpoint, self.outage_timeout_s, *student))


def _text_as_table(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return {"url" if "://" in value else "model": value}


def _teacher_tag(value: Any) -> str:
    has_url = isinstance(value, dict) and "url" in value
    return "<server>" if has_url or isinstance(value, ServerTeacherConfig) else "<local>"


TeacherConfig = Annotated[
    Annotated[LocalTeacherConfig, Tag("<local>")] | Annotated[ServerTeacherConfig, Tag("<server>")],
    Discriminator(_teacher_tag),
    BeforeValidator(
        _text_as_table, json_schema_input_type=Text | LocalTeacherConfig | ServerTeacherConfig
    ),
]
