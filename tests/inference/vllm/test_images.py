"""Images in vLLM's protocol."""

import asyncio
import json
from dataclasses import replace
from functools import cache

import pytest

from orchestrator.config.model import LoraConfig
from orchestrator.config.run import Config
from orchestrator.errors import RunError
from orchestrator.images.files import pixels
from orchestrator.inference.builtin.kind import BuiltinEngineKind
from orchestrator.inference.engine import SamplingParams
from orchestrator.inference.server import ServerSettings
from orchestrator.inference.vllm.api import GENERATE
from orchestrator.inference.vllm.client import PAUSE_WHEN_IDLE
from orchestrator.inference.vllm.command import server_options
from orchestrator.models.loading import add_lora
from orchestrator.models.source import ModelSource
from orchestrator.models.text_model import tower_parameters
from orchestrator.models.vision.processor import load_processor
from orchestrator.records import ModelInput
from tests import tiny_vision
from tests.inference.vllm.seeing_mock import SeeingVllm
from tests.loopback import Reply
from tests.tiny_vision import EOS, image, model_input, plain_processor

PARAMS = SamplingParams(5, 0.6, stop_token_ids=frozenset({EOS}), seed=5)
CONFIG = Config(model={"base": "org/model"}, environment={"kind": "arithmetic"})
WIDE, TALL = image(0, 60, 24), image(1, 20, 50)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: tiny_vision.save(tmp_path_factory.mktemp(family), family))


def processor_of(folder, max_pixels=None):
    return load_processor(ModelSource(str(folder), max_pixels=max_pixels))


def settings_with(processor):
    return ServerSettings("org/model", None, "::1", 1, "key", 9, 1, processor=processor)


def sample(server, processor, prompt, params=PARAMS):
    server.replies = iter([[40, EOS]])
    return server.play(lambda client: client.sample(prompt, params), processor=processor)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_5", "gemma3"])
def test_vllm_expands_what_it_is_sent_to_our_own_ids_and_gets_our_pixels(folder_of, family):
    folder = folder_of(family)
    prompt = model_input(folder, "<user>\n", WIDE, TALL, "and", WIDE, "\nb")
    with SeeingVllm(plain_processor(folder)) as server:
        reply = sample(server, processor := processor_of(folder), prompt)
    assert (reply.token_ids, reply.logprobs) == ([40, EOS], [-0.3, -0.3])
    (body,), mark = server.generated, tiny_vision.IN_TEMPLATE[tiny_vision.kind(family)]
    assert processor.tokenizer.decode(body["token_ids"]) == f"<user>\n{mark}{mark}and{mark}\nb"
    assert [each["uuid"] for each in body["content_parts"]] == [WIDE.sha256, TALL.sha256, WIDE.sha256]  # fmt: skip
    assert server.pictures[TALL.sha256].tobytes() == pixels(TALL).tobytes()


@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")  # vLLM adds it to a size by itself
@pytest.mark.parametrize(("family", "max_pixels"), [("idefics3", 256), ("qwen3_5", 300)])
def test_a_server_needs_the_budget_that_its_command_gives(folder_of, family, max_pixels):
    processor = processor_of(folder := folder_of(family), max_pixels)
    ids = processor.expansion_ids(WIDE)
    places = [place for place, token in enumerate(ids) if token == processor.placeholder_id]
    (span,) = model_input(folder, WIDE).images
    prompt = ModelInput(ids, (replace(span, start=places[0], stop=places[-1] + 1),))
    options = server_options(CONFIG, settings_with(processor))
    assert options["enable_scale_out"]
    with SeeingVllm(plain_processor(folder), **options["mm_processor_kwargs"]) as server:
        assert sample(server, processor, prompt).finish_reason == "stop"
    with SeeingVllm(plain_processor(folder)) as server, pytest.raises(RunError) as error:
        sample(server, processor, prompt)
    assert f"--mm-processor-kwargs '{json.dumps(options['mm_processor_kwargs'])}'" in str(error.value)  # fmt: skip

    # The config has no budget here, as when an adapter was saved with one.
    flags = BuiltinEngineKind().command(CONFIG, settings_with(processor)).command
    assert f"--set=model.max_pixels={max_pixels}" in flags


def test_a_text_model_is_started_without_options_for_images():
    options = server_options(CONFIG, settings_with(None))
    assert not any("mm_" in name or "scale_out" in name for name in options)


