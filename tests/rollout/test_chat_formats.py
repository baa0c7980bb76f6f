"""Formats that are learned from small templates, each with marks that no real model has."""

import asyncio
import json
from datetime import datetime
from itertools import compress

import pytest
from transformers import LlamaTokenizer

from orchestrator.errors import InputError
from orchestrator.inference.engine import Sample, SamplingParams
from orchestrator.records import Task
from orchestrator.rollout.chat_model import ChatRequest
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.demonstrations import encode_demonstration
from orchestrator.rollout.round_trip import check_round_trip
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.thinking import split_thinking
from tests import tiny
from tests.model_server import DOUBLE, HELLO, byte_tokenizer
from tests.project import Project

TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALLS = "{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"


def template(reply="{{ m.content }}", end="<|over|>", prompt=""):
    return (
        f"{TOOLS}{{% for m in messages %}}<|{{{{ m.role }}}}|>{{% if m.role == 'assistant' %}}"
        f"{reply}{CALLS}{{% else %}}{{{{ m.content }}}}{{% endif %}}{end}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|assistant|>{prompt}{{% endif %}}"
    )


def keyed(key):
    return f"{{% if m.{key} %}}<muse>{{{{ m.{key} }}}}</muse>{{% endif %}}{{{{ m.content }}}}"


