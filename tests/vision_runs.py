"""Whole runs of a tiny vision-language model, held to what plain `transformers` computes."""

from statistics import fmean

import PIL.Image
import pytest
import torch

from tests import tiny_vision
from tests.project import Project
from tests.staged_runs import outcome, stopped

# Every task has the same text. Only the first reply is rewarded, so that `generate` can repeat it.
GAME = """
from tests.tiny_vision import picture

def showing(*pieces):
    parts = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in pieces]
    return [{"role": "user", "content": parts}]

class Game:
    def __init__(self, seed):
        self.seed, self.turns = seed, 0
    def prepare(self):
        return showing(picture(self.seed), "\\nlook")
    def advance(self, turn):
        self.turns += 1
        reward = sum(map(ord, turn.text)) % 7 / 6 if self.turns == 1 else 0.0
        seen = showing("and", picture(self.seed + self.turns, 16, 40), picture(self.seed))
        return seen, reward, self.turns == 3, {}
"""
NEW_TOKENS, TEMPERATURE = 4, 0.8
SETTINGS = (
    "environment={kind='python', factory='./game.py:Game'}",
    f"rollout={{prompts_per_step=2, group_size=3, max_new_tokens={NEW_TOKENS}, temperature={TEMPERATURE}}}",
    "training={steps=3, learning_rate=1e-2, checkpoint_every=1}",
    "evaluation={instances=4, temperature=0}",
)


def check_a_run_with_images(folder, model, *overrides):
    project = Project(folder, model)
    (folder / "game.py").write_text(GAME)
    run = project.run(*SETTINGS, *overrides)
    _assert_logprobs_reproduce(run, model)
    assert max(metrics["logprob_gap_max"] for metrics in run.metrics) < 1e-3
    _assert_the_saved_model_scores_as_reported(run, model)
    resumed = stopped(project, "rl", 2, *SETTINGS, *overrides)
    checkpoint = resumed.path / "checkpoints/rl/step-000001"
    kept, saved = (tiny_vision.plain_processor(each) for each in (checkpoint, run.path / "model"))
    assert kept.image_processor.to_dict() == saved.image_processor.to_dict()
    resumed.resume()
    assert outcome(resumed) == outcome(run)


def _picture(run, saved):
    (file,) = run.path.glob(f"images/{saved['sha256']}.*")
    return PIL.Image.open(file)


@torch.no_grad()
def _assert_logprobs_reproduce(run, model):
    # The run's processor, which has its pixel budget.
    policy, processor = tiny_vision.plain_model(model), tiny_vision.plain_processor(run.path / "model")  # fmt: skip
    rollouts = [each for each in run.rollouts("train") if each["step"] == 1]
    assert len({each["segments"][0]["images"][0]["image"]["sha256"] for each in rollouts}) == 2
    assert any(len(each["segments"]) == 1 for each in rollouts)
    for rollout in rollouts:
        assert len(rollout["segments"][-1]["images"]) == 5
        for segment in rollout["segments"]:
            ids, mask = segment["prompt_token_ids"] + segment["response_token_ids"], segment["loss_mask"]  # fmt: skip
            pictures = [_picture(run, span["image"]) for span in segment["images"]]
            fresh = tiny_vision.plain_logprobs(policy, processor, ids, pictures, TEMPERATURE)
            gaps = fresh[-len(mask) :] - torch.tensor(segment["logprobs"])
            assert gaps[torch.tensor(mask).bool()].abs().max() < 1e-3


def _assert_the_saved_model_scores_as_reported(run, base):
    policy, processor = (load(run.path / "model") for load in (tiny_vision.plain_model, tiny_vision.plain_processor))  # fmt: skip
    assert type(policy) is type(tiny_vision.plain_model(base))
    tokenizer, rewards = processor.tokenizer, []
    marks = {mark for each in tiny_vision.MARKS.values() for mark in each} - {"<end_of_utterance>"}
    banned = [number for token, number in tokenizer.get_vocab().items() if token in marks]
    parts = [{"type": "image"}, {"type": "text", "text": "\nlook"}]
    text = tokenizer.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=False)  # fmt: skip
    for rollout in (each for each in run.rollouts("eval") if each["step"] == 3):
        picture = _picture(run, rollout["messages"][0]["images"][0])
        inputs = processor(text=[text], images=[[picture]], return_tensors="pt")
        ids = policy.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, suppress_tokens=banned)  # fmt: skip
        reply = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :]).removesuffix("</s>")
        assert reply == rollout["turns"][0]["text"]
        rewards.append(sum(map(ord, reply)) % 7 / 6)
    assert len(rewards) == 4
    assert fmean(rewards) == pytest.approx(run.summary["evaluations"][-1]["mean_reward"])
