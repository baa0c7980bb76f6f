"""Images in the three chat APIs, and in the token API."""

import asyncio
import base64
import random
from contextlib import asynccontextmanager
from dataclasses import replace

import httpx
import openai
import PIL.Image
import pytest
import torch

from orchestrator.config.model import ModelConfig
from orchestrator.environments.base import Environment, Harness
from orchestrator.errors import RunError
from orchestrator.images.files import data_url, file_content, read_image
from orchestrator.inference.builtin.served import ServedEngine
from orchestrator.inference.engine import Sample, SamplingParams
from orchestrator.inference.vllm.client import VllmClient
from orchestrator.models.loading import load_model
from orchestrator.models.source import ModelSource
from orchestrator.records import Grade, Task
from orchestrator.rollout.chat_templates import load_renderer
from orchestrator.rollout.episode import EpisodeLimits
from orchestrator.rollout.runner import GroupRequest, RolloutRunner
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.serving import client_images, response_store, uploaded_images
from orchestrator.serving.address import listen, url_of
from orchestrator.serving.http_server import MAX_BODY_BYTES
from orchestrator.serving.model_server import ChatService, run_model_server
from orchestrator.serving.token_api import ServedModel, TokenApi
from tests import tiny_vision
from tests.loopback import Loopback, Reply
from tests.model_server import Reciting
from tests.serving import test_chat_api
from tests.serving.dialects import CHAT_COMPLETIONS, DIALECTS, MESSAGES, RESPONSES
from tests.serving.test_chat_api import client_of
from tests.serving.test_recording_proxy import endpoint_and_client
from tests.tiny_vision import EOS, image

FIRST, SECOND = image(0), image(1, 20, 50)
MARK = tiny_vision.IN_TEMPLATE["qwen"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_vision.save(tmp_path_factory.mktemp("model"), "qwen2_vl")


@pytest.fixture(scope="module")
def renderer(folder):
    return load_renderer(ModelSource(str(folder)), ModelConfig(base=str(folder)))


class Looking:
    """An engine that notes its prompts. It says `ab` in two tokens, where text would give one."""

    def __init__(self, renderer):
        self.ids, self.prompts = [*renderer.encode("a"), *renderer.encode("b"), EOS], []

    async def sample(self, prompt, params, affinity="", cache=None, on_token=None):
        self.prompts.append(prompt)
        for token in self.ids if on_token else ():
            on_token(token)
        return Sample(self.ids, [0.0] * 3, "stop", 0)


def shown(prompt):
    return [span.image for span in prompt.images]


def part(dialect, given):
    url = given if isinstance(given, str) else data_url(given)
    if dialect is MESSAGES:
        header, _, data = url.partition(";base64,")
        source = {"type": "base64", "media_type": header[5:], "data": data}
        return {"type": "image", "source": source if data else {"type": "url", "url": url}}
    if dialect is RESPONSES:
        return {"type": "input_image", "image_url": url, "detail": "auto"}
    return {"type": "image_url", "image_url": {"url": url}}


def parts(dialect, *pieces):
    kind = "input_text" if dialect is RESPONSES else "text"
    return [{"type": kind, "text": p} if isinstance(p, str) else part(dialect, p) for p in pieces]


def user(dialect, *pieces):
    return {"role": "user", "content": parts(dialect, *pieces)}


def call_and_result(dialect, content):
    if dialect is MESSAGES:
        call = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": content}
        return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    call = {"name": "look", "arguments": "{}"}
    if dialect is RESPONSES:
        result = {"type": "function_call_output", "call_id": "c", "output": content}
        return [{"type": "function_call", "call_id": "c", **call}, result]
    calls = [{"id": "c", "type": "function", "function": call}]
    return [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "tool_call_id": "c", "content": content}]  # fmt: skip


def send(renderer, *requests):
    engine = Looking(renderer)
    return engine.prompts, *test_chat_api.send(engine, *requests, chat=renderer)


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_images_of_the_user_and_of_a_tool_reach_the_model_in_their_places(renderer, dialect):
    result = call_and_result(dialect, parts(dialect, SECOND, "x", "y"))
    conversation = [user(dialect, "Is", FIRST, f"{MARK}\ufffc?"), *result]
    requests = dialect.post(conversation), dialect.post(conversation, stream=True)
    counter = {RESPONSES.route: "responses/input_tokens", MESSAGES.route: "messages/count_tokens"}
    counted = dialect.post(conversation) | {"url": f"/v1/{counter.get(dialect.route, dialect.route)}"}  # fmt: skip
    (prompt, streamed, *_), whole, stream, count = send(renderer, *requests, counted)
    assert (shown(prompt), streamed, stream.status_code) == ([FIRST, SECOND], prompt, 200)
    first, second = prompt.images
    assert renderer.decode(list(prompt.token_ids[: first.start])).endswith("Is<|vision_start|>")
    assert renderer.decode(list(prompt.token_ids[second.stop :])).startswith("<|vision_end|>x\ny")
    placeholders = prompt.token_ids.count(renderer.processor.placeholder_id)
    assert placeholders == sum(span.stop - span.start for span in prompt.images)
    for usage in (whole.json()["usage"], count.json().get("usage", count.json())):
        assert usage.get("prompt_tokens", usage.get("input_tokens")) == len(prompt)