PLAIN = template()
KEYED = template(keyed("reasoning"))
OPENS = template("{{ m.content.split('</muse>')[-1] }}", prompt="<muse>\n")
CLOSES = template(keyed("thinking"), prompt="<muse></muse>")
NO_END = template(keyed("reasoning_content"), end="")
WRAPS = template("<|say|>{{ m.content }}<|said|>")
ALWAYS_PROMPTS = KEYED.replace("if add_generation_prompt", "if true")
LOOPS_OVER_TOOLS = "{% for tool in tools %}{{ tool.function.name }}{% endfor %}" + KEYED
IN_PARTS = (
    "{% for m in messages %}<|{{ m.role }}|>{% for p in m.content %}{% if p.type == 'thinking' %}"
    "<muse>{{ p.thinking }}</muse>{% else %}{{ p.text }}{% endif %}{% endfor %}<|over|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
AS_A_PLAY = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CHANNELS = (
    TOOLS + "{% for m in messages %}<|{{ m.role }}|>{% if m.role != 'assistant' %}"
    "{{ m.name }}<|text|>{{ m.content }}<|next|>{% else %}{% if m.thinking %}"
    "<|lane|>inner<|text|>{{ m.thinking }}<|next|><|assistant|>{% endif %}{% if m.tool_calls %}"
    "{% set f = m.tool_calls[0].function %}<|lane|>run {{ f.name }}<|text|>{{ f.arguments | tojson }}"
    "<|wait|>{% else %}<|lane|>outer<|text|>{{ m.content }}<|over|>{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
MARKS = [f"<|{name}|>" for name in ("over", "user", "assistant", "tool", "say", "said")]
MARKS += [f"<|{name}|>" for name in ("lane", "text", "next", "wait")]

THOUGHT_OUT = {"role": "assistant", "content": "42", "reasoning_content": "Hm."}
FUNCTION = {"name": "double", "arguments": {"a": 21}}
CALLING = THOUGHT_OUT | {"content": "", "tool_calls": [{"id": "call00001", "function": FUNCTION}]}
RESULT = {"role": "tool", "content": "It is 42.", "tool_call_id": "call00001", "name": "double"}


def renderer(source, has_tokens=True, **more):
    tokenizer = byte_tokenizer(source)
    tokenizer.add_tokens([*MARKS, "<muse>", "</muse>", "<td>"] * has_tokens)
    return Renderer(tokenizer, {}, **more)


class Rambling:
    """Says each of its texts in turn, and would go on after it if nothing stopped it."""

    def __init__(self, chat, *texts):
        self.chat, self.texts, self.prompts = chat, list(texts), []

    async def sample(self, prompt, params, affinity="", cache=None, on_token=None):
        self.prompts.append(self.chat.decode(list(prompt.token_ids)))
        ids = []
        for token in self.chat.encode(self.texts.pop(0) + " and on")[: params.max_new_tokens]:
            ids.append(token)
            if on_token:
                on_token(token)
            text = self.chat.decode(ids)
            if token in params.stop_token_ids or any(stop in text for stop in params.stop):
                return Sample(ids, [0.0] * len(ids), "stop", 0)
        return Sample(ids, [0.0] * len(ids), "length", 0)


class Talk:
    def __init__(self, chat, *texts):
        self.engine, self.pieces = Rambling(chat, *texts), []
        self.conversation = TokenChatModel(self.engine, chat).start_conversation(9999)

    def ask(self, messages=HELLO, limit=999, **more):
        request = ChatRequest(messages, SamplingParams(limit), **more)
        return asyncio.run(self.conversation.reply(request, self.pieces.append))


def taught(chat, *replies, **columns):
    row = Task("", {"messages": [*HELLO, *replies], **columns}, "demos.jsonl:1")
    segments = encode_demonstration(chat, row).segments
    return [chat.decode(compress(s.response_token_ids, s.loss_mask)) for s in segments]


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (PLAIN, "<think>Hm.</think>42<|over|>"),
        (KEYED, "<muse>Hm.</muse>42<|over|>"),
        (template(keyed("scratchpad")), "<muse>Hm.</muse>42<|over|>"),
        (OPENS, "Hm.\n</muse>42<|over|>"),
        (CLOSES, "<muse>Hm.</muse>42<|over|>"),
        (NO_END, "<muse>Hm.</muse>42<|user|>"),
        (IN_PARTS, "<muse>Hm.</muse>42<|over|>"),
        (WRAPS, "<|say|><think>Hm.</think>42<|said|><|over|>"),
        (AS_A_PLAY, " <think>Hm.</think>42\n\n</s>"),
        (CHANNELS, "<|lane|>inner<|text|>Hm.<|next|><|assistant|><|lane|>outer<|text|>42<|over|>"),
        (ALWAYS_PROMPTS, "<muse>Hm.</muse>42<|over|>"),
        (LOOPS_OVER_TOOLS, "<muse>Hm.</muse>42<|over|>"),
        (template(end="<|said|><|over|>"), "<think>Hm.</think>42<|said|><|over|>"),
        (None, "<think>Hm.</think>42</s>"),
    ],
)
def test_thinking_is_taught_in_the_models_marks_and_read_back_without_them(
    source, target, has_tokens
):
    chat = renderer(source, has_tokens)
    check_round_trip(chat, with_tools=False)
    inline = {"role": "assistant", "content": "<think>Hm.</think>42"}
    with_eos = target if has_tokens or target.endswith("</s>") else f"{target}</s>"
    assert taught(chat, THOUGHT_OUT) == taught(chat, inline) == [with_eos]
    talk = Talk(chat, target)
    reply = talk.ask()
    assert reply.content.replace("\n", "") == "<think>Hm.</think>42"
    assert (reply.turn.text, reply.turn.finish_reason) == (reply.content, "stop")
    assert "".join(talk.pieces) == reply.content


@pytest.mark.parametrize("content", ["<think>Hm.</think>42", "<think>\nHm.\n</think>\n\n42"])
def test_think_tags_are_spaced_as_the_prompt_spaces_them(content):
    chat = renderer(OPENS.replace("muse", "think"))
    inline = {"role": "assistant", "content": content}
    assert taught(chat, inline) == taught(chat, THOUGHT_OUT) == ["Hm.\n</think>\n\n42<|over|>"]


def test_a_reply_without_thinking_closes_what_the_prompt_opens():
    assert taught(renderer(OPENS), {"role": "assistant", "content": "42"}) == [
        "\n</muse>42<|over|>"
    ]


