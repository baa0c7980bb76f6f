"""Preference rows, in the layouts in which they are published."""

import csv
import json

import pytest

from orchestrator.config.run import Config
from orchestrator.data.preferences import pair_fingerprint, read_pair
from orchestrator.data.prompts import NothingToLearnError, RowError
from orchestrator.data.row_dataset import RowDataset
from orchestrator.data.sft import sft_fingerprint
from orchestrator.errors import InputError
from orchestrator.records import Task
from tests.project import rlrun, write_lines


def says(role, content):
    return {"role": role, "content": content}


SYSTEM, ASKS = says("system", "Be brief."), says("user", "Sky?")
GOOD, BAD = says("assistant", "Blue."), says("assistant", "Green.")
EARLIER = [says("user", "Hi"), says("assistant", "Hello")]
TEXTS = {"chosen": "Blue.", "rejected": "Green."}
PAIR = {"prompt": "Sky?", **TEXTS}
WHOLE = {"chosen": [ASKS, GOOD], "rejected": [ASKS, BAD]}
HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Sky?\n\nAssistant:"


def read(row):
    return read_pair(Task("", row, "pairs.jsonl:1"))


LAYOUTS = {
    "text": (PAIR, [ASKS]),
    "messages": ({"prompt": [SYSTEM, ASKS], "chosen": [GOOD], "rejected": [BAD]}, [SYSTEM, ASKS]),
    "messages, then text": ({"prompt": [*EARLIER, ASKS], **TEXTS}, [*EARLIER, ASKS]),
    "text, then messages": ({"prompt": "Sky?", "chosen": [GOOD], "rejected": BAD}, [ASKS]),
    "implicit prompt": ({key: [*EARLIER, *WHOLE[key]] for key in WHOLE}, [*EARLIER, ASKS]),
    "ultrafeedback": ({"prompt": "Sky?", "messages": [ASKS, GOOD], "score_chosen": 8.0, **WHOLE}, [ASKS]),
    "prompt repeated": ({"prompt": [ASKS], **WHOLE}, [ASKS]),
    "system as the prompt": ({"prompt": [SYSTEM], **WHOLE}, [SYSTEM, ASKS]),
    "messages as JSON": ({key: json.dumps(value) for key, value in WHOLE.items()}, [ASKS]),
    "user has the last word": ({"chosen": [ASKS, GOOD, ASKS], "rejected": [ASKS, BAD]}, [ASKS]),
    "hh-rlhf": ({"chosen": f"{HH} Blue.", "rejected": f"{HH} Green."}, [*EARLIER, ASKS]),
    "hh-rlhf, divided": ({"prompt": HH, "chosen": " Blue.", "rejected": " Green."}, [*EARLIER, ASKS]),
    "orca": ({"system": "Be brief.", "question": "Sky?", **TEXTS}, [SYSTEM, ASKS]),
    "orca, relabelled": ({"system": "", "input": "Sky?", **TEXTS}, [ASKS]),
    "alpaca": ({"instruction": "Sky?", "input": "", "history": [["Hi", "Hello"]], **TEXTS}, [*EARLIER, ASKS]),
    "sharegpt": (
        {
            "conversations": [{"from": "human", "value": "Sky?"}], "system": "Be brief.",
            "chosen": {"from": "gpt", "value": "Blue."}, "rejected": {"from": "gpt", "value": "Green."},
        },
        [SYSTEM, ASKS],
    ),
    "openai": ({"input": {"messages": [ASKS]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, [ASKS]),
    "ms-swift": ({"messages": [SYSTEM, ASKS, GOOD], "rejected_response": "Green."}, [SYSTEM, ASKS]),
    "responses": ({"instruction": "Sky?", "chosen_response": "Blue.", "rejected_response": "Green."}, [ASKS]),
    "stack exchange": ({"question": "Sky?", "response_j": "Blue.", "response_k": "Green."}, [ASKS]),
    "spelt otherwise": ({" Prompt": "Sky?", "Chosen": "Blue.", "REJECTED": "Green."}, [ASKS]),
    "nulls of other layouts": ({"prompt": None, "question": "Sky?", "tools": None, "margin": None, **TEXTS}, [ASKS]),
}  # fmt: skip


@pytest.mark.parametrize(("row", "prompt"), LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_gives_the_same_pair(row, prompt):
    pair = read(row)
    assert (pair.prompt, pair.chosen, pair.rejected) == (prompt, [GOOD], [BAD])


def test_transcripts_that_part_early_have_replies_of_several_turns():
    start = "\n\nHuman: Hi\n\nAssistant:"
    pair = read({"chosen": f"{HH} Blue.", "rejected": f"{start} Go\n\nAssistant: away"})
    assert (pair.prompt, pair.chosen) == (EARLIER[:1], [EARLIER[1], ASKS, GOOD])
    assert pair.rejected == [says("assistant", "Go\n\nAssistant: away")]


def test_two_texts_without_a_prompt_are_no_chat():
    pair = read({"chosen": "The sky is blue.", "rejected": "The sky is green."})
    assert pair.text == ("The sky is", " blue.", " green.", False)


def test_tools_options_and_the_margin_are_read():
    tool = {"name": "look", "parameters": {"type": "object", "properties": {}}}
    calls = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": "{}"}]}
    options = {"enable_thinking": False, "of_another_row": None}
    extras = {"tools": json.dumps([tool]), "chat_template_kwargs": options, "margin": "1.5"}
    pair = read({"prompt": [ASKS], "chosen": [calls], "rejected": [BAD]} | extras)
    assert pair.tools == [{"type": "function", "function": tool}]
    assert pair.chosen[0]["tool_calls"][0]["function"] == {"name": "look", "arguments": {}}
    assert (pair.template_kwargs, pair.margin) == ({"enable_thinking": False}, 1.5)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Sky?", "completion": "Blue.", "label": True}, "an unpaired row, as for KTO"),
        ({"messages": [ASKS, GOOD], "kto_tag": False}, "an unpaired row, as for KTO"),
        ({"messages": [ASKS, GOOD]}, "an `sft` stage learns from single replies"),
        ({"prompt": "Sky?", "chosen": "Blue."}, "no pair; the row has"),
        (PAIR | {"chosen": True}, "`chosen`: must be a reply"),
        (PAIR | {"rejected": ["a", "b"]}, "`rejected`: must be text or a list of messages"),
        (PAIR | {"margin": "wide"}, "`margin`: must be a number"),
        (PAIR | {"videos": ["sky.mp4"]}, "models are given only text and images"),
        (PAIR | {"chat_template_kwargs": "fast"}, "`chat_template_kwargs`: must be an object"),
        (PAIR | {"prompt": [ASKS, GOOD]}, "`prompt`: ends with the assistant's message"),
        (PAIR | {"chosen": [ASKS, GOOD]}, "`chosen`: is a whole conversation, and `rejected` only"),
        (WHOLE | {"prompt": EARLIER[:1]}, "`prompt`: is not how the conversation in `chosen`"),
        (PAIR | {"chosen": [says("Assistant", "Blue.")]}, "write `assistant`"),
    ],
)
def test_a_row_that_is_no_pair_is_refused(row, message):
    with pytest.raises(RowError, match=message) as caught:
        read(row)
    assert not isinstance(caught.value, NothingToLearnError)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PAIR | {"rejected": "Blue."}, "are the same"),
        (WHOLE | {"rejected": [ASKS, GOOD]}, "are the same"),
        ({"chosen": "One text", "rejected": "One text"}, "are the same"),
        (PAIR | {"chosen": " "}, "`chosen` is empty"),
        (PAIR | {"rejected": None}, "`rejected` is null"),
        (PAIR | {"rejected": []}, "`rejected` has no reply"),
        (WHOLE | {"rejected": [ASKS]}, "has no reply"),
        (WHOLE | {"rejected": EARLIER}, "do not answer the same prompt"),
        (PAIR | {"prompt": " "}, "the prompt is empty"),
        (TEXTS, "has no `prompt`"),
        ({"chosen": [GOOD], "rejected": [BAD]}, "have no `prompt`"),
        # What two replies start with is not their prompt, if the row has a column for that.
        ({"prompt": "", "chosen": "It is blue.", "rejected": "It is green."}, "the prompt is empty"),
    ],
)  # fmt: skip
def test_a_pair_may_have_nothing_to_learn(row, message):
    with pytest.raises(NothingToLearnError, match=message):
        read(row)


