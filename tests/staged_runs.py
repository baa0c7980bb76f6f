"""A run of two stages, and what must be equal between two copies of it."""

import json
import shutil
import signal

import pytest

from orchestrator.store.results import ResultFiles
from tests.project import write_lines

LORA = ("model.lora.rank=4",)


def demonstrations(project, rows=60):
    def row(number):
        letter = "xy"[number % 2]
        turns = (("user", f"{number} {letter}"), ("assistant", letter))
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    return write_lines(project.folder / "demos.jsonl", map(row, range(400, 400 + rows)))


def staged(project, *stages):
    """An override for stages given as inline tables, in which DEMOS stands for SFT's data."""
    data = f"data='{demonstrations(project)}'"
    return f"stages=[{', '.join(f'{{{stage}}}'.replace('DEMOS', data) for stage in stages)}]"


def two_stages(project):
    """With all that a checkpoint has to cover: both stages cross an epoch, a step draws a varying
    number of tasks, the reward uses the global generators, and the KL needs the first weights."""
    rows = [{"prompt": f"{n} {'xy'[n % 2]}", "answer": "xy"[n % 2]} for n in range(100, 111)]
    write_lines(project.folder / "train.jsonl", rows)
    project.reward("""
        import numpy, torch
        noise = random.random() + numpy.random.rand() + float(torch.rand(()))
        return sum(map(ord, completion)) % 7 + noise if task["answer"] == "x" else 0
    """)
    return (
        staged(project, "kind='sft', DEMOS, batch_size=24", "kind='rl'", "kind='export'"),
        "algorithm={kl_coef=0.1, dynamic_sampling=true}",
        "training={steps=5, learning_rate=3e-3, checkpoint_every=2, warmup_steps=2}",
        "evaluation={instances=4, every=3}",
    )


def stopped(project, stage, step, *overrides):
    """A run that ends after that step and, as if it were killed, keeps no checkpoint of it."""
    add_step = ResultFiles.add_step

    def add_or_stop(self, metrics, groups=None):
        add_step(self, metrics, groups)
        if (metrics["stage"], metrics["step"]) == (stage, step):
            signal.raise_signal(signal.SIGINT)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ResultFiles, "add_step", add_or_stop)
        run = project.run(*overrides, expect=130)
    shutil.rmtree(run.path / f"checkpoints/{stage}/step-{step:06d}")
    return run


def outcome(run):
    """Everything but times."""
    names = ("model/*.safetensors", "exports/*/*.safetensors", "rollouts/**/*.*", "evaluations.*")
    files = {str(f.relative_to(run.path)): f.read_bytes() for n in names for f in run.path.glob(n)}
    assert any(name.startswith("model") for name in files)
    metrics = [{k: v for k, v in m.items() if not k.endswith("_seconds")} for m in run.metrics]
    summary = {key: value for key, value in run.summary.items() if key != "changes"}
    return files | {"metrics": metrics, "summary": json.dumps(summary)}


GENERATE = "kind='generate', tasks=24, samples=4, min_reward=0.5, keep_cut_off=true"
REWARD_MODEL_GRADER = "[{kind='reward_model', model='stage:reward_model'}]"


def whole_pipeline(project, *more_stages):
    """Generated rows train the policy and a reward model, and RL then trains against that."""
    return (
        staged(
            project,
            GENERATE,
            "kind='sft', data='stage:generate', batch_size=4",
            "kind='reward_model', data='stage:generate', batch_size=4",
            f"kind='rl', environment.graders={REWARD_MODEL_GRADER}",
            "kind='export'",
            *more_stages,
        ),
        "training={steps=3, learning_rate=3e-3, checkpoint_every=1}",
        "evaluation.instances=4",
    )