def test_a_reply_cannot_end_its_episode_by_line_breaks_that_vllm_joins(folder_of):
    processor = processor_of(folder := folder_of("gemma3"))
    prompt = model_input(folder, WIDE, "a\n")
    prompt = replace(prompt, token_ids=(*prompt.token_ids, processor.tokenizer.encode("\n\n")[-1]))
    with SeeingVllm(plain_processor(folder)) as server:
        assert sample(server, processor, prompt).token_ids == [40, EOS]
    shorter = {"prompt_token_ids": prompt.token_ids[:-1]}
    with SeeingVllm(plain_processor(folder)) as server:
        server.faults[GENERATE] = lambda usual: Reply(200, usual.body.body | shorter)
        with pytest.raises(RunError, match="other tokens"):
            sample(server, processor, prompt)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_5", "gemma3"])
def test_an_adapter_that_has_trained_the_tower_is_shown_no_image(folder_of, tmp_path, family):
    prompt, params = (
        model_input(folder := folder_of(family), WIDE),
        replace(PARAMS, max_new_tokens=1),
    )
    model = add_lora(tiny_vision.model(family), LoraConfig(rank=2), None, 0, adapts_tower=True)
    model.save_pretrained(tmp_path / "new")
    for weight in tower_parameters(model):
        weight.detach().fill_(1)
    model.save_pretrained(tmp_path / "trained")

    async def act(client):
        await client.update_weights(tmp_path / "new", 1)
        await client.sample(prompt, params)
        await client.update_weights(tmp_path / "trained", 2)
        await client.sample(ModelInput((40,)), params)
        with pytest.raises(RunError, match="leave out this adapter's layers in the vision tower"):
            await client.sample(prompt, params)

    with SeeingVllm(plain_processor(folder)) as server:
        server.play(act, processor=processor_of(folder))


def test_a_server_without_the_route_is_told_its_flag(folder_of):
    with SeeingVllm(plain_processor(folder := folder_of("idefics3"))) as server:
        server.faults[GENERATE] = Reply(403, {"error": {"message": "They are disabled."}})
        with pytest.raises(RunError, match="started with --enable-scale-out"):
            sample(server, processor_of(folder), model_input(folder, WIDE))


def test_an_image_is_sent_again_only_if_the_server_has_dropped_it(folder_of):
    prompt = model_input(folder := folder_of("idefics3"), WIDE)

    async def act(client):
        for drops in (False, True, False):
            await client.sample(prompt, replace(PARAMS, max_new_tokens=1))
            if drops:
                server.pictures.clear()

    with SeeingVllm(plain_processor(folder)) as server:
        server.play(act, processor=processor_of(folder))
    assert ["url" in each["content_parts"][0] for each in server.generated] == [1, 0, 0, 1]


def test_a_vision_token_is_drawn_again_without_a_bias(folder_of):
    processor = processor_of(folder := folder_of("qwen3_5"))
    prompt, banned = model_input(folder, WIDE), processor.placeholder_id
    with SeeingVllm(plain_processor(folder)) as server:
        server.replies = iter([[40, 41, banned], [banned + 1], [42, 43, 44, 45]])
        reply = server.play(lambda client: client.sample(prompt, PARAMS), processor=processor)
        sample(server, processor, prompt, replace(PARAMS, temperature=0))
        server.replies = iter(lambda: [banned], None)
        with pytest.raises(RunError, match="100 times in a row"):
            server.play(lambda c: c.sample(ModelInput((40,)), PARAMS), processor=processor)
    assert (reply.token_ids, reply.finish_reason) == ([40, 41, 42, 43, 44], "length")
    assert reply.logprobs == [-0.3] * 5
    *drawn, greedy = (each["sampling_params"] for each in server.generated)
    assert server.generated[2]["token_ids"] == [*server.generated[0]["token_ids"], 40, 41]
    assert len({each["seed"] for each in drawn}) == 3
    assert not any("logit_bias" in each for each in drawn)
    assert set(map(int, greedy["logit_bias"])) == processor.token_ids


def test_new_weights_wait_for_replies_so_that_the_cached_features_are_cleared(folder_of, tmp_path):
    prompt = model_input(folder := folder_of("idefics3"), WIDE)

    async def act(client):
        server.flowing.clear()
        under_way = asyncio.ensure_future(client.sample(prompt, replace(PARAMS, max_new_tokens=1)))
        assert await asyncio.to_thread(server.arrived.acquire, timeout=20)
        update = asyncio.ensure_future(client.update_weights(tmp_path, 1))
        await asyncio.sleep(0)
        server.flowing.set()
        await asyncio.gather(under_way, update)

    with SeeingVllm(plain_processor(folder)) as server:
        server.play(act, processor=processor_of(folder))
    assert server.posts[:2] == [GENERATE, PAUSE_WHEN_IDLE]
