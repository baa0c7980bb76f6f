"""A tiny vision-language checkpoint, with prompts for an engine and the plain model to judge by."""

import asyncio
from dataclasses import replace
from functools import cache

import pytest
import torch

from orchestrator.inference.builtin.engine import BuiltinEngine
from orchestrator.inference.engine import EpisodeCache, SamplingParams
from orchestrator.models.device import CPU
from orchestrator.models.loading import load_model
from orchestrator.models.source import ModelSource
from orchestrator.models.vision.features import forget_features
from orchestrator.records import Image, ModelInput
from tests import tiny_vision

WIDE, TWIN, TALL = tiny_vision.image(0), tiny_vision.image(1), tiny_vision.image(2, 16, 48)
"""The first two have one size, and so the same token ids."""


class Checkpoint:
    def __init__(self, folder, family, **changes):
        self.folder = tiny_vision.save(folder, family, **changes)
        self.plain = tiny_vision.plain_model(folder)
        self._processor = tiny_vision.plain_processor(folder)
        self._expanded = cache(lambda image: tiny_vision.model_input(folder, image))

    def load(self):
        return load_model(ModelSource(str(self.folder)), CPU, torch.float32)

    def prompt(self, *pieces):
        """A piece is a text, a list of ids, an image or an earlier prompt."""
        ids, spans = [], []
        for piece in pieces:
            if isinstance(piece, str):
                piece = self._processor.tokenizer.encode(piece)
            if isinstance(piece, Image):
                piece = self._expanded(piece)
            for span in getattr(piece, "images", ()):
                spans.append(replace(span, start=span.start + len(ids), stop=span.stop + len(ids)))
            ids += getattr(piece, "token_ids", piece)
        return ModelInput.from_tokens(ids, spans)

    @torch.no_grad()
    def assert_exact(self, played, plain=None):
        """`played` pairs prompts with their replies."""
        for prompt, reply in played:
            ids, images = (*prompt.token_ids, *reply.token_ids), [s.image for s in prompt.images]
            fresh = tiny_vision.plain_logprobs(plain or self.plain, self._processor, ids, images)
            assert reply.logprobs == pytest.approx(fresh[len(prompt) - 1 :].tolist(), abs=2e-4)

    def play(self, engine):
        """Episodes of three turns run together, beside one of text alone. Their turns end at
        different times, and bring images of other shapes, the same one again, or none."""
        scripts = [
            [("look", WIDE, "what?"), ("now", TALL, "?"), ("and?",)],
            [("look", WIDE, "what?"), ("so?",), (WIDE, TWIN, "?")],
            [("look", TWIN, "what?"), (WIDE, "which one is it?"), ("so?",)],
            [("no picture yet",), ("here", TALL, "?"), ("well, is it the one or the other?",)],
            [("never a picture",), ("so?",), ("and?",)],
        ]

        async def episode(number, script):
            history, kept, played = (), EpisodeCache(), []
            for turn, pieces in enumerate(script):
                prompt = self.prompt(*history, *pieces)
                params = SamplingParams(2 + (number + turn) % 3, seed=10 * number + turn)
                played.append((prompt, await engine.sample(prompt, params, cache=kept)))
                history = prompt, played[-1][1].token_ids
            return played

        async def episodes():
            return await asyncio.gather(*(episode(*each) for each in enumerate(scripts)))

        return [turn for turns in asyncio.run(episodes()) for turn in turns]


def engine_for(model):
    return BuiltinEngine(model, lambda _: "")


def sample_all(engine, prompts, params=None, cache=None):
    """Pairs each prompt with its reply, or with its error."""

    async def gather():
        calls = (
            engine.sample(prompt, replace(params or SamplingParams(4), seed=seed), cache=cache)
            for seed, prompt in enumerate(prompts)
        )
        return await asyncio.gather(*calls, return_exceptions=True)

    return list(zip(prompts, asyncio.run(gather()), strict=True))


def tower_passes(model):
    """A list that grows by one whenever the model encodes an image, none of which is cached yet."""
    forget_features()
    passes, names = [], ("vision_model", "visual", "vision_tower")
    (tower,) = (each for name, each in model.model.named_children() if name in names)
    tower.register_forward_pre_hook(lambda *_: passes.append(None))
    return passes
