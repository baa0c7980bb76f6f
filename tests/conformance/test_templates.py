"""Every chat template that trl ships, without weights: what SFT would teach is replayed in an
episode, with real tools and graders. `test_learning.py` trains real models on the same lesson."""

import asyncio
import json
import re
from contextlib import suppress
from itertools import chain

import pytest

from orchestrator.algorithms.rejection_sampling import Candidate
from orchestrator.records import Task
from orchestrator.rollout.chat_model import ChatRequest
from orchestrator.rollout.demonstrations import encode_demonstration
from orchestrator.rollout.preferences import encode_pair
from orchestrator.rollout.round_trip import check_round_trip
from orchestrator.rollout.tape import TokenChatModel
from orchestrator.store.files import fields_of
from orchestrator.thinking import split_thinking
from tests.conformance import lessons, native
from tests.conformance.checkpoints import Checkpoint
from tests.conformance.families import CHATML_ON_A_BASE_MODEL, template_names
from tests.conformance.lessons import ANSWER, FIRST_THOUGHT, SECOND_THOUGHT, THINK_CALL_ANSWER
from tests.conformance.replay import (
    FULL_REWARD,
    LIMITS,
    Exchange,
    Pupil,
    run_episode,
    taught,
    tools_of,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=template_names())
def checkpoint(request):
    return Checkpoint.named(request.param)


def squeezed(text):
    return "".join(text.split())


def parts(text):
    thinking, answer, is_unfinished = split_thinking(text)
    assert not is_unfinished, text
    return thinking.strip(), answer.strip()


def written_calls(message):
    return [
        (c["function"]["name"], c["function"]["arguments"]) for c in message.get("tool_calls", ())
    ]


def assert_earns_full_reward(checkpoint, renderer, lesson):
    """Teaches the lesson, and checks that the episode is the lesson again."""
    exchanges = taught(renderer, lesson)
    pupil = Pupil(checkpoint, exchanges)
    rollout = run_episode(renderer, pupil, lesson)

    said = [checkpoint.decode(each.reply) for each in exchanges]
    assert rollout.grade.reward is not None, rollout.grade.detail
    calls = [call for turn in rollout.turns for call in turn.tool_calls]
    expected = [call for message in lesson for call in written_calls(message)]
    assert json.dumps([(c.name, c.arguments) for c in calls], sort_keys=True) == json.dumps(expected, sort_keys=True), said  # fmt: skip
    assert [m["role"] for m in rollout.messages] == [m["role"] for m in lesson], said
    for got, wanted in zip(rollout.messages, lesson, strict=True):
        if wanted["role"] == "assistant":
            thinking = wanted.get("reasoning_content", "")
            assert parts(got["content"]) == (thinking, wanted["content"]), said
        else:
            assert got["content"] == wanted["content"]
    assert {turn.finish_reason for turn in rollout.turns} == {"stop"}, f"nothing ends {said}"
    assert (rollout.stop_reason, rollout.grade.reward) == ("done", FULL_REWARD), rollout.grade
    pupil.assert_followed_the_lesson()

    last_prompt = checkpoint.decode(pupil.heard[-1])
    for message in lesson[:-1]:
        assert last_prompt.count(message["content"]), "a message is not shown"
    for _, arguments in expected:
        assert arguments.get("river", arguments.get("code")) in last_prompt, "a call is not shown"
    for tool in tools_of(lesson):
        first_prompt, function = checkpoint.decode(pupil.heard[0]), tool["function"]
        for text in (
            function["name"],
            function["description"],
            *function["parameters"]["required"],
        ):
            assert text in first_prompt, "a tool is not shown"
    return exchanges


def test_a_model_that_thinks_calls_and_answers_earns_full_reward(checkpoint):
    assert_earns_full_reward(checkpoint, checkpoint.thinking_renderer, THINK_CALL_ANSWER)


def test_a_rows_thinking_is_learned_even_where_the_template_turns_it_off(checkpoint):
    if not checkpoint.family.thinks_with:
        pytest.skip("the template's default is the one that the test above uses")
    assert_earns_full_reward(checkpoint, checkpoint.renderer, THINK_CALL_ANSWER)


