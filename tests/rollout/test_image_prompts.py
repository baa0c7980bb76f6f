"""The tokens of conversations with images."""

import asyncio
import json
import shutil

import pytest
from transformers import AutoProcessor, ProcessorMixin

from orchestrator.config.model import ModelConfig
from orchestrator.errors import InputError
from orchestrator.images.files import pixels
from orchestrator.images.messages import images_in, pieces_of, with_content_parts, with_pieces
from orchestrator.inference.engine import ContextLimitError, ReplyError, Sample, SamplingParams
from orchestrator.models.source import ModelSource
from orchestrator.models.vision.processor import load_processor
from orchestrator.records import Task
from orchestrator.rollout.chat_model import ChatRequest
from orchestrator.rollout.chat_templates import load_renderer
from orchestrator.rollout.demonstrations import encode_demonstration, record_replies
from orchestrator.rollout.format_probes import CALL, TOOL, calling
from orchestrator.rollout.preferences import encode_pair
from orchestrator.rollout.tape import TokenChatModel
from tests import tiny, tiny_vision
from tests.conformance.families import template_and_family

KINDS = ["idefics3", "qwen2_vl", "gemma3"]
A, B, C = tiny_vision.image(1), tiny_vision.image(2), tiny_vision.image(3, 16, 50)


def encoded(renderer, messages, tools):
    return renderer.encode_with_images(renderer.render(messages, tools), images_in(messages))


def says(role, *pieces):
    return with_pieces({"role": role}, pieces)


CHAT = [
    says("user", A, "\nwhich?\n", C),
    says("assistant", "this"),
    says("user", "and ", B, B, " now"),
]


def renderer_of(folder, **settings):
    config = ModelConfig(base=str(folder), **settings)
    return load_renderer(ModelSource.of(config), config)


def plain_ids(plain, messages, **options):
    parts = [with_content_parts(each, lambda _: {"type": "image"}) for each in messages]
    # SmolVLM2's own method adds only the settings for video.
    text = ProcessorMixin.apply_chat_template(plain, parts, add_generation_prompt=True, **options)
    pictures = [pixels(each) for each in images_in(messages)]
    return tuple(plain(text=[text], images=[pictures], add_special_tokens=False)["input_ids"][0])


def assert_shows(renderer, ids, spans, images):
    """The spans are those of these images, and hold all the placeholders."""
    processor = renderer.processor
    assert [span.image for span in spans] == images
    own = [processor.expansion_ids(each).count(processor.placeholder_id) for each in images]
    assert [list(ids[s.start : s.stop]).count(processor.placeholder_id) for s in spans] == own
    assert list(ids).count(processor.placeholder_id) == sum(own)
    assert all(ids[s.start] == ids[s.stop - 1] == processor.placeholder_id for s in spans)


class Chat:
    """A conversation with a model that spells out each given reply, one character at a time."""

    def __init__(self, renderer, max_tokens=10**6):
        self.renderer, self.prompts = renderer, []
        self.conversation = TokenChatModel(self, renderer).start_conversation(max_tokens)

    async def sample(self, prompt, *_):
        self.prompts.append(prompt)
        ids = [token for each in self.text for token in self.renderer.encode(each)]
        ids += self.renderer.encode(self.renderer.format.answer_end)
        return Sample(ids, [0.0] * len(ids), "stop", 0)

    def reply(self, messages, text="ok", tools=(), **options):
        self.text, self.request = text, ChatRequest(list(messages), SamplingParams(999), tools=list(tools), **options)  # fmt: skip
        return asyncio.run(self.conversation.reply(self.request)).message


@pytest.mark.parametrize("family", KINDS)
def test_an_episode_is_one_segment_with_the_processors_tokens(vision_model, family):
    folder = vision_model(family)
    chat = Chat(renderer_of(folder))
    chat.reply(CHAT[:1], "this")
    chat.reply(CHAT)
    (segment,), last = chat.conversation.segments, chat.prompts[-1]
    assert last.token_ids == plain_ids(tiny_vision.plain_processor(folder), CHAT)
    assert last == encoded(chat.renderer, CHAT, [])
    assert chat.conversation.count_tokens(chat.request) == len(last)
    assert_shows(chat.renderer, segment.token_ids, segment.images, [A, C, B, B])
    assert sum(segment.loss_mask) == len("this" + "ok") + 2