def test_images_are_neither_dropped_nor_shown_as_text_in_looser_forms(renderer, caplog):
    low = {"type": "image_url", "image_url": {"url": data_url(SECOND), "detail": "low"}}
    listed = {"role": "user", "content": "a", "images": [data_url(FIRST).partition(",")[2]]}
    request = CHAT_COMPLETIONS.post([listed, *call_and_result(CHAT_COMPLETIONS, ["b", low])])
    (prompt,), _ = send(renderer, request)
    assert shown(prompt) == [FIRST, SECOND]
    assert len(prompt) < 200
    assert "sets `detail`, which has no effect" in caplog.text


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_no_url_is_fetched_and_no_file_is_read(renderer, dialect, tmp_path):
    (path := tmp_path / "a.png").write_bytes(content := file_content(FIRST))
    with Loopback(lambda _: Reply(body=content)) as server:
        cut_short = data_url(FIRST)[:102]
        given = [part(dialect, url) for url in (f"{server.url}/a.png", path.as_uri(), str(path), cut_short)]  # fmt: skip
        given += [{"type": "image", "path": str(path)}, {"type": "input_image", "file_id": "f"}]
        conversations = [[{"role": "user", "content": [each]}] for each in given]
        conversations += [[user(dialect, "a"), *call_and_result(dialect, [each])] for each in given]
        prompts, *responses = send(renderer, *map(dialect.post, conversations))
    assert prompts == server.requests == []
    assert {each.status_code for each in responses} == {400}
    assert "fetches no URL" in responses[0].text
    assert not any(cut_short[-20:] in each.text for each in responses)


@pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
def test_an_image_for_a_text_model_or_from_the_assistant_is_refused(renderer, dialect):
    chat, asked = test_chat_api.CHAT, user(dialect, FIRST)
    (response,) = test_chat_api.send(Reciting(chat, "a"), dialect.post([asked], stream=True))
    assert (response.status_code, "`tiny` cannot read images" in response.text) == (400, True)
    _, response = send(renderer, dialect.post([asked, asked | {"role": "assistant"}, asked]))
    assert (response.status_code, "image" in response.text) == (400, True)


def test_a_body_may_be_larger_only_by_its_images(renderer, monkeypatch):
    monkeypatch.setattr(client_images, "MAX_IMAGES", 3)
    monkeypatch.setattr(client_images, "MAX_TOTAL_PIXELS", 2950)
    padded = file_content(FIRST) + random.Random(0).randbytes(MAX_BODY_BYTES)
    url = f"data:image/png;base64,{base64.b64encode(padded).decode()}"
    contents = [[part(MESSAGES, url)], url, parts(MESSAGES, *[FIRST] * 4), parts(MESSAGES, *[SECOND] * 3)]  # fmt: skip
    requests = (MESSAGES.post([{"role": "user", "content": each}]) for each in contents)
    _, photo, text, many, pixels = send(renderer, *requests)
    assert [each.status_code for each in (photo, text, many, pixels)] == [200, 413, 413, 413]
    assert ("than 3 images" in many.text, "than 2,950 pixels" in pixels.text) == (True, True)


def test_stored_conversations_keep_each_image_once_within_a_limit(renderer, monkeypatch):
    noise = read_image(PIL.Image.frombytes("L", (150, 150), random.Random(0).randbytes(22_500)))
    monkeypatch.setattr(response_store, "MAX_STORED_BYTES", 20_000)
    monkeypatch.setattr(response_store, "MAX_STORED_IMAGE_BYTES", len(file_content(noise)))
    engine = Looking(renderer)

    async def main():
        async with client_of(TokenChatModel(engine, renderer, "tiny")) as http:
            client = openai.AsyncOpenAI(base_url=f"{http.base_url}/v1", api_key="none", http_client=http)  # fmt: skip
            create = client.responses.create
            first = await create(model="m", input=[user(RESPONSES, noise)])
            second = await create(model="m", input="more", previous_response_id=first.id)
            assert second.output_text == "ab"
            thread = {"type": "create"}
            for pieces in ([FIRST], ["more"]):
                request = MESSAGES.post([user(MESSAGES, *pieces)], thread=thread)
                name = (await http.post(**request)).json()["id"]
                thread = {"type": "continue", "previous_message_id": name}
            with pytest.raises(openai.BadRequestError, match="has made room for newer ones"):
                await create(model="m", input="more", previous_response_id=second.id)

    asyncio.run(main())
    assert list(map(shown, engine.prompts)) == [[noise], [noise], [FIRST], [FIRST]]