def test_preflights_round_trip_passes(checkpoint):
    for renderer in {checkpoint.renderer, checkpoint.thinking_renderer}:
        check_round_trip(renderer, with_tools=True)


def test_awkward_arguments_and_a_second_round_survive_without_thinking(checkpoint):
    assert_earns_full_reward(checkpoint, checkpoint.renderer, lessons.TWO_ROUNDS)


def test_two_calls_in_one_reply_both_run(checkpoint):
    """Where a template holds only one call a reply, they are taught one after the other."""
    renderer, lesson = checkpoint.renderer, lessons.PARALLEL_CALLS
    if len(exchanges := taught(renderer, lesson)) > 2:
        both = native.rendering(
            checkpoint, lesson[:2], tools_of(lesson), {}, showing=["Usk", "Wye"]
        )
        assert not both
        lesson = lessons.CALLS_IN_TURN
        assert exchanges == taught(renderer, lesson)
    assert_earns_full_reward(checkpoint, renderer, lesson)


def test_words_beside_a_call_are_kept(checkpoint):
    renderer, (question, call, *rest) = checkpoint.thinking_renderer, THINK_CALL_ANSWER
    lesson = [question, call | {"content": "Let me look."}, *rest]
    pupil = Pupil(checkpoint, taught(renderer, lesson))
    rollout = run_episode(renderer, pupil, lesson)
    assert written_calls(rollout.messages[1]) == [lessons.CALL]
    words = "Let me look." if checkpoint.family.speaks_beside_calls else ""
    assert squeezed("".join(parts(rollout.messages[1]["content"]))) == squeezed(
        FIRST_THOUGHT + words
    )
    assert rollout.grade.reward == FULL_REWARD
    pupil.assert_followed_the_lesson()


def test_a_generated_row_teaches_the_tokens_that_were_sampled(checkpoint):
    """The pupil spells its words letter by letter, as SFT from the text alone never would."""
    renderer = checkpoint.thinking_renderer

    marks = checkpoint.tokenizer.added_tokens_decoder

    def letters(token):
        pieces = list(checkpoint.tokenizer.convert_ids_to_tokens(token))
        return [token] if token in marks else checkpoint.tokenizer.convert_tokens_to_ids(pieces)

    def spelled(ids):
        return [each for token in ids for each in letters(token)]

    exchanges = [
        Exchange(None, spelled(each.reply)) for each in taught(renderer, THINK_CALL_ANSWER)
    ]
    rollout = run_episode(renderer, Pupil(checkpoint, exchanges), THINK_CALL_ANSWER)
    saved = json.loads(json.dumps(Candidate.to_saved(rollout), default=fields_of))
    (row,) = Candidate.from_saved(saved).conversations
    trained = encode_demonstration(renderer, Task("", row)).segments
    from_text = encode_demonstration(renderer, Task("", row | {"sampled_token_ids": None}))
    assert from_text.segments != trained
    assert len(trained) == len(rollout.segments)
    for own, sampled in zip(trained, rollout.segments, strict=True):
        count = len(sampled.response_token_ids)
        assert own.token_ids in (sampled.token_ids, sampled.token_ids + renderer.default_ending)
        assert own.loss_mask[:count] == sampled.loss_mask


def test_a_broken_call_gets_an_error_and_the_episode_goes_on(checkpoint):
    first, *rest = taught(checkpoint.renderer, lessons.CALLS_IN_TURN)
    broken = checkpoint.encode(checkpoint.decode(first.reply).replace("1066", "@ {"))
    pupil = Pupil(checkpoint, [Exchange(None, broken), *rest])
    rollout = run_episode(checkpoint.renderer, pupil, lessons.CALLS_IN_TURN)
    assert len(rollout.turns) == 3, (rollout.grade.detail, rollout.turns)
    assert "Error: " in checkpoint.decode(pupil.heard[1])
    assert lessons.RESULT in checkpoint.decode(pupil.heard[2])
    assert rollout.grade.reward == FULL_REWARD


@pytest.mark.parametrize("marks", ["base", "bytes"])
@pytest.mark.parametrize("name", [n for n in template_names() if not n.endswith("_training")])
def test_the_format_is_learned_however_the_tokenizer_holds_the_marks(name, marks):
    checkpoint = Checkpoint.named(name, marks)
    assert_earns_full_reward(checkpoint, checkpoint.thinking_renderer, THINK_CALL_ANSWER)