def test_an_empty_rejected_reply_is_kept():
    assert read(PAIR | {"rejected": ""}).rejected == [says("assistant", "")]


def test_a_pair_has_the_prompt_of_the_same_sft_row():
    pair, chat = pair_fingerprint(Task("", PAIR)), sft_fingerprint(Task("", {"messages": [ASKS, GOOD]}))  # fmt: skip
    assert (pair.key, pair.prompt) == (chat.key, chat.prompt)


def numbered(prompts, pairs=1):
    return [PAIR | {"prompt": f"Sky {n}?", "rejected": f"No {k}"} for k in range(pairs) for n in prompts]  # fmt: skip


def dataset(**stage):
    return RowDataset(Config(model={"base": "m"}, stages=[{"kind": "dpo", **stage}]).stages[0])


def test_every_pair_of_a_held_out_prompt_is_measured_and_none_is_trained_on(tmp_path):
    file = write_lines(tmp_path / "pairs.jsonl", numbered(range(40), pairs=3))
    data = dataset(data=str(file), validation_rows=7)
    train, held_out = ({each.row["prompt"] for each in rows} for rows in (data.train, data.validation))  # fmt: skip
    assert (len(data.train), len(data.validation), len(held_out)) == (99, 21, 7)
    assert train.isdisjoint(held_out)


