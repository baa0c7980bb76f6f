"""What we send and pass, against the oldest and the newest vLLM that we support."""

import ast
import re
import tomllib
import typing
from dataclasses import replace
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
from packaging.requirements import Requirement

from orchestrator.algorithms import teachers
from orchestrator.inference.vllm import api, banned_tokens, command
from orchestrator.inference.vllm.command import NEWEST_VLLM, OLDEST_VLLM
from orchestrator.models.source import ModelSource
from orchestrator.models.vision.processor import load_processor
from orchestrator.records import ModelInput
from tests import tiny, tiny_vision
from tests.inference.vllm.mock import PARAMS, PROMPT, MockVllm, adapter
from tests.project import ROOT
from tests.soak.vllm_source import Source

pytestmark = pytest.mark.soak

BODIES = {
    "/v1/completions": "CompletionRequest",
    "/v1/load_lora_adapter": "LoadLoRAAdapterRequest",
    "/v1/unload_lora_adapter": "UnloadLoRAAdapterRequest",
}
# The oldest passes over the one and leaves out the other.
ONLY_IN_NEWEST = {"return_weight_versions", "weight_versions"}
OUR_OWN = {"replaces"}


@pytest.fixture(
    scope="module", params=[f"{major}.{minor}.0" for major, minor in (OLDEST_VLLM, NEWEST_VLLM)]
)
def source(request):
    return Source(request.param)


@pytest.fixture(scope="module")
def requests(tmp_path_factory):
    """All that a client ever sends."""
    folder = tmp_path_factory.mktemp("weights")

    async def act(client):
        await client.check_logprobs()
        await client.sample(
            ModelInput.from_tokens(PROMPT), replace(PARAMS, seed=2**64 - 1, stop=("a",))
        )
        under_way = await server.held_sample(client)
        await client.update_weights(folder, 1)
        server.flowing.set()
        await under_way
        await client.sleep()
        await client.wake()
        await client.sample(ModelInput.from_tokens(PROMPT), PARAMS)
        await client.update_weights(adapter(folder / "adapter"), 2)
        await client.sleep()
        await client.update_weights(folder, 3)
        await client.wake()
        await client.is_alive()

    with MockVllm() as server:
        server.play(act)
    return server.requests


def expected_of(source, names):
    return set(names) - (
        set() if source.release.startswith(f"0.{NEWEST_VLLM[1]}.") else ONLY_IN_NEWEST
    )


def parameters(handler):
    return {each.arg: each.annotation for each in handler.args.args}


def test_every_route_and_query_parameter_exists(source, requests):
    assert len({urlsplit(each.path).path for each in requests}) == 14
    for request in requests:
        parts = urlsplit(request.path)
        handler = source.routes[request.method, parts.path]
        for name, value in parse_qsl(parts.query):
            is_read = re.search(rf"query_params.get(list)?\('{name}'", ast.unparse(handler))
            assert name in parameters(handler) or is_read
            if name == "tags":
                assert re.search(
                    f'SLEEP_TAGS = .*"{value}"', source.text("v1/executor/abstract.py")
                )
            if name == "mode":
                assert re.search(
                    rf'PauseMode = Literal\[.*"{value}"', source.text("v1/engine/__init__.py")
                )


def test_every_field_of_a_request_exists_and_takes_our_value(source, requests):
    for request in (each for each in requests if each.body):
        handler = source.routes[request.method, request.path]
        if request.path in BODIES:
            assert ast.unparse(parameters(handler)["request"]) == BODIES[request.path]
            fields = source.fields(BODIES[request.path])
            for name in expected_of(source, request.body) - OUR_OWN:
                source.check(fields[name].annotation, request.body[name], fields[name].value)
        elif request.path == "/collective_rpc":
            assert all(f"body.get('{name}'" in ast.unparse(handler) for name in request.body)
            runner = source.text("v1/worker/gpu/model_runner.py")
            assert f"def {request.body['method']}(" in source.text("v1/worker/gpu_worker.py")
            assert all(f"{name}: str | None" in runner for name in request.body["kwargs"])
        else:
            for name, value in request.body.items():
                kind = ast.unparse(parameters(handler)[name])
                assert kind == f"Annotated[{type(value).__name__}, Body(embed=True)]"