def test_the_ways_to_store_a_row_teach_the_same(checkpoint):
    stored = json.loads(json.dumps(THINK_CALL_ANSWER))
    question, call, _, answer = stored
    question["content"] = [{"type": "text", "text": question["content"]}]
    call["content"], function = None, call["tool_calls"][0]["function"]
    function["arguments"] = json.dumps(function["arguments"])
    answer["content"] = f"<think>{answer.pop('reasoning_content')}</think>{answer['content']}"
    renderer, tools = checkpoint.thinking_renderer, json.dumps(tools_of(THINK_CALL_ANSWER))
    (*call, prompt, reply), (*usual_call, usual_prompt, usual_reply) = (
        chain(*texts(checkpoint, exchanges))
        for exchanges in (taught(renderer, stored, tools), taught(renderer, THINK_CALL_ANSWER))
    )
    assert (call, prompt) == (usual_call, usual_prompt)
    assert squeezed(reply) == squeezed(usual_reply)  # a row's own `<think>` tags keep their spacing


def texts(checkpoint, exchanges):
    return [(checkpoint.decode(each.prompt), checkpoint.decode(each.reply)) for each in exchanges]


def test_a_second_question_is_asked_as_sft_asked_it(checkpoint):
    renderer, lesson = checkpoint.thinking_renderer, lessons.TWO_QUESTIONS
    pupil = Pupil(checkpoint, taught(renderer, lesson))
    conversation = TokenChatModel(pupil, renderer).start_conversation(LIMITS.max_total_tokens)
    messages = []
    for question, wanted in zip(lesson[::2], lesson[1::2], strict=True):
        messages.append(question)
        reply = asyncio.run(conversation.reply(ChatRequest(list(messages), LIMITS.sampling)))
        assert parts(reply.content) == (wanted["reasoning_content"], wanted["content"])
        messages.append(reply.message)
    pupil.assert_followed_the_lesson()
    assert "Seven." in checkpoint.decode(pupil.heard[-1])


# The format is the model's own


def same_endings(checkpoint, text):
    """Some templates end the last reply with one EOS token, and earlier replies with another."""
    endings = "|".join(re.escape(checkpoint.decode([each])) for each in checkpoint.eos_ids)
    return re.sub(endings, "<EOS>", text)


def test_sft_teaches_what_the_template_itself_writes(checkpoint):
    lesson, tools, keywords = THINK_CALL_ANSWER, tools_of(THINK_CALL_ANSWER), checkpoint.family.thinks_with  # fmt: skip
    exchanges = texts(checkpoint, taught(checkpoint.thinking_renderer, lesson))
    (first_prompt, call), (second_prompt, answer) = exchanges

    def own(count, *showing, as_prompt=False):
        messages = lesson[:count]
        return native.rendering(checkpoint, messages, tools, keywords, showing=showing, as_prompt=as_prompt)  # fmt: skip

    thought_out = checkpoint.family.reply.format(thinking=SECOND_THOUGHT, answer=ANSWER)
    assert squeezed(thought_out) in squeezed(second_prompt + answer)

    with_call = own(2, "Wye", FIRST_THOUGHT) or own(2, "Wye")
    with_result = own(3, "Wye", lessons.RESULT, as_prompt=True)
    if not with_call or not with_result:
        return
    if own_prompt := own(1, lessons.QUESTION, "Tallies", as_prompt=True):
        assert first_prompt == own_prompt
        if with_call.startswith(own_prompt) and FIRST_THOUGHT in with_call:
            assert (first_prompt + call).startswith(with_call.rstrip())
    own_call = with_call[with_call.rindex("count", 0, with_call.rindex("Wye")) :]
    assert own_call[: own_call.rindex("1987")] in call
    after_call = same_endings(checkpoint, with_result[with_result.rindex("1987") :])
    assert after_call in same_endings(checkpoint, second_prompt)


