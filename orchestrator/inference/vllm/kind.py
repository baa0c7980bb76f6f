"""`engine = "vllm"`: stock `vllm serve` processes, or a vLLM server that is already running."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from orchestrator.config.checks import Access, CheckContext, requires
from orchestrator.config.issues import Issue
from orchestrator.config.keys import join_key
from orchestrator.config.settings import Settings
from orchestrator.errors import InputError
from orchestrator.inference.server import (
    ClientOptions,
    ServerClient,
    ServerCommand,
    ServerKind,
    ServerSettings,
)
from orchestrator.inference.vllm.command import (
    LORA_RANKS,
    MAX_TEMPERATURE,
    MIN_TEMPERATURE,
    find_vllm,
    release_of,
    vllm_command,
    why_refused,
)
from orchestrator.models.families import TOKEN_TABLE
from orchestrator.models.parameter_counts import table

ENGINE = "topology.engine"
ADAPTS_SHARED_KEYS = (0, 35)
OTHER_ENGINE = 'or use engine = "builtin"'


class VllmEngineKind(ServerKind):
    matches_trainer = False
    has_paged_cache = True
    has_tensor_parallel = True
    adapts_fused_experts = False
    health_route = "/health"

    @requires(Access.CONFIG)
    def check_options(self, context: CheckContext) -> Iterator[Issue]:
        for option in context.settings.topology.vllm or ():
            if reason := why_refused(option):
                yield context.error(join_key(("topology", "vllm", option)), reason)

    @requires(Access.CONFIG)
    def check_sampling(self, context: CheckContext) -> Iterator[Issue]:
        rollout, evaluation = context.settings.rollout, context.settings.evaluation
        if context.stage.runs_rl and rollout.top_p < 1:
            yield context.error(
                "rollout.top_p",
                "vLLM reports logprobs after top-p truncation, and the trainer computes them "
                f"before it; set it to 1, {OTHER_ENGINE}",
                ENGINE,
            )
        samples = context.stage.runs_rl or context.samples_tasks
        temperatures = {"rollout": rollout.temperature} if samples else {}
        for key, each in evaluation.measurements():
            if each is evaluation or each.temperature != evaluation.temperature:
                temperatures[key] = each.temperature
        for key, temperature in temperatures.items():
            if temperature and not MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE:
                yield context.error(
                    f"{key}.temperature",
                    f"vLLM samples only from {MIN_TEMPERATURE:g} to {MAX_TEMPERATURE:g}; "
                    f"choose a temperature in that range, {OTHER_ENGINE}",
                    ENGINE,
                )

    @requires(Access.CONFIG)
    def check_lora(self, context: CheckContext) -> Iterator[Issue]:
        model, compute = context.settings.model, context.settings.compute
        if not (lora := model.lora):
            return
        if lora.rank > LORA_RANKS[-1]:
            message = f"vLLM takes at most {LORA_RANKS[-1]}; lower it, {OTHER_ENGINE}"
            yield context.error("model.lora.rank", message, ENGINE)
        for target in lora.target_modules or ():
            if TOKEN_TABLE.search(target):
                message = f"vLLM is not given an adapter on `{target}`; remove that, {OTHER_ENGINE}"
                yield context.error("model.lora.target_modules", message, ENGINE)
        if lora.modules_to_save:
            message = f"vLLM loads no adapter that replaces whole layers; remove it, {OTHER_ENGINE}"
            yield context.error("model.lora.modules_to_save", message, ENGINE)
        if model.train_vision and context.trains:
            message = (
                "vLLM would leave out an adapter's layers in the vision tower; remove this or "
                f"model.lora, {OTHER_ENGINE}"
            )
            yield context.error("model.train_vision", message, ENGINE, "model.lora")
        on_gpus = compute.gpu_count or (compute.gpu_type and compute.gpu_count is None)
        if model.dtype == "float32" and on_gpus:
            message = f'on a GPU, vLLM has no LoRA in float32; choose "bfloat16", {OTHER_ENGINE}'
            yield context.error("model.dtype", message, ENGINE, "model.lora")

    @requires(Access.CONFIG)
    def check_added_tokens(self, context: CheckContext) -> Iterator[Issue]:
        if context.settings.model.added_tokens:
            yield context.error(
                "model.added_tokens",
                "vLLM starts from the model's files, which lack them; first add them in a run "
                f"with an `export` stage, and name its model here, {OTHER_ENGINE}",
                ENGINE,
            )

    @requires(Access.FILES | Access.MACHINE)
    def check_keys_as_values(self, context: CheckContext) -> Iterator[Issue]:
        """Some layers of Gemma 4 use their keys' projection for their values too."""
        lora, config = context.settings.model.lora, context.model_json
        shares = (table(config, "text_config") or config).get("attention_k_eq_v")
        if not (shares and lora and context.trains) or context.settings.topology.url:
            return
        if not any(each.endswith("k_proj") for each in lora.target_modules or ["k_proj"]):
            return
        with suppress(InputError):  # preflight reports a vLLM that is missing
            if (release_of(find_vllm()) or ADAPTS_SHARED_KEYS) < ADAPTS_SHARED_KEYS:
                yield context.error(
                    "model.lora",
                    "this model's `k_proj` also gives some layers' values, which vLLM adapts only "
                    "from 0.35 on; upgrade it, or set target_modules without `k_proj`",
                    ENGINE,
                )

    def find_program(self) -> Path:
        return find_vllm()

    def command(self, settings: Settings, server: ServerSettings) -> ServerCommand:
        return vllm_command(settings, server)

    def client(self, url: str, key: str, options: ClientOptions, is_direct: bool) -> ServerClient:
        from orchestrator.inference.vllm.client import VllmClient

        return VllmClient(
            url,
            key,
            options.connections,
            options.version,
            is_direct=is_direct,
            probe_folder=options.probe_folder,
            processor=options.processor,
        )

    def can_sleep(self, on_gpus: bool) -> bool:
        return on_gpus

    def can_reload_tied_head(self, on_gpus: bool) -> bool:
        """On a CPU, vLLM keeps a packed copy of a tied head, which a reload does not replace."""
        return on_gpus