def test_every_field_that_we_read_of_a_reply_exists(source):
    models = {
        "CompletionResponse": api._Completion.model_fields,
        "CompletionResponseChoice": api._Choice.model_fields,
        "CompletionLogProbs": api._Logprobs.model_fields,
        "ModelCard": {"id", "max_model_len"},
    }
    for theirs, ours in models.items():
        assert expected_of(source, ours) <= set(source.fields(theirs))
    keys = {
        ("GET", "/is_sleeping"): "is_sleeping",
        ("GET", "/weight_info"): "weight_version",
        ("POST", "/reset_prefix_cache"): "success",
    }
    for route, key in keys.items():
        assert f"{{'{key}':" in ast.unparse(source.routes[route])


def test_a_request_with_images_has_the_fields_of_its_route(source):
    assert ast.unparse(parameters(source.routes["POST", api.GENERATE])["request"]) == "GenerateRequest"  # fmt: skip
    completion = api.completion_request(api.ServedVersion("m", "label", 0), PROMPT, PARAMS)
    completion["logit_bias"] = {5: banned_tokens.LOWEST_BIAS}  # JSON makes its keys text
    body = api.generate_request(completion, PROMPT, [{"type": "image_url", "uuid": "a"}])
    fields, sampling = source.fields("GenerateRequest"), source.fields("SamplingParams")
    for name, value in body.pop("sampling_params").items():
        source.check(sampling[name].annotation, value)
    for name in set(body) - {"return_weight_versions"}:
        source.check(fields[name].annotation, body[name], fields[name].value)
    assert {"model", "prompt_token_ids", "choices"} <= set(source.fields("GenerateTokensResponse"))
    assert {"token_ids", "finish_reason", "logprobs"} <= set(source.fields("GenerateTokensChoice"))
    assert "content" in source.fields("GenerateLogProbs")
    assert "logprob" in source.fields("GenerateLogProbsContent")
    serving = source.text("entrypoints/scale_out/token_in_token_out/serving.py")
    for read in ('part.get("url")', 'part.get("uuid")', 'ptype == "image_url"', "parse_image(url, uuid)"):  # fmt: skip
        assert read in serving
    missing = source.code("multimodal/processing/processor.py", "_get_cache_missing_items")
    assert api._CACHE_MISS.replace("image", "{") in missing
    assert "{modality} at index" in missing


@pytest.mark.parametrize(
    ("model", "target"),
    [("idefics3", "image_token_id"), ("gemma3_mm", "boi_token_id"), ("qwen2_vl", "placeholder[modality]"), ("qwen2_5_vl", "placeholder[modality]"), ("qwen3_vl", "hf_processor.image_token_id")],
)  # fmt: skip
def test_vllm_looks_for_one_token_for_each_image(source, model, target):
    assert f"target=[{target}]" in source.text(f"model_executor/models/{model}.py")


@pytest.mark.parametrize("size", [(60, 24), (20, 50), (16, 16)])
def test_vllm_writes_smolvlms_tiles_as_its_processor_does(source, size, tmp_path):
    """vLLM has code of its own for this, which is run here."""
    tree = ast.parse(source.text("model_executor/models/idefics3.py"))
    (info,) = (n for n in tree.body if getattr(n, "name", "") == "Idefics3ProcessingInfo")
    names = {"BaseProcessingInfo": object}
    exec(f"from __future__ import annotations\n{ast.unparse(info)}", names)
    theirs, folder = names[info.name](), tiny_vision.save(tmp_path)
    for max_pixels in (None, 256):
        ours = load_processor(ModelSource(str(folder), max_pixels=max_pixels))
        theirs.ctx = SimpleNamespace(get_merged_mm_kwargs=lambda _, own=ours: own.changed_settings)
        plain, (width, height) = tiny_vision.plain_processor(folder), size
        text = theirs.get_image_repl(image_width=width, image_height=height, processor=plain, mm_kwargs={})  # fmt: skip
        assert text == ours.expansion(tiny_vision.image(0, *size))


