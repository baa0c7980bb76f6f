"""The tokens of a preference pair."""

from itertools import compress
from pathlib import Path

import pytest

from orchestrator.data.prompts import RowError
from orchestrator.records import Task
from orchestrator.rollout.chat_templates import Renderer
from orchestrator.rollout.preferences import encode_pair
from tests import templates, tiny
from tests.data.test_preferences import ASKS, BAD, EARLIER, GOOD, HH, PAIR, WHOLE, says

pytestmark = pytest.mark.extras

TOOL = {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}  # fmt: skip
CALLS = says("assistant", "") | {"tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {}}}]}  # fmt: skip
SIGNED = tiny.TEMPLATE.replace("{{ bos_token }}", "{{ bos_token }}{{ style or '' }}")


def encoded(row, template=tiny.TEMPLATE, **options):
    """The prompt, and the trained text of each reply."""
    renderer = Renderer(tiny.agent_tokenizer(template), {})
    sides = encode_pair(renderer, Task("", row, "pairs.jsonl:3"), **options)
    (prompt,) = {renderer.decode(side[0].prompt_token_ids) for side in sides}
    trained = ([t for s in side for t in compress(s.response_token_ids, s.loss_mask)] for side in sides)  # fmt: skip
    return prompt, *map(renderer.decode, trained)


CHAT = "<s><user>Sky?</s><assistant>"


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        (PAIR, {}, (CHAT, "Blue.</s>", "Green.</s>")),
        (PAIR | {"rejected": ""}, {}, (CHAT, "Blue.</s>", "</s>")),
        (PAIR, {"apply_chat_template": False}, ("<s>Sky?", "Blue.</s>", "Green.</s>")),
        (WHOLE, {"apply_chat_template": False}, (CHAT, "Blue.</s>", "Green.</s>")),
        (PAIR | {"prompt": CHAT, "chosen": "Blue.</s>\n"}, {}, (CHAT, "Blue.</s>", "Green.</s>")),
        ({"chosen": "It is blue", "rejected": "It is red"}, {}, ("<s>It is", " blue</s>", " red</s>")),
        (PAIR | {"prompt": [*EARLIER, ASKS]}, {}, ("<s><user>Hi</s><assistant>Hello</s>" + CHAT[3:], "Blue.</s>", "Green.</s>")),
    ],
    ids=["text", "empty", "as it is", "messages", "formatted", "no prompt", "earlier turns"],
)  # fmt: skip
def test_only_the_replies_are_trained_on(row, options, expected):
    assert encoded(row, **options) == expected


def test_calls_and_thinking_count_and_a_tools_result_does_not():
    chosen = [CALLS, says("tool", "clear"), GOOD | {"reasoning_content": "Hm."}]
    row = {"prompt": [ASKS], "chosen": chosen, "rejected": [BAD], "tools": [TOOL]}
    prompt, good, bad = encoded(row, templates.HERMES)
    assert '"name": "look"' in prompt
    assert good.startswith("<tool_call>")
    assert ("Hm." in good, "clear" in good, good.count("</s>"), bad) == (
        True,
        False,
        2,
        "Green.</s>",
    )


def test_a_row_may_have_its_own_options_for_the_template():
    assert encoded(PAIR | {"chat_template_kwargs": {"style": "terse"}}, SIGNED)[0].startswith("<s>terse<user>")  # fmt: skip
    with pytest.raises(RowError, match=r"pairs\.jsonl:3: the chat template or the tokenizer fails"):
        encoded(PAIR | {"chat_template_kwargs": {"tokenize": True}})


EXPLICIT = {"prompt": [*EARLIER, ASKS], "chosen": [GOOD], "rejected": [BAD]}
TRL_ROWS = {
    "text": {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."},
    "tokens that merge": {"prompt": "It is a", "chosen": "bove.", "rejected": " sea."},
    "implicit text": {"chosen": "The sky is blue.", "rejected": "The sky is black."},
    "one text starts the other": {"chosen": "The sky is blue", "rejected": "The sky is bluer"},
    "transcripts": {"chosen": f"{HH} Blue.", "rejected": f"{HH} Green."},
    "messages": EXPLICIT,
    "implicit messages": {key: [*EARLIER, *WHOLE[key]] for key in WHOLE},
    "ultrafeedback": {"prompt": "Sky?", **WHOLE},
    "tools": EXPLICIT | {"chosen": [CALLS], "tools": [TOOL]},
    "options": EXPLICIT | {"chat_template_kwargs": {"enable_thinking": False}},
    "thinking": EXPLICIT | {"chosen": [GOOD | {"reasoning_content": "Hm."}]},
}


@pytest.mark.slow
@pytest.mark.parametrize("row", TRL_ROWS.values(), ids=TRL_ROWS)
def test_the_tokens_equal_trls(row, tmp_path):
    """TRL also trains on the line break after the end of turn, which no model ever samples."""
    import trl
    from datasets import Dataset

    template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    tokenizer = tiny.agent_tokenizer(template, ["<think>", "</think>"])
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})  # fmt: skip
    peer = trl.DPOTrainer(
        model=(model := tiny.model(vocab_size=len(tokenizer))),
        ref_model=tiny.model(vocab_size=model.config.vocab_size),
        args=trl.DPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[]),
        processing_class=tokenizer,
        train_dataset=Dataset.from_list([trl.maybe_extract_prompt(row)]),
    )
    (expected,) = peer.train_dataset
    sides = encode_pair(Renderer(tokenizer, {}), Task("", row), apply_chat_template=False)
    after = [] if isinstance(row["chosen"], str) else tokenizer.encode("\n", add_special_tokens=False)  # fmt: skip
    for (segment,), name in zip(sides, ("chosen_ids", "rejected_ids"), strict=True):
        assert segment.prompt_token_ids == expected["prompt_ids"]
        assert segment.response_token_ids + after == expected[name]
        assert all(segment.loss_mask)