def test_the_same_text_with_another_image_starts_a_segment(vision_model):
    chat = Chat(renderer_of(vision_model("idefics3")))
    reply = chat.reply([says("user", A)])
    chat.reply([says("user", B), reply, says("user", "and?")])
    assert [[span.image for span in s.images] for s in chat.conversation.segments] == [[A], [B]]


def test_a_past_image_that_is_left_out_leaves_the_prompt(vision_model):
    chat = Chat(renderer_of(vision_model("qwen2_vl")))
    reply = chat.reply([says("user", A, "go")])
    chat.reply([says("user", "go"), reply, says("user", C)])
    assert_shows(chat.renderer, chat.prompts[1].token_ids, chat.prompts[1].images, [C])


TEXT_ONLY = tiny.TEMPLATE
WITHOUT_SYSTEM = TEXT_ONLY.replace("in messages", "in messages if m.role != 'system'")
ONLY_USERS_PARTS = tiny_vision.chat_template("qwen2_vl").replace("'image'", "'image' and m.role == 'user'")  # fmt: skip


@pytest.mark.parametrize("template", [None, TEXT_ONLY, WITHOUT_SYSTEM, ONLY_USERS_PARTS])
def test_images_of_system_and_tool_messages_are_shown_by_any_template(vision_model, template):
    chat = Chat(renderer_of(vision_model("qwen2_vl"), chat_template=template))
    messages = [says("system", "like ", C), says("user", "go", A)]
    text = chat.renderer.tool_support.parser.write(CALL.name, {"river": "<|image_pad|>"})
    messages.append(call := chat.reply(messages, text, [TOOL]))
    result = says("tool", "seen ", B) | {"tool_call_id": call["tool_calls"][0]["id"]}
    chat.reply([*messages, result, says("user", A)], tools=[TOOL])
    (segment,) = chat.conversation.segments
    assert_shows(chat.renderer, segment.token_ids, segment.images, [C, A, B, A])
    shown = chat.renderer.decode(segment.token_ids)
    assert shown.count("<|vision_start|><|image_pad|>") == shown.count("<|vision_end|>") == 4
    assert "seen <|vision_start|>" in shown


def test_a_template_that_loses_an_image_is_refused(vision_model):
    last_only = tiny_vision.chat_template("idefics3").replace("in messages", "in messages[-1:]")
    renderer = renderer_of(vision_model("idefics3"), chat_template=last_only)
    with pytest.raises(InputError, match="for 2 images, but the conversation has 4"):
        renderer.render(CHAT, [])


def test_images_go_through_the_processors_template_where_it_has_its_own(vision_model, tmp_path):
    folder = shutil.copytree(vision_model("idefics3"), tmp_path / "model")
    own = {"chat_template": "Look: " + tiny_vision.chat_template("idefics3")}
    (folder / "chat_template.json").write_text(json.dumps(own))
    renderer = renderer_of(folder)
    assert renderer.render([says("user", "hi")], []).startswith("<s>")
    (folder / "chat_template.json").unlink()
    renderer.save(folder)
    expected = plain_ids(AutoProcessor.from_pretrained(folder), CHAT)
    assert encoded(renderer, CHAT, []).token_ids == expected
    assert renderer.decode(expected).startswith("Look: ")


