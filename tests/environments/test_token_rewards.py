"""An environment that reads a reply's tokens, and rewards each."""

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from orchestrator.environments.observations import as_step_result
from orchestrator.errors import InputError
from orchestrator.rollout.chat_templates import Renderer
from tests.scripted import ScriptedProject

GAME = """
    class Game:
        def prepare(self):
            return "1"
        def advance(self, turn):
            return None, {rewards}, True
"""


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
def test_the_rewards_may_be_any_sequence_of_numbers(kind):
    assert as_step_result((None, kind([1.0, 0.5]), True)).reward == [1.0, 0.5]


def test_a_tensor_of_one_element_is_still_the_turns_reward_and_text_is_none():
    assert as_step_result((None, torch.tensor([0.5]), True)).reward == 0.5
    with pytest.raises(InputError, match="'1' as a reward"):
        as_step_result((None, [0, "1"], True))


def test_a_character_of_several_tokens_belongs_to_the_last_of_them():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: n for n, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    renderer = Renderer(PreTrainedTokenizerFast(tokenizer_object=core), {})
    ids = renderer.encode("a é語b")
    assert renderer.token_texts(ids) == ["a", " ", "", "é", "", "", "語", "b"]
    broken = [*ids[:3], ids[0], *[ids[3]] * 70]
    texts = renderer.token_texts(broken)
    assert (len(texts), "".join(texts)) == (len(broken), renderer.decode(broken))


def evaluate(folder, rewards, reply, expect=0):
    project = ScriptedProject(folder)
    game = project.write("game.py", GAME.format(rewards=rewards))
    environment = f"environment={{kind='python', factory='{game}:Game'}}"
    return project.evaluate(lambda *_: reply, environment, tasks=2, expect=expect)


def test_a_reply_whose_thinking_never_ends_keeps_only_its_tokens_penalties(tmp_path):
    run = evaluate(tmp_path, "[-1, 3] + [0] * (turn.token_count - 2)", "<think>on and on")
    for rollout in run.rollouts("eval"):
        (turn,) = rollout["turns"]
        assert (rollout["grade"]["reward"], turn["token_rewards"][:2]) == (-1, [-1, 0])
        assert turn["info"] == {"withheld_reward": 3}
    assert run.summary["evaluations"][0]["mean_reward"] == -1


def test_an_endpoint_has_no_tokens_to_read(tmp_path):
    run = evaluate(tmp_path, "[1 for _ in turn.tokens]", "so", expect=1)
    assert "an endpoint does not give a reply's tokens" in " ".join(run.result.stderr.split())
