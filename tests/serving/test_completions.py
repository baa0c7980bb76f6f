"""Text completions and logprobs, through the official client."""

import asyncio
from types import SimpleNamespace

import openai
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from orchestrator.inference.builtin import logprobs
from orchestrator.inference.builtin.served import ServedEngine
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.serving.address import listen, url_of
from orchestrator.serving.model_server import ChatService, run_model_server
from orchestrator.serving.token_api import ServedModel, TokenApi
from tests import tiny
from tests.model_server import HELLO, Reciting, byte_tokenizer
from tests.serving.test_chat_api import ROUTE, body, client_of

LETTERS, BYTES = Renderer(tiny.tokenizer(), {}), Renderer(byte_tokenizer(), {})
WARM = {"temperature": 0.6, "top_p": 0.9, "seed": 3, "max_tokens": 12}


def ask(model, renderer, *requests):
    """Returns each request's reply, its chunks or its error. `model` may be an engine."""
    engine = model if isinstance(model, Reciting) else ServedEngine(model, renderer.decode, 16)
    size = len(renderer.tokenizer)
    chat = ChatService(TokenChatModel(engine, renderer, "tiny", size), 64)

    async def reply(client, request):
        api = client.chat.completions if "messages" in request else client.completions
        try:
            answer = await api.create(model="any", **request)
            return [chunk async for chunk in answer] if request.get("stream") else answer
        except openai.APIError as error:
            return error

    async def main():
        tokens = TokenApi(ServedModel("tiny", engine, renderer, size, 64), allows_updates=False)
        listener = listen("127.0.0.1", 0, "", "")
        http = openai.DefaultAsyncHttpxClient(verify=False, trust_env=False)
        options = {"api_key": "none", "max_retries": 0, "http_client": http}
        async with (
            run_model_server(chat, listener, "", tokens),
            openai.AsyncOpenAI(base_url=f"{url_of(listener)}/v1", **options) as client,
        ):
            return [await reply(client, each) for each in requests]

    return asyncio.run(main())


class Continuing(Reciting):
    async def sample(self, prompt, params, affinity, cache, on_token, adapter):
        return await super().sample(prompt, params, affinity, cache, on_token)


@torch.no_grad()
def plain(model, ids):
    """The logprobs of every token of the vocabulary, after each token but the last."""
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, :-1].log_softmax(-1)


def parts(chunks, index=0):
    return [choice for chunk in chunks for choice in chunk.choices if choice.index == index]


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "granite", "mamba"])
def test_logprobs_of_the_prompt_and_the_completion_are_a_plain_passes(architecture, monkeypatch):
    monkeypatch.setattr(logprobs, "LOGITS_AT_ONCE", 3 * len(tiny.VOCABULARY))
    model, texts = tiny.model(architecture), ["1 + 2 = about", "x"]
    request = {"prompt": texts, "n": 2, "echo": True, "logprobs": 3} | WARM
    (reply,) = ask(model, LETTERS, request)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    for choice in reply.choices:
        text, found = texts[choice.index // 2], choice.logprobs
        ids = [*LETTERS.tokenizer.encode(text), *choice.token_ids]
        assert found.tokens == [tiny.VOCABULARY[each] for each in ids]
        assert choice.text == "".join(found.tokens[1:]).removesuffix("</s>")
        assert found.text_offset == [len("".join(found.tokens[1:n])) for n in range(len(ids))]
        assert (found.token_logprobs[0], found.top_logprobs[0]) == (None, None)
        for n, row in enumerate(plain(model, ids), start=1):
            best = {tiny.VOCABULARY[i]: float(row[i]) for i in [*row.topk(3).indices, ids[n]]}
            assert found.top_logprobs[n] == pytest.approx(best, abs=1e-4)
            assert found.token_logprobs[n] == pytest.approx(float(row[ids[n]]), abs=1e-4)
    assert reply.choices[0].token_ids != reply.choices[1].token_ids
    assert reply.usage.prompt_tokens == 13 + 2
    assert reply.usage.completion_tokens == sum(len(each.token_ids) for each in reply.choices)


def test_each_form_of_a_prompt_gives_the_same_and_only_a_run_gets_tempered_logprobs():
    model, ids = tiny.model(), LETTERS.tokenizer.encode("1 + 2")
    forms = [{"prompt": each, "logprobs": 0} | WARM for each in ("1 + 2", "<s>1 + 2", ids, [ids])]
    training = forms[2] | {"extra_body": {"return_token_ids": True}}
    scoring = forms[0] | {
        "echo": True,
        "max_tokens": 0,
        "extra_body": {"add_special_tokens": False},
    }
    *same, trained, scored = (r.choices[0] for r in ask(model, LETTERS, *forms, training, scoring))
    assert same == [same[0]] * 4
    for choice, temperature in (same[0], 1.0), (trained, 0.6):
        expected = tiny.plain_logprobs(model, ids, same[0].token_ids, temperature).tolist()
        assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=1e-4)
    expected = tiny.plain_logprobs(model, ids[1:2], ids[2:]).tolist()
    assert scored.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    assert (scored.text, scored.finish_reason) == ("1 + 2", "length")