def test_a_pause_that_clears_the_caches_also_clears_those_of_images(source):
    assert "self.reset_encoder_cache()" in source.code("v1/engine/core.py", "_reset_caches")
    assert "clear_mm_cache_async()" in source.code("v1/engine/async_llm.py", "pause_generation")
    assert "self.reset_encoder_cache()" in source.code("v1/worker/gpu/model_runner.py", "reload_weights")  # fmt: skip


def test_a_teachers_request_gets_the_logprobs_of_the_prompt(source):
    fields = source.fields("CompletionRequest")
    for name, value in (teachers.ECHO | {"prompt": [5, 6]}).items():
        source.check(fields[name].annotation, value, fields[name].value)
    assert {"tokens", "token_logprobs", "top_logprobs"} <= set(source.fields("CompletionLogProbs"))
    code = source.code("entrypoints/openai/completion/protocol.py", "to_sampling_params")
    assert "if prompt_logprobs is None and self.echo: prompt_logprobs = self.logprobs" in code


@pytest.mark.parametrize("gpu_count", [1, 0])
def test_every_flag_and_variable_exists(source, gpu_count):
    config = tiny.config(
        model={"base": "org/model", "lora": {"rank": 20}},
        topology={"engine": "vllm", "tensor_parallel": 2},
    )
    settings = command.ServerSettings("org/model", "main", "::1", 1, "key", 9, gpu_count, True)
    processor = SimpleNamespace(changed_settings={"size": {"longest_edge": 512}})
    options = command.server_options(config, replace(settings, processor=processor))
    assert set(options) <= set(source.options)
    assert set(command.server_variables(settings)) <= set(source.variables)
    backend = options.pop("distributed_executor_backend")
    assert backend in typing.get_args(source.constant("DistributedExecutorBackend"))
    for name, value in options.items():
        source.check(source.options[name].annotation, value)


def test_a_middleware_is_a_class_that_is_named_by_its_import_path(source):
    register = source.text("entrypoints/serve/middleware/register.py")
    assert 'middleware.rsplit(".", 1)' in register
    assert "app.add_middleware(imported)" in register
    assert "middleware" in source.options


def test_the_limits_that_validation_holds_to_are_vllms(source):
    assert typing.get_args(source.constant("MaxLoRARanks")) == command.LORA_RANKS
    sampling = source.text("sampling_params.py")
    assert float(re.search(r"^_MAX_TEMP = (.+)", sampling, re.M)[1]) == command.MIN_TEMPERATURE
    assert f"if self.temperature > {command.MAX_TEMPERATURE}:" in sampling
    floor = f"max(step_token.logprob, {api.LOGPROB_FLOOR})"
    assert floor in source.text("entrypoints/openai/completion/serving.py")
    pattern = r'"--([a-z-]+)",\s+action="store_true"'
    plain = {
        flag.replace("-", "_") for flag in re.findall(pattern, source.text("engine/arg_utils.py"))
    }
    assert plain == command.PLAIN_SWITCHES


def test_no_option_is_mistaken_for_a_refused_one_cut_short(source):
    refused = {name for name in source.options if command.why_refused(name)}
    assert refused <= set(command.REFUSED_OPTIONS)


def test_our_own_field_is_ignored(source):
    protocol = source.text("entrypoints/serve/lora/protocol.py")
    assert "class LoadLoRAAdapterRequest(BaseModel):" in protocol
    assert "model_config" not in protocol
    assert OUR_OWN.isdisjoint(source.fields("LoadLoRAAdapterRequest"))