def test_a_reply_in_plain_text_ends_at_the_next_speaker():
    assert Talk(renderer(AS_A_PLAY), " 42\n\nuser: more").ask().content == "42"


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (KEYED, "<muse>so </think>42<|over|>"),
        (OPENS, "so </think>42<|over|>"),
        (CHANNELS, "<|lane|>inner<|text|>so </think>42<|over|>"),
    ],
)
def test_only_the_models_own_mark_ends_its_thinking(source, text):
    call = '<tool_call>{"name": "double", "arguments": {}}</tool_call>'
    reply = Talk(renderer(source), text.replace("42", f"42{call}")).ask(tools=[DOUBLE])
    assert split_thinking(reply.content)[1:] == ("", True)
    assert not reply.turn.tool_calls


def test_a_reply_that_is_cut_off_in_a_header_has_no_mark_for_an_answer():
    chat, text = renderer(CHANNELS), "<|lane|>inner<|text|>a<|next|><|assistant|><|lane|>out"
    assert Talk(chat, text).ask(limit=len(chat.encode(text))).content == "<think>a</think>"


def test_a_declared_eos_that_stands_within_a_turn_does_not_end_it():
    inner = renderer(CHANNELS).encode("<|next|>")
    assert renderer(CHANNELS, declared_eos_ids=inner).eos_ids.isdisjoint(inner)


@pytest.mark.parametrize(
    ("source", "call_end"),
    [(PLAIN, "<|over|>"), (KEYED, "<|over|>"), (NO_END, "<|tool|>"), (CHANNELS, "<|wait|>")],
)
def test_an_episode_with_a_call_is_one_segment_and_the_same_as_in_sft(source, call_end):
    chat = renderer(source)
    check_round_trip(chat, with_tools=True)
    (target,) = taught(chat, CALLING, RESULT, THOUGHT_OUT, tools=[DOUBLE])
    call, answer = target.split(call_end, 1)
    respaced = call.replace('"a": 21', '"a":21') + call_end
    talk = Talk(chat, respaced, answer)
    first = talk.ask(tools=[DOUBLE])
    (made,) = first.turn.tool_calls
    assert (first.content, made.name, made.arguments) == ("<think>Hm.</think>", "double", {"a": 21})
    second = talk.ask([*HELLO, first.message, made.result("It is 42.")], tools=[DOUBLE])
    assert second.content == "<think>Hm.</think>42"
    (segment,) = talk.conversation.segments
    assert chat.decode(compress(segment.response_token_ids, segment.loss_mask)) == respaced + answer
    assert "It is 42." in talk.engine.prompts[1].partition(respaced)[2]


def test_text_beside_a_call_is_streamed_without_the_marks_between_messages():
    chat = renderer(CHANNELS)
    (target,) = taught(chat, CALLING | {"content": "Wait."}, tools=[DOUBLE])
    talk = Talk(chat, target)
    reply = talk.ask(tools=[DOUBLE])
    assert reply.content == "".join(talk.pieces) == "<think>Hm.</think>Wait."
    assert len(reply.turn.tool_calls) == 1


def test_a_call_ends_at_its_own_mark_where_an_answer_ends_like_any_message():
    chat = renderer(CHANNELS.replace("<|over|>", "<|next|>"))
    check_round_trip(chat, with_tools=True)
    assert chat.format.ends == ("<|user|>", "<|wait|>")


def test_empty_thinking_that_the_template_writes_before_a_call_is_no_part_of_the_call():
    source = KEYED.replace("if m.reasoning", "if m.reasoning or m.tool_calls")
    check_round_trip(renderer(source), with_tools=True)


def test_a_call_is_taught_without_a_header_that_is_spaced_differently_in_the_prompt():
    source = OPENS.replace("{% if add_generation_prompt %}", "{% if add_generation_prompt %}  ")
    (target,) = taught(renderer(source), CALLING, tools=[DOUBLE])
    assert target.startswith("Hm.\n</muse><tool_call>")


def test_an_end_of_turn_that_a_reply_quotes_does_not_shorten_it():
    quoting = {"role": "assistant", "content": "Write <|over|> last."}
    assert taught(renderer(ALWAYS_PROMPTS), quoting) == ["Write <|over|> last.<|over|>"]