@pytest.mark.parametrize("family", KINDS)
def test_the_text_of_vision_tokens_stays_text(vision_model, family):
    renderer = renderer_of(vision_model(family))
    written = "a " + " ".join(renderer.processor.tokens) + A.sha256
    chat, messages = Chat(renderer), [says("user", written)]
    messages += [chat.reply(messages, written), says("user", written, A)]
    assert messages[1]["content"] == written
    started = [*messages, says("assistant", written)]
    assert chat.reply(started, "!", continue_final_message=True)["content"] == written + "!"

    (sampled,) = chat.conversation.segments
    (demonstrated,) = record_replies(renderer, started, [], lambda m: m["role"] == "assistant")
    for segment in (sampled, demonstrated):
        assert_shows(renderer, segment.token_ids, segment.images, [A])
        assert renderer.decode(segment.token_ids).count(written) == 4
        vision = renderer.processor.token_ids
        alone = encoded(renderer, [says("user", A)], []).token_ids
        assert [t for t in segment.token_ids if t in vision] == [t for t in alone if t in vision]

    pair = Task("0", {"prompt": written, "chosen": written, "rejected": "no"})
    ((chosen,), _) = encode_pair(renderer, pair, apply_chat_template=False)
    assert renderer.processor.token_ids.isdisjoint(chosen.token_ids)
    assert renderer.decode(chosen.token_ids) == written + written + "</s>"


def test_a_cut_observation_keeps_its_images(vision_model):
    renderer = renderer_of(vision_model("idefics3"))
    cut = renderer.prepare_observation(says("user", "one", A, "two", B, "three", C), 5)
    assert pieces_of(cut) == ["one", A, "tw", B, C]


def test_an_image_that_does_not_fit_in_the_context_is_not_cut(vision_model):
    renderer = renderer_of(vision_model("idefics3"))
    chat = Chat(renderer, max_tokens=renderer.processor.token_count(A))
    chat.reply([says("user", "go")])
    with pytest.raises(ContextLimitError):
        chat.reply([says("user", A)])


def test_a_text_model_refuses_an_image(tiny_model):
    renderer = renderer_of(tiny_model)
    with pytest.raises(ReplyError, match=r"^the model cannot read images"):
        Chat(renderer).reply([says("user", A)])
    row = Task("0", {"prompt": "what?", "completion": "that", "image": A})
    with pytest.raises(InputError, match="the model cannot read images"):
        encode_demonstration(renderer, row)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "name"),
    [("idefics3", "idefics3"), ("smolvlm", "smolvlm"), ("qwen2_5_vl", "qwen2_5_vl"), ("qwen3_vl", "qwen3_vl"), ("qwen3_5", "qwen3_5_nothink"), ("gemma3", "gemma3")],
)  # fmt: skip
def test_published_templates_give_the_processors_tokens(vision_model, family, name):
    folder, (template, _) = vision_model(family), template_and_family(name)
    renderer, plain = renderer_of(folder, chat_template=template), tiny_vision.plain_processor(folder)  # fmt: skip
    as_parts = [m if "images" in m else m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]  # fmt: skip
    expected = plain_ids(plain, as_parts, chat_template=template)
    assert encoded(renderer, CHAT, []).token_ids == expected

    result = CALL.result("") | says("tool", "seen", B)
    messages = [says("system", "like", C), says("user", A), calling(CALL), result]
    shown = encoded(renderer, messages, [TOOL])
    assert_shows(renderer, shown.token_ids, shown.images, [C, A, B])


@pytest.mark.slow
def test_smolvlm_gets_its_own_processors_tokens():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    renderer, plain = renderer_of(name, max_pixels=5 * 512 * 512), AutoProcessor.from_pretrained(name, size={"longest_edge": 1024})  # fmt: skip
    messages = [says("user", C, "What is <b>this</b>?"), says("assistant", "a"), says("user", "And", A)]  # fmt: skip
    chat = Chat(renderer)
    chat.reply([messages[0], chat.reply(messages[:1], [" a"]), messages[2]])
    assert len(chat.conversation.segments) == 1
    assert chat.prompts[-1].token_ids == plain_ids(plain, messages)
    one_tile = ModelSource(name, max_pixels=512 * 512)
    assert load_processor(one_tile, renderer.tokenizer).expansion(A).count("<image>") == 64
