"""Every training method computes on two ranks what it does in one process.

Each case is an ordinary launch, in which every pass is also given to two ranks that hold the same
weights. The ranks start once for the whole file.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace

import pytest
import torch

from orchestrator.models.loading import trained_weights
from orchestrator.models.sharded_weights import copy_into, full_tensor
from orchestrator.stages import loop
from orchestrator.training.trainer import Trainer, local_trainers
from tests import ranks
from tests.project import write_lines
from tests.staged_runs import LORA
from tests.teachers import save_teacher
from tests.trainers import CPU, optimizer_of

pytestmark = pytest.mark.slow

TOLERANCE = 1e-4
# The overrides of a launch of `Project`, by the method. MODEL stands for the tiny model's folder.
CASES = {
    "distill": ("stages=[{kind='distill', teacher='TEACHER'}]", *LORA),
    "distill, 4-bit teacher": (
        "stages=[{kind='distill', teacher={model='TEACHER', quantization='nf4'}}]",
        "training.steps=1",
    ),
    "dpo": ("stages=[{kind='dpo', data='PAIRS', batch_size=3}]",),
    "dpo, lora": ("stages=[{kind='dpo', data='PAIRS', batch_size=3, loss='ipo'}]", *LORA),
    "gdpo": ("algorithm.normalize_graders=true",),
    "grpo": (),
    "turn credit, entropy": (
        "algorithm={name='gspo', credit='turn', discount=0.5, entropy_coef=0.1}",
        "environment={kind='python', factory='GAME:Game'}",
        "rollout.max_turns=3",
        "training.steps=1",
    ),
    "ppo": ("algorithm={name='ppo', kl_coef=0.1}", "training.updates_per_step=2"),
    "reward model": (
        "stages=[{kind='reward_model', data='PAIRS', batch_size=3, center_coef=0.1}]",
    ),
    "reward model, lora": ("stages=[{kind='reward_model', data='PAIRS', batch_size=3}]", *LORA),
}

GAME = """
class Game:
    def prepare(self):
        return "go"

    def advance(self, turn):
        return "on", [sum(map(ord, text)) % 3 for text in turn.tokens], turn.text < "g"
"""

_on_this_rank = {}


def _load(_, specs):
    _on_this_rank.update(local_trainers(specs, CPU))


def _run_on_rank(_, role, weights, method, arguments, options):
    trainer = _on_this_rank[role]
    for name, weight in trained_weights(trainer.local_model).items():
        if name in weights:
            copy_into(weight, weights[name])
    if method == "update":
        return asyncio.run(_update_with_gradient(trainer, arguments, options))
    return asyncio.run(trainer.forward(*arguments, **options))


async def _update_with_gradient(trainer, arguments, options):
    optimizer, seen = optimizer_of(trainer), []
    apply = optimizer.update

    def record(*step):
        seen.extend(full_tensor(each).flatten().clone() for each in optimizer.gradients().values())
        return apply(*step)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optimizer, "update", record)
        return await Trainer.update(trainer, *arguments, **options), torch.cat(seen)


class Compared(Trainer):
    def __init__(self, trainer, on_ranks, gradient_norms):
        super().__init__(trainer.role, trainer.spec, trainer.workers)
        self.on_ranks, self.gradient_norms = on_ranks, gradient_norms

    def _from_ranks(self, method, arguments, options):
        weights = {name: each.detach() for name, each in trained_weights(self.local_model).items()}
        return self.on_ranks(_run_on_rank, self.role, weights, method, arguments, options)

    async def forward(self, *arguments, **options):
        actual = self._from_ranks("forward", arguments, options)
        expected = await super().forward(*arguments, **options)
        for one, other in zip(actual, expected, strict=True):
            for name in ("logprobs", "values"):
                assert getattr(one, name) == pytest.approx(getattr(other, name), abs=TOLERANCE)
        return expected

    async def update(self, *arguments, **options):
        result, gradient = self._from_ranks("update", arguments, options)
        own, expected = await _update_with_gradient(self, arguments, options)
        assert (gradient - expected).norm() <= TOLERANCE * expected.norm()
        assert _untimed(result) == pytest.approx(_untimed(own), rel=TOLERANCE, abs=TOLERANCE)
        self.gradient_norms.append(float(expected.norm()))
        return own


def _in_small_passes(spec):
    return replace(spec, training=spec.training.model_copy(update={"micro_batch_tokens": 24}))


def _untimed(result):
    return {name: value for name, value in result.metrics().items() if "_seconds" not in name}


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory, tiny_model):
    """A launch has its own event loop, so that of the ranks runs in another thread."""
    started = ranks.started(tmp_path_factory.mktemp("logs"), tiny_model, 2)
    with ThreadPoolExecutor(1) as thread:
        stack = ExitStack()
        team = thread.submit(stack.enter_context, started).result()
        yield lambda *call: thread.submit(team.call, *call).result()
        thread.submit(stack.close).result()


@pytest.mark.parametrize("overrides", CASES.values(), ids=CASES)
def test_two_ranks_compute_the_same_scores_and_updates(project, on_ranks, monkeypatch, overrides):
    norms = {}

    @asynccontextmanager
    async def start_trainers(specs, resources):
        on_ranks(_load, {role: _in_small_passes(spec) for role, spec in specs.items()})
        norms.update({role: [] for role, spec in specs.items() if not spec.frozen})
        yield {
            role: Compared(each, on_ranks, norms.get(role))
            for role, each in local_trainers(specs, CPU).items()
        }

    monkeypatch.setattr(loop, "start_trainers", start_trainers)
    rows = [
        {"prompt": str(n), "chosen": "x" * (1 + n % 3), "rejected": f"y{n}"} for n in range(90, 110)
    ]
    pairs = write_lines(project.folder / "pairs.jsonl", rows)
    teacher = save_teacher(project.folder / "teacher", hidden_size=64, head_dim=16)
    (game := project.folder / "game.py").write_text(GAME)
    places = {"PAIRS": pairs, "GAME": game, "MODEL": project.model, "TEACHER": teacher}
    for name, path in places.items():
        overrides = [each.replace(name, str(path)) for each in overrides]
    project.run(*overrides, "evaluation.instances=2")
    assert norms
    assert all(max(own) > 0 for own in norms.values())
