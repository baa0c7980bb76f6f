"""Kinds of stage that a user defines in one file, and names by import path."""

import json
import math
import shutil
import textwrap
from pathlib import Path

import pytest
import tomli_w
from safetensors.torch import load_file

from orchestrator.bundled import CONFIGS
from tests.docs import programs
from tests.project import rlrun, write_lines
from tests.staged_runs import outcome, stopped

KIND = "./reward_weighted.py:RewardWeighted"

TWO_MODELS = """
    import random

    from orchestrator.config.stages import POLICY, REFERENCE, ModelRole
    from orchestrator.records import Segment
    from orchestrator.stages.base import StepOutput, TrainingMethod, TrainingStage
    from orchestrator.training.datum import Datum

    def likelihood(batch, totals):
        return -batch.logprobs.sum() / totals.tokens, {}

    def imitation(batch, totals):
        return (batch.logprobs - batch.fields["target"]).square().sum() / totals.tokens, {}

    class Follow(TrainingMethod):
        def __init__(self, context):
            self.trainers, self.drawn = context.trainers, context.start.tasks_drawn

        async def batch(self, step):
            self.drawn += random.randint(1, 3)
            return [Datum.from_segments([Segment([2, 3], [4 + self.drawn, 5], [1, 1])])]

        async def update(self, batch, step):
            await self.trainers["leader"].update(batch, likelihood, step)
            (led,) = await self.trainers["leader"].forward(batch)
            (first,) = await self.trainers["reference"].forward(batch)
            data = [batch[0].with_fields(target=led.logprobs)]
            result = await self.trainers["policy"].update(data, imitation, step)
            lead = sum(led.logprobs) - sum(first.logprobs)
            return StepOutput(result.metrics() | {"lead": lead}, tasks_drawn=self.drawn)

    class Stage(TrainingStage):
        def roles(self, settings):
            return POLICY, ModelRole("leader", is_trained=True), REFERENCE

        def build(self, context):
            return Follow(context)
"""


def write_replies(project, reward_of):
    """Each prompt is answered once with x and once with y."""
    rows = (
        {
            "messages": [
                {"role": "user", "content": f"{number} x"},
                {"role": "assistant", "content": reply},
            ],
            "reward": reward_of(reply),
        }
        for number in range(400, 412)
        for reply in "xy"
    )
    write_lines(project.folder / "replies.jsonl", rows)


def add_stage(project, **stage):
    table = tomli_w.dumps(stage)
    project.config.write_text(f"{project.config.read_text()}\n[[stages]]\n{table}")


@pytest.fixture
def example(project):
    """The project, with the bundled example's stage in place of RL."""
    shutil.copy(CONFIGS / "own-stage/reward_weighted.py", project.folder)
    write_replies(project, lambda reply: float(reply == "x"))
    add_stage(project, kind=KIND, data="replies.jsonl", temperature=0.25, epochs=2)
    return project


def test_the_example_validates_plans_trains_resumes_and_reports(example):
    assert rlrun("validate", example.config, "--strict").exit_code == 0

    plan = json.loads(rlrun("plan", example.config, "--json").stdout)
    (job,) = (each for each in plan["jobs"] if each["name"] == "RewardWeighted")
    assert job["steps"] == plan["optimizer_steps"] == 6
    assert plan["peak_memory_bytes"] > 0

    settings = "training.checkpoint_every=2", "evaluation.every=2"
    whole = example.run(*settings)
    assert [(line["stage"], line["step"]) for line in whole.metrics] == [
        ("RewardWeighted", step) for step in range(1, 7)
    ]
    assert [each["step"] for each in whole.summary["evaluations"]] == [0, 2, 4, 6]

    broken = stopped(example, "RewardWeighted", 3, *settings)
    assert "step-000002" in broken.resume().stderr
    assert outcome(broken) == outcome(whole)

    (example.folder / "reward_weighted.py").unlink()  # a report needs only the run folder
    (whole.path / "report.html").unlink()
    result = rlrun("report", whole.path)
    assert result.exit_code == 0, result.output
    page = (whole.path / "report.html").read_text()
    assert "RewardWeighted" in page
    assert "Gradient norm" in page
    assert "Training reward" not in page
    (stage,) = whole.summary["stages"]
    assert (Path(stage["kind"]).name, stage["steps"]) == (Path(KIND).name, 6)


