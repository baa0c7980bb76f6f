"""A policy, which asks the model at a client's URL for its reply to an observation."""

import secrets
from typing import Annotated, Any

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from orchestrator.config.section import TopP, Url
from orchestrator.data.messages import MessageError, read_messages
from orchestrator.environments.image_finder import ImageFinder
from orchestrator.errors import RunError
from orchestrator.images.nested import with_data_urls
from orchestrator.inference.engine import ContextLimitError, ReplyError, SamplingParams
from orchestrator.integrations.synth.protocol import REPLY_TOOL, Call, WholeReply
from orchestrator.integrations.synth.server.environment import INTERACT
from orchestrator.openai_api.client import ROUTE, ConfigKeys, Endpoint, OpenAIClient
from orchestrator.openai_api.types import WireModel
from orchestrator.plain_data import to_text
from orchestrator.rollout.chat_model import ChatRequest, Reply
from orchestrator.rollout.openai_model import OpenAIChatModel
from orchestrator.seeding import derive_seed
from orchestrator.serving.http_server import ApiError, Json, invalid_value, validate_body

REPLY_TIMEOUT_S = 3600.0
"""A model that is being trained may answer only once its whole batch is done."""
UNLIMITED_TOKENS = 2**62
KEYS = ConfigKeys("`inference_url`", "`model`", "`inference_url`", "its own limits", "")


class PolicySettings(WireModel):
    model_config = ConfigDict(extra="forbid")

    inference_url: Url
    model: Annotated[str, Field(min_length=1)]
    temperature: NonNegativeFloat | None = None
    top_p: TopP | None = None
    max_tokens: PositiveInt | None = None
    seed: NonNegativeInt | None = None
    use_tools: bool = False
    """Whether to offer the tool `interact`, if the environment has no tools of its own."""
    # synth-ai's clients send these too. The environment's prompt states the rules.
    word_length: int | None = None
    max_guesses: int | None = None
    trace_correlation_id: str | None = None


class _Seen(WireModel):
    """What a policy reads of an observation, which need not be one of this server's."""

    messages: list[dict[str, Any]] = Field(default_factory=list)
    text: str | None = None
    tools: list[dict[str, Any]] = Field(default_factory=list)
    continue_final_message: bool = False


class Policy:
    """Each observation has the whole conversation, so the settings are all its state."""

    def __init__(
        self, settings: PolicySettings, defaults: SamplingParams, move_parameter: str
    ) -> None:
        self.settings, self.defaults, self.move_parameter = settings, defaults, move_parameter
        # The client has chosen the URL, so it is sent no key.
        endpoint = Endpoint(_base_url(settings), settings.model, None, 1, REPLY_TIMEOUT_S)
        self._model = OpenAIChatModel(OpenAIClient(endpoint, KEYS), settings.model)
        self._conversation = self._model.start_conversation(UNLIMITED_TOKENS)

    def request(self, observation: Json) -> ChatRequest:
        seen, own, defaults = validate_body(_Seen, observation), self.settings, self.defaults
        text = seen.text
        if text is None:  # its images are not to be read as Base64
            finder = ImageFinder()
            text = str(finder.shown(to_text(finder.replaced(observation)), sees_images=None)[0])
        try:
            messages = read_messages(seen.messages or [{"role": "user", "content": text}])
        except MessageError as error:
            raise invalid_value("observation.messages", str(error)) from None
        sampling = SamplingParams(
            max_new_tokens=own.max_tokens or defaults.max_new_tokens,
            temperature=defaults.temperature if own.temperature is None else own.temperature,
            top_p=own.top_p or defaults.top_p,
            seed=secrets.randbits(31) if own.seed is None else derive_seed(own.seed, len(messages)),
        )
        tools = seen.tools or [self._interact_tool()] * own.use_tools
        return ChatRequest(
            messages, sampling, tools, continue_final_message=seen.continue_final_message
        )

    def request_body(self, request: ChatRequest) -> Json:
        messages = with_data_urls(request.messages)
        return {"model": self.settings.model} | self._model.request_body(request, messages)

    async def reply(self, request: ChatRequest) -> Reply:
        """Raises `ContextLimitError` if the conversation is too long, and otherwise `ApiError`."""
        try:
            return await self._conversation.reply(request)
        except ContextLimitError:
            raise
        except (ReplyError, RunError) as error:
            raise ApiError(502, f"the model gave no reply: {error}") from None

    async def close(self) -> None:
        await self._model.close()

    def _interact_tool(self) -> Json:
        name = self.move_parameter
        schema = {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
        function = {"name": INTERACT, "description": "Take your turn.", "parameters": schema}
        return {"type": "function", "function": function}


def _base_url(settings: PolicySettings) -> str:
    """synth-ai's clients give the URL without `/v1`, and others with it or with the whole route."""
    url, mark, query = settings.inference_url.partition("?")
    url = url.rstrip("/")
    base = url.removesuffix(ROUTE) if url.endswith(ROUTE) else url.removesuffix("/v1") + "/v1"
    return base + mark + query


def as_calls(reply: Reply) -> list[Call]:
    """The reply's tool calls. If it has none, one call that carries the reply."""
    valid = [call for call in reply.turn.tool_calls if not call.fault]
    calls = [{"tool_name": c.name, "arguments": c.arguments, "id": c.id} for c in valid]
    return calls or [whole_call(reply)]


def whole_call(reply: Reply) -> Call:
    return {
        "tool_name": REPLY_TOOL,
        "arguments": WholeReply.of(reply.turn, reply.message).arguments,
    }