@pytest.mark.parametrize("source", [PLAIN, KEYED])
def test_a_call_after_two_blocks_of_thinking_stays_as_it_was_sampled(source):
    chat = renderer(source)
    write = chat.format.thinking.write
    text = f"{write('a')}{write('b')}<tool_call>{json.dumps(FUNCTION)}</tool_call><|over|>"
    talk = Talk(chat, text, "42<|over|>")
    first = talk.ask(tools=[DOUBLE])
    talk.ask([*HELLO, first.message, first.turn.tool_calls[0].result("42")], tools=[DOUBLE])
    assert text in talk.engine.prompts[1]


def test_thinking_that_the_template_drops_from_a_past_call_is_not_put_back():
    call = f"<tool_call>{json.dumps(FUNCTION)}</tool_call>"
    talk = Talk(renderer(OPENS), f"Hm.</muse>{call}<|over|>", "</muse>42<|over|>")
    first = talk.ask(tools=[DOUBLE])
    talk.ask([*HELLO, first.message, first.turn.tool_calls[0].result("42")], tools=[DOUBLE])
    assert "Hm." not in talk.engine.prompts[1]
    assert len(talk.conversation.segments) == 2


def test_a_required_call_closes_the_thinking_that_the_prompt_opens():
    talk = Talk(renderer(OPENS), ' {"a": 21}}\n</tool_call><|over|>')
    reply = talk.ask(tools=[DOUBLE], tool_choice="required", required_tool="double")
    assert "<muse>\n\n</muse><tool_call>" in talk.engine.prompts[0]
    assert reply.turn.tool_calls[0].arguments == {"a": 21}


@pytest.mark.parametrize(
    ("source", "started", "prompt_end", "text", "content"),
    [
        (PLAIN, {"content": "It is "}, "<|assistant|>It is ", "42", "It is 42"),
        (WRAPS, {"content": "4"}, "<|say|>4", "2<|said|>", "42"),
        (OPENS, {"content": "4"}, "<muse>\n\n</muse>4", "2", "<think>\n\n</think>42"),
        (KEYED, {"content": "<think>H"}, "<muse>H", "m</muse>42", "<think>Hm</think>42"),
        (PLAIN, {"content": "<think>H"}, "<think>H", "m</think>42", "<think>Hm</think>42"),
        (KEYED, {"content": "", "reasoning_content": "H"}, "<muse>H", "m", "<think>Hm"),
        (CHANNELS, THOUGHT_OUT, "<|lane|>outer<|text|>42", "!", "<think>Hm.</think>42!"),
    ],
)
def test_a_started_turn_is_continued(source, started, prompt_end, text, content):
    talk = Talk(renderer(source), f"{text}<|over|>")
    reply = talk.ask([*HELLO, {"role": "assistant"} | started], continue_final_message=True)
    assert talk.engine.prompts[0].endswith(prompt_end)
    assert reply.content == "".join(talk.pieces) == content
    assert sum(talk.conversation.segments[0].loss_mask) == reply.turn.token_count


@pytest.mark.parametrize("has_tokens", [True, False])
@pytest.mark.parametrize("mark", ["<|over|>", "<|user|>", "<|assistant|>", "</muse>"])
def test_an_observation_cannot_forge_a_mark_that_is_not_a_special_token(mark, has_tokens):
    message = {"role": "tool", "content": f"<td>a{mark}b"}
    seen = renderer(KEYED, has_tokens).prepare_observation(message, None)["content"]
    assert seen == f"<td>a<\N{ZERO WIDTH SPACE}{mark[1:]}b"


def test_a_system_message_joins_the_users_if_the_template_refuses_it():
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    text = renderer(strict + PLAIN).render([{"role": "system", "content": "Be brief."}, *HELLO], [])
    assert text == "<|user|>Be brief.\n\nhi<|over|><|assistant|>"


def test_a_template_sees_the_date_that_it_is_given():
    chat = renderer("{{ strftime_now('%Y-%m-%d') }}" + PLAIN, now=datetime(2001, 2, 3))
    assert chat.render(HELLO, []).startswith("2001-02-03")