def test_trls_response_template_reads_what_sft_teaches(checkpoint):
    from trl.chat_template_utils import add_response_schema

    tokenizer, lesson = checkpoint.tokenizer, lessons.CALLS_IN_TURN
    exchanges = texts(checkpoint, taught(checkpoint.renderer, lesson))
    with suppress(ValueError):  # trl has none for about half of the templates
        add_response_schema(tokenizer)
    schema, tokenizer.response_template = getattr(tokenizer, "response_template", None), None
    if not schema or "tool_calls" not in schema["fields"]:
        pytest.skip("trl cannot read this template's calls")
    _, call, answer = (
        tokenizer.parse_response(reply, schema, prefix=prompt, tools=tools_of(lesson))
        for prompt, reply in exchanges
    )
    assert written_calls(call) == [lessons.CALL]
    assert answer["content"].strip() == ANSWER


def published_reply(checkpoint):
    """A reply as the published model writes it, less the start that the prompt already holds."""
    family, lesson = checkpoint.family, [lessons.user(lessons.QUESTION)]
    prompt = native.rendering(checkpoint, lesson, [], family.thinks_with, showing=[lessons.QUESTION], as_prompt=True)  # fmt: skip
    opening, rest = family.reply.split("{thinking}")
    if prompt.rstrip().endswith(opening.strip()):
        opening = ""
    return opening + SECOND_THOUGHT, rest.format(answer=ANSWER) + (family.ending or family.eos)


def episode_of(checkpoint, reply):
    pupil = Pupil(checkpoint, [Exchange(None, checkpoint.encode(reply))])
    lesson = [lessons.user(lessons.QUESTION), lessons.assistant(ANSWER)]
    return run_episode(checkpoint.thinking_renderer, pupil, lesson)


def test_a_published_models_reply_comes_apart_and_stops_at_its_end(checkpoint):
    rollout = episode_of(checkpoint, "".join(published_reply(checkpoint)) + " And on it goes.")
    assert parts(rollout.messages[-1]["content"]) == (SECOND_THOUGHT, ANSWER)
    assert (rollout.stop_reason, rollout.grade.reward) == ("done", FULL_REWARD)


# Unfinished thinking


def assert_earns_nothing(rollout):
    assert ANSWER in rollout.turns[-1].text, "the right answer is not in the thinking"
    assert rollout.turns[-1].has_unfinished_thinking, rollout.turns[-1].text
    assert not rollout.turns[-1].tool_calls
    assert rollout.grade.reward == 0, rollout.grade


@pytest.mark.parametrize("is_cut_off", [True, False], ids=["cut off", "given up"])
def test_a_published_models_unfinished_thinking_earns_nothing(checkpoint, is_cut_off):
    thinking, _ = published_reply(checkpoint)
    assert_earns_nothing(episode_of(checkpoint, thinking + ("" if is_cut_off else checkpoint.family.eos)))  # fmt: skip


def test_taught_thinking_that_is_cut_off_after_a_call_earns_nothing(checkpoint):
    call, answer = taught(checkpoint.thinking_renderer, THINK_CALL_ANSWER)
    thinking = "".join(checkpoint.decode(answer.reply).partition(SECOND_THOUGHT)[:2])
    pupil = Pupil(checkpoint, [call, Exchange(answer.prompt, checkpoint.encode(thinking))])
    rollout = run_episode(checkpoint.thinking_renderer, pupil, THINK_CALL_ANSWER)
    assert len(rollout.turns) == 2
    assert_earns_nothing(rollout)


def test_the_suite_has_found_trls_templates():
    assert {"gptoss", "qwen3", CHATML_ON_A_BASE_MODEL} < set(template_names())
    assert len(template_names()) > 200


def test_a_pairs_replies_share_their_prompt_and_the_chosen_has_sfts_tokens(checkpoint):
    renderer, prompt = checkpoint.thinking_renderer, [{"role": "user", "content": "Sky?"}]
    reply = {"role": "assistant", "content": "Blue.", "reasoning_content": "Hm."}
    row = Task("", {"prompt": prompt, "chosen": [reply], "rejected": ""})
    (chosen,), (rejected,) = encode_pair(renderer, row)
    demonstration = encode_demonstration(renderer, Task("", {"messages": [*prompt, reply]}))
    assert [chosen] == demonstration.segments
    assert rejected.prompt_token_ids == chosen.prompt_token_ids
    assert rejected.response_token_ids[-1] in renderer.eos_ids