def test_the_example_can_be_extended_and_exported(example):
    add_stage(example, kind="export")
    run = example.run("stages.0.epochs=1")
    run.resume("--set", "stages.0.epochs=2")
    assert len(run.metrics) == 6
    card = (run.path / "exports/export/README.md").read_text()
    assert "| RewardWeighted | RewardWeighted |" in card
    assert str(example.folder) not in card
    refusal = run.resume("--set", "stages.0.temperature=2", expect=2)
    assert "stages.0.temperature" in refusal.stderr


def test_the_example_weighs_each_reply_by_its_reward(example):
    plain = example.run(f"stages=[{{kind='sft', data='{example.folder}/replies.jsonl', name='a'}}]")
    write_replies(example, lambda _: 0.5)
    weighted = example.run("stages.0.name=a")  # the name seeds the order of the rows
    expected = plain.metrics[0]["loss"] * math.exp((0.5 - 1) / 0.25)
    assert weighted.metrics[0]["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("result", ["weighted.sum()", "weighted, {}"])
def test_a_loss_with_a_wrong_return_value_is_explained(example, result):
    file = example.folder / "reward_weighted.py"
    file.write_text(file.read_text().replace("return -weighted", f"return {result}  # "))
    assert "must return a scalar tensor and a dict" in example.run(expect=1).summary["error"]


def test_validate_does_not_import_the_stage(example):
    file = example.folder / "reward_weighted.py"
    file.write_text(f"{file.read_text()}\nraise RuntimeError('it was imported')\n")
    assert rlrun("validate", example.config).exit_code == 0
    result = rlrun("plan", example.config)
    assert (result.exit_code, "it was imported" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("override", "message"),
    [("temperature=0", "stages.0.temperature"), ("temperatur=1", "`temperature`")],
)
def test_the_stages_own_keys_are_checked(example, override, message):
    result = rlrun("plan", example.config, "--set", f"stages.0.{override}")
    assert (result.exit_code, message in result.stderr) == (2, True), result.output


def test_preflight_puts_every_row_through_the_stage(example):
    write_replies(example, lambda reply: 1.0 if reply == "x" else "good")
    run = example.run(expect=2)
    assert "replies.jsonl:2: `reward` must be a number" in run.result.stderr


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ("orchestrator.stages.base import TrainingStage", "`build`"),
        ("orchestrator.config.stages import StageConfig", "TrainingStage"),
    ],
)
def test_a_class_that_cannot_train_is_refused(project, base, message):
    (project.folder / "own.py").write_text(f"from {base} as Base\nclass Stage(Base): ...\n")
    add_stage(project, kind="./own.py:Stage")
    result = rlrun("plan", project.config)
    assert (result.exit_code, message in result.stderr) == (2, True), result.output


def test_a_checkpoint_covers_each_trained_role_and_the_position_in_the_data(project):
    (project.folder / "own.py").write_text(textwrap.dedent(TWO_MODELS))
    add_stage(project, kind="./own.py:Stage", name="follow")
    settings = "training.steps=4", "training.checkpoint_every=2"
    whole, broken = project.run(*settings), stopped(project, "follow", 3, *settings)
    broken.resume()
    assert outcome(broken) == outcome(whole)
    assert all(line["lead"] > 0 for line in whole.metrics)

    checkpoint = whole.path / "checkpoints/follow/step-000004"
    assert {each.name for each in checkpoint.iterdir() if each.is_dir()} == {"leader", "optimizer"}
    policy, leader = (load_file(checkpoint / own / "model.safetensors") for own in (".", "leader"))
    assert not all(policy[name].equal(leader[name]) for name in policy)


UNWANTED = {"prompt": "400 x", "completion": "y y"}