def test_a_stream_has_the_text_the_logprobs_and_the_usage_of_the_whole():
    request = {"prompt": "Grüß", "n": 2, "echo": True, "logprobs": 2} | WARM
    streaming = request | {"stream": True, "stream_options": {"include_usage": True}}
    whole, chunks = ask(tiny.model(vocab_size=len(BYTES.tokenizer)), BYTES, request, streaming)
    assert whole.choices[0].logprobs.tokens[2:4] == ["bytes:\\xc3", "bytes:\\xbc"]
    assert whole.choices[0].logprobs.text_offset[:7] == [0, 1, 2, 2, 3, 3, 4]
    for choice in whole.choices:
        *earlier, last = own = parts(chunks, choice.index)
        assert "".join(each.text for each in own) == choice.text
        for key, values in choice.logprobs:
            assert [value for each in own for value in getattr(each.logprobs, key)] == values
        assert {each.finish_reason for each in earlier} == {None}
        assert last.finish_reason == choice.finish_reason
    assert (chunks[-1].choices, chunks[-1].usage) == ([], whole.usage)


def test_a_stream_holds_back_what_may_become_a_stop_string_or_a_character():
    request = {"prompt": "a", "stop": "END", "max_tokens": 40}
    engine = Continuing(BYTES, "é ENE 🦦 END no")
    whole, chunks = ask(engine, BYTES, request, request | {"stream": True})
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == ("é ENE 🦦 ", "stop")
    assert [each.text for each in parts(chunks)] == ["é", " ", "EN", "E ", "🦦", " ", ""]
    assert engine.asked[0][0] == "a"


def test_a_sentencepiece_completion_keeps_its_first_space_and_spells_its_bytes():
    pieces = ["<s>", "</s>", "▁a", "▁b", "<0xC3>", "<0xA9>"]
    core = Tokenizer(models.WordLevel({each: n for n, each in enumerate(pieces)}, "<s>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    renderer = Renderer(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>"), {})
    (reply,) = ask(Continuing(renderer, "b a"), renderer, {"prompt": "a"})
    assert reply.choices[0].text == " b a"
    request = {"prompt": [2, 3, 4, 5], "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = ask(tiny.model(), renderer, request)[0].choices
    assert choice.logprobs.tokens == [" a", " b", "bytes:\\xc3", "bytes:\\xa9"]
    assert (choice.text, choice.logprobs.text_offset) == ("a bé", [0, 1, 3, 3])


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_chat_logprobs_are_a_plain_passes_whole_and_streamed(architecture):
    model = tiny.model(architecture)
    request = {"messages": HELLO, "logprobs": True, "top_logprobs": 4, "n": 3} | WARM
    request |= {"max_tokens": 40}
    whole, chunks, without = ask(
        model, LETTERS, request, request | {"stream": True}, {"messages": HELLO} | WARM
    )
    prompt = LETTERS.encode(LETTERS.render(HELLO, []))
    for choice in whole.choices:
        entries = choice.logprobs.content
        assert b"".join(bytes(each.bytes) for each in entries).decode() == choice.message.content
        ids = [tiny.VOCABULARY.index(each.token) for each in entries]
        rows = plain(model, prompt + ids)[len(prompt) - 1 :]
        for entry, token, row in zip(entries, ids, rows, strict=True):
            best = {tiny.VOCABULARY[i]: float(row[i]) for i in row.topk(4).indices}
            assert entry.logprob == pytest.approx(float(row[token]), abs=1e-4)
            assert {e.token: e.logprob for e in entry.top_logprobs} == pytest.approx(best, abs=1e-4)
        streamed = [each.logprobs.content for each in parts(chunks, choice.index) if each.logprobs]
        assert [entry for each in streamed for entry in each] == entries
        assert len(streamed) > len(entries) / 2
    assert without.choices[0].logprobs is None


def test_bad_completions_are_refused_by_name():
    cases = [
        ({"prompt": ""}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": ["a"] * 65, "n": 2}, "n"),
        ({"prompt": "word " * 1_400_000}, "max_tokens"),
        ({"prompt": ["a", "b" * 60]}, "max_tokens"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
        ({"prompt": "a", "n": 2, "extra_body": {"episode": "e"}}, "episode"),
        (
            {"prompt": "a", "extra_body": {"response_format": {"type": "json_object"}}},
            "response_format",
        ),
    ]
    errors = ask(Continuing(BYTES, "x"), BYTES, *(request for request, _ in cases))
    assert [(each.status_code, each.param) for each in errors] == [(400, p) for _, p in cases]


def test_a_failure_within_a_stream_reaches_the_client():
    class Failing(Continuing):
        async def sample(self, *arguments):
            await super().sample(*arguments)
            raise MemoryError("full")

    (error,) = ask(Failing(BYTES, "ab"), BYTES, {"prompt": "a", "stream": True})
    assert error.message == "MemoryError: full"


def test_a_server_without_weights_refuses_logprobs():
    async def main():
        async with client_of(SimpleNamespace(name="remote")) as client:
            return await client.post(ROUTE, **body(logprobs=True))

    assert "logprobs: needs the model's weights" in asyncio.run(main()).text