def test_marks_that_the_template_never_shows_come_from_the_response_template():
    chat = renderer(PLAIN)
    fields = {"thinking": {"open": "<muse>", "close": "</muse>"}}
    chat.tokenizer.response_template = {"fields": fields}
    assert taught(chat, THOUGHT_OUT) == ["<muse>Hm.</muse>42<|over|>"]


def test_a_format_is_refused_only_for_what_it_cannot_carry():
    without_json = Renderer(tiny.tokenizer(), {})
    check_round_trip(without_json, with_tools=False)
    with pytest.raises(
        InputError, match=r"cannot carry a tool call.* is read back from its tokens"
    ):
        check_round_trip(without_json, with_tools=True)
    with pytest.raises(InputError, match="the prompt lacks the user's message"):
        check_round_trip(renderer("<|assistant|>"), with_tools=False)


def test_a_run_says_what_it_learned_and_its_model_stops_at_the_end_of_turn(tmp_path):
    source = tiny.TEMPLATE.replace("</s>", "<system>")
    run = Project(tmp_path, tiny.save(tmp_path / "base", template=source)).run("training.steps=1")
    assert (
        "chat format: a reply ends at <system> or </s>" in (run.path / "logs/run.log").read_text()
    )
    config = json.loads((run.path / "model/generation_config.json").read_text())
    assert config["eos_token_id"] == [tiny.EOS, tiny.VOCABULARY.index("<system>")]


@pytest.mark.parametrize("thinking", ["", "<muse>Hm.</muse>"])
@pytest.mark.parametrize("answer", ["Use the `<muse>` tag.", "Put <muse> and </muse> around it."])
def test_a_mark_that_an_answer_mentions_is_text(thinking, answer):
    talk = Talk(renderer(KEYED), f"{thinking}{answer}<|over|>")
    assert talk.ask().content == "".join(talk.pieces) == thinking.replace("muse", "think") + answer


@pytest.mark.parametrize("end", [".", "=", ".\n"])
def test_punctuation_after_each_message_does_not_stop_a_reply(end):
    chat = renderer("{% for m in messages %}{{ m.content }}" + end + "{% endfor %}")
    assert Talk(chat, "x=4. So 2</s>").ask().content == "x=4. So 2"


def test_a_template_may_need_a_system_message_or_rewrite_the_question():
    strict = "{% if messages[0].role != 'system' %}{{ raise_exception('no') }}{% endif %}"
    chat = renderer(strict + KEYED)
    check_round_trip(chat, with_tools=True)
    assert taught(chat, THOUGHT_OUT) == ["<muse>Hm.</muse>42<|over|>"]
    check_round_trip(renderer("{{ messages[0].content | upper }}"), with_tools=False)


def with_prefix_space(source):
    pieces = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", "▁4", *map(chr, range(33, 127))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocab=vocabulary, merges=[("▁", "4")])
    tokenizer.chat_template = source
    return Renderer(tokenizer, {})


@pytest.mark.parametrize("space", ["", " "])
def test_a_tokenizer_that_adds_a_space_gives_a_conversation_its_usual_tokens(space):
    chat = with_prefix_space(template(space + "{{ m.content }}", end="</s>"))
    messages = [*HELLO, {"role": "assistant", "content": "42"}] * 2
    (segment,) = encode_demonstration(chat, Task("", {"messages": messages}, "a:1")).segments
    assert segment.token_ids == chat.encode(chat.render(messages, [], False))


def test_a_continued_turn_keeps_the_space_that_its_first_token_has():
    started = [*HELLO, {"role": "assistant", "content": "It is"}]
    talk = Talk(with_prefix_space(PLAIN), "42</s>")
    assert talk.ask(started, continue_final_message=True).content == "It is 42"


def test_a_long_reply_is_not_read_again_for_each_token_that_is_streamed():
    talk = Talk(renderer(PLAIN), "a" * 900 + "</s>")
    assert talk.ask().content.startswith(streamed := "".join(talk.pieces))
    assert len(streamed) > 890
    assert len(talk.pieces) < 450