@pytest.fixture
def npo(project):
    """The project, with the manual's NPO stage in place of RL."""
    (project.folder / "npo.py").write_text(programs.NPO)
    rows = (UNWANTED | {"prompt": f"{number} x"} for number in range(400, 412))
    write_lines(project.folder / "unwanted.jsonl", rows)
    add_stage(project, kind="./npo.py:Npo", data="unwanted.jsonl", batch_size=4)
    return project


def edit_npo(project, old, new):
    """Returns the number of the line that was changed."""
    assert programs.NPO.count(old) == 1
    (project.folder / "npo.py").write_text(programs.NPO.replace(old, new))
    return programs.NPO.partition(old)[0].count("\n") + 1


def test_npo_unlearns_the_replies_and_resumes_exactly(npo):
    settings = "training.steps=4", "training.checkpoint_every=2"
    whole, broken = npo.run(*settings), stopped(npo, "Npo", 3, *settings)
    broken.resume()
    assert outcome(broken) == outcome(whole)
    first, *_, last = whole.metrics
    assert first["loss"] == pytest.approx(math.log(2))
    assert last["loss"] < first["loss"]
    assert last["less_likely"] == 1


@pytest.mark.parametrize(
    ("completion", "message"),
    [(None, "completion"), ("y " * 5000, "more than the model's context")],
    ids=["missing", "long"],
)
def test_npo_refuses_a_bad_row_at_preflight(npo, completion, message):
    write_lines(npo.folder / "unwanted.jsonl", [UNWANTED, UNWANTED | {"completion": completion}])
    errors = npo.run(expect=2).result.stderr
    assert "unwanted.jsonl:2: " in errors
    assert message in errors


def test_an_on_policy_method_is_reported_under_its_own_name_and_resumes_exactly(project):
    (project.folder / "own.py").write_text(programs.ON_POLICY)
    add_stage(project, kind="./own.py:BestOfGroup")
    settings = "training.steps=4", "training.checkpoint_every=2"
    whole, broken = project.run(*settings), stopped(project, "BestOfGroup", 3, *settings)
    broken.resume()
    assert outcome(broken) == outcome(whole)
    assert "4 steps of BestOfGroup" in whole.result.stderr
    assert "Training reward" in (whole.path / "report.html").read_text()
    assert [line["clip_fraction"] for line in whole.metrics] == [None] * 4


def test_an_error_in_a_stage_names_the_line(npo):
    line = edit_npo(npo, "1 / totals.sequences", "1 / 0")
    assert f"npo.py:{line})" in npo.run(expect=1).result.stderr


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("result.metrics()", "`NpoMethod.update` must return a `StepOutput`"),
        ("StepOutput({'loss': result.loss})", "metrics lack `grad_norm`"),
        ("StepOutput(result.metrics() | {'own': [1]})", "`own` has the type list"),
    ],
)
def test_a_wrong_step_output_is_explained_and_leaves_a_readable_run(npo, returned, message):
    edit_npo(npo, "StepOutput(result.metrics())", returned)
    run = npo.run(expect=1)
    assert message in run.result.stderr
    assert rlrun("report", run.path).exit_code == 0


def test_a_collector_needs_a_stage_that_samples(npo):
    edit_npo(npo, "min(batch_size, len(data))", "context.rollout_collector()")
    assert "`samples_rollouts = True`" in npo.run(expect=1).result.stderr


def test_roles_without_the_policy_are_refused(npo):
    edit_npo(npo, "return POLICY, REFERENCE", "return (REFERENCE,)")
    result = rlrun("plan", npo.config)
    assert (result.exit_code, "must include `POLICY`" in result.stderr) == (2, True), result.output


@pytest.mark.slow
def test_the_examples_loss_reaches_the_trainers_ranks(example):
    alone = example.run()
    ranks = example.run("topology={type='single_node_split', cpu_trainers=2}")
    expected = [line["loss"] for line in alone.metrics]
    assert [line["loss"] for line in ranks.metrics] == pytest.approx(expected, rel=1e-3)