def test_a_pause_that_keeps_requests_freezes_them_with_their_cache(source):
    pause = source.code("v1/engine/core.py", "pause_scheduler")
    assert "PauseState.PAUSED_ALL if mode == 'keep'" in pause
    assert "if mode == 'abort':" in pause
    waited_for = source.code("v1/core/sched/scheduler.py", "get_num_unfinished_requests")
    assert "if self._pause_state == PauseState.PAUSED_ALL: return 0" in waited_for
    finish = source.code("v1/engine/core.py", "_finish_pause")
    assert finish.count("_reset_caches") == finish.count("if clear_cache: self._reset_caches") == 1
    assert "clear_cache=clear_cache" in ast.unparse(source.routes["POST", "/pause"])


def test_a_salt_is_part_of_every_cached_prefix(source, requests):
    assert "cache_salt" in source.code("renderers/online_renderer.py", "preprocess_cmpl")
    keys = source.code("v1/core/kv_cache_utils.py", "generate_block_hash_extra_keys")
    assert "start_token_idx == 0 and request.cache_salt" in keys
    assert "parent_block_hash" in source.code("v1/core/kv_cache_utils.py", "hash_block_tokens")
    salts = {each.body["cache_salt"] for each in requests if each.path == "/v1/completions"} - {
        None
    }
    assert salts
    for salt in salts:
        assert len(salt) <= source.constant("_MAX_CACHE_SALT_LENGTH")
        assert set(salt).isdisjoint(source.constant("_CACHE_SALT_FORBIDDEN_CHARS"))


def test_a_deep_sleep_keeps_buffers_and_samples_only_once_all_is_awake(source):
    sleep = source.code("v1/worker/gpu_worker.py", "sleep")
    # The oldest saves the buffers, and the newest discards nothing but parameters.
    assert "model.named_buffers()" in sleep or "self._discardable_parameters(" in sleep
    wake = source.code("v1/engine/core.py", "wake_up")
    assert "not self.model_executor.is_sleeping if fully_awake: self.resume_scheduler()" in wake
    assert "clear_prefix_cache = level >= 1" in source.code("v1/engine/core.py", "sleep")


def test_a_reload_keeps_a_layer_that_the_checkpoint_lacks_such_as_a_tied_head(source):
    finalize = source.code(
        "model_executor/model_loader/reload/layerwise.py", "finalize_layerwise_processing"
    )
    assert "_place_kernel_tensors(layer, info)" in finalize


def test_the_context_can_be_left_to_what_fits_and_is_then_reported(source):
    field = source.fields("ModelConfig")["max_model_len"]
    source.check(field.annotation, command.LONGEST_THAT_FITS, field.value)
    planning = "".join(p.read_text() for p in (source.root / "vllm/v1/core").glob("kv_cache_*.py"))
    assert f"original_max_model_len == {command.LONGEST_THAT_FITS}:" in planning
    assert "response.max_model_len" in source.text("v1/engine/core_client.py")


def test_an_adapter_on_fused_experts_is_still_refused(source):
    check = source.code("lora/model_manager.py", "_validate_moe_lora_format")
    assert "contains fused 3D MoE weights" in check


def test_the_release_that_the_extra_installs_shares_an_environment_with_training():
    source = Source(f"{OLDEST_VLLM[0]}.{OLDEST_VLLM[1]}.0")
    assert source.release in Requirement(command.REQUIREMENT).specifier
    metadata = next(source.root.glob("*/METADATA")).read_text()
    theirs = {r.name: r for r in map(Requirement, re.findall(r"Requires-Dist: (.*)", metadata))}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours = {r.name: r for r in map(Requirement, project["optional-dependencies"]["train"])}
    for name in ("torch", "transformers"):
        both = ours[name].specifier & theirs[name].specifier
        assert any(bound.version in both for bound in both)
    registry = source.text("model_executor/models/registry.py")
    assert '"Qwen2ForCausalLM": ("qwen2",' in registry
    assert '"LlamaForCausalLM": ("llama",' in registry
