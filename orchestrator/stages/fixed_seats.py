"""Opens what plays a stage's fixed seats: functions, endpoints and local models."""

from collections.abc import Callable
from datetime import datetime
from functools import partial

from orchestrator.config.graders import LocalModel
from orchestrator.config.model import ModelConfig
from orchestrator.config.seats import FixedSeat
from orchestrator.errors import require_extra
from orchestrator.graders.local_models import LocalModels, models_of_job
from orchestrator.inference.engine import Engine
from orchestrator.openai_api.client import ConfigKeys, Endpoint, OpenAIClient
from orchestrator.records import Task
from orchestrator.rollout.chat_model import ChatModel
from orchestrator.rollout.chat_templates import load_renderer
from orchestrator.rollout.fixed_seats import FixedChatModel, FunctionChatModel, SeatFunction
from orchestrator.rollout.openai_model import OpenAIChatModel
from orchestrator.rollout.tape import TokenChatModel

KEYS = ConfigKeys("`url`", "`model`", "`api_key_env`", "`concurrency`", "`extra_body`")


class FixedPlayers:
    """A local model is held beside those of the graders, and so is freed when the job ends."""

    def __init__(
        self, start: ModelConfig, remote_start: Callable[[], OpenAIChatModel] | None, now: datetime
    ) -> None:
        """`remote_start` gives the starting model, if that is an endpoint."""
        self._start, self._remote_start, self._now = start, remote_start, now
        self._endpoints: dict[str, OpenAIChatModel] = {}
        self._functions: dict[str, SeatFunction] = {}
        self._engines: list[Engine] = []
        self._outside_job = LocalModels("cpu")

    def chat_model(self, config: FixedSeat, task: Task) -> ChatModel:
        if config.function:
            function = FunctionChatModel(self.function(config.function), task, config.timeout_s)
            return FixedChatModel(function, config, task)
        if endpoint := self.endpoint(config):
            return FixedChatModel(endpoint, config, task)
        model, context_length = self.local(config)
        if model.engine not in self._engines:
            self._engines.append(model.engine)
        return FixedChatModel(model, config, task, context_length)

    def function(self, import_path: str) -> SeatFunction:
        if import_path not in self._functions:
            self._functions[import_path] = SeatFunction(import_path)
        return self._functions[import_path]

    def endpoint(self, config: FixedSeat) -> OpenAIChatModel | None:
        if config.is_starting_model and self._remote_start:
            return self._remote_start()
        if not (config.url and config.model):
            return None
        if (key := repr(config)) not in self._endpoints:
            access = config.url, config.model, config.api_key_env
            own = Endpoint(*access, config.concurrency, config.timeout_s, config.extra_body or {})
            self._endpoints[key] = OpenAIChatModel(OpenAIClient(own, KEYS), config.model)
        return self._endpoints[key]

    def local(self, config: FixedSeat) -> tuple[TokenChatModel, int]:
        """Loads the model, unless this job has. Returns it with its context length."""
        models, own = models_of_job() or self._outside_job, config.local_model(self._start)
        assert own
        load = partial(self._load, own, config.is_starting_model, models)
        return models.get((FixedPlayers, own, config.is_starting_model), load)

    async def release(self) -> None:
        """Frees the engines' KV caches, whose memory training may need."""
        engines, self._engines = self._engines, []
        for engine in engines:
            await engine.sleep()
            await engine.wake()

    async def close(self) -> None:
        for endpoint in self._endpoints.values():
            await endpoint.close()
        await self._outside_job.close()

    def _load(
        self, own: LocalModel, is_starting_model: bool, models: LocalModels
    ) -> tuple[TokenChatModel, int]:
        require_extra("train", "torch", "transformers", "peft")
        from orchestrator.inference.builtin.engine import BuiltinEngine
        from orchestrator.models.device import choose_dtype, named_device
        from orchestrator.models.loading import load_model
        from orchestrator.models.source import ModelSource, pinned_source

        if is_starting_model:
            table, source = self._start, ModelSource.of(self._start)
        else:
            table = ModelConfig(base=own.location, dtype=own.dtype)
            source = pinned_source(own, models.commits)
        device = named_device(own.device or models.device)
        model = load_model(source, device, choose_dtype(table, device), table.quantization)
        renderer = load_renderer(source, table, self._now)
        engine = BuiltinEngine(model, renderer.decode)
        chat = TokenChatModel(engine, renderer, own.location, source.vocabulary_size())
        return chat, source.context_length()