def test_validation_rows_that_are_trained_on_are_found(tmp_path):
    train = write_lines(tmp_path / "train.jsonl", numbered(range(10)))
    rows = [row | {"chosen": "Azure."} for row in numbered(range(8, 14))]
    data = dataset(data=str(train), validation_data=str(write_lines(tmp_path / "v.jsonl", rows)))
    assert data.validation_overlap() == {0, 1}


def validate(folder, name="pairs.jsonl", stage=""):
    config = folder / "config.toml"
    config.write_text(f'[model]\nbase = "a/b"\n[[stages]]\nkind = "dpo"\ndata = "{name}"\n{stage}')
    result = rlrun("validate", config)
    return result.exit_code, " ".join(result.output.split())


def test_a_few_useless_pairs_are_left_out_and_many_are_refused(tmp_path):
    same = PAIR | {"rejected": "Blue."}
    file = write_lines(tmp_path / "pairs.jsonl", [*numbered(range(59)), same])
    code, output = validate(tmp_path)
    assert (code, "pairs.jsonl:60 is left out: `chosen` and `rejected` are the same" in output) == (0, True)  # fmt: skip
    assert len(dataset(data=str(file), validation_rows=0).train) == 59
    write_lines(file, [*numbered(range(50)), *[same] * 10])
    assert validate(tmp_path)[0] == 2
    with pytest.raises(InputError, match="a `map` can drop more"):
        dataset(data=str(file))


def test_validate_says_once_that_a_file_is_unpaired(tmp_path):
    write_lines(tmp_path / "pairs.jsonl", [{"prompt": "q", "completion": "a", "label": True}] * 9)
    code, output = validate(tmp_path)
    assert (code, output.count("as for KTO")) == (2, 1)


def test_pairs_are_read_from_a_spreadsheet(tmp_path):
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["prompt", "chosen", "rejected"], ["2+2?", "4", "5"]])
    assert validate(tmp_path, "pairs.csv")[0] == 0
    (row,) = dataset(data=str(tmp_path / "pairs.csv")).train
    assert read_pair(row).chosen == [says("assistant", "4")]


def test_sft_sends_preference_rows_to_the_dpo_stage():
    with pytest.raises(RowError, match="a stage of kind `dpo`"):
        sft_fingerprint(Task("", PAIR))