class Showing(Environment, Harness):
    """Shows two images in turn, retries, and then changes the first image but no text."""

    name = "showing"

    def __init__(self, http):
        self.http = http

    def open(self, task, group_seed, seed):
        return self

    async def run(self, chat):
        client = openai.AsyncOpenAI(base_url=f"{chat.url}/v1", api_key="none", http_client=self.http)  # fmt: skip
        create, messages = client.chat.completions.create, [user(CHAT_COMPLETIONS, "a", FIRST)]
        reply = await create(model="m", messages=messages)
        messages += [reply.choices[0].message.model_dump(), user(CHAT_COMPLETIONS, SECOND)]
        await create(model="m", messages=messages)
        retry = {"x-stainless-retry-count": "1"}
        for first in (FIRST, image(2)):
            messages[0] = user(CHAT_COMPLETIONS, "a", first)
            await self.http.post(f"{chat.url}/v1/chat/completions", json={"messages": messages}, headers=retry)  # fmt: skip
        return Grade(1.0)


def recorded(engine, renderer):
    async def main():
        async with endpoint_and_client() as (endpoint, http):
            runner = RolloutRunner(TokenChatModel(engine, renderer), 8, recorder=endpoint.record)
            groups = [GroupRequest(Showing(http), Task("t", {}), seed=0)]
            return await runner.run(groups, 1, EpisodeLimits(SamplingParams(6), 4, 400, 60))

    return asyncio.run(main())[0].rollouts[0]


def test_a_harnesss_images_are_recorded_and_told_apart_by_their_hash(renderer):
    rollout = recorded(engine := Looking(renderer), renderer)
    assert len(rollout.turns) == len(engine.prompts) == 3
    assert list(map(shown, rollout.segments)) == [[FIRST, SECOND], [image(2), SECOND]]
    assert rollout.segments[0].response_token_ids[:3] == engine.ids
    assert rollout.turns[2].context_start == 4


def test_a_harnesss_image_for_a_text_model_leaves_no_reward():
    grade = recorded(Reciting(test_chat_api.CHAT, "a"), test_chat_api.CHAT).grade
    assert (grade.reward, "cannot read images" in grade.detail) == (None, True)


@asynccontextmanager
async def replica_of(folder, renderer):
    """Gives its client, and the paths that it is asked for."""
    model = load_model(ModelSource(str(folder)), torch.device("cpu"), torch.float32)
    engine, size = ServedEngine(model, renderer.decode, 8), len(renderer.tokenizer)
    paths, listener = [], listen("127.0.0.1", 0, "", "")

    class Noting(TokenApi):
        async def handle(self, path, request, send):
            paths.append(path)
            return await super().handle(path, request, send)

    tokens = Noting(ServedModel("tiny", engine, renderer, size, 400), allows_updates=True)
    async with run_model_server(ChatService(TokenChatModel(engine, renderer), 400), listener, "", tokens):  # fmt: skip
        client = VllmClient(url_of(listener), "", 8, processor=renderer.processor)
        try:
            await client.start()
            yield client, paths
        finally:
            await client.close()


def test_a_replica_is_sent_a_groups_image_once_and_samples_exactly(folder, renderer, monkeypatch):
    monkeypatch.setattr(uploaded_images, "MAX_UPLOADED_BYTES", 2 * uploaded_images.MIN_COUNTED_BYTES)  # fmt: skip
    prompt = tiny_vision.model_input(folder, "a", FIRST, "b", SECOND, "c")
    other = tiny_vision.model_input(folder, "a", image(2), "b", SECOND, "c")

    async def main():
        async with replica_of(folder, renderer) as (client, paths):
            group = (client.sample(prompt, SamplingParams(4, seed=n)) for n in range(4))
            samples = [(prompt, each) for each in await asyncio.gather(*group)]
            assert paths.count("/images") == 2
            for each in (other, prompt):  # the server has room for two images
                samples.append((each, await client.sample(each, SamplingParams(4))))
            assert paths.count("/images") > 3
            shorter = replace(prompt.images[0], stop=prompt.images[0].stop - 1)
            with pytest.raises(RunError, match="answers 400"):
                await client.sample(replace(prompt, images=(shorter, prompt.images[1])), SamplingParams(1))  # fmt: skip
            async with httpx.AsyncClient(verify=False) as http:
                span = {"sha256": FIRST.sha256, "start": 1, "stop": 9}
                for fields in ({"prompt": [5, 6]}, {"prompt": [5] * 9, "echo": True}):
                    response = await http.post(f"{client.url}/v1/completions", json=fields | {"images": [span]})  # fmt: skip
                    assert response.json()["error"]["param"].startswith("images")
            return samples

    plain = tiny_vision.plain_model(folder), tiny_vision.plain_processor(folder)
    for given, sample in asyncio.run(main()):
        ids = [*given.token_ids, *sample.token_ids]
        expected = tiny_vision.plain_logprobs(*plain, ids, shown(given))[-4:]
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
